"""Time, peak memory and accuracy of every feature and of its peers: `python Testing/benchmarks [NAME ...]`.

A benchmark is a module in this directory whose `run(data)` returns rows from `timing.Timing.to_row`.
"""

import argparse
import importlib
import json
import os
import platform
import sys
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
HEADINGS = [
    "Feature",
    "Interface",
    "Input",
    "Seconds",
    "Peak MB",
    "Accuracy",
    "Peer",
    "Peer seconds",
    "Peer accuracy",
    "Times faster",
    "Growth",
]


def format_cell(value):
    if isinstance(value, list | tuple):
        return " / ".join(map(format_cell, value))
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def format_table(rows):
    keys = ["feature", "interface", "input", "seconds", "peak_mb", "accuracy", "peer", "peer_seconds", "peer_accuracy"]
    lines = [HEADINGS, *([format_cell(row.get(key)) for key in (*keys, "ratio", "growth")] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main():
    names = sorted(
        path.stem for path in BENCHMARK_DIRECTORY.glob("[!_]*.py") if "\ndef run(" in path.read_text("utf-8")
    )
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--data", type=Path, metavar="DIR", help="evaluation data to use in place of phantoms")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(names)}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a directory")

    sys.path[:0] = [str(BENCHMARK_DIRECTORY.parents[1] / name) for name in ("Testing", "SpAEMSegment", "SpAEMPrior")]
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}", file=sys.stderr)
    results = {}
    for name in arguments.names or names:
        rows = importlib.import_module(f"benchmarks.{name}").run(arguments.data)
        results[name] = [
            row | {"ratio": row["peer_seconds"] / row["seconds"] if row.get("peer_seconds") else None} for row in rows
        ]
        if not arguments.json:
            print(f"\n{name}\n\n{format_table(results[name])}", flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2, default=float))


if __name__ == "__main__":
    main()
