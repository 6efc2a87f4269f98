"""The images of all rounds, their fingerprints, and their pseudo-labels and pseudo-masks."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from cst_d2.data.catalog import WHERE_DATA_GOES, data_path
from cst_d2.data.splits import drawn_split
from cst_d2.datasets.formats import coco
from cst_d2.datasets.formats.finder import Finder
from cst_d2.datasets.listing import Listing
from cst_d2.datasets.path_index import PathIndex
from cst_d2.datasets.snapshot import write_coco
from cst_d2.planning.selection import Selection, select_images
from cst_d2.pseudo_masks.write import describe_masks, make_masks, without_placeholders
from cst_d2.rounds.settings import Settings
from cst_d2.rounds.stages import Stages
from cst_d2.runs.folder import RunFolder, read_rounds
from cst_d2.runs.history import inherited_history
from cst_d2.splitting.holdout import divide
from cst_d2.splitting.identity import checksum, identities
from cst_d2.splitting.leaks import find_leaks
from cst_d2.structures.coco import as_coco
from cst_d2.structures.dataset import Annotation, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json


def read_images(settings: Settings, earlier: RunFolder | None = None) -> Selection:
    """Reads the data that `settings` name, and divides it into labelled, unlabelled and validation images.

    Args:
        settings: The config of the rounds.
        earlier: The folder of the rounds. The images that an earlier start held out there are held out again.
    """
    data = settings.data
    labeled, unlabeled, val, images = map(_paths, (data.labeled, data.unlabeled, data.val, data.images))
    if not labeled:
        raise UserError("DATA.LABELED must name the labelled data.")
    missing = [str(path) for path in labeled + unlabeled + val + images if not path.exists()]
    if missing:
        raise UserError("\n  ".join(["Data is missing:", *missing]) + f"\n{WHERE_DATA_GOES}")

    weights = [settings.member_value(name, "MODEL.WEIGHTS") for name in settings.members]
    selection = select_images(
        labeled,
        unlabeled,
        val[0] if val else None,
        images=images[0] if images else None,
        count=data.labeled_count or None,
        seed=settings.seed,
        empty_is_background=data.empty_is_background,
        empty_is_unlabeled=data.empty_is_unlabeled,
        held_out=data.hold_out,
        group=data.group or None,
        weights=weights,
        held_before=partial(_held_before, earlier, settings, weights) if earlier else None,
    )
    pool = selection.unlabeled.samples
    if not selection.val.samples:
        raise UserError("DATA.LABELED has too few images to hold any out, and rounds are chosen on them. Set DATA.VAL.")
    if settings.rounds and not pool:
        raise UserError(
            "Pseudo-labelling needs unlabelled images: set DATA.UNLABELED or DATA.LABELED_COUNT, or ROUNDS 0."
        )

    drawn_indices = drawn_split(len(pool), data.unlabeled_count or len(pool), settings.seed)
    # The pool takes the labelled data's classes and ids, so that the prediction files have them.
    selection.unlabeled = replace(selection.labeled, samples=[pool[index] for index in sorted(drawn_indices)])
    selection.val.class_ids = selection.labeled.class_ids
    return selection


def _paths(setting: str | list[str] | None) -> list[Path]:
    """Returns the paths that a setting names, which may be empty, one name or a list."""
    names = setting if isinstance(setting, list) else [setting]
    return [data_path(str(name)) for name in names if name]


def _held_before(earlier: RunFolder, settings: Settings, weights: list[str], labeled: Dataset) -> set[str]:
    """Returns the files of `labeled` that an earlier start held out, since another choice would redo every stage.

    There are none if the share or the grouping has changed, if one is gone, or if they would leak into training.
    """
    earlier_data = read_rounds(earlier).get("settings", {}).get("data", {})
    if (earlier_data.get("hold_out"), earlier_data.get("group", "")) != (settings.data.hold_out, settings.data.group):
        return set()

    known_names = PathIndex(name or "" for name in Listing.of(labeled).names)  # the data may have moved
    held_files = set()
    for image in load_json(earlier.data / "val.json").get("images", ()):
        match = known_names.closest(image["file_name"])
        if len(match.positions) != 1 or not match.nested:
            return set()
        held_files.add(labeled.samples[match.positions[0]].file)

    rest, held = divide(labeled, held_files)
    held_images = identities(held)
    if find_leaks(held_images, identities(rest)) or find_leaks(inherited_history(weights).trained, held_images):
        return set()
    return held_files


def fingerprint(dataset: Dataset | None, *, masks: bool = True) -> str | None:
    """Returns a digest of a data set's labels and of its images' names and content, but not of their folder."""
    if dataset is None:
        return None
    content = as_coco(dataset, masks=masks)
    for image, name in zip(content["images"], Listing.of(dataset).names, strict=True):
        image["file_name"] = [name, checksum(image["file_name"])]
    return digest(content)


def model_labeled(images: Dataset, detections: list[Detections]) -> Dataset:
    """Returns `images` with the detections in each as its labels.

    An image without a detection is left out, since it is likelier to hold a miss than nothing.
    """
    samples = []
    for sample, image_detections in zip(images.samples, detections, strict=True):
        boxes_and_classes = zip(image_detections.boxes.tolist(), image_detections.classes.tolist(), strict=True)
        labels = tuple(Annotation(tuple(box), category) for box, category in boxes_and_classes)
        if labels:
            samples.append(replace(sample, annotations=labels))
    return replace(images, samples=samples)


def with_masks(stages: Stages, stage: str, dataset: Dataset, model: str) -> Dataset:
    """Returns `dataset` with a mask for every object. The segmenter `model` makes them in the stage named `stage`."""

    def write_masks(folder: Path) -> None:
        masked_samples = []
        for sample, new_masks in make_masks(without_placeholders(dataset), model, folder / "journal"):
            labels = [replace(label, mask=new_masks.get(at, label.mask)) for at, label in enumerate(sample.annotations)]
            masked_samples.append(replace(sample, annotations=tuple(labels)))
        write_coco(replace(dataset, samples=masked_samples), folder / "labels.json", description=describe_masks(model))

    if not dataset.samples:
        return dataset
    folder = stages.run(stage, [model, fingerprint(dataset)], write_masks)
    (folder / "journal").unlink(missing_ok=True)
    records = coco.read(folder / "labels.json", Finder()).records  # taken by position, for the images may have moved
    samples = [
        replace(sample, annotations=tuple(label for _, label in record.annotations))
        for sample, record in zip(dataset.samples, records, strict=True)
    ]
    return replace(dataset, samples=samples)
