"""Run the loaders side by side, each in a new process, then print the tables and draw the chart.

    python benchmarks/compare.py DIRECTORY [--chart docs/speed.svg] [--jax PYTHON] [--torch PYTHON]

Every loader runs once on each workload. tfh5rl, and each peer close to the best on some metric, run twice more.
Results are medians. Runs are appended to DIRECTORY/runs.jsonl, so an interrupted comparison resumes.
"""

import argparse
import collections
import json
import statistics
import subprocess
import sys
from pathlib import Path

from loaders import DEFAULT_BUDGET, IN_PLACE, LIMIT, LOADERS, SMALL_BUDGET
from workloads import WORKLOADS, ensure_written

ROUND_COUNT = 3
RERUN_FACTOR = 1.3  # A peer within this factor of the best is run again.
MEASURE_SCRIPT = Path(__file__).with_name("measure.py")


class RunLog:
    def __init__(self, log):
        self._log, self._runs = log, collections.defaultdict(list)
        for line in log.read_text().splitlines() if log.exists() else []:
            name, workload, metrics = json.loads(line)
            self._runs[name, workload].append(metrics)

    def count_runs(self, name, workload):
        return len(self._runs[name, workload])

    def add_run(self, name, workload, metrics):
        self._runs[name, workload].append(metrics)
        with self._log.open("a") as log:
            print(json.dumps([name, workload, metrics]), file=log)

    def get_median(self, name, workload, metric):
        return statistics.median(run[metric] for run in self._runs[name, workload])

    def get_speed(self, name, workload, metric):
        """Return the median of `metric`, inverted if necessary so that higher is better."""
        return self.get_median(name, workload, metric) ** (-1 if metric == "epoch" else 1)

    def list_peers(self, workload):
        names = [name for name in LOADERS if self.count_runs(name, workload)]
        return [name for name in names if LOADERS[name].storage not in (DEFAULT_BUDGET, SMALL_BUDGET, LIMIT)]


# For each ratio: the caption, the tfh5rl loader, the metric, and a predicate that selects the baselines.
RATIOS = [
    ("First epoch, against the best stock peer", "tfh5rl", "epoch", lambda name: "tuned" not in name),
    ("First epoch, against the best of all", "tfh5rl", "epoch", lambda name: True),
    ("Steady rate, against the best of all", "tfh5rl", "rate", lambda name: True),
    ("Steady rate of `tfh5rl.numpy`, against Flashbax", "tfh5rl.numpy", "rate", lambda name: name == "Flashbax"),
    ("Steady rate in 256 MiB, against the best in place", "tfh5rl, 256 MiB", "rate", lambda name: _is_low_memory(name)),
]


def _is_low_memory(name):
    return LOADERS[name].storage in (IN_PLACE, "encoded in RAM")


def select_baselines(runs, workload):
    """Yield the caption, tfh5rl loader, metric and baselines of each ratio, with the fastest baseline first."""
    for caption, tfh5rl_loader, metric, is_baseline in RATIOS:
        peers = (
            list(filter(is_baseline, runs.list_peers(workload))) if workload in LOADERS[tfh5rl_loader].workloads else []
        )
        yield caption, tfh5rl_loader, metric, sorted(peers, key=lambda name: -runs.get_speed(name, workload, metric))


def select_reruns(runs, workload):
    names = {name for name, loader in LOADERS.items() if loader.storage in (DEFAULT_BUDGET, SMALL_BUDGET)}
    for _, _, metric, peers in select_baselines(runs, workload):
        speeds = {name: runs.get_speed(name, workload, metric) for name in peers}
        names |= {name for name in peers if speeds[name] * RERUN_FACTOR >= speeds[peers[0]]}
    return names


def run_rounds(runs, directory, pythons, workloads):
    for workload in workloads:
        ensure_written(directory / WORKLOADS[workload].file, WORKLOADS[workload].write)
        for round_index in range(ROUND_COUNT):
            selected = select_reruns(runs, workload) if round_index else LOADERS
            for name, loader in LOADERS.items():
                if name in selected and workload in loader.workloads and runs.count_runs(name, workload) <= round_index:
                    command = [pythons[loader.environment], MEASURE_SCRIPT, name, workload, directory]
                    result = subprocess.run(command, capture_output=True, text=True)
                    if result.returncode:
                        sys.exit(f"{name} failed on {workload}:\n{result.stderr}")
                    runs.add_run(name, workload, json.loads(result.stdout.splitlines()[-1]))
                    print(workload, name, result.stdout.splitlines()[-1], file=sys.stderr)


def format_si(number):
    unit, size = ("M", 1e6) if number >= 999_500 else ("k", 1e3) if number >= 999.5 else ("", 1)
    return f"{number / size:.3g}{unit}"


def print_row(*cells):
    print("|", " | ".join(cells), "|")


def print_tables(runs):
    def format_cell(name, workload):
        if not runs.count_runs(name, workload):
            return ""
        epoch, rate, memory = (runs.get_median(name, workload, metric) for metric in ("epoch", "rate", "memory"))
        return (
            format_si(rate)
            if LOADERS[name].storage == LIMIT
            else f"{epoch:,.1f} s, {format_si(rate)}, {memory / 1e9:.1f} GB"
        )

    def format_ratio(workload, tfh5rl_loader, metric, peers):
        return (
            f"{runs.get_speed(tfh5rl_loader, workload, metric) / runs.get_speed(peers[0], workload, metric):.1f}x"
            if peers
            else ""
        )

    print_row("tfh5rl's speed", *WORKLOADS)
    print_row("---", *["--:"] * len(WORKLOADS))
    for row in zip(*(select_baselines(runs, workload) for workload in WORKLOADS), strict=True):
        print_row(
            row[0][0],
            *(format_ratio(workload, *comparison[1:]) for workload, comparison in zip(WORKLOADS, row, strict=True)),
        )
    print()
    print_row("Loader", "Data", *WORKLOADS)
    print_row("---", "---", *["--:"] * len(WORKLOADS))
    for name, loader in LOADERS.items():
        print_row(name, loader.storage, *(format_cell(name, workload) for workload in WORKLOADS))


def draw_chart(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.4), layout="constrained")
    figure.suptitle("Seconds from the path to the end of the first epoch: tfh5rl and the four fastest peers")
    for axes, workload in zip(figure.subplots(1, len(WORKLOADS)), WORKLOADS, strict=True):
        seconds = {name: runs.get_median(name, workload, "epoch") for name in ["tfh5rl", *runs.list_peers(workload)]}
        names = ["tfh5rl", *sorted(runs.list_peers(workload), key=seconds.get)[:4]]
        bars = axes.barh(names, [seconds[name] for name in names], color=["#d9480f"] + ["#adb5bd"] * 4)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=9)
        axes.set(title=workload, xticks=[], xmargin=0.3)
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory for the workloads and the run log")
    parser.add_argument(
        "--workloads", nargs="*", default=list(WORKLOADS), choices=WORKLOADS, help="the workloads to run"
    )
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--jax", default=sys.executable, help="a Python that has Flashbax and Grain")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has TorchRL, d3rlpy and robomimic")
    arguments = parser.parse_args()
    runs = RunLog(arguments.directory / "runs.jsonl")
    pythons = {"": sys.executable, "jax": arguments.jax, "torch": arguments.torch}
    run_rounds(runs, arguments.directory, pythons, arguments.workloads)
    print_tables(runs)
    if arguments.chart:
        draw_chart(runs, arguments.chart)


if __name__ == "__main__":
    main()
