"""Reads a `Payload`. Whatever the bytes are, the outcome is a value or a typed error."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from aiorpc.codec import numbers, pickling
from aiorpc.codec.memory import Buffer
from aiorpc.codec.structure import Parsed, parse
from aiorpc.codec.table_reader import TableReader
from aiorpc.codec.tree import item_of
from aiorpc.codec.types import Options
from aiorpc.errors import ALLOW_CODE, LimitExceeded, RpcError, SerializationError, Unauthorized
from aiorpc.lazy import torch
from aiorpc.utils import collector
from aiorpc.v1 import payload_pb2 as pb

_PLAIN = Options()
_MANY_OBJECTS_BYTES = 32 << 10


def decode_plain(payload: bytes) -> Any:
    return Decoder(payload, (), _PLAIN).value(())


class Decoder:
    """Reads the tensor table at once and the value later, so that autograd can step in between."""

    __slots__ = ("_size", "_structure", "kept", "linked", "table")

    def __init__(
        self, payload: bytes, buffers: Sequence[Buffer], options: Options, parsed: Parsed | None = None
    ) -> None:
        self.kept: Sequence[Any] = ()  # What the pickle may name by index.
        self.linked: Sequence[Any] = ()  # Those of them that stand for the sender's differentiable tensors.
        try:
            self._structure, packed = parsed or parse(payload, options.limits)
            if self._structure.pickle_row and not options.allow_code:
                raise Unauthorized(
                    f"the value needs pickle, and the receiver does not allow code ({ALLOW_CODE})"
                )
            if self._structure.tree.has_slow_numbers and not options.allow_code:
                raise LimitExceeded(f"the value's numbers are too long: {numbers.TOO_LONG}")
            self.table = TableReader(self._structure, packed, buffers, options)
            self._size = len(payload) + len(self.table.pickled)
        except RpcError:
            raise
        except Exception as error:
            raise _unreadable(error) from error

    def differentiable_rows(self, *, module_parameters: bool) -> list[int]:
        """The rows that required gradients at the sender."""
        rows = []
        for row, spec in self.table.marked.items():
            if spec.requires_grad and (module_parameters or spec.role != pb.ROLE_MODULE_PARAMETER):
                rows.append(row)
        return rows

    def module_parameters(self) -> list[torch.Tensor]:
        """The parameters of the value's modules that required gradients at the sender."""
        rows = self.differentiable_rows(module_parameters=True)
        return [self.table.tensors[row] for row in rows if self.is_module_parameter(row)]

    def is_module_parameter(self, row: int) -> bool:
        return row in self.table.marked and self.table.marked[row].role == pb.ROLE_MODULE_PARAMETER

    def value(self, refs: Sequence[Any], *, leaves: bool = False) -> Any:
        """Builds the value. With `leaves`, plain tensors that required gradients still do."""
        if self._size < _MANY_OBJECTS_BYTES:
            return self._value(refs, leaves)
        with collector.Pause():
            return self._value(refs, leaves)

    def _value(self, refs: Sequence[Any], leaves: bool) -> Any:
        table, objects = self.table, []
        try:
            if table.marked:
                self._apply_marks(leaves)
            if self._structure.pickle_row:
                objects = pickling.loads(
                    table.pickled, table, functools.partial(item_of, refs, "ref"), self.kept
                )
            return self._structure.tree.build(table, objects, refs)
        except RpcError:
            raise
        except Exception as error:
            raise _unreadable(error) from error

    def _apply_marks(self, leaves: bool) -> None:
        for row, spec in self.table.marked.items():
            tensor = self.table.tensors[row]
            if spec.requires_grad and (spec.role or leaves) and not tensor.requires_grad:
                tensor.requires_grad_()
            if spec.role:
                # Unlike the constructor, this keeps the tensor's place in the autograd graph.
                tensor.__class__ = torch.nn.Parameter


def _unreadable(error: Exception) -> SerializationError:
    reason = "it ends too early" if isinstance(error, StopIteration) else f"{type(error).__name__}: {error}"
    return SerializationError(f"cannot read the value: {reason:.2000}")
