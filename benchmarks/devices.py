"""aiorpc against torch RPC with the tensors on a GPU that all processes share."""

import argparse
import contextlib
import os

from benchmarks.harness import DEVICE_VARIABLE, Contender, duration, medians, print_table

ROWS = ["4 floats", "500 x 4 KiB", "1 MiB", "64 MiB", "training step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it runs")
    args = parser.parse_args()
    rounds, seconds = (1, 0.2) if args.quick else (6, 0.4)
    os.environ[DEVICE_VARIABLE] = args.device

    commands = {"aiorpc": ["ours"], "torch": ["torch_rpc", "default", "3"]}
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(contextlib.closing(Contender(*command)))
            for name, command in commands.items()
        }
        rows = []
        for row in ROWS:
            ours, theirs = medians(
                {name: (each, row) for name, each in started.items()}, rounds, seconds
            ).values()
            rows.append([row, duration(ours), duration(theirs), f"{theirs / ours:.2f}x"])
    print_table(["", "aiorpc", "torch", "ratio"], rows)


if __name__ == "__main__":
    main()
