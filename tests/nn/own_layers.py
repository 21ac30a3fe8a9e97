"""A user's own module, whose layers each get a factor in another way."""

import enum
import threading
import types

import torch
from torch import nn

from tests.nn import own_settings

FACTOR, TABLE, KERNEL = 1, None, None
UNSET = object()
options = types.SimpleNamespace(factor=1)
guarded = types.SimpleNamespace(factor=1, lock=threading.Lock(), log=[])


class Mode(enum.Enum):
    SUM = 1


def undocumented(function):
    return lambda *args: function(*args)


class Base(nn.Module):
    factor = 1


class Ways(Base):
    def __init__(self):
        super().__init__()
        self.settings, self.mode = own_settings, Mode.SUM

    def forward(self, way):
        return getattr(self, "by_" + way)()

    def by_global(self):
        return FACTOR

    @undocumented
    def by_decorator(self):
        return FACTOR

    def by_class(self):
        return self.factor

    def by_held_module(self):
        return self.settings.FACTOR

    def by_import(self):
        from tests.nn.own_settings import FACTOR

        return FACTOR

    def by_default(self, given=options):
        return given.factor

    def by_object_with_a_lock(self):
        with guarded.lock:
            guarded.log.append(guarded.factor)
        return guarded.factor

    def by_identity(self, mask=UNSET):
        return mask is UNSET and self.mode is Mode.SUM

    def by_table(self):
        return TABLE

    def by_kernel(self):
        global KERNEL
        KERNEL = KERNEL or torch.jit.CompilationUnit("def twice(x: int):\n    return 2 * x\n").twice
        return KERNEL(2)
