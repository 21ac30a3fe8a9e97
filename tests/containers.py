"""Every kind of container, each around one tensor."""

import collections
import collections.abc
import dataclasses
import types

import torch
from torch.utils import _pytree

Pair = collections.namedtuple("Pair", "rows label")


@dataclasses.dataclass(frozen=True)
class Frozen:
    rows: torch.Tensor


@dataclasses.dataclass
class Derived:
    def __post_init__(self):
        self.rows = None


def derived(rows):
    made = Derived()
    made.rows = rows
    return made


class Store(collections.abc.MutableMapping):
    def __init__(self, rows):
        self._items = {"rows": rows}

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Single(tuple):
    def __new__(cls, rows):
        return super().__new__(cls, [rows])

    def __getnewargs__(self):
        return tuple(self)


class Hiding:
    def __init__(self, rows):
        self.rows = rows


class Registered(Hiding):
    pass


class Careless(Hiding):
    """Its registration passes the rows off as a constant."""


_pytree.register_pytree_node(Registered, lambda it: ([it.rows], None), lambda items, _: Registered(*items))
_pytree.register_pytree_node(Careless, lambda it: ([], it.rows), lambda _, rows: Careless(rows))

CONTAINERS = {
    "named tuple": lambda rows: Pair(rows, None),
    "dataclass": Frozen,
    "user dict": lambda rows: collections.UserDict(rows=rows),
    "own mapping": Store,
    "read-only mapping": lambda rows: types.MappingProxyType({"rows": rows}),
    "pytree": Registered,
    "dataclass with a derived attribute": derived,
    "dict subclass": lambda rows: collections.defaultdict(list, rows=rows),
    "chain map": lambda rows: collections.ChainMap({"rows": rows}, {}),
    "deque": lambda rows: collections.deque([rows], maxlen=3),
    "tuple subclass": Single,
}


def rows_of(container):
    if isinstance(container, collections.abc.Sequence):
        return container[0]
    return container["rows"] if isinstance(container, collections.abc.Mapping) else container.rows
