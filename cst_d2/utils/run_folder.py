"""The names of the files in a run's folder."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json

FORMAT_VERSION = 1  # of checkpoints and of run folders


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def split(self) -> Path:
        return self.path / "split.json"

    @property
    def marks(self) -> Path:
        """A checksum of each image's name and labels, in a run that has no `seen`."""
        return self.path / "images.json"

    @property
    def data(self) -> Path:
        """Where `cst-d2 train` keeps the labels as it read them."""
        return self.path / "data"

    @property
    def request(self) -> Path:
        return self.data / "request.json"

    @property
    def seen(self) -> Path:
        """The images that the run and its ancestors trained on, and those that it was validated on."""
        return self.data / "seen.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    def results_of(self, test_set: str) -> Path:
        """A run with several DATASETS.TEST has one for each."""
        return self.path / "inference" / short_name(test_set) / "results.json"

    @property
    def evidence(self) -> Path:
        return self.path / "evidence.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def rounds(self) -> Path:
        """Only `cst-d2 rounds` writes this: its members, and the scores of its finished rounds."""
        return self.path / "rounds.json"

    def member(self, round_number: int, name: str) -> Path:
        return self.path / f"round{round_number}" / name

    @property
    def best(self) -> Path:
        return self.path / "model_best.pth"

    @property
    def final(self) -> Path:
        return self.path / "model_final.pth"

    @property
    def previous(self) -> Path:
        """The last periodic checkpoint of a finished run."""
        return self.path / "model_previous.pth"

    def require_known_format(self) -> None:
        require_format(self.path, load_json(self.split).get("cst_d2_format", 1))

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
