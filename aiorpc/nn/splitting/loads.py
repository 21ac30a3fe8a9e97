"""What goes to one worker and device, and how it gets there."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from aiorpc import _torch
from aiorpc.concurrency.future import Future, ignore_failure
from aiorpc.errors import SerializationError
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting import placed, unread
from aiorpc.nn.splitting.contents import STAYS_AT_HOME
from aiorpc.nn.splitting.exchange import ARGUMENTS, MODULES, Writer
from aiorpc.nn.splitting.host import Host, class_to_send
from aiorpc.nn.splitting.paths import paths
from aiorpc.nn.splitting.snapshots import Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.nn.splitting.unread import Unread
from aiorpc.rref import RRef

_MIRRORED_BYTES = 1 << 20
_BATCH_BYTES = 8 << 20  # So that no process needs room for much more than its part.
_BATCH_TENSORS = 512


@dataclasses.dataclass
class Load:
    modules: dict[nn.Module, str] = dataclasses.field(default_factory=dict)  # With their paths.
    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    carried: list[nn.Module] = dataclasses.field(default_factory=list)  # In attributes, and not placed.
    part_id: bytes = dataclasses.field(default_factory=lambda: os.urandom(8))
    host: RRef[Host] = dataclasses.field(init=False)

    def find_held(
        self, tree: set[nn.Module], is_registered: Callable[[torch.Tensor], bool]
    ) -> list[torch.Tensor]:
        """Notes the `carried` modules, and returns the tensors that have to move."""
        snapshot = Snapshot(list(self.modules), lambda each: isinstance(each, torch.Tensor) or each in tree)
        held = snapshot.objects_under(self.modules)
        self.carried = [each for each in held if isinstance(each, nn.Module) and each not in tree]
        return [
            each
            for each in held
            if isinstance(each, torch.Tensor) and (is_registered(each) or _has_to_move(each))
        ]

    def send_tensors(
        self,
        tensors: Sequence[torch.Tensor],
        values: Mapping[torch.Tensor, torch.Tensor],
        ties: Mapping[Any, bool],
    ) -> Iterator[tuple[Future[None], int]]:
        """Yields each batch's call and bytes. `ties` says of a tied tensor whether this is its first copy."""
        host = self.host.with_options(grad=False)
        sources = [values.get(each, each).detach() for each in tensors]
        files = {
            entry.file for each in sources if type(each) is Unread for entry in unread.entries_of(each.recipe)
        }
        can_read = bool(files) and host.call(_has_files, list(files)).wait()
        batch: list[Any] = []
        size, reader = 0, unread.Reader()
        for at, (tensor, source) in enumerate(zip(tensors, sources, strict=True)):
            given: Any = source
            if type(source) is Unread:
                given = source.recipe if can_read else reader.view(source.recipe)
            kind = tensor.requires_grad, isinstance(tensor, nn.Parameter)
            attributes = {
                name: value for name, value in vars(tensor).items() if name not in ("noted", "_is_param")
            }
            batch.append(
                (given, tensor.grad if ties.get(tensor, True) else None, *kind, attributes, tensor in ties)
            )
            size += source.numel() * source.element_size()
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_TENSORS or at == len(tensors) - 1:
                call = host.call(Host.take_tensors, batch)
                ignore_failure(call)
                sent, batch, size, reader, given = size, [], 0, unread.Reader(), None
                yield call, sent

    def skeleton(self, tree: set[nn.Module]) -> tuple[list[type[nn.Module]], list[str], Packet]:
        """The modules' classes, paths and attributes, in which modules and tensors are only named."""

        def pack(value: Any) -> Packet:
            known = {
                MODULES: Snapshot.of_roots(list(self.modules)),
                ARGUMENTS: Snapshot.of_roots(self.tensors),
            }
            return Writer(self.part_id, known, leaves_out=tree.__contains__).pack(value)

        states = [
            {name: value for name, value in placed.state_of(module).items() if name not in STAYS_AT_HOME}
            for module in self.modules
        ]
        try:
            return (
                list(map(class_to_send, self.modules)),
                [paths.get(each, "") for each in self.modules],
                pack(states),
            )
        except SerializationError:
            for path, state in zip(self.modules.values(), states, strict=True):
                for name, value in state.items():
                    try:
                        pack(value)
                    except SerializationError as error:
                        raise SerializationError(f"{path}.{name}: {error}".removeprefix(".")) from None
            raise


def _has_files(_host: Host, files: list[unread.File]) -> bool:
    return all(each.is_here() for each in files)


def _has_to_move(attribute: torch.Tensor) -> bool:
    """A small constant is kept on both sides, since code outside the model may use it too."""
    is_large = attribute.numel() * attribute.element_size() > _MIRRORED_BYTES
    return attribute.is_leaf and (attribute.requires_grad or attribute.is_meta or is_large)


def why_not_placed(tensor: torch.Tensor) -> str | None:
    if isinstance(tensor, StandIn):
        return "is on a worker already; place all modules that share it in one split()"
    if nn.parameter.is_lazy(tensor):
        return "has no shape yet; run the model once before it is split"
    if _torch.tensor_hooks(tensor):
        return "has a gradient hook, which would not run on a worker"
    return None
