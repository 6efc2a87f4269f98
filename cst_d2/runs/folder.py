"""The names of the files in a run's folder. This needs no PyTorch."""

import re
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json

FORMAT_VERSION = 1  # of checkpoints and of run folders
# The networks that a run may have beside teacher1 and teacher2: their fusion, and the control.
FUSED = "fused"
SUPERVISED = "supervised"


class RunFolder:
    """The paths of a run's files, whether they exist or not. docs/runs.md says what each one holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.pretrained = path / "pretrained.json"  # the revisions of the downloaded weights
        self.split = path / "split.json"
        self.marks = path / "images.json"  # a checksum of each image's name and labels, in a run that has no `seen`

        self.data = path / "data"
        self.request = self.data / "request.json"  # the options of `cst-d2 train`
        self.seen = self.data / "seen.json"  # the images that the run and its ancestors trained and validated on
        self.ancestors = self.data / "ancestors.json"  # the figures of the runs that --init links it to

        self.log = path / "log.txt"
        self.metrics = path / "metrics.json"
        self.results = path / "results.json"
        self.evidence = path / "evidence.json"
        self.report = path / "report.html"
        self.corners = path / "corners.json"  # from the first use of --corners
        self.rounds = path / "rounds.json"  # only from `cst-d2 rounds`: its members, and the scores of its rounds

        self.best = path / "model_best.pth"
        self.final = path / "model_final.pth"
        self.previous = path / "model_previous.pth"  # the last periodic checkpoint of a finished run

    def image_list(self, role: str) -> Path:
        """Returns the COCO file that lists the images of one role, such as `labeled`, `unlabeled` or `val`."""
        return self.data / f"{role}.json"

    def results_of(self, test_set: str) -> Path:
        """Returns the results file of one test set, in a run that has several DATASETS.TEST."""
        return self.path / "inference" / short_name(test_set) / "results.json"

    def member(self, round_number: int, name: str) -> Path:
        """Returns the folder of one member's run in one round of `cst-d2 rounds`."""
        return self.path / f"round{round_number}" / name

    def require_known_format(self) -> None:
        """Raises a `UserError` if a newer version of cst_d2 wrote this run."""
        require_format(self.path, load_json(self.split).get("cst_d2_format", 1))

    def read_results(self) -> dict[str, dict[str, Any]]:
        """Returns the figures in results.json, by network. Notes that a user has added to the file are left out."""
        return {name: figures for name, figures in load_json(self.results).items() if isinstance(figures, dict)}

    def has_checkpoint(self) -> bool:
        """Says whether the run has saved any checkpoint."""
        return any(self.path.glob("model_*.pth"))

    def checkpoint(self, step: int) -> Path:
        """Returns the path of the periodic checkpoint after `step` steps."""
        return self.path / f"model_{step:07d}.pth"

    def checkpoints(self) -> list[Path]:
        """Returns the periodic checkpoints that exist, the oldest first."""
        return sorted(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))

    def result_checkpoint(self, which: str) -> Path:
        """Returns the `best` or the `last` checkpoint, or the other of the two if the run has only that."""
        last = [*self.checkpoints()[-1:], self.final]  # a finished run has a periodic one only if it was made longer
        candidates = [self.best, *last] if which == "best" else [*last, self.best]
        for path in candidates:
            if path.is_file():
                return path
        raise UserError(f"{self.path} has no checkpoint yet.")


def marked_network(results: dict[str, Any]) -> str | None:
    """Returns the network that the content of a results.json marks as the default, if it marks one."""
    return next((network for network, figures in results.items() if figures.get("default")), None)


def shown_name(network: str, networks: Collection[str]) -> str:
    """Returns what messages and pages call one of a run's `networks`. A run's only network is just the detector."""
    is_alone = all(name.startswith("teacher1") for name in networks)  # it may also be there with `+corners`
    return network.replace("teacher1", "detector") if is_alone else network


def class_thresholds(figures: dict[str, Any], classes: Sequence[str]) -> np.ndarray:
    """Returns (K,): each class's score threshold in a network's figures. One that has none takes the common one."""
    by_name = figures.get("thresholds", {})
    return np.array([by_name.get(name, figures["threshold"]) for name in classes], float)


def short_name(dataset: str) -> str:
    """Returns a folder name for a data set: its own name if that can be one, or else its stem and a checksum."""
    stem = re.sub(r"[^\w-]", "_", Path(dataset).stem)
    if stem == dataset:
        return stem
    checksum = zlib.crc32(dataset.encode(errors="replace"))
    return f"{stem}-{checksum:08x}"


def read_rounds(folder: RunFolder) -> dict[str, Any]:
    """Returns the content of a folder's rounds.json, which is empty unless `cst-d2 rounds` wrote the folder."""
    summary = load_json(folder.rounds)
    require_format(folder.rounds, summary.get("cst_d2_format", 1))
    return summary


def require_format(file: str | Path, version: int) -> None:
    """Raises a `UserError` if the format `version` that a file states is newer than this package's."""
    if version > FORMAT_VERSION:
        raise UserError(f"{file} has format {version}, which needs a newer cst_d2.")
