"""The CST paper's Table 4 and its Figures 1 and 5, in miniature: on generated letters, with 3% of the labels.

    python benchmarks/miniature.py [--out FOLDER] [--seeds 0 1 2] [--rows NAME...] [--jobs 2]

It trains the configs of configs/miniature/ with train_net.py, seed by seed. Run it again to go on where it stopped. It
fails unless Unbiased Teacher and CST each beat the supervised control by 8 AP. docs/evidence.md has its results.
"""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
from glyphs import write_glyphs
from matplotlib.figure import Figure
from tabulate import tabulate
from tiny import CST_D2

from cst_d2.report.charts import thin
from cst_d2.report.record import Record
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.resources import CONFIGS, ROOT

ROWS = {  # by the name of the config
    "supervised": "Supervised",
    "ut": "Unbiased Teacher",
    "cst": "CST",
    "cycle_only": "Cycle alone",
    "dcr_only": "DCR alone",
}
LEAST_GAIN = 8.0  # in AP, of Unbiased Teacher and of CST over the control
_IMAGE_COUNTS = {"train": 400, "val": 200}
_CURVES = {  # by title, the key in metrics.json; {pair} is teacher 1 and the student that it teaches
    "AP of teacher 1": "teacher1/AP",
    "Weight distance (Figure 1a)": "weight_distance/{pair}",
    "Feature distance (Figure 5a)": "feature_distance/{pair}",
    "KL divergence (Figure 5b)": "kl/{pair}",
    "Unsupervised loss (Figure 5c)": "loss/unlabeled",
}

type Runs = dict[str, list[Record]]  # by row, one for each seed


def write_data(out: Path) -> None:
    """Generates the training and the validation images in `out`/glyphs, unless they are there."""
    for seed, (name, count) in enumerate(_IMAGE_COUNTS.items()):
        if not (out / "glyphs" / f"{name}.json").exists():
            write_glyphs(out / "glyphs" / name, count, seed)


def train(out: Path, row: str, seed: int) -> Record:
    """Trains one run on one thread, or resumes it, and returns its record. The seed also draws the labelled images."""
    folder = out / row / f"seed{seed}"
    name = f"{row}/seed{seed}"
    if not (RunFolder(folder).config.exists() and Record(folder, name).finished):
        print(f"Training {name}. Its log is {RunFolder(folder).log}.", file=sys.stderr)
        script = [sys.executable, ROOT / "train_net.py", "--resume", "--config-file", CONFIGS / f"miniature/{row}.yaml"]
        settings = ["SEED", seed, "DATALOADER.RANDOM_DATA_SEED", seed, "OUTPUT_DIR", folder]
        environment = os.environ | {"DETECTRON2_DATASETS": str(out), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(list(map(str, script + settings)), env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{name} has failed:\n{done.stderr}")
    return Record(folder, name)


def scores(runs: list[Record], network: str = "teacher1") -> list[float]:
    """Returns each run's AP after its last step."""
    return [run.results[network]["AP"] for run in runs]


def table_of_seeds(runs: Runs, seeds: list[int]) -> str:
    """Returns a Markdown table with the AP of every network and seed."""
    lines = []
    for row, of_row in runs.items():
        for network in of_row[0].results:
            figures = scores(of_row, network)
            lines.append([ROWS[row], network, *figures, mean(figures)])
    return tabulate(lines, ["Method", "Network", *(f"Seed {seed}" for seed in seeds), "Mean"], "github", floatfmt=".1f")


def draw_figures(runs: Runs, file: Path) -> None:
    """Draws the first seed's curves, and its share of right pseudo-labels by consistency, into a picture."""
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    ap_axes, weight_axes, right_axes, *lower_axes = figure.subplots(2, 3).flat
    curve_axes = [ap_axes, weight_axes, *lower_axes]
    for number, (row, (run, *_)) in enumerate(runs.items()):
        has_cycle = run.settings["SEMISUPNET.PAIRS"] == 2 and run.settings["SEMISUPNET.CYCLE"]
        pair = "T1-S2" if has_cycle else "T1-S1"
        for axes, (title, key) in zip(curve_axes, _CURVES.items(), strict=True):
            axes.set(title=title, xlabel="step")
            curve = run.curves.get(key.format(pair=pair))
            if curve is not None:
                axes.plot(*thin(curve, 20).T, color=f"C{number}", label=ROWS[row])
        if run.settings["SEMISUPNET.DCR.ENABLED"]:
            consistencies, shares, _ = np.array(run.evidence["by_consistency"]).T
            right_axes.plot(consistencies, shares, color=f"C{number}", marker="o")
    right_axes.set(title="Right pseudo-labels (Figure 1b)", xlabel="consistency", ylim=(0, 1.05))
    for axes in figure.axes:
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*ap_axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(runs), frameon=False)
    figure.savefig(file, dpi=90)


def shortfalls(runs: Runs) -> list[str]:
    """Returns a sentence for Unbiased Teacher and for CST, if it was run and has gained too little over the control."""
    control = mean(scores(runs["supervised"]))
    gains = {ROWS[row]: mean(scores(runs[row])) - control for row in ("ut", "cst") if row in runs}
    return [f"{name} gains {gain:.1f} AP, not {LEAST_GAIN:g}." for name, gain in gains.items() if gain < LEAST_GAIN]


def parse_arguments() -> Namespace:
    """Reads the command line."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/miniature"), help="for the data, runs and figures")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="the control is always run")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    return parser.parse_args()


def main() -> None:
    """Trains what is missing, and prints the tables."""
    args = parse_arguments()
    out = args.out.resolve()
    rows = [row for row in ROWS if row == "supervised" or row in args.rows]
    write_data(out)
    with ThreadPoolExecutor(args.jobs) as threads:
        records = list(threads.map(lambda job: train(out, job[1], job[0]), product(args.seeds, rows)))
    runs = {row: records[position :: len(rows)] for position, row in enumerate(rows)}

    subprocess.run([*CST_D2, "tables", "--table", "4", *(str(run.path) for run in records)], check=True)
    print(f"\n{table_of_seeds(runs, args.seeds)}\n")
    draw_figures(runs, out / "figures.png")
    print(f"The figures are in {out / 'figures.png'}.")
    sys.exit("\n".join(shortfalls(runs)) or None)


if __name__ == "__main__":
    main()
