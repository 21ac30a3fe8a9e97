"""A slice of an Arrow table travels at its own size."""

import pyarrow as pa
import pytest

from tests.codec.support import decode, encode

_ROWS = 20_000
_NUMBERS = pa.array([None if n % 7 == 0 else n for n in range(_ROWS)])
_TEXTS = pa.array([f"the sentence number {n}" for n in range(_ROWS)])
COLUMNS = {
    "numbers": _NUMBERS,
    "texts": _TEXTS,
    "views": _TEXTS.cast(pa.string_view()),
    "flags": pa.array([n % 3 == 0 for n in range(_ROWS)]),
    "lists": pa.array([[n, n + 1] for n in range(_ROWS)]),
    "records": pa.StructArray.from_arrays([_NUMBERS, _TEXTS], ["id", "text"]),
    "labels": pa.array(["cat", "dog"] * (_ROWS // 2)).dictionary_encode(),
    "images": pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.int64(), [2]),
        pa.array([[n, n] for n in range(_ROWS)], pa.list_(pa.int64(), 2)),
    ),
}


@pytest.mark.parametrize("start", [0, 1001, _ROWS])
def test_a_slice_travels_at_its_own_size(start):
    table = pa.table(COLUMNS, metadata={"source": "test"})
    for whole in (table, table.to_batches()[0], table["texts"], *COLUMNS.values()):
        encoded = encode(part := whole.slice(start, 10), allow_code=True)
        found = decode(encoded, allow_code=True)
        assert type(found) is type(part) and found.equals(part) and encoded.size < 6000
        found.validate(full=True)


def test_a_whole_table_arrives_beside_its_pickle():
    encoded = encode(table := pa.table(COLUMNS, metadata={"source": "test"}), allow_code=True)
    assert decode(encoded, allow_code=True).equals(table, check_metadata=True)
    assert max(len(each) for each in encoded.rows if type(each) is bytes) < 6000


def test_views_of_one_text_are_not_written_out():
    views = pa.concat_arrays([pa.array(["x" * 100_000], pa.string_view())] * 300)
    assert encode(views, allow_code=True).size < 200_000
