"""What no RPC library on top can beat: a bare gRPC stream that echoes bytes, and two warm memory copies."""

import asyncio
import multiprocessing

import grpc
import numpy as np

import aiorpc
from aiorpc.transport.chunks import CHUNK_BYTES
from benchmarks import workloads
from benchmarks.harness import repetitions, requests


def size_of(row):
    value = workloads.payload(row)
    return sum(tensor.nbytes for tensor in value.values()) if isinstance(value, dict) else value.nbytes


async def send(stream, data):
    for start in range(0, len(data), CHUNK_BYTES):
        is_last = start + CHUNK_BYTES >= len(data)
        await stream.write(b"".join((b"\1" if is_last else b"\0", data[start : start + CHUNK_BYTES])))


async def receive(stream, buffer):
    size = 0
    while (frame := await stream.read()) is not grpc.aio.EOF:
        buffer[size : size + len(frame) - 1] = memoryview(frame)[1:]
        size += len(frame) - 1
        if frame[0]:
            return buffer[:size]
    return None


async def echo(_, context):
    buffer = memoryview(bytearray(size_of("64 MiB")))
    while (data := await receive(context, buffer)) is not None:
        await send(context, data)


async def serve(pipe):
    server = grpc.aio.server()
    handlers = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Floor", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    pipe.send(port)
    await asyncio.Future()


async def main(port):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        stream = channel.stream_stream("/Floor/Echo")()
        for name, seconds, times in requests():
            floor, row = name.split(": ")
            sent, between, received = (np.full(size_of(row), fill, np.uint8) for fill in (1, 2, 3))
            for _ in repetitions(seconds, times):
                if floor == "copies":
                    np.copyto(between, sent)
                    np.copyto(received, between)
                else:
                    await send(stream, memoryview(sent))
                    await receive(stream, memoryview(received))
            assert np.array_equal(sent, received)


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=lambda: aiorpc.run(serve(theirs)), daemon=True).start()
    aiorpc.run(main(ours.recv()))
