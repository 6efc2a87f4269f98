"""The options of `cst-d2 train`, which a run records and holds every resumption to."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cst_d2.data.selection import Selection, select_images
from cst_d2.data.snapshot import relocated
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.locking import locked
from cst_d2.utils.run_folder import RunFolder

DEFAULT_MODEL = "faster_rcnn"
_PLACES = ("labeled", "unlabeled", "val", "images")
_ROLES = {"labeled": "labelled", "unlabeled": "unlabelled", "val": "validation"}


@dataclass(frozen=True, kw_only=True)
class Request:
    labeled: Path
    unlabeled: Path | None = None
    val: Path | None = None
    images: Path | None = None
    method: str | None = None
    model: str | None = None
    preset: str | None = None
    minutes: float | None = None
    labeled_count: int | None = None
    init: str | None = None
    seed: int = 0
    empty_is_background: bool = False

    def as_json(self) -> dict[str, Any]:
        return {key: str(value.resolve()) if isinstance(value, Path) else value for key, value in asdict(self).items()}

    def select(self) -> Selection:
        return select_images(
            self.labeled,
            self.unlabeled,
            self.val,
            images=self.images,
            count=self.labeled_count,
            seed=self.seed,
            empty_is_background=self.empty_is_background,
        )


def first_request(folder: RunFolder) -> dict[str, Any]:
    return {"model": DEFAULT_MODEL} | load_json(folder.request)


def require_same_request(request: Request, folder: RunFolder) -> None:
    """Only the data's place may differ, as it does on a node's own disk. The run then follows it there."""
    first = first_request(folder)
    changed = {key: value for key, value in request.as_json().items() if value not in (None, first.get(key))}
    key = min(changed, key=_PLACES.__contains__, default="labeled")
    option = "--" + key.replace("_", "-")
    started = f"without {option}" if first.get(key) is None else f"with {option} {first[key]}"
    refusal = f"{folder.path} was started {started}, so it cannot be resumed with {option} {getattr(request, key)}"
    if key not in _PLACES:
        raise UserError(f"{refusal}.")
    lists = {role: load_json(folder.data / f"{role}.json") for role in _ROLES}
    if not (changed or any(map(_mostly_gone, lists.values()))):  # they may have been reached through a link
        return

    unsaid: dict[str, Any] = {key: Path(first[key]) for key in _PLACES if first.get(key) and not getattr(request, key)}
    with locked(folder.path, "training"):
        selection = replace(request, labeled_count=first["labeled_count"], **unsaid).select()
        for role, name in _ROLES.items():
            try:
                lists[role] = relocated(lists[role], getattr(selection, role))
            except ValueError as error:
                cause = refusal if changed else f"Most images of {folder.path} are gone, and it cannot be resumed"
                raise UserError(f"{cause}: its {name} data would have {error}.") from error
        for role, content in lists.items():
            if content["images"]:
                write_json(folder.data / f"{role}.json", content, indent=None)
        if split := load_json(folder.split):
            names = {Path(file).name for file in split["labeled"]}
            files = [sample.file for sample in selection.labeled.samples if Path(sample.file).name in names]
            write_json(folder.split, split | {"labeled": files})
        write_json(folder.request, first | changed)


def _mostly_gone(snapshot: dict[str, Any]) -> bool:
    images = snapshot.get("images", ())
    return 2 * sum(not Path(image["file_name"]).is_file() for image in images) > len(images)
