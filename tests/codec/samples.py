"""Values of every kind that travels without pickle, and random ones."""

import copy
import math
import warnings

import numpy as np
import torch

QUANTIZED_DTYPES = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
DENSE_DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype)} - set(QUANTIZED_DTYPES), key=str
)

PLAIN = [
    *(None, True, False),
    *(0, -1, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1, 2**71, -(7**100)),
    *(1.5, -0.0, math.inf, math.nan, 5e-324, complex(1, -math.inf)),
    *("", "naïve 😀", "\0", "\ud800", b"", b"\xff\0", bytes(range(256)) * 16),
    *([], (), {}, set(), frozenset(), [1, (2.0, {"three": {4}})], frozenset({(1, 2), "a"})),
    {None: 1, True: 2, 3: 3, 4.5: 4, 1j: 5, "s": 6, b"b": 7, (1, (2,)): 8, frozenset({1}): 9},
    *(torch.bfloat16, torch.qint8, torch.Size([]), torch.Size([2, 0, 3])),
    *(torch.device("cpu"), torch.device("cuda:3"), torch.device("meta")),
]

ARRAYS = [
    *(np.arange(6).reshape(2, 3).astype(code) for code in ["?", "i1", "<u8", ">i4", "f2", "f8", "c8", "g"]),
    *(np.array(3.5), np.empty((0, 3)), np.arange(12).reshape(3, 4).T, np.arange(9)[::-2]),
    *(np.broadcast_to(np.arange(3), (2, 3)), np.frombuffer(b"read-only", np.uint8)),
    *(np.array(["a", "bcé"]), np.array([b"a", b"bc"])),
    *(np.array(["2020-01-01", "NaT"], "M8[D]"), np.array([1, 2], "m8[ms]")),
    np.array([(1, (2.0, 3.0))], [("id", "<i2"), ("position", ">f4", (2,))]),
    np.zeros(2, np.dtype([("a", "u1"), ("b", [("c", "f8")])], align=True)),
    *(np.float64(1.5), np.float32("nan"), np.int8(-3), np.bool_(True), np.complex64(1j)),
    *(np.str_("text"), np.str_(""), np.bytes_(b"bytes"), np.datetime64("2020-01-01T12")),
]


def random_bits(shape, dtype, seed=0):
    """Any bit pattern at all, so NaNs with payloads too."""
    data = np.random.default_rng(seed).integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    tensor = torch.empty(shape, dtype=dtype)
    if data.size:
        tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data % 2 if dtype is torch.bool else data))
    return tensor


def _matrix(dtype=torch.float32):
    return torch.arange(24).reshape(4, 6).to(dtype)


def _complex():
    return torch.complex(_matrix(), _matrix() + 1)


def _images(*shape):
    return torch.arange(float(math.prod(shape))).reshape(shape)


def _inference():
    with torch.inference_mode():
        return _matrix()


DENSE = {
    "scalar": lambda: torch.tensor(2.5),
    "empty": lambda: torch.empty(0),
    "empty with a shape": lambda: torch.empty(3, 0, 2).permute(2, 0, 1),
    "empty slice": lambda: _matrix()[2:2, 1:],
    "transposed": lambda: _matrix().t(),
    "row": lambda: _matrix()[2],
    "column": lambda: _matrix()[:, 2],
    "element": lambda: _matrix()[2, 3],
    "stepped": lambda: _matrix()[::2, 1::2],
    "diagonal": lambda: _matrix().diagonal(),
    "expanded": lambda: torch.arange(3.0).expand(4, 3),
    "expanded column": lambda: _matrix()[:, 1:2].expand(4, 5),
    "overlapping windows": lambda: torch.arange(9.0).unfold(0, 4, 2),
    "overlapping windows with gaps": lambda: torch.arange(20.0)[::2].unfold(0, 4, 2),
    "channels last": lambda: _images(2, 3, 2, 2).to(memory_format=torch.channels_last),
    "channels last 3d": lambda: _images(2, 3, 2, 2, 2).to(memory_format=torch.channels_last_3d),
    "64 dimensions": lambda: torch.ones([1] * 63 + [2]),
    "conjugated": lambda: _complex().conj(),
    "conjugated and expanded": lambda: _complex()[0].expand(3, 6).conj(),
    "negated": lambda: _complex().conj().imag,
    "real part": lambda: _complex().real,
    "lazy zeros": lambda: torch._efficientzerotensor(3),
    "misaligned": lambda: torch.frombuffer(bytearray(range(17)), dtype=torch.int32, offset=1),
    "inference": _inference,
    "parameter": lambda: torch.nn.Parameter(_matrix()),
    "frozen parameter": lambda: torch.nn.Parameter(_matrix(torch.int8), requires_grad=False),
}


def _holey():
    return _matrix() * (_matrix() % 5 < 2)


def _per_channel(dtype, zero_points):
    return torch.quantize_per_channel(_matrix(), torch.linspace(0.1, 0.4, 4), zero_points, 0, dtype)


def _csr(columns, dtype):
    rows, columns = torch.tensor([0, 2, 3], dtype=dtype), torch.tensor(columns, dtype=dtype)
    return torch.sparse_csr_tensor(rows, columns, torch.arange(1.0, 4), (2, 3), check_invariants=False)


OTHER_FORMS = {
    "coo": lambda: _holey().to_sparse(),
    "coo uncoalesced": lambda: torch.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3], (4,), check_invariants=True),
    "coo hybrid": lambda: _holey().to_sparse(1),
    "coo empty": lambda: torch.zeros(2, 3).to_sparse(),
    "coo scalar": lambda: torch.tensor(3.0).to_sparse(),
    "coo transposed": lambda: _holey().to_sparse().t(),
    "coo complex": lambda: _complex().to_sparse(),
    "csr": lambda: _holey().to_sparse_csr(),
    "csc": lambda: _holey().to_sparse_csc(),
    "bsr": lambda: _holey().to_sparse_bsr((2, 3)),
    "bsc": lambda: _holey().to_sparse_bsc((2, 2)),
    "bsr transposed": lambda: _holey().to_sparse_bsr((2, 3)).t(),
    "csr empty": lambda: torch.zeros(2, 3).to_sparse_csr(),
    "csr batched": lambda: torch.stack([_holey(), _holey().flip(0)]).to_sparse_csr(),
    "csr hybrid": lambda: _images(2, 3, 2).to_sparse_csr(dense_dim=1),
    "csr int32": lambda: _csr([0, 2, 1], torch.int32),
    "csr unsorted": lambda: _csr([2, 0, 1], torch.int64),
    "csr unsorted int32": lambda: _csr([2, 0, 1], torch.int32),
    **{
        str(dtype): lambda dtype=dtype: torch.quantize_per_tensor(_matrix(), 0.5, 1, dtype)
        for dtype in QUANTIZED_DTYPES
    },
    "quantized odd rows": lambda: torch.quantize_per_tensor(_images(3, 5), 1.0, 0, torch.quint4x2),
    "quantized view": lambda: torch.quantize_per_tensor(_matrix(), 0.5, 1, torch.qint8).t()[1:],
    "quantized scalar": lambda: torch.quantize_per_tensor(torch.tensor(2.0), 0.5, 1, torch.qint32),
    "quantized empty": lambda: torch.quantize_per_tensor(torch.empty(0, 2), 0.5, 1, torch.qint32),
    "per channel": lambda: _per_channel(torch.qint8, torch.arange(4)),
    "per channel, float zero points": lambda: _per_channel(torch.quint8, torch.arange(4.0)),
    "per channel, four bits": lambda: _per_channel(torch.quint4x2, torch.arange(4.0)),
    "meta": lambda: torch.empty(2**20, 2**20, device="meta").t(),
    "meta parameter": lambda: torch.nn.Parameter(torch.empty(3, device="meta")),
    "nested": lambda: torch.nested.nested_tensor([_matrix(), _matrix()[:2, :3]]),
    "nested empty": lambda: torch.nested.nested_tensor([]),
}
if torch.backends.mkldnn.is_available():
    OTHER_FORMS["mkldnn"] = lambda: _matrix().to_mkldnn()

TENSORS = DENSE | OTHER_FORMS


def tensor_named(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That a layout is in beta or deprecated.
        return TENSORS[name]()


def random_view(random, tensor):
    for _ in range(random.randrange(4)):
        if not tensor.dim():
            break
        dim = random.randrange(tensor.dim())
        length = tensor.shape[dim]
        match random.randrange(5):
            case 0:
                tensor = tensor.transpose(0, dim)
            case 1:
                start = random.randint(0, length // 2)
                part = slice(start, random.randint(start, length + 2), random.randint(1, 3))
                tensor = tensor[(slice(None),) * dim + (part,)]
            case 2 if length:
                tensor = tensor.select(dim, random.randrange(length))
            case 3:
                tensor = tensor.unsqueeze(dim).expand(*tensor.shape[:dim], 2, *tensor.shape[dim:])
            case 4 if length:
                tensor = tensor.unfold(dim, random.randint(1, length), random.randint(1, 2))
    return tensor


def random_tensor(random):
    shape = [random.choice([0, 1, 2, 3, 4, 5, 7]) for _ in range(random.randrange(4))]
    return random_view(random, random_bits(shape, random.choice(DENSE_DTYPES), random.getrandbits(32)))


def random_value(random, depth=3):
    match random.randrange(8 if depth else 5):
        case 0:
            return random.choice(PLAIN)
        case 1:
            return random.choice(ARRAYS)
        case 2:
            return tensor_named(random.choice(list(TENSORS)))
        case 3 | 4:
            return random_tensor(random)
        case kind:
            items = [random_value(random, depth - 1) for _ in range(random.randrange(5))]
            keys = random.sample(["a", "b", 1, -2.5, (1, "c"), None, b"d"], len(items))
            return {5: items, 6: tuple(items), 7: dict(zip(keys, items, strict=True))}[kind]


def long_values(count=30):
    """Containers that travel in columns, and their near misses."""
    numbers = range(count)
    yield from ([each] * count for each in PLAIN)
    yield from ([each.copy() for _ in numbers] for each in ARRAYS)
    yield from ([edge, -edge - 1, *numbers] for bits in (7, 15, 31, 63) for edge in (2**bits - 1, 2**bits))
    yield from (kind(numbers) for kind in (list, tuple, set, frozenset, dict.fromkeys))
    yield from (
        [kind(range(n % 4)) for n in numbers] for kind in (list, tuple, set, frozenset, dict.fromkeys)
    )
    yield ["", "\ud83d", "\ude00", "é😀", *map(str, numbers), ""]
    yield [bytes(n) for n in numbers]
    yield [(n, str(n), n / 3) for n in numbers]
    yield [{"id": n, "tags": ["a"] * n, "note": None if n % 2 else "even"} for n in range(2 * count)]
    yield [{"a": 1, "b": 2} if n % 2 else {"b": 1, "a": 2} for n in numbers]
    yield [{(1, 1.0, True)[n % 3]: n} for n in numbers]
    yield [{"a": n} for n in numbers] + [{}]
    yield [np.ones((n % 3, 2), "f4").T for n in numbers]
    yield [np.ones(2, "f4" if n else "i4") for n in numbers]
    yield {f"layer{n}": torch.ones(n) for n in numbers}
    yield [list(range(150)) for _ in numbers]


def random_long_value(random, depth=3):
    """Items that are mostly alike."""

    def maker(depth):
        kind = random.choice([list, tuple, dict, "record", "either", "leaf"] if depth else ["leaf"])
        if kind == "leaf":
            like = type(random.choice([*PLAIN, *ARRAYS]))
            pool = [each for each in (*PLAIN, *ARRAYS) if type(each) is like][: random.randint(1, 9)]
            return lambda: copy.deepcopy(random.choice(pool))
        first, second, most = maker(depth - 1), maker(depth - 1), random.choice([0, 2, 5])
        lengths = random.choice([[most], range(most + 1)])
        return {
            "record": lambda: {"first": first(), "second": second()},
            "either": lambda: random.choice([first, second])(),
            dict: lambda: {random.choice([n, str(n)]): first() for n in range(random.choice(lengths))},
        }.get(kind, lambda: kind(first() for _ in range(random.choice(lengths))))

    make = maker(depth)
    return [make() for _ in range(random.randint(20, 70))]
