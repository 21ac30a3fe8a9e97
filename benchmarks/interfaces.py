"""Each public interface, on a small and a large input, beside what one would write without it.

That is mostly a plain grpc.aio server with the same handlers, and pickle or JSON.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import multiprocessing
import pickle
import subprocess
import sys

if "--without-torch" in sys.argv:
    sys.modules["torch"] = None

import grpc
import numpy as np

import aiorpc
from aiorpc.v1 import call_pb2, inference_pb2
from benchmarks.harness import duration, in_turns, print_table

TOKEN = "benchmark"
UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
PLAIN_COMMAND = """
import grpc, json, pickle, sys
channel = grpc.insecure_channel(sys.argv[1], [("grpc.max_receive_message_length", -1)])
call = channel.unary_unary("/plain/zeros")
print(json.dumps(pickle.loads(call(pickle.dumps(int(sys.argv[2])))).tolist()))
"""


def records(count):
    return [{"id": n, "text": f"the {n}th sentence", "ids": list(range(n, n + 20))} for n in range(count)]


def echo(value):
    return value


async def echo_async(value):
    return value


def zeros(count):
    return np.zeros(count, "f4")


def items(plan):
    count, size = plan
    for n in range(count):
        yield zeros(size) if size else f"token {n}"


def count(values):
    return sum(1 for _ in values)


def lengths(rows: list[list[int]]) -> int:
    return sum(map(len, rows))


def make_service():
    service = aiorpc.Service()
    for function in (echo, echo_async, zeros, items, count):
        service.expose(function)
    service.expose(lengths, validate=True)
    service.expose(echo, name="batched", batch=aiorpc.Batch(32))
    return service


def serve_plainly(pipe):
    import pydantic

    kept = {}

    def infer(request):
        return inference_pb2.InferenceResponse(
            outputs=request.inputs, raw_output_contents=[bytes(each) for each in request.raw_input_contents]
        )

    async def main():
        coding = pickle.loads, pickle.dumps
        unary = [echo, echo_async, zeros, pydantic.validate_call(lengths)]
        handlers = {
            each.__name__: grpc.unary_unary_rpc_method_handler(each_request(each), *coding) for each in unary
        }
        handlers |= {
            "items": grpc.unary_stream_rpc_method_handler(lambda plan, _: (yield from items(plan)), *coding),
            "count": grpc.stream_unary_rpc_method_handler(lambda values, _: count(values), *coding),
            "put": grpc.unary_unary_rpc_method_handler(
                lambda value, _: kept.update(value=value) or "kept", *coding
            ),
            "get": grpc.unary_unary_rpc_method_handler(lambda *_: kept.pop("value"), *coding),
            "json": grpc.unary_unary_rpc_method_handler(each_request(echo), json.loads, to_json),
            "infer": grpc.unary_unary_rpc_method_handler(
                each_request(infer),
                inference_pb2.InferenceRequest.FromString,
                lambda each: each.SerializeToString(),
            ),
        }
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("plain", handlers)], options=UNLIMITED
        )
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        pipe.send(address)
        await server.wait_for_termination()

    aiorpc.run(main())


def each_request(function):
    async def on_the_loop(request, _):
        return await function(request)

    return on_the_loop if asyncio.iscoroutinefunction(function) else lambda request, _: function(request)


def wait_for_all(futures):
    return [each.wait() for each in futures]


def to_json(value):
    return json.dumps(value).encode()


def as_message(value):
    if isinstance(value, list):
        return {"list": {"items": list(map(as_message, value))}}
    if isinstance(value, dict):
        return {"dict": {"entries": {key: as_message(each) for key, each in value.items()}}}
    return {"text" if isinstance(value, str) else "integer": value}


def rows_for(workers, plain_address, stack):
    """For each row, a function for aiorpc and one for the other. Stock clients send bytes that are ready."""
    ours = workers[0]
    plain = stack.enter_context(grpc.insecure_channel(plain_address, UNLIMITED))
    stock = stack.enter_context(grpc.insecure_channel(ours.address, UNLIMITED))
    metadata = [("authorization", f"Bearer {TOKEN}")]

    def theirs(name, kind="unary_unary"):
        return getattr(plain, kind)(f"/plain/{name}", pickle.dumps, pickle.loads)

    def calls(name, value):
        return lambda: ours.call(name, value).wait(), functools.partial(theirs(name), value)

    def stream_out(plan):
        return lambda: count(ours.stream("items", plan)), lambda: count(theirs("items", "unary_stream")(plan))

    def stream_in(plan):
        other = theirs("count", "stream_unary")
        return lambda: ours.call("count", aiorpc.streamed(items(plan))).wait(), lambda: other(items(plan))

    def refs(value):
        return lambda: ours.remote("echo", value).to_here().wait(), lambda: theirs("get")(
            theirs("put")(value)
        )

    def broadcast(value):
        return (
            lambda: aiorpc.broadcast(workers, value).wait(),
            lambda: wait_for_all([each.remote("echo", value).call("__len__") for each in workers]),
        )

    def batching(value):
        return [
            lambda name=name: wait_for_all([ours.call(name, value) for _ in range(128)])
            for name in ("batched", "echo")
        ]

    def stock_call(value):
        request = call_pb2.CallRequest(name="echo", args=[as_message(value)]).SerializeToString()
        return (
            functools.partial(stock.unary_unary("/aiorpc.v1.Worker/Call"), request, metadata=metadata),
            functools.partial(plain.unary_unary("/plain/json"), to_json(value)),
        )

    def inference(size):
        tensor = {"name": "value", "datatype": "FP32", "shape": [size]}
        request = inference_pb2.InferenceRequest(
            model_name="echo", inputs=[tensor], raw_input_contents=[bytes(4 * size)]
        ).SerializeToString()
        return (
            functools.partial(
                stock.unary_unary("/inference.GRPCInferenceService/ModelInfer"), request, metadata=metadata
            ),
            functools.partial(plain.unary_unary("/plain/infer"), request),
        )

    def command(size):
        lines = (
            ["-m", "aiorpc", "call", ours.address, "zeros", str(size)],
            ["-c", PLAIN_COMMAND, plain_address, str(size)],
        )
        options = {"check": True, "stdout": subprocess.DEVNULL, "env": {"AIORPC_TOKEN": TOKEN}}
        return [functools.partial(subprocess.run, [sys.executable, *each], **options) for each in lines]

    small, large = records(1), records(2000)
    if "--without-torch" in sys.argv:
        return {
            "without torch: 16 floats": calls("echo", zeros(16)),
            "without torch: 16 MiB": calls("echo", zeros(4 << 20)),
        }
    return {
        "call: a record": calls("echo", small),
        "call: 2,000 records": calls("echo", large),
        "async def: a record": calls("echo_async", small),
        "async def: 2,000 records": calls("echo_async", large),
        "stream: 1,000 tokens": stream_out((1000, 0)),
        "stream: 50 x 1 MiB": stream_out((50, 1 << 18)),
        "streamed input: 1,000 tokens": stream_in((1000, 0)),
        "streamed input: 50 x 1 MiB": stream_in((50, 1 << 18)),
        "ref: a record": refs(small),
        "ref: 2,000 records": refs(large),
        "broadcast: a record": broadcast(small),
        "broadcast: 2,000 records": broadcast(large),
        "128 batched calls: a record": batching(small),
        "128 batched calls: 256 KiB": batching(zeros(1 << 16)),
        "validation: 8 ints": calls("lengths", [[1] * 8]),
        "validation: 256 x 512 ints": calls("lengths", [list(range(512)) for _ in range(256)]),
        "stock gRPC: a record": stock_call(small),
        "stock gRPC: 2,000 records": stock_call(large),
        "Open Inference: 16 floats": inference(16),
        "Open Inference: 16 MiB": inference(4 << 20),
        "command line: 16 floats": command(16),
        "command line: a million": command(1_000_000),
    }


def measure(workers, plain_address, options):
    with contextlib.ExitStack() as stack:
        rows = rows_for(workers, plain_address, stack)
        chosen = {name: pair for name, pair in rows.items() if any(map(name.startswith, options.rows))}
        times = {
            name: in_turns(pair, *((1, 0) if options.quick else (4, 0.15))) for name, pair in chosen.items()
        }
    return [
        [name, duration(ours), duration(theirs), f"{theirs / ours:.2f}x"]
        for name, (ours, theirs) in times.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it runs")
    parser.add_argument("--rows", nargs="+", default=[""], help="the beginnings of their names")
    parser.add_argument("--without-torch", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.without_torch:
        with aiorpc.connect(options.without_torch[0], token=TOKEN) as client:
            print(json.dumps(measure([client], options.without_torch[1], options)))
        return
    pipe, childs_end = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve_plainly, args=[childs_end], daemon=True).start()
    with aiorpc.spawn(3, make_service(), start_method="fork", token=TOKEN, open_inference=True) as workers:
        rows = measure(workers, plain_address := pipe.recv(), options)
        again = [
            sys.executable,
            "-m",
            __spec__.name,
            *sys.argv[1:],
            "--without-torch",
            workers[0].address,
            plain_address,
        ]
        rows += json.loads(subprocess.run(again, check=True, stdout=subprocess.PIPE).stdout)
    print_table(["", "aiorpc", "the other", "ratio"], rows)


if __name__ == "__main__":
    main()
