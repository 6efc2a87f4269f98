"""Records what a run of `cst-d2 train` was started with, and holds a resumption to the same options and data."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cst_d2.config.models import preset_file
from cst_d2.datasets.inputs import as_paths, read_inputs
from cst_d2.datasets.snapshot import relocated, write_coco
from cst_d2.media.sampled_frames import frames_folder
from cst_d2.planning.options import DATA_OPTIONS, TrainOptions, as_typed, stored_options
from cst_d2.planning.presets import PRESETS
from cst_d2.planning.selection import Selection
from cst_d2.report.ancestors import record_ancestors
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.history import record_images
from cst_d2.splitting.identity import checksum
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.locking import locked

_ROLE_NAMES = {"labeled": "labelled", "unlabeled": "unlabelled", "val": "validation"}


def record_start(
    folder: RunFolder,
    options: TrainOptions,
    overrides: Sequence[Any],
    selection: Selection,
    *,
    masks: bool,
    weights: str,
) -> None:
    """Writes a new run's data folder: its options, the labels as they were read, and which images it sees.

    Args:
        folder: The run's folder.
        options: The options, with the method, model and preset that were chosen.
        overrides: The KEY VALUE pairs that the user gave.
        selection: The run's images.
        masks: Whether to write the labels' masks too.
        weights: What the run starts from. If that lies in another run's folder, this run inherits that run's record.
    """
    folder.data.mkdir(parents=True, exist_ok=True)
    record = options.as_json() | {
        "settings": overrides[::2],
        "values": [str(value) for value in overrides[1::2]],
        "left_out": sorted({checksum(file) for file in selection.left_out if Path(file).is_file()}),
    }
    if options.model and options.preset:
        preset = PRESETS[preset_file(options.model, options.preset)]
        if math.isinf(preset.pixel_steps):  # otherwise the preset itself shortens a run on large images
            record["usual_steps"] = preset.steps[0]  # the verdict advises a longer run if this one is far shorter
    write_json(folder.request, record)

    datasets: dict[str, Dataset] = {role: getattr(selection, role) for role in _ROLE_NAMES}
    for role, dataset in datasets.items():
        folder.image_list(role).unlink(missing_ok=True)
        if dataset.samples:
            write_coco(dataset, folder.image_list(role), masks=masks, checksums=True)
    folder.seen.unlink(missing_ok=True)
    record_images(folder, *(dataset.samples for dataset in datasets.values()), weights=weights, most_read=math.inf)
    record_ancestors(folder, weights)


def stored_overrides(folder: RunFolder) -> list[Any]:
    """Returns the KEY VALUE pairs that a run was started with."""
    stored = stored_options(folder)
    pairs = zip(stored["settings"], stored.get("values", ()), strict=False)
    return [word for pair in pairs for word in pair]


def require_same_options(options: TrainOptions, folder: RunFolder) -> None:
    """Raises a `UserError` unless the run in `folder` can be resumed with these options.

    Only the place of the data may differ, as it does on a node's own disk. The run then follows the data there.
    """
    first = stored_options(folder)
    changed = {option: value for option, value in options.as_json().items() if value not in (None, first.get(option))}
    for option, value in changed.items():
        if option not in DATA_OPTIONS:
            raise UserError(_describe_change(folder, option, first.get(option), value) + ".")

    image_lists = {role: load_json(folder.image_list(role)) for role in _ROLE_NAMES}
    if changed:
        option, value = next(iter(changed.items()))
        refusal = _describe_change(folder, option, first.get(option), value)
    elif any(map(_has_lost_images, image_lists.values())):  # they may have been reached through a link
        refusal = f"Most images of {folder.path} are gone, and it cannot be resumed"
    else:
        return

    with locked(folder.path, "training"):
        new_paths = _find_moved_images(options.filled_from(first), image_lists, first.get("left_out"), refusal)
        _write_new_paths(folder, image_lists, new_paths)
        write_json(folder.request, first | changed)


def _describe_change(folder: RunFolder, option: str, first_value: Any, value: Any) -> str:
    if first_value is None or first_value is False:
        started = f"without {as_typed(option, True)}"
    else:
        started = f"with {as_typed(option, first_value)}"
    return f"{folder.path} was started {started}, so it cannot be resumed with {as_typed(option, value)}"


def _has_lost_images(image_list: dict[str, Any]) -> bool:
    """Says whether most of a list's files are gone, or any frame of a video, which reading the data makes again."""
    files = [Path(image["file_name"]) for image in image_list.get("images", ())]
    lost_files = [file for file in files if not file.is_file()]
    return 2 * len(lost_files) > len(files) or any(file.is_relative_to(frames_folder()) for file in lost_files)


def _find_moved_images(
    options: TrainOptions, image_lists: dict[str, dict[str, Any]], left_out: list[str] | None, refusal: str
) -> dict[str, str]:
    """Reads the data at its new place, and returns the new path of each of a run's images by its old one.

    Args:
        options: These say where the data is now.
        image_lists: The content of the run's COCO files, by role.
        left_out: The checksums of the images that the run read but did not use, if it recorded them.
        refusal: The start of the message if the data is not the same as at the run's start.
    """
    for option in DATA_OPTIONS:
        for path in as_paths(getattr(options, option)):
            if not path.exists():
                raise UserError(f"{path} does not exist. If the data has moved, name its new place as you resume.")
    datasets = read_inputs(options.labeled, options.unlabeled, options.val, options.images).datasets()

    new_paths: dict[str, str] = {}
    for role, role_name in _ROLE_NAMES.items():
        try:
            new_paths |= relocated(image_lists[role], datasets, labels=role != "unlabeled")
        except ValueError as error:
            raise UserError(f"{refusal}: its {role_name} data would have {error}.") from error

    if left_out is not None:
        known_checksums = {*left_out, *map(checksum, new_paths.values())}
        files = [sample.file for dataset in datasets for sample in dataset.samples]
        added = [file for file in files if checksum(file) not in known_checksums]
        if added:
            raise UserError(f"{refusal}: {len(added):,} images, such as {added[0]}, are new. Add data with --init.")
    return new_paths


def _write_new_paths(folder: RunFolder, image_lists: dict[str, dict[str, Any]], new_paths: dict[str, str]) -> None:
    for role, image_list in image_lists.items():
        if image_list:
            images = [image | {"file_name": new_paths[image["file_name"]]} for image in image_list["images"]]
            write_json(folder.image_list(role), image_list | {"images": images}, indent=None)
    split = load_json(folder.split)
    if split:
        write_json(folder.split, split | {"labeled": [new_paths.get(file, file) for file in split["labeled"]]})
