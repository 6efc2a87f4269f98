"""The names of the files in a run's folder."""

from dataclasses import dataclass
from pathlib import Path

from cst_d2.errors import UserError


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

    def result_checkpoint(self, which: str) -> Path:
        """The `best` or the `last` one; the other, if the run has only that."""
        last = [*self.checkpoints()[-1:], self.final]
        for path in [self.best, *last] if which == "best" else [*last, self.best]:
            if path.is_file():
                return path
        raise UserError(f"{self.path} has no checkpoint yet.")
