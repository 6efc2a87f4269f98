"""The commands that make the runs of the paper's tables."""

import shlex
import sys
from collections.abc import Iterator, Sequence

from cst_d2.report.tables.paper import TABLES
from cst_d2.utils.resources import CONFIGS

_FOLDS = 5  # behind each figure that the paper gives with a spread


def launch_commands(numbers: Sequence[int], seeds: int | None, gpus: int) -> Iterator[str]:
    """A shell command for each run of these tables. It starts its run, resumes it, or finds it finished."""
    folds = {cell.config: _FOLDS if cell.printed[1:] else 1 for number in numbers for cell in TABLES[number].cells}
    for config, count in folds.items():
        for seed in range(seeds or count):
            yield shlex.join(
                [
                    *(sys.executable, "-m", "cst_d2.commands.train_net", "--num-gpus", str(gpus), "--resume"),
                    *("--config-file", str(CONFIGS / f"{config}.yaml"), "SEED", str(seed)),
                    *("DATALOADER.RANDOM_DATA_SEED", str(seed), "OUTPUT_DIR", f"output/{config}/seed{seed}"),
                ]
            )
