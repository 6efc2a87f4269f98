"""The images of all rounds, and what a stage knows them by."""

from dataclasses import replace
from pathlib import Path

from cst_d2.data.catalog import WHERE_DATA_GOES, data_path
from cst_d2.data.identity import checksum
from cst_d2.data.listing import Listing
from cst_d2.data.readers import coco
from cst_d2.data.selection import Selection, select_images
from cst_d2.data.snapshot import as_coco, write_coco
from cst_d2.data.splits import drawn_split
from cst_d2.pseudo_masks.write import describe_masks, make_masks, without_placeholders
from cst_d2.rounds.settings import Settings
from cst_d2.rounds.stages import Stages
from cst_d2.structures.dataset import Annotation, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest
from cst_d2.utils.errors import UserError


def read_images(settings: Settings) -> Selection:
    data = settings.data
    if not data.labeled:
        raise UserError("DATA.LABELED must name the labelled data.")
    paths = [data_path(name) if name else None for name in (data.labeled, data.unlabeled, data.val, data.images)]
    if missing := [str(path) for path in paths if path and not path.exists()]:
        raise UserError("\n  ".join(["Data is missing:", *missing]) + f"\n{WHERE_DATA_GOES}")
    selection = select_images(
        data_path(data.labeled),
        *paths[1:3],
        images=paths[3],
        count=data.labeled_count or None,
        seed=settings.seed,
        empty_is_background=data.empty_is_background,
        held_out=data.hold_out,
    )
    pool = selection.unlabeled.samples
    if not selection.val.samples:
        raise UserError(
            f"{data.labeled} has too few images to hold any out, and rounds are chosen on them. Set DATA.VAL."
        )
    if settings.rounds and not pool:
        raise UserError(
            "Pseudo-labelling needs unlabelled images: set DATA.UNLABELED or DATA.LABELED_COUNT, or ROUNDS 0."
        )
    drawn = drawn_split(len(pool), data.unlabeled_count or len(pool), settings.seed)
    # The pool takes the labelled data's classes and ids, so that the prediction files have them.
    selection.unlabeled = replace(selection.labeled, samples=[pool[at] for at in sorted(drawn)])
    selection.val.class_ids = selection.labeled.class_ids
    return selection


def fingerprint(dataset: Dataset | None, *, masks: bool = True) -> str | None:
    """A digest of a data set's labels and of its images' names and content, but not of the folder they are in."""
    if dataset is None:
        return None
    content = as_coco(dataset, masks=masks)
    for image, name in zip(content["images"], Listing.of(dataset).names, strict=True):
        image["file_name"] = [name, checksum(image["file_name"])]
    return digest(content)


def model_labeled(images: Dataset, detections: list[Detections]) -> Dataset:
    """An image in which nothing was found is left out: it is likelier to hold a miss than nothing."""
    samples = [
        replace(sample, annotations=tuple(map(Annotation, map(tuple, found.boxes.tolist()), found.classes.tolist())))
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
