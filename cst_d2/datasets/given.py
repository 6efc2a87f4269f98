"""To be deleted once its callers use `inputs` and `reading`."""

from dataclasses import dataclass, field
from pathlib import Path

from cst_d2.datasets.inputs import Paths, TrainingInputs, as_paths, read_inputs  # noqa: F401
from cst_d2.datasets.reading import read_truth  # noqa: F401

AGREEMENT = "Scores on them only say how well the run agrees with that model."


@dataclass
class Given(TrainingInputs):
    reviewed: set[str] = field(default_factory=set)
    untouched: list[set[str]] = field(default_factory=list)


def read_given(labeled: Paths, unlabeled: Paths, val: str | Path | None, images: str | Path | None) -> Given:
    inputs = read_inputs(labeled, unlabeled, val, images)
    return Given(**vars(inputs), untouched=[set() for _ in inputs.labeled])
