"""The options of `cst-d2 train`, which a run records with its images and holds every resumption to."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from cst_d2.datasets.snapshot import relocated, write_coco
from cst_d2.media.sampled_frames import frames_folder
from cst_d2.planning.selection import Paths, Selection, as_paths, read_given, select_images
from cst_d2.report.ancestors import record_ancestors
from cst_d2.runs.folder import RunFolder
from cst_d2.splitting.history import record_images
from cst_d2.splitting.identity import checksum
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.locking import locked

_SEVERAL = ("labeled", "unlabeled")
_PLACES = (*_SEVERAL, "val", "images")
_ROLES = {"labeled": "labelled", "unlabeled": "unlabelled", "val": "validation"}


@dataclass(frozen=True, kw_only=True)
class Request:
    """None stands for an option that was not given."""

    labeled: Paths = None
    unlabeled: Paths = None
    val: str | Path | None = None
    images: str | Path | None = None
    method: str | None = None
    model: str | None = None
    preset: str | None = None
    minutes: float | None = None
    labeled_count: int | None = None
    init: str | Path | None = None
    seed: int | None = None
    empty_is_background: bool | None = None

    def as_json(self) -> dict[str, Any]:
        """With absolute paths."""
        places = {key: [str(path.resolve()) for path in as_paths(getattr(self, key))] or None for key in _PLACES}
        single = {key: each[0] for key in ("val", "images") if (each := places[key])}
        return asdict(self) | places | single | {"init": self.init and str(self.init)}

    def filled_from(self, stored: dict[str, Any]) -> Request:
        """With the `stored` value of each option that was not given."""
        unsaid = [each.name for each in fields(self) if getattr(self, each.name) is None]
        return replace(self, **{key: stored.get(key) for key in unsaid})

    def select(self, weights: Sequence[str] = ()) -> Selection:
        return select_images(
            self.labeled,
            self.unlabeled,
            self.val,
            images=self.images,
            count=self.labeled_count,
            seed=self.seed or 0,
            empty_is_background=bool(self.empty_is_background),
            weights=weights,
        )


def first_request(folder: RunFolder) -> dict[str, Any]:
    """As it is stored. A request without a model is from when there was only one."""
    return {"model": "faster_rcnn"} | load_json(folder.request)


def record_start(
    folder: RunFolder, request: Request, overrides: Sequence[Any], selection: Selection, *, masks: bool, weights: str
) -> None:
    """Write the run's data folder: the request, the labels as they were read, and which images the run sees."""
    folder.data.mkdir(parents=True, exist_ok=True)
    settings = {"settings": overrides[::2], "values": [str(value) for value in overrides[1::2]]}
    left_out = sorted({checksum(file) for file in selection.left_out if Path(file).is_file()})
    write_json(folder.request, request.as_json() | settings | {"left_out": left_out})
    for role in _ROLES:
        file, dataset = folder.data / f"{role}.json", getattr(selection, role)
        file.unlink(missing_ok=True)
        if dataset.samples:
            write_coco(dataset, file, masks=masks, checksums=True)
    folder.seen.unlink(missing_ok=True)
    record_images(folder, *(getattr(selection, role).samples for role in _ROLES), weights=weights, most_read=math.inf)
    record_ancestors(folder, weights)


def require_same_request(request: Request, folder: RunFolder) -> None:
    """Only the data's place may differ, as it does on a node's own disk. The run then follows it there."""
    first = first_request(folder)
    first |= {key: [first[key]] for key in _SEVERAL if isinstance(first.get(key), str)}
    changed = {key: value for key, value in request.as_json().items() if value not in (None, first.get(key))}
    key = min(changed, key=_PLACES.__contains__, default="labeled")
    given = first.get(key) is not None and first[key] is not False
    started = f"with {_typed(key, first[key])}" if given else f"without {_typed(key, True)}"
    refusal = f"{folder.path} was started {started}, so it cannot be resumed with {_typed(key, changed.get(key, ()))}"
    if key not in _PLACES:
        raise UserError(f"{refusal}.")
    lists = {role: load_json(folder.data / f"{role}.json") for role in _ROLES}
    if not (changed or any(map(_mostly_gone, lists.values()))):  # they may have been reached through a link
        return

    cause = refusal if changed else f"Most images of {folder.path} are gone, and it cannot be resumed"
    now = request.filled_from(first)
    if gone := [path for key in _PLACES for path in as_paths(getattr(now, key)) if not path.exists()]:
        raise UserError(f"{gone[0]} does not exist. If the data has moved, name its new place as you resume.")
    with locked(folder.path, "training"):
        datasets = read_given(now.labeled, now.unlabeled, now.val, now.images).datasets()
        paths: dict[str, str] = {}
        for role, name in _ROLES.items():
            try:
                paths |= relocated(lists[role], datasets, labels=role != "unlabeled")
            except ValueError as error:
                raise UserError(f"{cause}: its {name} data would have {error}.") from error
        if "left_out" in first:
            known = {*first["left_out"], *map(checksum, paths.values())}
            if new := [s.file for dataset in datasets for s in dataset.samples if checksum(s.file) not in known]:
                raise UserError(f"{cause}: {len(new):,} images, such as {new[0]}, are new. Add data with --init.")
        for role, content in lists.items():
            if content:
                images = [image | {"file_name": paths[image["file_name"]]} for image in content["images"]]
                write_json(folder.data / f"{role}.json", content | {"images": images}, indent=None)
        if split := load_json(folder.split):
            write_json(folder.split, split | {"labeled": [paths.get(file, file) for file in split["labeled"]]})
        write_json(folder.request, first | changed)


def _typed(key: str, value: Any) -> str:
    """An option as the user would type it."""
    option = "--" + key.replace("_", "-")
    return option if value is True else " ".join(f"{option} {each}" for each in (value if key in _SEVERAL else [value]))


def _mostly_gone(snapshot: dict[str, Any]) -> bool:
    """Or whether any frame of a video is, which reading the data makes again."""
    files = [Path(image["file_name"]) for image in snapshot.get("images", ())]
    gone = [file for file in files if not file.is_file()]
    return 2 * len(gone) > len(files) or any(file.is_relative_to(frames_folder()) for file in gone)
