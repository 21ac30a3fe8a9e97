"""Tensors arrive as they were, and share memory exactly where they did."""

import itertools
import warnings
import weakref
from random import Random

import numpy as np
import pytest
import torch
from torch.utils.hooks import unserializable_hook

from aiorpc import SerializationError, _torch, borrow
from tests.codec import samples
from tests.codec.support import (
    DIRT,
    assert_same,
    bytes_on_the_wire,
    decode,
    encode,
    round_trip,
    with_code,
)

small_and_large = pytest.mark.parametrize("size", [12, 120_000], ids=["small", "large"])


@pytest.mark.parametrize("large", [1, 64 << 10], ids=["in buffers", "packed"])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(large):
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.complex32, torch.bool} < set(samples.DENSE_DTYPES)
    for dtype in samples.DENSE_DTYPES:
        tensor = samples.random_bits((5, 6), dtype)
        for value in (tensor, tensor.t(), tensor[:, ::2], tensor[1, 2], (tensor[::2], tensor[:, ::2])):
            assert_same(round_trip(value, large=large), value)


def test_every_kind_of_tensor_comes_back_the_same():
    for name, large in itertools.product(samples.TENSORS, [1, 64 << 10]):
        tensor = samples.tensor_named(name)
        assert_same((name, round_trip(tensor, large=large)), (name, tensor))


def test_a_sparse_product_travels_though_torch_leaves_its_rows_unsorted():
    generator = torch.Generator().manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        matrix = (torch.rand(30, 30, generator=generator) < 0.1).float().to_sparse_csr()
    product = matrix @ matrix
    assert_same(round_trip(product), product)


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: torch.sparse_coo_tensor([[0, 3]], [1, 2], (3,), **options),
        lambda **options: torch.sparse_coo_tensor([[-1, 0]], [1, 2], (3,), **options),
        lambda **options: torch.sparse_coo_tensor([[1, 0]], [1, 2], (3,), is_coalesced=True, **options),
        lambda **options: torch.sparse_csr_tensor([0, 2], [3, 0], [1, 2], (1, 3), **options),
        lambda **options: torch.sparse_csr_tensor([0, 9, 2], [0, 1], [1, 2], (2, 3), **options),
        lambda **options: torch.sparse_csr_tensor([0, 2, 1, 2], [0, 1], [1, 2], (3, 3), **options),
        lambda **options: torch.sparse_csr_tensor([0], [1], [1], (0, 3), **options),
    ],
    ids=["past the end", "negative", "not coalesced", "column", "row start", "rows out of order", "no rows"],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_indices_that_do_not_fit_are_refused(build):
    encoded = encode(build(check_invariants=False))
    with pytest.raises(SerializationError):
        decode(encoded)


@pytest.mark.parametrize("name", ["transposed", "expanded", "channels last", "channels last 3d"])
def test_the_memory_format_is_kept(name):
    tensor = samples.tensor_named(name)
    assert round_trip(tensor).stride() == tensor.stride()


def test_an_expanded_tensor_is_not_written_out():
    for row in (torch.ones(4), torch.ones(8)[::2], torch.ones(4, dtype=torch.complex64).conj()):
        assert encode(row.expand(1_000_000, 4)).size < 200


def test_a_default_device_does_not_move_what_arrives():
    tensors = [samples.tensor_named(name) for name in samples.TENSORS]
    with torch.device("meta"):
        arrived = round_trip(tensors, large=32)
    assert_same(arrived, tensors)


@small_and_large
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(4, -1).t(), lambda x: x[::2]])
def test_later_writes_on_either_side_stay_there(size, view):
    tensor = view(torch.zeros(size))
    encoded = encode(tensor)
    tensor += 1
    arrived = decode(encoded)
    assert not arrived.any()
    arrived += 2
    assert (tensor == 1).all()


def test_a_tensor_from_inference_mode_arrives_writable():
    assert round_trip(samples.tensor_named("inference")).zero_().sum() == 0


@pytest.mark.parametrize("length", [10, 16_384])
def test_a_received_tensor_can_be_resized(length):
    tensor, out, freed = round_trip([torch.ones(length) for _ in range(3)])
    view = tensor[1:]
    tensor.resize_(3 * length)[length:] = 2
    assert tensor.sum() == 5 * length and view.data_ptr() == tensor[1:].data_ptr()
    assert torch.equal(torch.add(tensor, 1, out=out.resize_(0)), tensor + 1)
    assert freed.untyped_storage().resize_(0).nbytes() == 0


def test_a_resizable_storage_uses_its_memory_in_place_until_it_grows():
    array = np.ones(100, np.uint8)
    is_alive, address = weakref.ref(array), array.ctypes.data
    storage = _torch.resizable(torch.from_numpy(array).untyped_storage())
    del array
    assert storage.data_ptr() == address and is_alive() is not None
    assert storage.resize_(200).tolist()[:100] == [1] * 100 and is_alive() is None


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(SerializationError, match=r"value\[1\]: .*freed"):
        encode([1, tensor])


def test_a_tensor_that_has_outgrown_its_storage_is_refused():
    tensor = torch.ones(100_000)
    tensor.untyped_storage().resize_(64)
    for value in (tensor, borrow(tensor), [tensor, tensor.detach()]):
        with pytest.raises(SerializationError, match="too small"):
            encode(value)


def test_a_parameter_arrives_as_a_leaf_without_its_grad():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    arrived = round_trip(parameter)
    assert type(arrived) is torch.nn.Parameter and arrived.is_leaf and arrived.requires_grad
    assert arrived.grad is None


# Sharing.


def test_a_tensor_that_appears_twice_arrives_once():
    tensor = torch.ones(1000)
    first, (second,), holder = with_code([tensor, (tensor,), slice(tensor)])
    assert first is second is holder.stop


@small_and_large
def test_separate_tensors_do_not_share_a_storage(size):
    tensors = round_trip([torch.ones(size) for _ in range(2000 if size < 100 else 3)])
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)


@small_and_large
def test_overlapping_views_still_overlap(size):
    base = torch.zeros(size)
    whole, tail, as_ints, column = round_trip(
        [base, base[4:], base.view(torch.int32), base.view(-1, 4)[:, 1]]
    )
    whole[5] = 1
    assert (tail[1], as_ints[5], column[1]) == (1, 0x3F800000, 1)


@pytest.mark.parametrize("allow_code", [False, True])
def test_tied_weights_in_a_state_dict_stay_tied_and_travel_once(allow_code):
    model = torch.nn.Sequential(torch.nn.Embedding(500, 100), torch.nn.Linear(100, 500, bias=False))
    model[1].weight = model[0].weight
    encoded = encode(model.state_dict(), allow_code=allow_code)
    state = decode(encoded, allow_code=allow_code)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert torch.equal(state["1.weight"], model[0].weight)
    assert encoded.size < 1.1 * model[0].weight.nbytes


@pytest.mark.parametrize(
    "views",
    [
        lambda matrix: [matrix[7, :3]],
        lambda matrix: [matrix[:, 7]],
        lambda matrix: [matrix[0], matrix[-1]],
        lambda matrix: [matrix[:, 0], matrix[:, -1]],
        lambda matrix: [matrix[0], matrix[0, 5:], matrix[-1]],
        lambda matrix: [matrix[:, 0], matrix[:5, 0], matrix[:, 1]],
        lambda matrix: matrix.unbind(1)[:600],
        lambda matrix: matrix.split(2, dim=1)[:600],
    ],
    ids=["slice", "column", "rows", "columns", "rows that overlap", "columns that overlap", "many", "blocks"],
)
def test_small_views_do_not_drag_their_storage_along(views):
    matrix = torch.rand(100, 20_000)
    value = views(matrix)
    encoded = encode(value)
    assert_same(decode(encoded), value)
    # Views that overlap keep their strides, and so the room between their elements.
    spanning = len(value) == 3 and not value[0].is_contiguous()
    assert encoded.size < (1.01 if spanning else 0.2) * matrix.nbytes


def test_what_lies_between_the_elements_of_a_view_is_not_sent():
    matrix = torch.full((50, 50), 0x5E, dtype=torch.uint8)
    row, column, other_row = matrix[3].fill_(1), matrix[:, 3].fill_(1), matrix[9].fill_(1)
    sent = bytes_on_the_wire(encode([row, column, other_row]))
    assert b"\x5e\x5e" not in sent and bytes([DIRT] * 2) not in sent


def addresses(tensor):
    first = np.asarray(tensor.data_ptr())
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        first = np.add.outer(first, np.arange(length) * stride * tensor.element_size())
    return first.ravel()


@pytest.mark.parametrize("large", [8, 64 << 10])
@pytest.mark.parametrize("by_columns", [False, True])
def test_random_views_overlap_exactly_where_they_did(large, by_columns, monkeypatch):
    if by_columns:  # The way that hundreds of views take.
        monkeypatch.setattr("aiorpc.codec.overlap._MAX_COMPARED", 1)
    overlaps = 0
    for seed in range(300):
        random = Random(seed)
        bases = [samples.random_bits((4, 5, 6), dtype, seed) for dtype in (torch.int16, torch.float64)]
        views = [samples.random_view(random, random.choice(bases)[1:]) for _ in range(random.randint(2, 5))]
        arrived = round_trip(views, large=large)
        assert_same(arrived, views)
        for one, other in itertools.combinations(range(len(views)), 2):
            before, after = (
                np.equal.outer(addresses(each[one]), addresses(each[other])) for each in (views, arrived)
            )
            assert np.array_equal(before, after), seed
            overlaps += before.any()
    assert overlaps > 100


# Borrowing.


def test_a_borrowed_tensor_is_read_where_it_lies():
    tensor = torch.zeros(100_000)
    encoded = encode({"x": borrow(tensor)})
    tensor += 1
    assert_same(decode(encoded), {"x": tensor})


def test_a_borrowed_tensor_may_be_dropped():
    encoded = encode(borrow(torch.full((10_000_000,), 7, dtype=torch.uint8)))
    assert (decode(encoded) == 7).all()


def test_any_tensor_can_be_borrowed():
    for name in samples.TENSORS:
        tensor = samples.tensor_named(name)
        assert_same((name, round_trip(borrow(tensor), large=8)), (name, tensor))
        assert_same(with_code(slice(borrow(tensor))).stop, tensor)


def test_only_a_tensor_can_be_borrowed():
    with pytest.raises(TypeError, match="takes a tensor"):
        borrow(np.ones(3))


# Hooks.


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("wrap", [lambda tensor: slice(tensor), lambda tensor: tensor])
def test_a_hook_stays_home_and_draws_one_warning(register, wrap):
    tensor, fired = torch.ones(2, requires_grad=True), []
    getattr(tensor, register)(fired.append)
    with pytest.warns(UserWarning, match="unserializable_hook") as warned:
        for _ in range(3):
            arrived = with_code(wrap(tensor))
    assert len(warned) == 1
    getattr(arrived, "stop", arrived).sum().backward()
    assert not fired
    tensor.sum().backward()
    assert len(fired) == 1


@pytest.mark.filterwarnings("error")
def test_a_hook_that_is_marked_or_removed_draws_no_warning():
    tensor = torch.ones(2, requires_grad=True)
    tensor.register_hook(unserializable_hook(lambda grad: 2 * grad))
    tensor.register_hook(print).remove()
    arrived = round_trip(tensor)
    arrived.sum().backward()
    assert arrived.grad.tolist() == [1, 1]
