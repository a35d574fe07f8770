"""callsheet beside its peers, turn about in one run. Prints medians with their range, as Markdown."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from peers import PEERS

HERE = Path(__file__).resolve().parent
# Key, heading, and whether more is better.
MEASURES = [
    ("spawn", "No-ops/s, one by one", True),
    ("main", "The same from `__main__`", True),
    ("map", "No-ops/s by `map`", True),
    ("round trip", "Round trip, µs", False),
    ("array in", "100 MB in, ms", False),
    ("array out", "100 MB out, ms", False),
    ("true", "`true`/s", True),
    ("sweep", "A Monte Carlo sweep, s", False),
    ("cold", "Cold start, s", False),
]
# These listen on every interface or look for cloud metadata, so they get a network of only loopback.
NETWORKED = {"Ray", "Dask", "RHAPSODY"}
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATE += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_apart(name, *args):
    """Run a script that measures one runtime, and return the JSON that it prints last."""
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), env.get("PYTHONPATH")]))
        argv = [*(ISOLATE if name in NETWORKED else []), sys.executable, *args]
        result = subprocess.run(argv, env=env, cwd=home, capture_output=True, text=True, timeout=600)
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def number(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 99.5 else f"{value:.2g}"


def cell(values):
    if not values:
        return ""
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def print_table(figures):
    print("| |", " | ".join(figures), "| callsheet against the best other |")
    print("|---" * (len(figures) + 2) + "|")
    for key, heading, more_is_better in MEASURES:
        medians = {name: statistics.median(each[key]) for name, each in figures.items() if key in each}
        if ours := medians.pop("callsheet", None):
            best = (max if more_is_better else min)(medians, key=medians.get, default=None)
            ratio = f"{(ours / medians[best]) ** (1 if more_is_better else -1):.3g} x {best}" if best else ""
            print(
                f"| {heading} |", " | ".join(cell(each.get(key)) for each in figures.values()), f"| {ratio} |"
            )
    if "map" in figures["callsheet"]:
        fastest = max(
            statistics.median(each["spawn"]) for name, each in figures.items() if name != "callsheet"
        )
        ratio = statistics.median(figures["callsheet"]["map"]) / fastest
        print(f"\n`map` is {ratio:.3g} x the best other, one by one.")


def draw_chart(figures, path):
    import matplotlib.pyplot as plt

    panels = [MEASURES[0], MEASURES[3], MEASURES[4]]
    _, axes = plt.subplots(1, len(panels), figsize=(11, 3), sharey=True, layout="constrained")
    for ax, (key, heading, more_is_better) in zip(axes, panels, strict=True):
        medians = [statistics.median(each[key]) for each in figures.values()]
        bars = ax.barh(
            list(figures), medians, color=["#1f6feb" if n == "callsheet" else "#afb8c1" for n in figures]
        )
        ax.bar_label(bars, [number(value) for value in medians], padding=3, fontsize=9)
        ax.set_title(f"{heading} ({'more' if more_is_better else 'less'} is better)", fontsize=10, loc="left")
        ax.set(xticks=[], xlim=(0, max(medians) * 1.2))
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    plt.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", metavar="PEER", help=f"default: all of {', '.join(PEERS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["no-ops", "all"], default="all")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw")
    options = parser.parse_args()
    if unknown := set(options.peers) - PEERS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(PEERS)}")
    figures = {name: {} for name in ["callsheet", *(options.peers or PEERS)]}
    for _ in range(options.rounds):
        for name, collected in figures.items():
            for key, value in run_apart(name, HERE / "measure.py", name, options.only).items():
                collected.setdefault(key, []).append(value)
    print_table(figures)
    if options.chart:
        draw_chart(figures, options.chart)


if __name__ == "__main__":
    main()
