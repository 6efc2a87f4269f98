"""Reads the labelled, unlabelled and validation data that a user named, and logs what each holds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cst_d2.datasets.assemble import assemble
from cst_d2.datasets.check import format_summary, log_problems, summarize
from cst_d2.datasets.classes import align_classes
from cst_d2.datasets.labels import Labels
from cst_d2.datasets.reading import TRAINING, read_unlabeled, select_split, with_images
from cst_d2.datasets.recognize import identify
from cst_d2.datasets.review import UNREVIEWED, is_sealed, reviewed_images, untouched_images
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
AGREEMENT = "Scores on them only say how well the run agrees with that model."
Paths = str | Path | Sequence[str | Path] | None


@dataclass
class Given:
    """Everything that the user named, as it was read."""

    labeled: list[Dataset]
    own_val: list[Dataset | None]  # the validation split of each labelled set
    val: Dataset | None
    unlabeled: list[Dataset]
    test: list[Dataset]  # the test splits of the labelled sets
    unused: dict[str, str] = field(default_factory=dict)  # from the files of their unused splits to the cause
    reviewed: set[str] = field(default_factory=set)  # the images that a person has finished, if the format says so
    untouched: list[set[str]] = field(default_factory=list)  # each labelled set's images with a model's labels

    def datasets(self) -> list[Dataset]:
        return [each for each in (*self.labeled, *self.own_val, self.val, *self.unlabeled, *self.test) if each]


def as_paths(given: Paths) -> tuple[Path, ...]:
    return tuple(Path(each).expanduser() for each in ([given] if isinstance(given, str | Path) else given or ()))


def read_given(labeled: Paths, unlabeled: Paths, val: str | Path | None, images: str | Path | None) -> Given:
    """Read and check each data set, and log what it holds."""
    if missing := [path for path in as_paths(unlabeled) if not path.exists()]:
        raise UserError(f"{missing[0]} does not exist.")
    given, images = Given([], [], None, [], []), Path(images) if images else None
    for path in as_paths(labeled):
        labels = (source := identify(path)).read(images)
        given.reviewed |= reviewed_images(labels)
        splits = [] if source.is_one_split else labels.splits()
        training = select_split(labels, None, TRAINING)
        dataset, untouched = _usable("Labelled", training)
        given.labeled.append(dataset)
        own = not val and {"train", "val"} <= {*splits}
        held, more = _usable("Validation", labels.only("val")) if own else (None, set())
        given.own_val.append(held)
        given.untouched.append(untouched | more)
        if "test" in splits:
            given.test.append(assemble(labels.only("test"), decode=True))
        used = {record.file for record in training.records + labels.only("val").records * own}
        for name in splits:
            if files := {record.file for record in labels.only(name).records if record.file} - used:
                logger.info("%d images of the %s split of %s are not used.\n", len(files), name, path)
                given.unused |= dict.fromkeys(map(str, files), f"images are in the {name} split")
                used |= files
    if val:
        given.val = _reported("Validation", read_truth(Path(val), None, images))
    for path in as_paths(unlabeled):
        logger.info("Checking the unlabelled images in %s ...", path)
        given.unlabeled.append(pool := read_unlabeled(path))
        log_problems(pool)
        logger.info("Unlabelled: %s images\n", f"{len(pool.samples):,}")
    return given


def read_truth(path: Path, split: str | None, images: Path | None) -> Dataset:
    """Labels to score against: the `split`, or else val or test. It warns of those that nobody has reviewed."""
    dataset, untouched = _with_untouched(select_split(identify(path).read(images), split, ("val", "test")))
    if untouched:
        logger.warning("%d images of %s are model-labelled and unchanged. %s", len(untouched), path, AGREEMENT)
    return dataset


def _usable(role: str, labels: Labels) -> tuple[Dataset, set[str]]:
    dataset, untouched = _with_untouched(labels)
    return _reported(role, dataset), untouched


def _with_untouched(labels: Labels) -> tuple[Dataset, set[str]]:
    """The data set, and the files of its images whose labels are as a model wrote them."""
    dataset, untouched = with_images(labels, decode=True), untouched_images(labels)
    if UNREVIEWED in dataset.classes:  # CVAT's other formats list our tag as a class, and drop it from the images
        dataset = align_classes(dataset, [name for name in dataset.classes if name != UNREVIEWED])
        untouched |= {s.file for s in dataset.samples if s.annotations and is_sealed(s.annotations, dataset.classes)}
    return dataset, untouched


def _reported(role: str, dataset: Dataset) -> Dataset:
    logger.info("%s: %s\n%s\n", role, dataset.name, format_summary(summarize(dataset)))
    return dataset
