"""The images of all rounds, their fingerprints, and their pseudo-labels and pseudo-masks."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from cst_d2.data.catalog import WHERE_DATA_GOES, data_path
from cst_d2.data.splits import drawn_split
from cst_d2.datasets.formats import coco
from cst_d2.datasets.listing import Listing
from cst_d2.datasets.snapshot import write_coco
from cst_d2.planning.selection import Selection, select_images
from cst_d2.pseudo_masks.write import describe_masks, make_masks, without_placeholders
from cst_d2.rounds.settings import Settings
from cst_d2.rounds.stages import Stages
from cst_d2.splitting.history import inherited_history
from cst_d2.splitting.holdout import divide
from cst_d2.splitting.identity import checksum, find_copies, find_siblings, identities, sibling_images
from cst_d2.structures.coco import as_coco
from cst_d2.structures.dataset import Annotation, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json


def read_images(settings: Settings, earlier_val: Path | None = None) -> Selection:
    """The labelled, unlabelled and validation images. `earlier_val` is the COCO file that an earlier start wrote."""
    data = settings.data
    labeled, unlabeled, val, images = map(_paths, (data.labeled, data.unlabeled, data.val, data.images))
    if not labeled:
        raise UserError("DATA.LABELED must name the labelled data.")
    if missing := [str(path) for path in labeled + unlabeled + val + images if not path.exists()]:
        raise UserError("\n  ".join(["Data is missing:", *missing]) + f"\n{WHERE_DATA_GOES}")
    weights = [settings.member_value(name, "MODEL.WEIGHTS") for name in settings.members]
    selection = select_images(
        labeled,
        unlabeled,
        next(iter(val), None),
        images=next(iter(images), None),
        count=data.labeled_count or None,
        seed=settings.seed,
        empty_is_background=data.empty_is_background,
        held_out=data.hold_out,
        weights=weights,
        held_before=partial(_held_before, earlier_val, data.hold_out, weights) if earlier_val else None,
    )
    pool = selection.unlabeled.samples
    if not selection.val.samples:
        raise UserError("DATA.LABELED has too few images to hold any out, and rounds are chosen on them. Set DATA.VAL.")
    if settings.rounds and not pool:
        raise UserError(
            "Pseudo-labelling needs unlabelled images: set DATA.UNLABELED or DATA.LABELED_COUNT, or ROUNDS 0."
        )
    drawn = drawn_split(len(pool), data.unlabeled_count or len(pool), settings.seed)
    # The pool takes the labelled data's classes and ids, so that the prediction files have them.
    selection.unlabeled = replace(selection.labeled, samples=[pool[at] for at in sorted(drawn)])
    selection.val.class_ids = selection.labeled.class_ids
    return selection


def _paths(names: str | list[str] | None) -> list[Path]:
    return [data_path(str(name)) for name in (names if isinstance(names, list) else [names]) if name]


def _held_before(earlier_val: Path, share: float, weights: list[str], labeled: Dataset) -> set[str]:
    """The files of `labeled` that an earlier start held out, since another choice would redo every stage.

    There are none if the share has changed, if one is gone, or if they would leak into training.
    """
    by_name = dict(zip(Listing.of(labeled).names, (sample.file for sample in labeled.samples), strict=True))
    files = set()
    for image in load_json(earlier_val).get("images", ()):
        parts = Path(image["file_name"]).parts
        tails = ("/".join(parts[at:]) for at in range(len(parts)))  # the data may have moved
        files.add(next((by_name[tail] for tail in tails if tail in by_name), ""))
    if "" in files or len(files) != max(1, round(share * len(labeled.samples))):
        return set()
    (rest, held), trained = divide(labeled, files), inherited_history(weights).trained
    leaks = sibling_images(rest, held) or find_copies(trained, own := identities(held)) or find_siblings(trained, own)
    return set() if leaks else files


def fingerprint(dataset: Dataset | None, *, masks: bool = True) -> str | None:
    """A digest of a data set's labels and of its images' names and content, but not of the folder they are in."""
    if dataset is None:
        return None
    content = as_coco(dataset, masks=masks)
    for image, name in zip(content["images"], Listing.of(dataset).names, strict=True):
        image["file_name"] = [name, checksum(image["file_name"])]
    return digest(content)


def model_labeled(images: Dataset, detections: list[Detections]) -> Dataset:
    """`images` with these boxes as labels. One without a box is left out: it likelier holds a miss than nothing."""
    samples = [
        replace(
            sample,
            annotations=tuple(map(Annotation, map(tuple, found.boxes.tolist()), found.classes.tolist(), strict=False)),
        )
        for sample, found in zip(images.samples, detections, strict=True)
        if len(found)
    ]
    return replace(images, samples=samples)


def with_masks(stages: Stages, stage: str, dataset: Dataset, model: str) -> Dataset:
    """The data set with a mask for every object, made in a stage of its own."""

    def work(folder: Path) -> None:
        samples = []
        for sample, masks in make_masks(without_placeholders(dataset), model, folder / "journal"):
            labels = (replace(label, mask=masks.get(at, label.mask)) for at, label in enumerate(sample.annotations))
            samples.append(replace(sample, annotations=tuple(labels)))
        write_coco(replace(dataset, samples=samples), folder / "labels.json", description=describe_masks(model))

    if not dataset.samples:
        return dataset
    folder = stages.run(stage, [model, fingerprint(dataset)], work)
    (folder / "journal").unlink(missing_ok=True)
    records = coco.read(folder / "labels.json", None).records  # taken by position, for the images may have moved
    samples = [
        replace(sample, annotations=tuple(label for _, label in record.annotations))
        for sample, record in zip(dataset.samples, records, strict=True)
    ]
    return replace(dataset, samples=samples)
