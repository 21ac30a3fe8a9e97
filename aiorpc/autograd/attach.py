"""Importing this attaches autograd to the runtime's hooks."""

from aiorpc._torch import compiled
from aiorpc.autograd import (
    callee,
    caller,
    checkpoint,
    gradients,
    isolation,
    ledgers,
    nodes,
    passes,
    plan_steps,
    pushes,
    requests,
    roots,
)
from aiorpc.autograd.graph import live_graphs
from aiorpc.client import Client
from aiorpc.codec import Buffer
from aiorpc.concurrency.future import Future
from aiorpc.protocol.refs import RemoteRef
from aiorpc.rref import RRef
from aiorpc.runtime import hooks
from aiorpc.runtime.scope import Current, current
from aiorpc.runtime.stream import Stream
from aiorpc.v1 import exchange_pb2 as pb

compiled.keep_out_of(Client, Current, Future, RRef, Stream, current, roots.backward, roots.grad)
compiled.keep_out_of(RemoteRef.__del__, Buffer.__del__)  # Finalizers run inside compiled code.
passes.stop_listeners.append(requests.announce_stop)

hooks.on_call.append((nodes.is_thread_new, nodes.outrank_finishes))
hooks.on_call.append((gradients.ambient_context.get, caller.enter_context))
hooks.on_call.append((pushes.delivered.__len__, lambda call: pushes.refuse(call.encoded)))
hooks.on_history.append(caller.on_history)
hooks.on_recorded.append(caller.on_recorded)
hooks.on_share.append(caller.on_share)
checkpoint.attach()
hooks.on_request.append(callee.on_request)
isolation.attach()
hooks.on_notice.append(lambda cancel: ledgers.stop(cancel.pass_id))
hooks.operations[pb.OPERATION_BACKWARD] = plan_steps.handler_for
hooks.counters["graphs"] = live_graphs.__len__
