"""Reads the labelled, unlabelled and validation data that a user names for training."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.labels import Labels
from cst_d2.datasets.reading import read_unlabeled, select_split, with_images, without_review_tag
from cst_d2.datasets.recognize import identify
from cst_d2.datasets.split_names import SCORING, TRAINING
from cst_d2.datasets.summary import format_summary, log_problems, summarize
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str | Path] | None
"""No path, one path or several, as an option such as `labeled` takes them."""


@dataclass
class TrainingInputs:
    """All the data that a user named for one run, before it is merged and divided.

    Attributes:
        labeled: The training split of each labelled data set.
        own_val: The validation split of each of those, or None where it has none or `val` takes its place.
        val: The validation set that was named.
        unlabeled: The sets of unlabelled images.
        test: The test splits of the labelled data sets.
        unused: From each image file that takes no part in the run to the cause.
    """

    labeled: list[Dataset] = field(default_factory=list)
    own_val: list[Dataset | None] = field(default_factory=list)
    val: Dataset | None = None
    unlabeled: list[Dataset] = field(default_factory=list)
    test: list[Dataset] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)

    def datasets(self) -> list[Dataset]:
        """Returns every data set, whatever its role."""
        candidates = (*self.labeled, *self.own_val, self.val, *self.unlabeled, *self.test)
        return [dataset for dataset in candidates if dataset]

    @property
    def only_model_labels(self) -> bool:
        """Whether a model wrote every box to train on, so that none may be held out for validation."""
        with_boxes = [sample for dataset in self.labeled for sample in dataset.samples if sample.objects]
        return bool(with_boxes) and all(sample.is_model_labelled for sample in with_boxes)


def as_paths(paths: Paths) -> tuple[Path, ...]:
    """Returns none, one or several paths as a tuple, with `~` expanded."""
    several = [paths] if isinstance(paths, str | Path) else paths or ()
    return tuple(Path(path).expanduser() for path in several)


def read_inputs(labeled: Paths, unlabeled: Paths, val: str | Path | None, images: str | Path | None) -> TrainingInputs:
    """Reads and checks each data set of a run, and logs what it holds.

    Args:
        labeled: Label files or folders, in any format.
        unlabeled: Folders, images, videos, or label files whose labels are ignored.
        val: Labels to validate on, in place of the validation splits of `labeled`.
        images: A folder in which to look for the images that the labels name.
    """
    for path in as_paths(unlabeled):
        if not path.exists():
            raise UserError(f"{path} does not exist.")
    image_folder = Path(images) if images else None
    inputs = TrainingInputs()
    for path in as_paths(labeled):
        _add_labeled(inputs, path, image_folder, use_own_val=not val)
    if val:
        labels = identify(val).read(image_folder)
        inputs.val = _checked("Validation", select_split(labels, None, SCORING))
    for path in as_paths(unlabeled):
        logger.info("Checking the unlabelled images in %s ...", path)
        dataset = read_unlabeled(path)
        log_problems(dataset)
        logger.info("Unlabelled: %s images\n", f"{len(dataset.samples):,}")
        inputs.unlabeled.append(dataset)
    return inputs


def _add_labeled(inputs: TrainingInputs, path: Path, images: Path | None, *, use_own_val: bool) -> None:
    """Adds each split of one labelled data set to `inputs`, in its role."""
    source = identify(path)
    labels = source.read(images)
    splits = [] if source.is_one_split else labels.splits()

    training = select_split(labels, None, TRAINING)
    inputs.labeled.append(_checked("Labelled", training))
    accounted_for = {record.file for record in training.records}

    if use_own_val and "train" in splits and "val" in splits:
        validation = labels.only("val")
        inputs.own_val.append(_checked("Validation", validation))
        accounted_for |= {record.file for record in validation.records}
    else:
        inputs.own_val.append(None)
    if "test" in splits:
        inputs.test.append(assemble(labels.only("test"), decode=True))

    for split in splits:
        unused = {record.file for record in labels.only(split).records if record.file} - accounted_for
        if unused:
            logger.info("%d images of the %s split of %s are not used.\n", len(unused), split, path)
            inputs.unused |= dict.fromkeys(map(str, unused), f"images are in the {split} split")
            accounted_for |= unused


def _checked(role: str, labels: Labels) -> Dataset:
    """Decodes every image, and logs the summary."""
    dataset = without_review_tag(with_images(labels, decode=True))
    logger.info("%s: %s\n%s\n", role, dataset.name, format_summary(summarize(dataset)))
    return dataset
