"""MiniLM behind a plain `grpc.aio` server, without batching. The argument is its number of threads."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import torch

from docs.examples.embed_worker import embed


def answer(request):
    with torch.no_grad():
        return embed([request.decode()]).numpy().tobytes()


async def main(threads):
    async def handle(request, _context):
        return await asyncio.get_running_loop().run_in_executor(threads, answer, request)

    server, methods = grpc.aio.server(), {"Embed": grpc.unary_unary_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("plain", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main(ThreadPoolExecutor(int(sys.argv[1]))))
