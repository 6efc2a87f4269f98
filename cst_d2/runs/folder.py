"""The names of the files in a run's folder."""

import re
import zlib
from pathlib import Path
from typing import Any

from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json

FORMAT_VERSION = 1  # of checkpoints and of run folders
FUSED, SUPERVISED = "fused", "supervised"  # the networks beside teacher1 and teacher2


class RunFolder:
    """docs/runs.md says what each file holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.split = path / "split.json"
        self.data = path / "data"  # where `cst-d2 train` keeps the labels as it read them
        self.request = self.data / "request.json"
        self.seen = self.data / "seen.json"  # the images that the run and its ancestors trained and validated on
        self.ancestors = self.data / "ancestors.json"  # the figures of the runs that --init links it to
        self.marks = path / "images.json"  # a checksum of each image's name and labels, in a run that has no `seen`
        self.metrics = path / "metrics.json"
        self.results = path / "results.json"
        self.evidence = path / "evidence.json"
        self.corners = path / "corners.json"  # from the first use of --corners
        self.report = path / "report.html"
        self.log = path / "log.txt"
        self.rounds = path / "rounds.json"  # only from `cst-d2 rounds`: its members, and the scores of its rounds
        self.best = path / "model_best.pth"
        self.final = path / "model_final.pth"
        self.previous = path / "model_previous.pth"  # the last periodic checkpoint of a finished run

    def results_of(self, test_set: str) -> Path:
        """A run with several DATASETS.TEST has one for each."""
        return self.path / "inference" / short_name(test_set) / "results.json"

    def member(self, round_number: int, name: str) -> Path:
        return self.path / f"round{round_number}" / name

    def require_known_format(self) -> None:
        require_format(self.path, load_json(self.split).get("cst_d2_format", 1))

    def read_results(self) -> dict[str, dict[str, Any]]:
        """The figures in results.json, by network. Notes that a user has added to the file are left out."""
        return {name: figures for name, figures in load_json(self.results).items() if isinstance(figures, dict)}

    def has_checkpoint(self) -> bool:
        return any(self.path.glob("model_*.pth"))

    def checkpoint(self, step: int) -> Path:
        return self.path / f"model_{step:07d}.pth"

    def checkpoints(self) -> list[Path]:
        """The periodic ones, oldest first."""
        return sorted(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))

    def result_checkpoint(self, which: str) -> Path:
        """The `best` or the `last` one; the other, if the run has only that."""
        last = [*self.checkpoints()[-1:], self.final]
        for path in [self.best, *last] if which == "best" else [*last, self.best]:
            if path.is_file():
                return path
        raise UserError(f"{self.path} has no checkpoint yet.")


def marked_network(results: dict[str, Any]) -> str | None:
    """The network that the content of a results.json marks as the default."""
    return next((network for network, figures in results.items() if figures.get("default")), None)


def short_name(dataset: str) -> str:
    """A data set's name, if that can be a folder's. Of a path, its stem and a checksum."""
    stem = re.sub(r"[^\w-]", "_", Path(dataset).stem)
    return stem if stem == dataset else f"{stem}-{zlib.crc32(dataset.encode(errors='replace')):08x}"


def read_rounds(folder: RunFolder) -> dict[str, Any]:
    summary = load_json(folder.rounds)
    require_format(folder.rounds, summary.get("cst_d2_format", 1))
    return summary


def require_format(file: str | Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{file} has format {version}, which needs a newer cst_d2.")
