"""The names of the files in a run's folder."""

from dataclasses import dataclass
from pathlib import Path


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
    def data(self) -> Path:
        """Where `cst-d2 train` keeps the labels as it read them."""
        return self.path / "data"

    @property
    def request(self) -> Path:
        return self.data / "request.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def best(self) -> Path:
        return self.path / "model_best.pth"

    @property
    def final(self) -> Path:
        return self.path / "model_final.pth"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"model_{step:07d}.pth"

    def checkpoints(self) -> list[Path]:
        """The periodic ones, oldest first."""
        return sorted(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))
