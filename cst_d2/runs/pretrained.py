"""Pretrained weights from Hugging Face: downloading timm's, and recording which revision a run started from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.runs.folder import RunFolder
from cst_d2.runs.history import run_of
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.spelling import did_you_mean

TIMM = "timm://"
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


class DownloadFailed(UserError):
    """Weights could not be downloaded. Its `__cause__` says why."""

    @classmethod
    def of(cls, source: str, cause: Exception) -> DownloadFailed:
        """Returns the error for the weights `source`, with advice for a machine that has no network."""
        return cls(
            f"The download of {source} failed: {str(cause).rstrip('.')}. If this machine has no network, get it with "
            "`cst-d2 fetch` on one that has, or set MODEL.WEIGHTS to a local file."
        )


def split_timm_source(source: str) -> tuple[str, str]:
    """Returns the model's name and the revision in `timm://NAME@REVISION`. The revision is "" if none is stated."""
    name, _, revision = source.removeprefix(TIMM).partition("@")
    return name, revision


def timm_pretrained_config(name: str) -> Any:
    """Returns timm's description of a model's pretrained weights, with their `hf_hub_id`, `mean` and `std`.

    Raises:
        UserError: If timm has no such model.
    """
    import timm  # which takes seconds

    try:
        return timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        suggestion = did_you_mean(name, timm.list_pretrained())
        raise UserError(f"timm has no pretrained model named {name}.{suggestion}") from error


def pixel_normalization(mean: Sequence[float], std: Sequence[float]) -> tuple[list[float], list[float]]:
    """Returns MODEL.PIXEL_MEAN and MODEL.PIXEL_STD for timm's `mean` and `std`, which are for pixels from 0 to 1."""
    return [round(255 * value, 3) for value in mean], [round(255 * value, 3) for value in std]


def create_pretrained(source: str, **options: Any) -> Any:
    """Returns the timm model that `timm://NAME` or `timm://NAME@REVISION` names, with its pretrained weights.

    Without a stated revision it takes the one in the local cache, if there is one, and so needs no network.

    Args:
        source: The name, with or without `timm://`.
        options: Further arguments of `timm.create_model`.
    """
    import timm

    name, revision = split_timm_source(source)
    repository = timm_pretrained_config(name).hf_hub_id
    if repository:
        pin = f"@{revision}" if revision else _cached_revision(repository)
        options["pretrained_cfg_overlay"] = {"hf_hub_id": repository + pin}
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # timm and the hub's client share no base class
        raise DownloadFailed.of(source, error) from error


def record_revisions(folder: RunFolder, cfg: CfgNode) -> None:
    """Writes a new run's pretrained.json, which has `SOURCE@REVISION` for each key that names weights on the hub.

    Call it after the weights have been loaded. A run that starts from another run takes over that run's record.
    """
    weights = cfg.MODEL.WEIGHTS
    revisions = {}
    if Path(weights).is_file() and run_of(weights).config.exists():  # its checkpoint holds every pretrained part
        revisions = load_json(run_of(weights).pretrained)
    elif weights:
        sources = {"MODEL.WEIGHTS": weights, "MODEL.BACKBONE.DETAIL_WEIGHTS": cfg.MODEL.BACKBONE.DETAIL_WEIGHTS}
        revisions = {key: _pinned_timm_source(source) for key, source in sources.items() if source.startswith(TIMM)}
    mask_model = cfg.SEMISUPNET.CORNERS.MODEL
    if mask_model and not Path(mask_model).exists():
        revisions["SEMISUPNET.CORNERS.MODEL"] = mask_model + _cached_revision(mask_model)
    if revisions:
        write_json(folder.pretrained, revisions)


def _pinned_timm_source(source: str) -> str:
    """Returns a `timm://` source with the revision that the local cache holds for it."""
    import timm

    name, revision = split_timm_source(source)
    repository = getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None)
    return TIMM + name + _cached_revision(repository, revision) if repository else source


def _cached_revision(repository: str, revision: str = "") -> str:
    """Returns "@" and the commit of a repository's weights in the local cache, or "" if they are not there."""
    from huggingface_hub import try_to_load_from_cache

    for file_name in _HUB_FILES:
        path = try_to_load_from_cache(repository, file_name, revision=revision or None)
        if isinstance(path, str):
            return "@" + Path(path).parent.name  # the cache keeps a file in snapshots/COMMIT/
    return ""
