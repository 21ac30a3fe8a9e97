"""Importing this attaches autograd to the runtime's hooks."""

import torch

from aiorpc._torch import compiled
from aiorpc.autograd import anomalies, callee, caller, checkpoint, contexts, linked, passes, refs, roots
from aiorpc.autograd.planned import stages
from aiorpc.autograd.recording import live_graphs
from aiorpc.autograd.requests import BackwardHandler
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

hooks.on_call.append((caller.is_thread_new, caller.outrank_finishes))
hooks.on_call.append((passes.ambient_context.get, contexts.enter))
hooks.on_call.append((linked.delivered.__len__, lambda call: linked.refuse_delivered(call.encoded)))
hooks.on_call.append((torch.is_anomaly_enabled, anomalies.on_call))
hooks.on_scope.append(anomalies.on_scope)
hooks.on_history.append(caller.on_history)
hooks.on_recorded.append(caller.on_recorded)
hooks.on_share.append(refs.on_share)
checkpoint.attach()
hooks.on_request.append(callee.on_request)
hooks.on_notice.append(lambda cancel: passes.stop(cancel.pass_id))
hooks.operations[pb.OPERATION_BACKWARD] = lambda connection, envelope, fields: stages.HANDLERS.get(
    fields.backward.stage, BackwardHandler
)(connection, envelope, fields)
hooks.counters["graphs"] = live_graphs.__len__
