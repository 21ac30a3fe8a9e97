"""Runs on one of two hosts. The client moves an array for each line of its input, and names the lane."""

import json
import sys

import numpy as np

sys.modules["torch"] = None  # Not needed, and slow to import.

import aiorpc  # noqa: E402

OPTIONS = {"token": "secret", "limits": aiorpc.Limits(peer_timeout=4)}


def main(role, address):
    if role == "worker":
        service = aiorpc.Service()
        service.expose(lambda x: x, name="echo")
        with aiorpc.serve(service, address, tcp_port=7071, **OPTIONS) as server:
            server.wait_closed().wait()
    with aiorpc.connect(address, connect_timeout=60, **OPTIONS) as client:
        data = np.arange(1 << 20)
        ref = client.remote("echo", "kept")
        for _ in sys.stdin:
            before = client.stats().wait()["lanes"]
            assert (client.call("echo", data).wait() == data).all() and ref.to_here().wait() == "kept"
            after = client.stats().wait()["lanes"]
            print(
                json.dumps(
                    max(after, key=lambda lane: after[lane]["bytes_sent"] - before[lane]["bytes_sent"])
                ),
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
