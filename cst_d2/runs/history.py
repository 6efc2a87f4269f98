"""A run's record of the images that it and its ancestors saw. It holds after data is moved or an ancestor deleted."""

import json
import logging
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cst_d2.runs.folder import RunFolder
from cst_d2.splitting.identity import Identity, checksum, find_copies, find_siblings, identify_images, identities
from cst_d2.structures.dataset import MAY_VANISH, Dataset, Sample
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json

logger = logging.getLogger(__name__)
MOST_READ = 20_000  # images of one role. More are recorded by name and size, so that a run on COCO starts at once
_ROLES = {"labeled": "labelled", "unlabeled": "unlabelled", "val": "validation"}
# The label files in the data folder of a run without a record, which `train` or `rounds` wrote.
_LISTS = {
    "labeled": ("labeled", "train_label", "model_labeled"),
    "unlabeled": ("unlabeled", "train_unlabel"),
    "val": ("val", "test"),
}


@dataclass
class History:
    labeled: list[Identity] = field(default_factory=list)  # trained on by the run or an ancestor
    unlabeled: list[Identity] = field(default_factory=list)  # likewise, but without labels
    val: list[Identity] = field(default_factory=list)  # of the run itself

    @property
    def trained(self) -> list[Identity]:
        return self.labeled + self.unlabeled


def run_of(weights: str | Path) -> RunFolder:
    """Of a run's folder, or of a checkpoint in it."""
    return RunFolder(Path(weights) if Path(weights).is_dir() else Path(weights).resolve().parent)


def _joined(histories: Iterable[History]) -> History:
    listed = list(histories)
    return History(*([*dict.fromkeys(image for each in listed for image in getattr(each, role))] for role in _ROLES))


def inherited_history(weights: Iterable[str | Path]) -> History:
    """Of the runs that these folders or checkpoints belong to. Other weights, such as URLs, have none."""
    return _joined(read_history(run_of(each)) for each in weights if each and os.path.exists(each))  # noqa: PTH110


def record_images(
    folder: RunFolder,
    labeled: Sequence[Sample],
    unlabeled: Sequence[Sample],
    val: Sequence[Sample],
    *,
    weights: str = "",
    most_read: float = MOST_READ,
) -> None:
    """Write the run's record. If its starting `weights` lie in another run's folder, it inherits that run's."""
    earlier = load_json(folder.seen) if folder.request.exists() else {}  # `cst-d2 train` has read every image
    known = {row[0]: _identity(row) for role in _ROLES for row in earlier.get(role, ())}
    record: dict[str, Any] = {}
    for role, samples in zip(_ROLES, (labeled, unlabeled, val), strict=True):
        files = [os.path.abspath(sample.file) for sample in samples]  # noqa: PTH100
        new = [file for file in files if file not in known]
        known |= {image.file: image for image in identify_images(new, read=len(new) <= most_read)}
        record[role] = [[*_row(known[file]), _mark(sample)] for file, sample in zip(files, samples, strict=True)]
    before = inherited_history([weights])
    inherited = {role: list(map(_row, getattr(before, role))) for role in ("labeled", "unlabeled")}
    folder.data.mkdir(parents=True, exist_ok=True)
    write_json(folder.seen, record | {"ancestors": earlier.get("ancestors", inherited)}, indent=None)


def read_history(folder: RunFolder) -> History:
    """Empty for a folder that holds no run."""
    if not (record := load_json(folder.seen)):
        return _from_lists(folder)
    return History(*([*map(_identity, record[role] + record["ancestors"].get(role, []))] for role in _ROLES))


def _from_lists(folder: RunFolder, descendants: tuple[Path, ...] = ()) -> History:
    """For a run from before there were records: its lists give paths, and those of `cst-d2 train` checksums too."""
    history, split = History(), load_json(folder.split)
    if "unlabeled_images" not in split:
        return history
    for role, names in _LISTS.items():
        checksums = dict.fromkeys(split["labeled"] if role == "labeled" else (), "")
        for name in names if role != "unlabeled" or split["unlabeled_images"] else ():
            listed = load_json(folder.data / f"{name}.json").get("images", ())
            checksums |= {image["file_name"]: image.get("sha256", "") for image in listed}
        for image in identify_images(checksums, read=len(checksums) <= MOST_READ):
            stored = checksums[image.file]
            getattr(history, role).append(image if stored in ("", image.checksum) else Identity(image.file, 0, stored))
    if (init := load_json(folder.request).get("init")) and Path(init).exists() and folder.path not in descendants:
        before = _from_lists(run_of(init), (*descendants, folder.path))
        history.labeled += before.labeled
        history.unlabeled += before.unlabeled
    return history


def warn_of_seen_images(folders: Iterable[RunFolder], dataset: Dataset) -> dict[str, int]:
    """How many of the images these runs or their ancestors saw: `trained`, `unlabeled`, `siblings` and `validated`."""
    seen = _joined(map(read_history, folders))
    rest = identities(dataset) if seen.labeled else []
    searches: dict[str, tuple[Callable[..., Collection[str]], list[Identity], str]] = {
        "trained": (find_copies, seen.labeled, "The run was trained on %d of these %d images."),
        "unlabeled": (find_copies, seen.unlabeled, "The run was trained on %d of these %d images, without labels."),
        "siblings": (
            find_siblings,
            seen.trained,
            "%d of these %d images come from a photo, video or tiled picture that the run was trained on.",
        ),
        "validated": (find_copies, seen.val, "%d of these %d images were the run's validation images."),
    }
    counts, apart = {}, {image.checksum for image in seen.val} - {image.checksum for image in seen.trained}
    for kind, (find, known, message) in searches.items():
        # A moved original cannot be compared in detail, but the run did so for its own validation images.
        found = find(
            known, [image for image in rest if kind in ("siblings", "validated") or image.checksum not in apart]
        )
        counts[kind], rest = len(found), [image for image in rest if image.file not in found]
        if found:
            level = logging.INFO if kind == "validated" else logging.WARNING
            logger.log(level, message, len(found), len(dataset.samples))
    return counts


def require_same_images(
    folder: RunFolder, labeled: Sequence[Sample], unlabeled: Sequence[Sample], val: Sequence[Sample]
) -> None:
    """Refuse to resume with other images or boxes. The images may have moved, and a few may be lost."""
    advice = "Resume with the data and the DATASETS and DATALOADER settings that the run was started with."
    record = load_json(folder.seen)
    for (role, name), samples in zip(_ROLES.items(), (labeled, unlabeled, val), strict=True):
        rows = record.get(role, [])
        recorded = {row[-1] for row in rows} or set(load_json(folder.marks).get(name, ()))
        if not (samples and recorded):  # a part that a run lacks may be added
            continue
        marks = [_mark(sample) for sample in samples]
        new = [sample.file for sample, mark in zip(samples, marks, strict=True) if mark not in recorded]
        new = new or _with_other_pixels(samples, [*map(_identity, rows)])
        if new:
            what = f"{len(new):,} {name} images, such as {new[0]},"
            raise UserError(f"{what} are new to {folder.path} or have other boxes than at its start. {advice}")
        if (gone := len(recorded - set(marks))) > max(1, MAY_VANISH * len(recorded)):
            raise UserError(f"{gone:,} of the {len(recorded):,} {name} images of {folder.path} are gone. {advice}")


def _with_other_pixels(samples: Sequence[Sample], recorded: list[Identity]) -> list[str]:
    """Files that were unreadable at the start, or are now, do not count. Nor do those of very large sets."""
    if len(recorded) > MOST_READ:
        return []
    checksums, names = {image.checksum for image in recorded}, {Path(e.file).name for e in recorded if e.checksum}
    files = [sample.file for sample in samples if Path(sample.file).name in names and Path(sample.file).is_file()]
    changed = [image for image in identify_images(f for f in files if checksum(f) not in checksums) if image.checksum]
    same = find_copies(recorded, changed)
    return [image.file for image in changed if image.file not in same]


def _mark(sample: Sample) -> int:
    """A checksum of the image's name and labels."""
    labels = [[*map(float, label.box), label.category] for label in sample.annotations]
    return zlib.crc32(json.dumps([Path(sample.file).name, labels]).encode())


def _row(image: Identity) -> list[Any]:
    return [image.file, image.size, image.checksum, b64encode(image.thumbnail).decode()]


def _identity(row: list[Any]) -> Identity:
    return Identity(row[0], row[1], row[2], b64decode(row[3]))
