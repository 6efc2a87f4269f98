"""`cst-d2 fuse`: prediction files and runs in, one prediction file out."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cst_d2.datasets.listing import Listing, read_listing
from cst_d2.datasets.reading import read_unlabeled
from cst_d2.ensemble.ensemble import EGGS, Ensemble
from cst_d2.ensemble.joining import joint_listing, place
from cst_d2.ensemble.prediction_files import ImagePredictions, Predictions, read_predictions, write_predictions
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import require_new
from cst_d2.utils.parallel import in_processes

logger = logging.getLogger(__name__)


def choose_ensemble(inputs: Sequence[Path], preset: str | None, fallback: Path | None, **given: Any) -> Ensemble:
    """The preset, or else the defaults, with those of the `given` settings that are not None."""
    ensemble = EGGS if preset else Ensemble(fill_empty=fallback is not None)
    ensemble = replace(ensemble, **{name: value for name, value in given.items() if value is not None})
    ensemble.check(len(inputs))
    if fallback:
        named = [at for at, path in enumerate(inputs) if path.resolve() == fallback.resolve()]
        named = named or [at for at, path in enumerate(inputs) if str(fallback) in (path.name, path.stem)]
        if len(named) != 1:
            raise UserError(f"--fallback {fallback} must name exactly one of the inputs.")
    elif preset and ensemble.fill_empty:
        named = [at for at, path in enumerate(inputs) if "tood" in path.name.lower()]
        named = named or [at for at, path in enumerate(inputs) if "tood" in path.parent.name.lower()]
        if len(named) != 1:
            raise UserError(
                f"--preset {preset} fills empty images from TOOD, but {len(named)} inputs have that in their name. "
                "Name one with --fallback, or pass --no-fill-empty."
            )
    else:
        return ensemble
    return replace(ensemble, fallback=named[0])


def fuse_files(
    inputs: Sequence[Path],
    out: Path,
    ensemble: Ensemble,
    *,
    kind: str | None = None,
    data: Path | None = None,
    split: str | None = None,
    images: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Runs predict the images of `data`, or without it those in the folder `images`."""
    require_new(out, overwrite, [*inputs, *filter(None, [data])])
    paths = [path for path in inputs if not path.is_dir()]
    files = dict(zip(paths, in_processes(read_predictions, paths, fewest=1), strict=True))
    listing = read_listing(data, split, images) if data else None
    if runs := [path for path in inputs if path not in files]:
        if not (shown := listing or (images and Listing.of(read_unlabeled(images, videos=False)))):
            raise UserError(f"{runs[0]} is a folder. To fuse a run, name the images with --images or --data.")
        files |= _predict(runs, shown)
    members = [files[path] for path in inputs]
    kind = kind or next((member for member in members if member.images), members[0]).format
    if not listing:
        listing = joint_listing(members)
        _require_known(kind, members, listing)
    elif kind != "labels" and not listing.dataset.class_ids:
        raise UserError(f"The {kind} format numbers the classes, and {data} does not. Use --format labels.")

    sizes = []

    def fused() -> Iterator[Detections]:
        """Each image is written while later ones are still being fused."""
        for found in in_processes(ensemble, list(zip(*(place(member, listing) for member in members), strict=True))):
            sizes.append(len(found))
            yield found

    write_predictions(out, kind, listing, fused())
    counts = f"{sum(sizes):,} boxes in {sum(map(bool, sizes)):,} of {len(sizes):,} images"
    logger.info("%s are in %s, in the %s format.", counts, out, kind)


def _require_known(kind: str, members: Sequence[Predictions], listing: Listing) -> None:
    """Ids or names that were made up would be scored against the wrong images."""
    telling = [member for member in members if member.images]
    formats, ids = {member.format for member in telling}, listing.image_ids
    made_up = "the data's category ids" * any(not member.true_category_ids for member in telling)
    lacking = {
        "coco": "the data's image ids" * ("labels" in formats or None in ids or len(set(ids)) < len(ids)),
        "challenge": "file names" * (None in listing.names) or made_up,
        "labels": "file and class names" * bool(formats - {"labels"}),
    }[kind]
    if lacking:
        raise UserError(f"The {kind} format has {lacking}, which these inputs lack. Name their labels with --data.")


def _predict(folders: Sequence[Path], listing: Listing) -> dict[Path, Predictions]:
    from cst_d2.inference.run import load_member  # files alone need no Detectron2

    samples = listing.dataset.samples
    if missing := [sample.file for sample in samples if not Path(sample.file).is_file()]:
        raise UserError(
            f"{len(missing):,} images, such as {missing[0]}, were not found. Name their folder with --images."
        )
    predictions = {}
    for folder in folders:
        run = load_member(folder)
        images = [
            ImagePredictions(name, None, (sample.width, sample.height), found)
            for name, sample, found in zip(listing.names, samples, run.detect_all(samples), strict=True)
        ]
        ids = [str(number) for number in range(1, len(run.classes) + 1)]
        predictions[folder] = Predictions(folder, "labels", images, ids, run.classes)
    return predictions
