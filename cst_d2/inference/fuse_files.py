"""`cst-d2 fuse`: prediction files and runs in, one prediction file out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from cst_d2.datasets.data_files import files_of_data
from cst_d2.datasets.listing import Listing, read_listing
from cst_d2.datasets.reading import read_unlabeled
from cst_d2.datasets.seal import seal
from cst_d2.ensemble.ensemble import EGGS, Ensemble
from cst_d2.ensemble.image_matching import common_split
from cst_d2.ensemble.joining import joint_listing, place
from cst_d2.ensemble.prediction_files import ImagePredictions, Predictions, read_predictions, write_predictions
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import require_new
from cst_d2.utils.parallel import in_processes
from cst_d2.utils.progress import tracked

logger = logging.getLogger(__name__)
_UNKNOWN_SIDE = 10**9  # of an image whose size no input states, so that no box is clipped to it


def choose_ensemble(inputs: Sequence[Path], preset: str | None, fallback: Path | None, **settings: Any) -> Ensemble:
    """Turns the options of `cst-d2 fuse` into a checked `Ensemble`.

    Args:
        inputs: The prediction files and runs, which are the ensemble's members.
        preset: `eggs` to start from the egg paper's settings, or None to start from the defaults.
        fallback: The path, name or stem of the input that fills empty images.
        settings: Fields of `Ensemble` to change. Those that are None are left as they are.
    """
    ensemble = EGGS if preset else Ensemble(fill_empty=fallback is not None)
    ensemble = replace(ensemble, **{name: value for name, value in settings.items() if value is not None})
    ensemble.check(len(inputs))
    if fallback:
        return replace(ensemble, fallback=_index_of_fallback(inputs, fallback))
    if preset and ensemble.fill_empty:
        return replace(ensemble, fallback=_index_of_tood(inputs))
    return ensemble


def _index_of_fallback(inputs: Sequence[Path], fallback: Path) -> int:
    by_path = [index for index, path in enumerate(inputs) if path.resolve() == fallback.resolve()]
    by_name = [index for index, path in enumerate(inputs) if str(fallback) in (path.name, path.stem)]
    indices = by_path or by_name
    if len(indices) != 1:
        raise UserError(f"--fallback {fallback} must name exactly one of the inputs.")
    return indices[0]


def _index_of_tood(inputs: Sequence[Path]) -> int:
    by_name = [index for index, path in enumerate(inputs) if "tood" in path.name.lower()]
    by_folder = [index for index, path in enumerate(inputs) if "tood" in path.parent.name.lower()]
    indices = by_name or by_folder
    if len(indices) != 1:
        raise UserError(
            f"--preset eggs fills empty images from TOOD, but {len(indices)} inputs have that in their name. "
            "Name one with --fallback, or pass --no-fill-empty."
        )
    return indices[0]


def fuse_files(
    inputs: Sequence[Path],
    out: Path,
    ensemble: Ensemble,
    *,
    file_format: str | None = None,
    data: Path | None = None,
    split: str | None = None,
    images: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Fuses the boxes of several models into one prediction file.

    Args:
        inputs: Prediction files, and folders of runs. A run predicts the images of `data`, or else of `images`.
        out: The file to write.
        ensemble: How the boxes are fused.
        file_format: `coco`, `challenge` or `labels`. By default it is that of the first input with an image.
        data: Labels that say what the ids of images and classes mean.
        split: The split of `data`.
        images: The folder with the images.
        overwrite: Whether `out` may exist already. It may never be an input.
    """
    require_new(out, overwrite, chain(inputs, files_of_data(data, images) if data else ()))
    listing = read_listing(data, split, images) if data else None
    members = _read_members(inputs, listing, images)
    members_with_images = [member for member in members if member.images]
    file_format = file_format or (members_with_images or members)[0].format
    if listing is None:
        listing = joint_listing(members)
        _require_enough_for_format(file_format, members_with_images, listing)
    elif file_format != "labels" and not listing.dataset.class_ids:
        raise UserError(f"The {file_format} format numbers the classes, and {data} does not. Use --format labels.")

    classes = listing.dataset.classes
    by_image = list(zip(*(place(member, listing) for member in members), strict=True))
    box_counts = []

    def fused_images() -> Iterator[Detections]:
        """Yields each image's result, so that it is written while later ones are still being fused."""
        results = tracked(in_processes(ensemble, by_image), "Fusing", len(by_image))
        for sample, fused in zip(listing.dataset.samples, results, strict=True):
            box_counts.append(len(fused))
            if file_format == "labels":  # which could pass for a person's
                fused = seal(fused, classes, (sample.width or _UNKNOWN_SIDE, sample.height or _UNKNOWN_SIDE))
            yield fused

    cuts = [ensemble.threshold, ensemble.min_score, ensemble.abstain_below]
    cuts += [member.threshold for member in members if member.threshold]
    name_classes = not listing.is_data and any(member.class_names for member in members)
    write_predictions(
        out,
        file_format,
        listing,
        fused_images(),
        threshold=max(cuts),
        split=_split_of_images(members, listing),
        name_classes=name_classes,
    )
    filled_count = sum(count > 0 for count in box_counts)
    summary = f"{sum(box_counts):,} boxes in {filled_count:,} of {len(box_counts):,} images"
    logger.info("%s are in %s, in the %s format.", summary, out, file_format)


def _split_of_images(members: Sequence[Predictions], listing: Listing) -> str | None:
    """Returns the split that the fused images are from, so that `score` does not take them for their namesakes."""
    if listing.is_data:
        return common_split(sample.file for sample in listing.dataset.samples)
    stated_splits = {member.split for member in members if member.split}
    return stated_splits.pop() if len(stated_splits) == 1 else None


def _read_members(inputs: Sequence[Path], listing: Listing | None, images: Path | None) -> list[Predictions]:
    """Reads each input that is a file, and lets each run predict."""
    files = [path for path in inputs if not path.is_dir()]
    runs = [path for path in inputs if path.is_dir()]
    by_path = dict(zip(files, in_processes(read_predictions, files, fewest=1), strict=True))
    if runs:
        if listing is None and images:
            listing = Listing.of(read_unlabeled(images, videos=False))
        if listing is None:
            raise UserError(f"{runs[0]} is a folder. To fuse a run, name the images with --images or --data.")
        by_path |= {run: _predict(run, listing) for run in runs}
    return [by_path[path] for path in inputs]


def _predict(run_folder: Path, listing: Listing) -> Predictions:
    """Returns all that a run detects in the images of `listing`, as if a file held it."""
    from cst_d2.inference.run import load_member  # files alone need no PyTorch

    samples = listing.dataset.samples
    missing = [sample.file for sample in samples if not Path(sample.file).is_file()]
    if missing:
        raise UserError(
            f"{len(missing):,} images, such as {missing[0]}, were not found. Name their folder with --images."
        )
    run = load_member(run_folder)
    images = [
        ImagePredictions(name, None, (sample.width, sample.height), detections)
        for name, sample, detections in zip(listing.names, samples, run.detect_all(samples), strict=True)
    ]
    category_ids = [str(number) for number in range(1, len(run.classes) + 1)]
    split = common_split(sample.file for sample in samples)
    return Predictions(run_folder, "labels", images, category_ids, run.classes, split=split)


def _require_enough_for_format(file_format: str, members: Sequence[Predictions], listing: Listing) -> None:
    """Refuses a format whose ids or names would have to be made up, since they would be scored wrongly."""
    input_formats = {member.format for member in members}
    image_ids = listing.image_ids
    has_true_image_ids = "labels" not in input_formats and len(set(image_ids) - {None}) == len(image_ids)

    if file_format == "coco" and not has_true_image_ids:
        lacking = "the data's image ids"
    elif file_format == "challenge" and None in listing.names:
        lacking = "file names"
    elif file_format == "challenge" and not all(member.true_category_ids for member in members):
        lacking = "the data's category ids"
    elif file_format == "labels" and input_formats - {"labels"}:
        lacking = "file and class names"
    else:
        return
    raise UserError(f"The {file_format} format has {lacking}, which these inputs lack. Name their labels with --data.")
