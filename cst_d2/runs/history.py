"""A run's record of the images that it and its ancestors saw. It holds after data is moved or an ancestor deleted.

`data/seen.json` has a list of rows for each role, `labeled`, `unlabeled` and `val`. A row holds an image's path, size,
checksum and thumbnail, and a checksum of its name and labels. `ancestors` has such lists without the last column.
"""

import json
import logging
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cst_d2.runs.folder import RunFolder
from cst_d2.splitting.identity import Identity, checksum, find_copies, identify_images, identities
from cst_d2.splitting.leaks import find_leaks
from cst_d2.splitting.overlaps import MOST_INDEXED, forget_features
from cst_d2.structures.dataset import MAY_VANISH, Dataset, Sample
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json

logger = logging.getLogger(__name__)

MOST_READ = 20_000  # images of one role. More are recorded by name and size, so that a run on COCO starts at once
_ROLES = {"labeled": "labelled", "unlabeled": "unlabelled", "val": "validation"}  # with their names in messages
# For each role, the label files that `train` or `rounds` wrote into the data folder of a run without a record.
_LABEL_FILES = {
    "labeled": ("labeled", "train_label", "model_labeled"),
    "unlabeled": ("unlabeled", "train_unlabel"),
    "val": ("val", "test"),
}
_SEEN_MESSAGES = {
    "trained": "The run was trained on %d of these %d images.",
    "unlabeled": "The run was trained on %d of these %d images, without labels.",
    "siblings": "%d of these %d images come from a photo, video or tiled picture that the run was trained on.",
    "validated": "%d of these %d images were the run's validation images.",
}


@dataclass
class History:
    """The images that a run has seen."""

    labeled: list[Identity] = field(default_factory=list)  # trained on by the run or an ancestor
    unlabeled: list[Identity] = field(default_factory=list)  # likewise, but without labels
    val: list[Identity] = field(default_factory=list)  # of the run itself

    @property
    def trained(self) -> list[Identity]:
        """All that was trained on, with or without labels."""
        return self.labeled + self.unlabeled


def run_of(weights: str | Path) -> RunFolder:
    """Returns the run that `weights` names: its folder, or a checkpoint in it."""
    path = Path(weights)
    return RunFolder(path if path.is_dir() else path.resolve().parent)


def read_history(folder: RunFolder) -> History:
    """Returns what a run and its ancestors saw; nothing for a folder that holds no run."""
    record = load_json(folder.seen)
    if not record:
        return _history_from_label_files(folder)
    rows = {role: record[role] + record["ancestors"].get(role, []) for role in _ROLES}
    return History(**{role: [_from_row(row) for row in rows[role]] for role in _ROLES})


def inherited_history(weights: Iterable[str | Path]) -> History:
    """Returns what the runs of these folders or checkpoints saw. Other weights, such as URLs, have no history."""
    local = [path for path in weights if path and os.path.exists(path)]  # noqa: PTH110  (Path raises on a long URL)
    return _joined([read_history(run_of(path)) for path in local])


def record_images(
    folder: RunFolder,
    labeled: Sequence[Sample],
    unlabeled: Sequence[Sample],
    val: Sequence[Sample],
    *,
    weights: str = "",
    most_read: float = MOST_READ,
) -> None:
    """Writes a run's record of the images that it sees.

    Args:
        folder: The run.
        labeled: The images that it trains on with labels.
        unlabeled: Those that it trains on without.
        val: Those that it is validated on.
        weights: Its starting weights. If they lie in another run's folder, it inherits that run's record.
        most_read: A role with more new images than this is recorded without opening them.
    """
    earlier = load_json(folder.seen) if folder.request.exists() else {}  # `cst-d2 train` has read every image
    known = {row[0]: _from_row(row) for role in _ROLES for row in earlier.get(role, ())}
    record: dict[str, Any] = {}
    for role, samples in zip(_ROLES, (labeled, unlabeled, val), strict=True):
        files = [os.path.abspath(sample.file) for sample in samples]  # noqa: PTH100
        new_files = [file for file in files if file not in known]
        known |= {image.file: image for image in identify_images(new_files, read=len(new_files) <= most_read)}
        record[role] = [[*_as_row(known[file]), _mark(sample)] for file, sample in zip(files, samples, strict=True)]

    ancestors = inherited_history([weights])
    inherited = {"labeled": [*map(_as_row, ancestors.labeled)], "unlabeled": [*map(_as_row, ancestors.unlabeled)]}
    record["ancestors"] = earlier.get("ancestors", inherited)
    folder.data.mkdir(parents=True, exist_ok=True)
    write_json(folder.seen, record, indent=None)


def warn_of_seen_images(folders: Iterable[RunFolder], dataset: Dataset) -> dict[str, int]:
    """Logs how many of the images that are to be scored these runs or their ancestors have seen.

    Returns:
        The number of images that were `trained` on with labels, trained on as `unlabeled`, are `siblings` of trained
        ones, and were `validated` on. Each image counts once, under the first of these that fits it.
    """
    history = _joined([read_history(folder) for folder in folders])
    images = identities(dataset) if history.labeled else []
    # The run kept its own validation images apart when it could still compare every file in detail.
    kept_apart = {image.checksum for image in history.val} - {image.checksum for image in history.trained}
    doubtful = [image for image in images if image.checksum not in kept_apart]
    trained = history.trained
    if len(trained) > MOST_INDEXED:  # too many to search for overlaps at every scoring, so only their names count
        trained = [image._replace(thumbnail=b"") for image in trained]
    matches: dict[str, Collection[str]] = {
        "trained": find_copies(history.labeled, doubtful),
        "unlabeled": find_copies(history.unlabeled, doubtful),
    }
    unseen = [image for image in doubtful if not any(image.file in files for files in matches.values())]
    matches["siblings"] = find_leaks(trained, unseen)
    matches["validated"] = find_copies(history.val, images)
    forget_features()

    counts: dict[str, int] = {}
    counted: set[str] = set()
    for kind, files in matches.items():
        counts[kind] = len(set(files) - counted)
        counted.update(files)
        if counts[kind]:
            level = logging.INFO if kind == "validated" else logging.WARNING
            logger.log(level, _SEEN_MESSAGES[kind], counts[kind], len(dataset.samples))
    return counts


def require_same_images(
    folder: RunFolder, labeled: Sequence[Sample], unlabeled: Sequence[Sample], val: Sequence[Sample]
) -> None:
    """Refuses to resume a run with other images or boxes. The images may have moved, and a few may be lost."""
    advice = "Resume with the data and the DATASETS and DATALOADER settings that the run was started with."
    record = load_json(folder.seen)
    for (role, name), samples in zip(_ROLES.items(), (labeled, unlabeled, val), strict=True):
        rows = record.get(role, [])
        recorded_marks = {row[-1] for row in rows} or set(load_json(folder.marks).get(name, ()))
        if not (samples and recorded_marks):  # a part that a run lacks may be added
            continue
        marks = [_mark(sample) for sample in samples]
        changed = [sample.file for sample, mark in zip(samples, marks, strict=True) if mark not in recorded_marks]
        changed = changed or _with_other_pixels(samples, [_from_row(row) for row in rows])
        if changed:
            subject = f"{len(changed):,} {name} images, such as {changed[0]},"
            raise UserError(f"{subject} are new to {folder.path} or have other boxes than at its start. {advice}")
        gone = len(recorded_marks - set(marks))
        if gone > max(1, MAY_VANISH * len(recorded_marks)):
            raise UserError(
                f"{gone:,} of the {len(recorded_marks):,} {name} images of {folder.path} are gone. {advice}"
            )


def _joined(histories: Sequence[History]) -> History:
    joined = History()
    for role in _ROLES:
        images = (image for history in histories for image in getattr(history, role))
        setattr(joined, role, list(dict.fromkeys(images)))
    return joined


def _history_from_label_files(folder: RunFolder, descendants: tuple[Path, ...] = ()) -> History:
    """Reads the history of a run without a record from its label files, which give paths and perhaps checksums."""
    history, split = History(), load_json(folder.split)
    if "unlabeled_images" not in split:
        return history
    for role, names in _LABEL_FILES.items():
        if role == "unlabeled" and not split["unlabeled_images"]:
            continue
        checksums = dict.fromkeys(split["labeled"] if role == "labeled" else (), "")
        for name in names:
            entries = load_json(folder.data / f"{name}.json").get("images", ())
            checksums |= {entry["file_name"]: entry.get("sha256", "") for entry in entries}
        for image in identify_images(checksums, read=len(checksums) <= MOST_READ):
            stored = checksums[image.file]
            is_unchanged = stored in ("", image.checksum)
            getattr(history, role).append(image if is_unchanged else Identity(image.file, 0, stored))

    parent = load_json(folder.request).get("init")
    if parent and Path(parent).exists() and folder.path not in descendants:
        ancestors = _history_from_label_files(run_of(parent), (*descendants, folder.path))
        history.labeled += ancestors.labeled
        history.unlabeled += ancestors.unlabeled
    return history


def _with_other_pixels(samples: Sequence[Sample], recorded: list[Identity]) -> list[str]:
    """Returns the files that show another picture than at the start, unless they are unreadable or too many."""
    if len(recorded) > MOST_READ:
        return []
    checksums = {image.checksum for image in recorded}
    names = {Path(image.file).name for image in recorded if image.checksum}
    files = [sample.file for sample in samples if Path(sample.file).name in names and Path(sample.file).is_file()]
    rewritten = identify_images(file for file in files if checksum(file) not in checksums)
    saved_again = find_copies(recorded, rewritten)
    return [image.file for image in rewritten if image.checksum and image.file not in saved_again]


def _mark(sample: Sample) -> int:
    """Returns a checksum of the image's name and labels."""
    labels = [[*map(float, label.box), label.category] for label in sample.annotations]
    return zlib.crc32(json.dumps([Path(sample.file).name, labels]).encode())


def _as_row(image: Identity) -> list[Any]:
    return [image.file, image.size, image.checksum, b64encode(image.thumbnail).decode()]


def _from_row(row: list[Any]) -> Identity:
    file, size, file_checksum, thumbnail = row[:4]
    return Identity(file, size, file_checksum, b64decode(thumbnail))
