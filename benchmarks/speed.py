"""aiorpc against torch RPC on one host: the same echo function, and the same training step."""

import argparse
import contextlib
from pathlib import Path

from benchmarks.harness import Contender, duration, medians, print_table

SIZES = ["4 floats", "500 x 4 KiB", "1 MiB", "64 MiB"]
ROWS = ["4 floats", "4 floats, plain", "1,000 in flight"]
ROWS += ["importable", "importable, in flight", "pair", "pair, in flight", *SIZES[1:]]
ROWS += ["remote + to_here", "training step", "training step, by ref"]
OURS_ALONE = ["profiled", "scripts"]
SCRIPTS = [
    "a module's function",
    "a script's function",
    "a new lambda for each call",
    "a script's, with a 16 MiB global",
]
PAIRS = [("aiorpc", "torch"), ("aiorpc, TCP", "torch, TCP")]
SLOWER = {"with TLS": ("tls", "grpc", "tcp"), "gRPC alone": ("grpc",)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it runs")
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, *OURS_ALONE], default=[*ROWS, *OURS_ALONE])
    parser.add_argument("--every-lane", action="store_true", help="also TCP with TLS, and gRPC alone")
    parser.add_argument("--chart", type=Path, help="also draw the ratios in this file")
    args = parser.parse_args()
    rounds, seconds = (1, 0.2) if args.quick else (6, 0.4)

    with contextlib.ExitStack() as stack:

        def start(*command):
            return stack.enter_context(contextlib.closing(Contender(*command)))

        ours = {"aiorpc": start("ours"), "aiorpc, TCP": start("ours", "grpc", "tcp")}
        if args.every_lane:
            ours |= {name: start("ours", *lanes) for name, lanes in SLOWER.items()}
        peers = {"torch": start("torch_rpc", "default", "2"), "torch, TCP": start("torch_rpc", "tcp", "2")}
        floors = start("floors")
        results = {}
        for row in [row for row in ROWS if row in args.rows]:
            if row == "training step":
                peers = {
                    "torch": start("torch_rpc", "default", "3"),
                    "torch, TCP": start("torch_rpc", "tcp", "3"),
                }
            entries = {name: (contender, row) for name, contender in (ours | peers).items()}
            if row in SIZES:
                entries |= {floor: (floors, f"{floor}: {row}") for floor in ("stream", "copies")}
            elif row == "training step":
                entries["bare"] = start("bare_training"), row
            results[row] = medians(entries, rounds, seconds)
        if results:
            report(results)
        if "profiled" in args.rows:
            rows = {"off": "4 floats", "on": "4 floats, profiled"}
            times = medians(
                {name: (ours["aiorpc"], row) for name, row in rows.items()}, 4 * rounds, seconds / 2
            )
            cells = [duration(times["off"]), duration(times["on"]), f"{times['on'] / times['off'] - 1:+.0%}"]
            print_table(["", "profile off", "profile on", "cost"], [["4 floats", *cells]])
        if "scripts" in args.rows:
            compare_scripts(ours["aiorpc"], 2 * rounds, seconds / 2)
    if args.chart:
        draw(results, args.chart)


def compare_scripts(contender, rounds, seconds):
    rows = [[kind] for kind in SCRIPTS]
    for how in ("", "; in flight"):
        times = medians({kind: (contender, kind + how) for kind in SCRIPTS}, rounds, seconds)
        for row, time in zip(rows, times.values(), strict=True):
            row += [duration(time), f"{time / times[SCRIPTS[0]]:.2f}"]
    print_table(["", "one call", "over the first", "100 in flight", "over the first"], rows)


def report(results):
    rows = []
    for row, times in results.items():
        rows.append([row])
        for ours, theirs in PAIRS:
            rows[-1] += [
                duration(times[ours]),
                duration(times[theirs]),
                f"{times[theirs] / times[ours]:.2f}x",
            ]
        slower = [name for name in SLOWER if name in times]
        rows[-1] += [f"{times['torch, TCP'] / times[name]:.2f}x" for name in slower]
    print_table(["", "aiorpc", "torch", "ratio", "aiorpc, TCP", "torch, TCP", "ratio", *slower], rows)
    floors = [
        [row, duration(t["stream"]), duration(t["copies"])] for row, t in results.items() if row in SIZES
    ]
    if floors:
        print_table(["", "bare gRPC stream", "two memory copies"], floors)
    if times := results.get("training step"):
        cells = [duration(times["bare"]), f"{times['torch'] / times['bare']:.2f}x"]
        print_table(["", "by hand, on bare sockets", "torch's time over that"], [["training step", *cells]])


def draw(results, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.4), sharex=True, sharey=True, layout="constrained")
    titles = ["Both at their defaults", "Both over TCP"]
    for panel, (ours, theirs), title in zip(panels, PAIRS, titles, strict=True):
        ratios = [times[theirs] / times[ours] for times in results.values()]
        colours = ["#2a6fbb" if ratio >= 1 else "#c8622d" for ratio in ratios]
        bars = panel.barh(list(results), [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
        panel.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xscale="log", xlim=(0.25, 64), xlabel="torch RPC's time / aiorpc's")
        panel.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5", "1", "2", "4", "8", "16", "32"])
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
