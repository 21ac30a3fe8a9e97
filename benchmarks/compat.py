"""One program, on torch.distributed.rpc and on aiorpc.compat."""

import argparse
import contextlib

from benchmarks.harness import Contender, duration, medians, print_table

ROWS = ["4 floats", "1,000 in flight", "500 x 4 KiB", "1 MiB", "64 MiB", "remote + to_here", "training step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it runs")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    args = parser.parse_args()
    rounds, seconds = (1, 0.2) if args.quick else (6, 0.4)

    table = []
    for ranks, rows in (("2", ROWS[:-1]), ("3", ROWS[-1:])):
        if rows := [row for row in rows if row in args.rows]:
            with (
                contextlib.closing(Contender("migrated", "default", ranks)) as ours,
                contextlib.closing(Contender("torch_rpc", "default", ranks)) as theirs,
            ):
                for row in rows:
                    times = medians({"ours": (ours, row), "theirs": (theirs, row)}, rounds, seconds)
                    table.append(
                        [row, *map(duration, times.values()), f"{times['theirs'] / times['ours']:.2f}x"]
                    )
    print_table(["", "aiorpc.compat", "torch", "ratio"], table)


if __name__ == "__main__":
    main()
