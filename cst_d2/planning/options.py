"""The options of `cst-d2 train`, which a run records and to which it holds every resumption."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from cst_d2.config.models import METHOD_NAMES, MODELS, PRESET_NAMES
from cst_d2.datasets.inputs import Paths, as_paths
from cst_d2.planning.selection import Selection, select_images
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json
from cst_d2.utils.spelling import require_one_of

_REPEATABLE = ("labeled", "unlabeled")
DATA_OPTIONS = (*_REPEATABLE, "val", "images")
"""The options that say where the data is."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """What a user asks of `cst-d2 train`. `cst_d2.train` explains each option, and None means not given."""

    labeled: Paths = None
    unlabeled: Paths = None
    val: str | Path | None = None
    images: str | Path | None = None
    group: str | None = None
    method: str | None = None
    model: str | None = None
    preset: str | None = None
    minutes: float | None = None
    labeled_count: int | None = None
    init: str | Path | None = None
    seed: int | None = None
    empty_is_background: bool | None = None
    empty_is_unlabeled: bool | None = None

    def check(self) -> None:
        """Raises a `UserError` for a name or a number that no run can have."""
        for option, known_names in (("method", METHOD_NAMES), ("preset", PRESET_NAMES), ("model", MODELS)):
            if getattr(self, option) is not None:
                require_one_of(f"The {option}", getattr(self, option), known_names)
        if self.minutes is not None and not 0 < self.minutes < 1e6:
            raise UserError(f"--minutes must be above 0 and below a million, not {self.minutes:g}.")

    def as_json(self) -> dict[str, Any]:
        """Returns the options as plain values, with absolute paths to the data."""
        values = asdict(self)
        for option in DATA_OPTIONS:
            paths = [str(path.resolve()) for path in as_paths(getattr(self, option))]
            if not paths:
                values[option] = None
            else:
                values[option] = paths if option in _REPEATABLE else paths[0]
        if self.init:
            values["init"] = str(self.init)
        return values

    def filled_from(self, stored: dict[str, Any]) -> TrainOptions:
        """Returns these options with the `stored` value of each one that was not given."""
        missing = [option.name for option in fields(self) if getattr(self, option.name) is None]
        return replace(self, **{option: stored.get(option) for option in missing})

    def select(self, weights: Sequence[str] = ()) -> Selection:
        """Reads the data and divides it into labelled, unlabelled and validation images.

        Args:
            weights: The checkpoints that training starts from. What their runs trained on is not validated on.
        """
        return select_images(
            self.labeled,
            self.unlabeled,
            self.val,
            images=self.images,
            count=self.labeled_count,
            seed=self.seed or 0,
            empty_is_background=bool(self.empty_is_background),
            empty_is_unlabeled=bool(self.empty_is_unlabeled),
            group=self.group,
            weights=weights,
        )


def stored_options(folder: RunFolder) -> dict[str, Any]:
    """Returns the options that a run was started with, as `TrainOptions.as_json` gives them. It may be empty."""
    stored = load_json(folder.request)
    if not stored:
        return {}
    # The first released runs had only one model, and only one path for each option.
    single_paths = {option: [stored[option]] for option in _REPEATABLE if isinstance(stored.get(option), str)}
    return {"model": "faster_rcnn"} | stored | single_paths


def as_typed(option: str, value: Any) -> str:
    """Returns an option with its value as a user would type it, such as `--labeled-count 8`."""
    flag = "--" + option.replace("_", "-")
    if value is True:
        return flag
    values = value if option in _REPEATABLE else [value]
    return " ".join(f"{flag} {item}" for item in values)
