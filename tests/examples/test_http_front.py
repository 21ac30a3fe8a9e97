import asyncio
import runpy
import socket
import urllib.error
import urllib.request

import pytest

import aiorpc
from tests.support import ROOT, eventually

uvicorn = pytest.importorskip("uvicorn")


async def test_the_http_front_streams_and_a_reader_who_leaves_stops_the_generator(monkeypatch):
    service, stopped = aiorpc.Service(), asyncio.Event()

    @service.expose
    async def generate(prompt, max_tokens):
        if max_tokens < 0:
            raise ValueError("no room")
        try:
            for piece in prompt[:max_tokens]:
                yield piece
            if max_tokens > len(prompt):
                await asyncio.Event().wait()
        finally:
            stopped.set()

    def get(max_tokens, size=None):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/generate?prompt=a%0Ab&max_tokens={max_tokens}"
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read(size).decode()

    app = runpy.run_path(ROOT / "docs" / "examples" / "generate_http.py")["app"]
    front = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    async with aiorpc.serve(service) as worker:
        monkeypatch.setenv("WORKERS", worker.address)
        serving = asyncio.create_task(front.serve([listener := socket.create_server(("127.0.0.1", 0))]))
        try:
            await eventually(lambda: front.started)
            assert await asyncio.to_thread(get, 9, 11) == (200, 'data: "a"\n\n')
            await stopped.wait()
            assert await asyncio.to_thread(get, 2) == (200, 'data: "a"\n\ndata: "\\n"\n\n')
            assert await asyncio.to_thread(get, -1) == (400, '{"detail":"no room"}')
            await worker.close()
            assert (await asyncio.to_thread(get, 2))[0] == 503
        finally:
            front.should_exit = True
            await serving
