"""A TCP proxy on loopback whose two directions a test can stop, start and cut."""

import asyncio
import contextlib


class Direction:
    def __init__(self):
        self.open = asyncio.Event()
        self.open.set()
        self.passed = 0

    async def pump(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                await self.open.wait()
                self.passed += len(data)
                writer.write(data)
                await writer.drain()


class Proxy:
    def __init__(self, target, host="127.0.0.1", port=0):
        self._target, self._host, self._port = target, host, port
        self._pumps = []
        self.to_worker = Direction()
        self.to_client = Direction()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, self._host, self._port)
        self.address = f"{self._host}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        await self.refuse()

    async def refuse(self):
        """Like `cut`, but for good."""
        self._server.close()
        await self.cut()

    async def cut(self):
        """Ends the connections that there are, and drops what they held back. New ones flow."""
        pumps, self._pumps = self._pumps, []
        for pump in pumps:
            pump.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
        self.to_worker.open.set()
        self.to_client.open.set()

    async def _join(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*self._target.split(":"))
        self._pumps.append(asyncio.create_task(self.to_worker.pump(reader, far_writer)))
        self._pumps.append(asyncio.create_task(self.to_client.pump(far_reader, writer)))
