"""Runs in namespaces of its own, with a small /dev/shm. Prints which lane each kind of worker ends up on."""

import asyncio
import ctypes
import json
import os
import subprocess

import aiorpc
from tests.transport.support import MIB, echo, filled, holds_only, shared_bytes

_CLONE_NEWNS, _CLONE_NEWPID = 0x20000, 0x20000000
_NOBODY = 65534


def stay():
    pass


def enter_another_container():
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWPID):
        raise OSError(ctypes.get_errno(), "cannot unshare")
    if os.fork():
        os._exit(0)
    subprocess.run(["mount", "-t", "proc", "proc", "/proc"], check=True, capture_output=True)


def become_another_user():
    os.setuid(_NOBODY)


def start_worker(move):
    """Returns its address, or why it could not move. It ends with this namespace."""
    read_end, write_end = os.pipe()
    if os.fork():
        os.close(write_end)
        with open(read_end) as pipe:
            return pipe.readline().strip()
    service = aiorpc.Service()
    service.expose(echo)
    aiorpc.serve(service)  # Opens nothing yet.
    "".encode("idna")  # Another user may not be able to read the modules that are imported on demand.
    try:
        move()
    except (OSError, subprocess.CalledProcessError) as error:
        os.write(write_end, f"not permitted: {error}\n".encode())
    else:
        with aiorpc.serve(service) as server:
            os.write(write_end, f"{server.address}\n".encode())
            server.wait_closed().wait()
    os._exit(0)


async def measure(address, size):
    if address.startswith("not permitted"):
        return address
    async with aiorpc.connect(address) as client:
        await client.stats()
        assert holds_only(await client.call("echo", filled(7, size)), 7)
        on_socket = (await client.stats())["lanes"]["unix"]["bytes_received"]
        return [*await shared_bytes(client), on_socket > 0]


def main():
    moves = {stay: 100 * MIB, enter_another_container: MIB, become_another_user: MIB}
    addresses = {move: start_worker(move) for move in moves}

    async def measure_all():
        return {move.__name__: await measure(addresses[move], size) for move, size in moves.items()}

    print(json.dumps(asyncio.run(measure_all())))


if __name__ == "__main__":
    main()
