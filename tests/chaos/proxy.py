"""A TCP proxy on loopback that can cut, stall and delay the connections through it."""

import asyncio
import contextlib
import time


class Flow:
    """One direction of one connection."""

    def __init__(self, reader, writer):
        self._reader = reader
        self._writer = writer
        self._stalled_until = 0.0
        self._delayed_until = 0.0
        self._delay = 0.0

    def stall(self, seconds):
        """Nothing passes, not even the end of the connection."""
        self._stalled_until = max(self._stalled_until, time.monotonic() + seconds)

    def delay(self, seconds, each):
        self._delayed_until, self._delay = time.monotonic() + seconds, each

    def cut(self):
        self._writer.transport.abort()

    async def run(self):
        with contextlib.suppress(OSError):
            while data := await self._reader.read(1 << 18):
                await self._hold_back()
                if self._writer.is_closing():
                    break
                self._writer.write(data)
                await self._writer.drain()
        await self._hold_back()
        self._writer.close()

    async def _hold_back(self):
        if time.monotonic() < self._delayed_until:
            await asyncio.sleep(self._delay)
        while (left := self._stalled_until - time.monotonic()) > 0:
            await asyncio.sleep(left)


class Proxy:
    """Its address stays the same while the workers behind it come and go."""

    def __init__(self):
        self.upstream = None  # An address, or None while there is no worker.
        self.connections = []  # Pairs of flows.
        self._tasks = set()

    async def start(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._carry(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _carry(self, near_reader, near_writer):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(near_writer.close)
            if self.upstream is None:
                return
            far_reader, far_writer = await asyncio.open_connection(*self.upstream.split(":"))
            stack.callback(far_writer.close)
            flows = Flow(near_reader, far_writer), Flow(far_reader, near_writer)
            self.connections.append(flows)
            stack.callback(self.connections.remove, flows)
            await asyncio.gather(*(flow.run() for flow in flows))
