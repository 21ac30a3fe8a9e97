"""One model on several workers, which train it together through torch's `DistributedDataParallel`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from aiorpc import autograd, trees
from aiorpc.client import Client, call_options_of
from aiorpc.concurrency.future import Future, add_listener, has_failed, ignore_failure, run_on
from aiorpc.lowlevel import Ref, is_cut_off
from aiorpc.nn import batches
from aiorpc.nn.data_parallel import replica
from aiorpc.nn.data_parallel.lockstep import Lockstep, connection_loop, first_failure
from aiorpc.nn.data_parallel.replica import Recipe, Replica, State
from aiorpc.nn.nesting import RemoteModel
from aiorpc.nn.remote_module import RemoteModule, in_order, refuse_leaves, send_mode, send_state_dict
from aiorpc.order import operations
from aiorpc.rref import RRef, leaves_of_code
from aiorpc.utils.objects import everything_in

T = TypeVar("T")

Device = torch.device | str | int


# The models whose replicas may have different gradients, after `no_sync` or a pass that failed.
unreduced: weakref.WeakSet[DataParallel] = weakref.WeakSet()


class DataParallel(RemoteModel):
    """Replicas of one model, with equal weights and gradients. Make one with `create`.

    `replicas` has a `RemoteModule` for each. Every method starts at once and keeps its order.

    A replica without rows computes on a copy of the first, which counts for nothing, since all have to join
    the all-reduce. A hook on a replica's parameter sees its shard's gradient. Freezing a layer or a failure
    builds a new DDP wrapper, to which a communication hook moves; let that take its group from its state.
    """

    def __init__(self, replicas: list[RemoteModule], lockstep: Lockstep, recipe: Recipe) -> None:
        self.replicas = replicas
        self._lockstep = lockstep
        self._recipe = dataclasses.replace(recipe, factory=torch.nn.Module, args=(), kwargs={})
        self._dim = recipe.ddp_kwargs.get("dim", 0)
        self._reduces = True
        self._last_reduced_pass = b""
        self._unsynced: weakref.WeakSet[_Batch] = weakref.WeakSet()  # Whose backward may be yet to come.

    @classmethod
    def create(
        cls,
        clients: Sequence[Client],
        factory: Callable[..., torch.nn.Module],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        devices: Sequence[Device] | None = None,
        sync_batchnorm: bool = False,
        gradient_predivide_factor: float = 1.0,
        ddp_kwargs: Mapping[str, Any] | None = None,
    ) -> Future[DataParallel]:
        """Builds `factory(*args, **kwargs)` on each worker. All start with the weights of the first.

        `factory` may also be a module to be copied. `devices` has one for each client. A
        `gradient_predivide_factor` other than 1 divides gradients by it before the all-reduce, and by the
        rest of the number of replicas after. `ddp_kwargs` go to `DistributedDataParallel`.

        In fp16, too small a factor lets the sum overflow, and too large a one flushes small gradients to
        zero. The factor takes DDP's one communication hook.
        """
        clients = _checked_clients(clients)
        places = _checked_devices(devices, len(clients))
        if not callable(factory):
            raise TypeError(f"the factory has to be callable, not {type(factory).__name__}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args is a tuple or a list, not {type(args).__name__}")
        if isinstance(factory, torch.nn.Module) and (args or kwargs):
            raise TypeError("a module is copied as it is, so it takes no args or kwargs")
        refuse_leaves(args, kwargs)
        if not 0 < gradient_predivide_factor < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive, not {gradient_predivide_factor}")
        options = dict(ddp_kwargs or {})
        if taken := options.keys() & {"module", "process_group", "device_mesh"}:
            raise TypeError(f"ddp_kwargs cannot have {min(taken)!r}; DataParallel supplies it")
        recipe = Recipe(factory, args, dict(kwargs or {}), sync_batchnorm, gradient_predivide_factor, options)
        names, addresses = [each.name for each in clients], [each.address for each in clients]
        replicas = [
            client.with_options(grad=False).remote(Replica, recipe, rank, addresses, places[rank])
            for rank, client in enumerate(clients)
        ]
        built = [ref.call("introduce") for ref in replicas]

        async def assemble() -> DataParallel:
            await _meet(replicas, built, names)
            modules = [
                ref.with_options(grad=False)
                .remote("module")
                .with_options(timeout=call_options_of(client).timeout)
                for ref, client in zip(replicas, clients, strict=True)
            ]
            lockstep = Lockstep(names, replicas, modules)
            await lockstep.perform("ready", [()] * len(names), list)
            return cls([RemoteModule(ref) for ref in modules], lockstep, recipe)

        return run_on(connection_loop(built[0]), assemble)

    def __repr__(self) -> str:
        return f"<aiorpc.nn.DataParallel on {', '.join(self._lockstep.names)}>"

    def __reduce__(self) -> Any:
        raise TypeError("a DataParallel stays with its driver; send or save its state_dict() instead")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Splits the tensors among the replicas, runs forward, and joins the outputs."""
        parts = batches.split((args, kwargs), len(self.replicas), self._dim)
        real = len(parts)
        # Many models fail on an empty input, so a replica for which no row is left gets the first shard too.
        parts += parts[:1] * (len(self.replicas) - real)
        if not torch.is_grad_enabled():
            return self._lockstep.perform(
                "forward",
                [(part, None, rank >= real) for rank, part in enumerate(parts)],
                lambda results: batches.join([output for output, _, _ in results[:real]], self._dim),
                operations.READ,
            )
        _refuse_hidden_gradients(parts[0])
        leaves, tensors = leaves_of_code(self.replicas[0].ref), list(map(batches.tensors_of, parts))
        inputs = [each for own in tensors for each in (*own, *leaves) if each.requires_grad]
        # Two groups' collectives must not run at once, or they could wait for each other.
        batch, op = _Batch(self, real), autograd.RemoteOp(inputs, overlaps=False)
        arguments = [
            (part, [each.requires_grad for each in own], rank >= real, *leaves)
            for rank, (part, own) in enumerate(zip(parts, tensors, strict=True))
        ]

        def finish(results: list[Any]) -> Any:
            with torch.inference_mode(False):  # That turns gradients on, whatever the loop's mode is.
                return batches.join(batch.attach(op, results)[:real], self._dim)

        return self._lockstep.perform("forward", arguments, finish, operations.READ)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[list[T]]:
        """Calls `fn(ddp_module, rank, world_size, *args, **kwargs)` on every worker, with gradients on.

        Returning, saving or copying `ddp_module` gives the plain model.
        """
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError(f"run() takes a plain function, since collectives block; not {fn!r}")
        task = "reduce_and_run" if self in unreduced else "run"
        return self._lockstep.perform(task, [(fn, args, kwargs)] * len(self.replicas), list, operations.RUN)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of batches sent inside stay on each replica, until a later batch or a step."""
        before, self._reduces = self._reduces, False
        try:
            yield
        finally:
            self._reduces = before

    def state_dict(self) -> Future[dict[str, Any]]:
        """The plain model's, from the first replica."""
        return self.replicas[0].state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Future[Any]:
        return self._on_all(operations.LOAD, send_state_dict, state_dict, strict)

    def train(self, mode: bool = True) -> Future[Any]:
        return self._on_all(operations.SWITCH, send_mode, mode)

    def eval(self) -> Future[Any]:
        return self.train(False)

    def _on_all(self, kind: operations.Kind, send: Callable[..., Future[T]], *args: Any) -> Future[T]:
        def send_all() -> Future[T]:
            calls = [send(each, *args) for each in self.replicas]

            async def first() -> T:
                return (await _all(calls, self._lockstep.names))[0]

            return run_on(connection_loop(calls[0]), first)

        return in_order(kind, self.replicas, send_all)


async def _meet(replicas: list[RRef[Any]], introduced: list[Future[Any]], names: list[str]) -> None:
    meeting_points, layouts = zip(*await _all(introduced, names), strict=True)
    _check_alike(layouts, names)
    await _all([ref.call("meet_at", meeting_points[0]) for ref in replicas], names)


def group_state(model: DataParallel) -> tuple[bool, list[State]]:
    """What `regroup` needs besides the modules."""
    return model in unreduced, model._lockstep.perform("read_state", [()] * len(model.replicas), list).wait()


def keeping_no_sync(model: DataParallel) -> Callable[[], None]:
    """What puts the model inside or outside `no_sync`, as it is now."""
    return functools.partial(setattr, model, "_reduces", model._reduces)


def regroup(model: DataParallel, addresses: list[str], state: tuple[bool, list[State]]) -> None:
    """Makes a new group of the modules, some of which have been rebuilt. It spoils their values."""
    modules = [each.ref.with_options(grad=False) for each in model.replicas]
    formers = [None if is_cut_off(each) else each for each in model._lockstep.replicas]
    replicas = [
        module.remote(replica.around, former, model._recipe, rank, addresses, None)
        for rank, (module, former) in enumerate(zip(modules, formers, strict=True))
    ]
    names = [each.owner for each in modules]
    model._lockstep = lockstep = Lockstep(names, replicas, modules)
    introduced = [ref.call("introduce") for ref in replicas]
    run_on(lockstep.loop, lambda: _meet(replicas, introduced, names)).wait()
    lockstep.perform("take_state", [(each,) for each in state[1]], list).wait()
    model._unsynced.clear()
    (unreduced.add if state[0] else unreduced.discard)(model)


def reduce_gradients(extent: operations.Extent) -> None:
    """Before an optimizer reads the gradients there, has the replicas finish their all-reduce."""
    for model in list(unreduced):
        if not extent.values.isdisjoint(model._lockstep.extent.values):
            if not model._unsynced:
                unreduced.discard(model)
            reduced = model._lockstep.perform("reduce", [()] * len(model.replicas), list, operations.SCALE)
            add_listener(reduced, functools.partial(_note_if_failed, model))


def _note_if_failed(model: DataParallel, reduction: Future[Any]) -> None:
    if has_failed(reduction):
        unreduced.add(model)


class _Batch:
    """One scattered batch, as a single operation in the driver's graph.

    With one for each replica, the engine could skip some or start the backwards of two batches in different
    orders, and the collectives inside would not pair up.
    """

    def __init__(self, owner: DataParallel, real: int) -> None:
        self._owner, self._real, self._reduces = owner, real, owner._reduces
        if not self._reduces:
            unreduced.add(owner)  # Already, for a step that is started before the backward gets here.
            owner._unsynced.add(self)
        self._forwards: list[RRef[Any]] = []
        self._likes: list[list[torch.Tensor]] = []  # Of each replica's differentiable outputs.

    def attach(self, op: autograd.RemoteOp, results: list[Any]) -> list[Any]:
        """Returns the replicas' outputs, as results of `op`."""
        outputs, positions, self._forwards = map(list, zip(*results, strict=True))
        tensors = [batches.tensors_of(output) for output in outputs]
        self._likes = [
            [own[at].to("meta") for at in ats] for own, ats in zip(tensors, positions, strict=True)
        ]
        if places := [(rank, at) for rank, own in enumerate(positions) for at in own]:
            attached = op.attach([tensors[rank][at] for rank, at in places], self)
            for (rank, at), tensor in zip(places, attached, strict=True):
                tensors[rank][at] = tensor
        return [batches.with_tensors(output, own) for output, own in zip(outputs, tensors, strict=True)]

    def backward(self, pass_: autograd.Pass, grads: autograd.Grads) -> Future[autograd.Returned]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True cannot cross a DataParallel. Use it inside run().")
        if not self._forwards:
            raise RuntimeError(
                "Trying to backward through a DataParallel call a second time, but the workers have freed "
                "its graph. Pass retain_graph=True to the first backward."
            )
        owner = self._owner
        owner._lockstep.loop.refuse_to_block()  # Before anything is sent.
        # What a pass adds after its all-reduce, or puts in a context, no later all-reduce is sure to cover.
        reduces = self._reduces or bool(pass_.context) or owner._last_reduced_pass == pass_.id
        if reduces:
            owner._last_reduced_pass = pass_.id
        else:
            unreduced.add(owner)
        seeds = self._seeds(grads)
        arguments = [
            (ref, tuple(pass_), own, reduces) for ref, own in zip(self._forwards, seeds, strict=True)
        ]
        if not pass_.retain_graph and all(seed is not None for own in seeds for seed in own):
            self._forwards = []
            owner._unsynced.discard(self)
        future = owner._lockstep.perform("backward", arguments, _joined)
        add_listener(future, functools.partial(_note_if_failed, owner))
        return future

    def _seeds(self, grads: autograd.Grads) -> list[list[torch.Tensor | None]]:
        remaining = iter(grads)
        seeds = [[next(remaining) for _ in own] for own in self._likes]
        for rank in range(self._real, len(seeds)):
            # Padding goes the first shard's way, so as to meet it in every collective.
            pairs = zip(self._likes[rank], seeds[0], strict=True)
            seeds[rank] = [
                None if seed is None else torch.zeros_like(like, device="cpu") for like, seed in pairs
            ]
        return seeds


def _joined(results: list[Any]) -> autograd.Returned:
    grads, balances, holds = zip(*results, strict=True)
    balance = {ref: sum(each.get(ref, 0) for each in balances) for own in balances for ref in own}
    return autograd.Returned(list(itertools.chain(*grads)), balance, holds)


async def _all(calls: list[Future[T]], names: list[str]) -> list[T]:
    """Fails as soon as one call does. Empties `calls`."""
    for index in range(len(calls)):
        ignore_failure(calls[index])
    await asyncio.wait(cast(Any, calls), return_when="FIRST_EXCEPTION")
    failure = first_failure(calls, names)
    try:
        if failure is not None:
            raise failure
        return [call.value() for call in calls]
    finally:
        # The traceback holds this frame and its callers, and a cycle would keep the replicas in memory.
        del failure
        calls.clear()


def _refuse_hidden_gradients(batch: Any) -> None:
    """A step links only the tensors that it can see."""
    hiding = [leaf for leaf in trees.leaves(batch) if not isinstance(leaf, torch.Tensor)]
    for item in everything_in(hiding, (torch.Tensor, Ref), in_globals=True):
        if isinstance(item, Ref):
            raise TypeError("no gradient could flow to an RRef in a batch; pass the result of its to_here()")
        if isinstance(item, torch.Tensor) and item.requires_grad:
            raise TypeError("a tensor that requires gradients must be in a list, tuple, dict or dataclass")


def _check_alike(layouts: Sequence[list[str]], names: list[str]) -> None:
    """Collectives that do not match hang, or even end the process."""
    for layout, name in zip(layouts, names, strict=True):
        for expected, found in itertools.zip_longest(layouts[0], layout, fillvalue="nothing"):
            if found != expected:
                raise ValueError(f"the models differ: {name} has {found} where {names[0]} has {expected}")


def _checked_clients(clients: Sequence[Client]) -> list[Client]:
    if isinstance(clients, Client) or not all(isinstance(each, Client) for each in clients):
        raise TypeError("clients is a sequence of aiorpc clients, one for each replica")
    if not clients:
        raise ValueError("a DataParallel needs at least one client")
    return list(clients)


def _checked_devices(devices: Sequence[Device] | None, count: int) -> list[torch.device | None]:
    if devices is None:
        return [None] * count
    if isinstance(devices, Device) or len(devices) != count:
        raise ValueError(f"devices needs one device for each of the {count} clients, not {devices!r}")
    return [torch.device(each) for each in devices]
