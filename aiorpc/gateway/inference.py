"""The Open Inference Protocol (KServe v2): an exposed name is a model, and its parameters are the inputs."""

from __future__ import annotations

import contextlib
import importlib.metadata
import inspect
import itertools
import re
import typing
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from aiorpc.errors import NotFound, Rejected, SerializationError
from aiorpc.gateway import inference_tensors, values
from aiorpc.gateway.calls import Gateway
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.metadata import REQUEST_ID
from aiorpc.serving.signatures import callers_signature
from aiorpc.transport.grpc_setup import grpc
from aiorpc.v1 import inference_pb2 as pb

SERVICE = "inference.GRPCInferenceService"

_VERSION = "1"
_OUTPUT = "output"
# Triton's clients set these parameters for the server, in units of their own.
_RESERVED = re.compile(r"sequence_(id|start|end)|priority|timeout|headers|triton_.*")
_YES, _NO = (pb.InferenceVerdict(holds=holds).SerializeToString() for holds in (True, False))
_ANY_INPUTS = inspect.Signature([inspect.Parameter("inputs", inspect.Parameter.VAR_KEYWORD)])


def while_starting() -> Any:
    """The handler that says "live, but not ready" for a worker that is starting. It runs on threads."""
    answers = {"ServerLive": lambda *_: _YES, "ServerReady": lambda *_: _NO, "ModelReady": lambda *_: _NO}
    methods = {name: grpc.stream_unary_rpc_method_handler(answer) for name, answer in answers.items()}
    return grpc.method_handlers_generic_handler(SERVICE, methods)


class Inference:
    def __init__(self, worker: Endpoint, gateway: Gateway) -> None:
        self._worker, self._gateway = worker, gateway
        self._signatures: dict[str, inspect.Signature] = {}
        self._outputs: dict[str, dict[str, Any]] = {}

    def handler(self) -> Any:
        answers = {
            "ServerLive": self._is_live,
            "ServerReady": self._is_ready,
            "ModelReady": self._is_model_ready,
            "ServerMetadata": self._describe_server,
            "ModelMetadata": self._describe_model,
            "ModelInfer": self._infer,
        }
        methods = {name: grpc.stream_unary_rpc_method_handler(answer) for name, answer in answers.items()}
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    # Like `grpc.health.v1`, these two need no token.

    async def _is_live(self, _requests: object, _context: Any) -> bytes:
        return _YES if self._worker.on_broken_device else _NO

    async def _is_ready(self, _requests: object, _context: Any) -> bytes:
        return _NO if self._worker.draining else _YES

    async def _is_model_ready(self, _requests: object, context: Any) -> bytes:
        async with self._gateway.admitted(context, while_draining=True) as admission:
            model = _parse(pb.InferenceModelName, admission.take_request())
            with contextlib.suppress(NotFound):
                self._signature_of(model.name, model.version)
                return await self._is_ready(None, context)
            return _NO

    async def _describe_server(self, _requests: object, context: Any) -> bytes:
        async with self._gateway.admitted(context):
            server = pb.InferenceServer(name="aiorpc")
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # It is run from its source.
                server.version = importlib.metadata.version("aiorpc-torch")
            return server.SerializeToString()

    async def _describe_model(self, _requests: object, context: Any) -> bytes:
        async with self._gateway.admitted(context) as admission:
            model = _parse(pb.InferenceModelName, admission.take_request())
            signature = self._signature_of(model.name, model.version)
            named = [each for each in signature.parameters.values() if not _is_variadic(each)]
            outputs = _outputs_of(signature)
            return pb.InferenceModel(
                name=model.name,
                versions=[_VERSION],
                platform="aiorpc",
                inputs=[inference_tensors.describe(each.name, each.annotation) for each in named],
                outputs=[inference_tensors.describe(*each) for each in outputs.items()],
            ).SerializeToString()

    async def _infer(self, _requests: object, context: Any) -> bytes:
        async with self._gateway.admitted(context) as admission:
            request = _parse(pb.InferenceRequest, admission.take_request())
            signature = self._signature_of(request.model_name, request.model_version)
            args, kwargs = _arguments(request, signature)
            if request.id:
                admission.metadata = ((REQUEST_ID, request.id), *admission.metadata)
            if (outputs := self._outputs.get(request.model_name)) is None:
                outputs = self._outputs[request.model_name] = _outputs_of(signature)
            return _response(request, outputs, await admission.call(request.model_name, args, kwargs))

    def _signature_of(self, name: str, version: str) -> inspect.Signature:
        exposed, method = self._worker.service.find(name)
        if exposed.kind == "class" or version not in ("", _VERSION):
            raise NotFound(f"there is no model {name!r:.100} of version {version or _VERSION!r:.40}")
        if name not in self._signatures:
            handler = (
                exposed.handler if method in (None, "__call__") else getattr(exposed.target, method or "")
            )
            try:
                self._signatures[name] = callers_signature(handler, is_batched=exposed.is_batched)
            except (NameError, TypeError, ValueError):
                # A builtin, or annotations that only a type checker can read.
                self._signatures[name] = _ANY_INPUTS
        return self._signatures[name]


def _parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise SerializationError("the request is not a message of the Open Inference Protocol") from None


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _outputs_of(signature: inspect.Signature) -> dict[str, Any]:
    """The annotation of each output, as far as the function declares them."""
    result = signature.return_annotation
    if typing.is_typeddict(result) or hasattr(result, "__dataclass_fields__"):
        return typing.get_type_hints(result, include_extras=True)
    if typing.get_origin(result) is tuple or hasattr(result, "_fields"):
        parts = typing.get_args(result) or typing.get_type_hints(result, include_extras=True).values()
        return {} if ... in parts else {f"{_OUTPUT}_{index}": each for index, each in enumerate(parts)}
    return {} if (typing.get_origin(result) or result) in (dict, tuple) else {_OUTPUT: result}


def _arguments(request: pb.InferenceRequest, signature: inspect.Signature) -> tuple[Any, dict[str, Any]]:
    raw, parameters = request.raw_input_contents, signature.parameters
    if raw and len(raw) != len(request.inputs):
        raise Rejected(f"there are {len(raw)} raw_input_contents for {len(request.inputs)} inputs")
    if any(each.parameters.keys() & {"classification", "shared_memory_region"} for each in request.outputs):
        raise Rejected("classification and shared memory regions are not offered")
    given: dict[str, Any] = {}
    for index, tensor in enumerate(request.inputs):
        if tensor.name in given:
            raise Rejected(f"there are two inputs {tensor.name!r:.80}")
        annotation = parameters[tensor.name].annotation if tensor.name in parameters else None
        try:
            given[tensor.name] = inference_tensors.read(tensor, raw[index] if raw else None, annotation)
        except ValueError as error:
            raise Rejected(f"input {tensor.name!r:.80}: {error}") from None
    for name in itertools.filterfalse(_RESERVED.fullmatch, parameters.keys() & request.parameters.keys()):
        kind = request.parameters[name].WhichOneof("kind")
        given.setdefault(name, getattr(request.parameters[name], kind) if kind else None)
    by_position = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_ONLY]
    args = tuple(given.pop(name) for name in by_position if name in given)
    try:
        signature.bind(*args, **given)
    except TypeError as error:
        raise Rejected(
            f"{request.model_name}: {error!s:.200}; its inputs are {', '.join(parameters)}"
        ) from None
    return args, given


def _response(request: pb.InferenceRequest, annotations: dict[str, Any], result: Any) -> bytes:
    outputs = (
        {str(name): each for name, each in result.items()}
        if isinstance(result, Mapping)
        else {_OUTPUT: result}
    )
    if type(result) is tuple:
        outputs = {f"{_OUTPUT}_{index}": each for index, each in enumerate(result)}
    response = pb.InferenceResponse(model_name=request.model_name, model_version=_VERSION, id=request.id)
    present = [name for name, each in outputs.items() if each is not None]
    for name in dict.fromkeys(each.name for each in request.outputs) or present:
        if name not in present:
            raise Rejected(f"there is no output {name!r:.80}; there are {', '.join(present)}", maybe_ran=True)
        try:
            response.raw_output_contents.append(
                inference_tensors.write(outputs[name], response.outputs.add(name=name), annotations.get(name))
            )
        except ValueError as error:
            raise SerializationError(
                f"output {name!r:.80} is not a tensor: {error}", maybe_ran=True
            ) from None
    values.check_size(len(data := response.SerializeToString()))
    return data
