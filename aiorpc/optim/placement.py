"""Finds out where each parameter lives, and builds a shard in each such place."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, finished, ignore_failure
from aiorpc.concurrency.gathering import gather
from aiorpc.lowlevel import is_cut_off, loop_of_ref, when_created
from aiorpc.nn.origins import shared_parameters
from aiorpc.nn.pipeline import Pipeline
from aiorpc.nn.remote_module import RemoteModule, module_of
from aiorpc.nn.splitting import place_in
from aiorpc.nn.splitting.exchange import Location
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.optim import coupling
from aiorpc.optim.clients import LocalShardClient, ShardClient
from aiorpc.optim.settings import Settings, settings_of
from aiorpc.optim.shard import Key, build_shard, list_parameters
from aiorpc.rref import RRef


class Source(NamedTuple):
    """One module or parameter, as the user gave it."""

    value: RRef[Any] | torch.Tensor | torch.nn.Module
    module: RRef[Any] | None = None  # Under whose lock it is updated.
    row: int | None = None  # Of a split model's parameter, in `module`.


class Group(NamedTuple):
    settings: Settings
    items: list[list[Source]]  # For each, its replicas.
    names: list[str | None]
    tied: list[list[Source]]  # The copies of a split model's tied parameters.


class Copy(NamedTuple):
    key: Key
    source: Source


@dataclasses.dataclass(eq=False, repr=False)
class Slot:
    """One of the optimizer's parameters."""

    shape: tuple[int, ...]
    copies: list[Copy]  # One for each replica.
    name: str | None = None

    def __repr__(self) -> str:
        value = self.copies[0].source.value
        return (
            f"<parameter {list(self.shape)} on {value.owner if isinstance(value, RRef) else 'this process'}>"
        )

    @property
    def key(self) -> Key:
        return self.copies[0].key


class Placeholder(torch.Tensor):
    """Stands for a parameter in `param_groups`. As a tensor, it can tell torch's tools what to use."""

    slot: Slot

    @staticmethod
    def of(slot: Slot) -> Placeholder:
        placeholder = torch.empty(slot.shape, device="meta").as_subclass(Placeholder)
        placeholder.slot = slot
        return placeholder

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.slot)

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return self is other

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: Any) -> Placeholder:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ABOUT_SHAPE:
            return super().__torch_function__(func, types, args, kwargs)
        raise TypeError(
            "a DistributedOptimizer's param_groups hold only placeholders, without values or gradients. Clip "
            "with optimizer.clip_grad_norm_(), and scale the loss with aiorpc.optim.GradScaler."
        )


_ABOUT_SHAPE = (torch.Tensor.shape.__get__, torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel)  # type: ignore[attr-defined]


class Part(NamedTuple):
    """A shard, as its optimizer knows it."""

    shard: ShardClient
    groups: range  # Of the optimizer's `param_groups`.
    slots: list[Slot]  # In the shard's order.
    is_replica: bool  # Of another part, which speaks for it.
    near: Source  # One of its parameters.


class Tie(NamedTuple):
    leader: ShardClient
    leader_key: Key
    follower: ShardClient
    follower_key: Key


class Placement(NamedTuple):
    defaults: Settings
    param_groups: list[dict[str, Any]]
    parts: list[Part]
    ties: list[Tie]
    given: tuple[Sequence[Group], Sequence[Sequence[Source]]]  # To place it again.


def parse_groups(params: Any) -> list[Group]:
    entries = _listed(params)
    if not entries:
        raise ValueError("the optimizer got an empty parameter list")
    if not any(isinstance(entry, dict) for entry in entries):
        entries = [{"params": entries}]
    groups = []
    for entry in entries:
        if not isinstance(entry, dict) or "params" not in entry:
            raise TypeError(f"a parameter group is a dict with 'params', not {entry!r:.80}")
        group = Group(settings_of(entry), [], [], [])
        for item in _listed(entry["params"]):
            name, item = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
            for each in _pieces_of(item):
                group.items.append([_source(replica) for replica in getattr(each, "replicas", [each])])
                group.names.append(name)
                if isinstance(each, StandIn) and each.copies:
                    group.tied.append([group.items[-1][0], *map(_source_at, each.copies[1:])])
        groups.append(group)
    return groups


def parse_ties(tied: Iterable[Any]) -> list[list[Source]]:
    ties = []
    for pair in tied:
        if not isinstance(pair, tuple | list) or len(pair) < 2:
            raise TypeError(f"tied is a list of pairs of parameters, and {pair!r:.80} is not a pair")
        ties.append([_source(member) for member in pair])
    return ties


def _listed(params: Any) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError("parameters need an order, for the sake of state_dict(); pass a list, not a set")
    is_one = isinstance(params, torch.Tensor | torch.nn.Module | dict) or not isinstance(params, Iterable)
    return [params] if is_one or isinstance(params, Future) else list(params)


def _pieces_of(item: Any) -> Iterable[Any]:
    if isinstance(
        model := getattr(item, "model", None) if isinstance(item, Pipeline) else item, torch.nn.Module
    ):
        place_in(model)
    if isinstance(item, Pipeline):
        return item.stages if item.model is None else item.model.parameters()
    is_split = isinstance(item, torch.nn.Module) and StandIn in map(type, item.parameters())
    return item.parameters() if is_split else [item]


def _source_at(location: Location) -> Source:
    return _source_in(location.store, location.row)


def _source_in(store: RRef[Any], row: int) -> Source:
    return Source(store.with_options(grad=False).remote(operator.getitem, row), store, row)


def renewed(groups: Sequence[Group]) -> list[Group]:
    """The same groups, after a split model's part has been rebuilt."""

    def renew(sources: list[Source]) -> list[Source]:
        return [
            _source_in(each.module, each.row)
            if each.module is not None and each.row is not None and is_cut_off(each.value)  # type: ignore[arg-type]
            else each
            for each in sources
        ]

    return [
        each._replace(items=list(map(renew, each.items)), tied=list(map(renew, each.tied))) for each in groups
    ]


def _source(item: Any) -> Source:
    if isinstance(item, StandIn):
        return _source_at(item.location)
    if isinstance(item, RemoteModule):
        return Source(item.ref, item.ref)
    if isinstance(item, RRef):
        return Source(item, module_of(item))
    if isinstance(item, torch.Tensor | torch.nn.Module):
        return Source(item)
    hint = "; await it first" if isinstance(item, Future) else ""
    raise TypeError(
        f"an optimizer takes remote modules, RRefs and parameters, not {type(item).__name__}{hint}"
    )


def on_loop_of(groups: Sequence[Group]) -> Future[None]:
    """A finished future, whose continuations run on the loop of the parameters' connections."""
    values = [source.value for group in groups for replicas in group.items for source in replicas]
    refs = [value for value in values if isinstance(value, RRef) and not value.is_owner()]
    return finished(None, loop_of_ref(refs[0]) if refs else loops.background())


async def place(
    optimizer_class: type[torch.optim.Optimizer],
    defaults: Settings,
    groups: Sequence[Group],
    tied: Sequence[Sequence[Source]] = (),
    earlier: int = 0,
    taken: Iterable[Key] = (),
) -> Placement:
    """The optimizer has `earlier` groups already, whose parameters are `taken`."""
    given, tied = (groups, tied), [*tied, *(copies for group in groups for copies in group.tied)]
    shared = await _shared_among([item[0] for group in groups for item in group.items if len(item) == 1])
    slots, followers, leader_of, named = await _find_slots(groups, tied, shared, set(taken))
    if not any(slots):
        raise ValueError("the optimizer got an empty parameter list")
    plans: dict[Hashable, _Plan] = {}

    def plan_for(copy: Copy, replica: int) -> _Plan:
        source = copy.source
        where = (copy.key[0], isinstance(source.value, RRef), id(source.module), replica)
        return plans.setdefault(where, _Plan(source, replica > 0, [[] for _ in groups], [], []))

    for index, of_group in enumerate(slots):
        for slot in of_group:
            for replica, copy in enumerate(slot.copies):
                plan = plan_for(copy, replica)
                plan.keys[index].append(copy.key)
                plan.slots.append(slot)
    for follower in followers:
        plan_for(follower.copies[0], 0).followers.append(follower.key)
    built = [plan.build(optimizer_class, defaults, groups) for plan in plans.values()]
    shards = dict(zip(plans, await gather(built), strict=True))
    filled_defaults, filled = (await gather([shard.call("read_settings") for shard in shards.values()]))[0]

    span = range(earlier, earlier + len(groups))
    parts = [
        Part(shards[where], span, plan.slots, plan.is_replica, plan.near) for where, plan in plans.items()
    ]
    shard_of = {key: shards[where] for where, plan in plans.items() for key in plan.all_keys()}
    ties = [
        Tie(shard_of[leader_of[each.key]], leader_of[each.key], shard_of[each.key], each.key)
        for each in followers
    ]
    await gather([check for tie in ties for check in _checks_of(tie, tie.follower_key in named)])
    param_groups = [_param_group(*each) for each in zip(filled, slots, strict=True)]
    return Placement(filled_defaults, param_groups, parts, ties, given)


async def _shared_among(sources: Sequence[Source]) -> list[list[Source]]:
    modules = [each.module for each in sources if each.module is not None]
    local = [each.value for each in sources if not isinstance(each.value, RRef)]
    return [
        [
            _source(RemoteModule(each[0]).parameter(each[1]) if type(each) is tuple else each)
            for each in copies
        ]
        for copies in await shared_parameters(modules, local)
    ]


def _checks_of(tie: Tie, is_named: bool) -> list[Future[None]]:
    checks = [shard.call("refuse_hooks", key) for shard, key in (tie[:2], tie[2:])]
    if not is_named:  # The follower's value is about to be overwritten.
        value = tie.leader.keep("read_parameter", tie.leader_key)
        checks.append(tie.follower.call("refuse_unless_equal", tie.follower_key, value))
    return checks


async def refuse_if_coupled(
    optimizer_class: Any, defaults: Settings, groups: list[dict[str, Any]], all_parts: list[Part]
) -> None:
    parts = [part for part in all_parts if part.slots and not part.is_replica]
    if len(parts) < 2 or coupling.is_torchs_own(optimizer_class):
        return
    group_of = {each.slot: index for index, group in enumerate(groups) for each in group["params"]}
    layout = [
        {at: [slot.shape for slot in part.slots if group_of[slot] == at][:2] for at in part.groups}
        for part in parts
    ]
    setup = coupling.Setup(optimizer_class, defaults, list(map(settings_of, groups)), layout)
    # On a worker if there is one, so that it draws none of this process's random numbers.
    shard = min((part.shard for part in parts), key=lambda shard: isinstance(shard, LocalShardClient))
    await shard.call("refuse_if_coupled", setup)
    await gather([part.shard.call("watch_switches", setup, part.groups.start) for part in all_parts])


def _param_group(settings: Settings, slots: list[Slot]) -> dict[str, Any]:
    names = [slot.name for slot in slots if slot.name is not None]
    if names and len(names) != len(slots):
        raise ValueError("either all parameters of a group have names, or none has")
    return {
        "params": list(map(Placeholder.of, slots)),
        **({"param_names": names} if names else {}),
        **settings,
    }


class _Plan(NamedTuple):
    near: Source
    is_replica: bool
    keys: list[list[Key]]  # For each group.
    slots: list[Slot]
    followers: list[Key]

    def all_keys(self) -> list[Key]:
        return [*(key for keys in self.keys for key in keys), *self.followers]

    def build(self, optimizer_class: Any, defaults: Settings, groups: Sequence[Group]) -> Future[ShardClient]:
        members = [(group.settings, keys) for group, keys in zip(groups, self.keys, strict=True)]
        args = (optimizer_class, defaults, members, self.followers)
        value, module, _ = self.near
        if not isinstance(value, RRef):
            return finished(LocalShardClient(build_shard(None, False, *args)))
        built = (module or value).with_options(grad=False).remote(build_shard, module is not None, *args)
        client = when_created(built).then(lambda done: (done.value(), ShardClient(built, module))[1])
        ignore_failure(client)  # A local shard may raise first, for the same reason.
        return client


async def _find_slots(
    groups: Sequence[Group],
    tied: Sequence[Sequence[Source]],
    shared: Sequence[Sequence[Source]],
    taken: set[Key],
) -> tuple[list[list[Slot]], list[Slot], dict[Key, Key], set[Key]]:
    """Returns each group's slots, those that follow a tied one, their leaders, and the keys in `tied`.

    As in one module, a shared or tied parameter counts where it comes first. `shared` are tied too, if
    any of them is in a group.
    """
    items = [item for group in groups for item in group.items]
    found = iter(await _describe([*items, *([member] for members in (*tied, *shared) for member in members)]))
    slots_of_groups = [[(name, next(found)) for name in group.names] for group in groups]
    given, implied = ([[next(found) for _ in members] for members in each] for each in (tied, shared))
    listed = {slot.key for named in slots_of_groups for _, of_item in named for slot in of_item}
    same_as = _tie_sets(given + [each for each in implied if any(one.key in listed for (one,) in each)])

    group_of: dict[Key, int] = {}
    leader_of: dict[Key, Key] = {}
    slots: list[list[Slot]] = [[] for _ in groups]
    followers: dict[Key, Slot] = {}
    for index, named in enumerate(slots_of_groups):
        for name, of_item in named:
            for slot in of_item:
                if slot.key in same_as and len(slot.copies) > 1:
                    raise ValueError("a replicated parameter cannot be tied; tie it inside the module")
                if slot.key in followers:
                    followers[slot.key] = slot  # This one knows its module.
                elif slot.key in taken or group_of.get(slot.key, index) != index:
                    raise ValueError("some parameters appear in more than one parameter group")
                elif slot.key not in group_of:
                    slot.name, group_of[slot.key] = name, index
                    slots[index].append(slot)
                    for key, other in same_as.get(slot.key, {}).items():
                        if key != slot.key:
                            followers[key], leader_of[key] = other, slot.key
    if not same_as.keys() <= group_of.keys() | followers.keys():
        raise ValueError("neither parameter of a tied pair is among the optimizer's parameters")
    return slots, list(followers.values()), leader_of, set(_tie_sets(given))


def _tie_sets(tied: list[list[list[Slot]]]) -> dict[Key, dict[Key, Slot]]:
    """For each tied parameter, all those that are to be one with it. Pairs may share members."""
    same_as: dict[Key, dict[Key, Slot]] = {}
    for members in tied:
        if any(len(member) != 1 for member in members):
            raise TypeError("tied takes parameters, not modules; use module.parameter(name)")
        slots = [member[0] for member in members]
        if len({slot.shape for slot in slots}) > 1:
            raise ValueError(f"tied parameters differ in shape: {[list(slot.shape) for slot in slots]}")
        merged = {slot.key: slot for slot in slots}
        for slot in slots:
            merged.update(same_as.get(slot.key, {}))
        same_as.update(dict.fromkeys(merged, merged))
    return same_as


async def _describe(items: Sequence[Sequence[Source]]) -> list[list[Slot]]:
    """The parameters of each item."""
    sources = [source for replicas in items for source in replicas]
    local = {id(each): list_parameters(each.value) for each in sources if not isinstance(each.value, RRef)}
    asked = [
        each.value.with_options(grad=False).call(list_parameters)
        if isinstance(each.value, RRef)
        else finished(local[id(each)])
        for each in sources
    ]
    listings = iter(await gather(asked))
    described = []
    for replicas in items:
        listed = [next(listings) for _ in replicas]
        if len({tuple(shape for _, shape in listing) for listing in listed}) != 1:
            raise ValueError("the replicas differ in their parameters")
        described.append(
            [
                Slot(row[0][1], [Copy(key, source) for (key, _), source in zip(row, replicas, strict=True)])
                for row in zip(*listed, strict=True)
            ]
        )
    return described
