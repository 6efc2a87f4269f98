"""`cst-d2 suggest`: from a pool of images to the next ones to label, ready for a labelling tool."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from cst_d2.inference.batches import read_batches
from cst_d2.inference.run import Trained, load_run
from cst_d2.media.images import read_image
from cst_d2.outputs.labelling_tools import cvat, label_studio
from cst_d2.outputs.prediction import Prediction
from cst_d2.runs.folder import RunFolder, read_rounds
from cst_d2.runs.history import History, inherited_history, read_history
from cst_d2.splitting.identity import Identity
from cst_d2.structures.detections import Detections
from cst_d2.suggesting.doubt import DoubtMeter, Doubts
from cst_d2.suggesting.glance import Glance
from cst_d2.suggesting.patches import SIDE, PatchEncoder, Patches
from cst_d2.suggesting.pool import Pool, draw_pool, list_pool, without_repeats
from cst_d2.suggesting.ranking import rank
from cst_d2.suggesting.sheet import FIRST_SHEET, contact_sheets
from cst_d2.suggesting.vocabulary import describe
from cst_d2.utils.errors import UserError
from cst_d2.utils.output_folders import mark_as_output, require_empty
from cst_d2.utils.progress import tracked

logger = logging.getLogger(__name__)
_LEAST_CANDIDATES = 2000  # by default
_CANDIDATES_PER_CHOICE = 5


def suggest_files(
    inputs: Sequence[Path], count: int, out: Path, run: Path | None = None, candidates: int | None = None
) -> list[Path]:
    """Chooses the images that are most worth labelling, and writes them for Label Studio and CVAT.

    Args:
        inputs: Images, videos and folders.
        count: How many images to choose.
        out: A new or empty folder.
        run: The folder of a run or of rounds. Its images are left out, its doubts count, and it gives pre-labels.
        candidates: Of a larger pool, only a random sample of this size is compared.

    Returns:
        The chosen files among the inputs, best first.
    """
    if count < 1:
        raise UserError(f"--count must be at least 1, not {count}.")
    if candidates is None:
        candidates = max(_LEAST_CANDIDATES, _CANDIDATES_PER_CHOICE * count)
    if candidates < count:
        raise UserError(f"--candidates must be at least --count, which is {count}, not {candidates}.")
    require_empty(out)

    detector = load_run(run) if run else None
    names = list_pool(inputs)
    pool = draw_pool(list(names), candidates, _images_seen_by(RunFolder(run)) if run else History())
    if not pool.candidates:
        named = ", ".join(map(str, inputs[:3])) + (", …" if len(inputs) > 3 else "")
        raise UserError(f"No image of {named} can be suggested.")
    out.mkdir(parents=True, exist_ok=True)  # if that fails, then before the long part

    best_first = without_repeats(_ranked_candidates(pool, detector), pool.candidates)
    chosen = [Path(image.file) for image in islice(best_first, count)]
    if len(chosen) < count:
        logger.warning("Only %d distinct images are left to suggest.", len(chosen))
    require_empty(out)  # minutes may have passed
    _write_batch({file: names[file] for file in chosen}, out, detector)
    return chosen


def _images_seen_by(folder: RunFolder) -> History:
    """Returns the record of a run, or of the first round of `cst-d2 rounds`.

    Later rounds also train on images that only a model has labelled, and those are still worth a person's labels.
    """
    if not folder.rounds.exists():
        return read_history(folder)
    return inherited_history(folder.member(0, member["name"]) for member in read_rounds(folder)["members"])


def _ranked_candidates(pool: Pool, detector: Trained | None) -> Iterator[Identity]:
    """Encodes the pool, and returns its readable candidates, best first."""
    images = pool.candidates + pool.labeled + pool.held_out
    first_labeled = len(pool.candidates)
    first_held_out = first_labeled + len(pool.labeled)
    look, weakness = _way_to_look(detector)
    read_positions = []  # in `images`
    class_amounts = []

    def encoded_images() -> Iterator[Patches]:
        for position, pixels in _read_with_progress(images, at_least=None if detector else SIDE):
            patches, amounts = look(pixels)
            read_positions.append(position)
            class_amounts.append(amounts if position < first_held_out else np.zeros_like(amounts))
            yield patches

    contents = describe(encoded_images())
    positions = np.array(read_positions)
    contents.amounts[positions >= first_held_out] = 0  # such an image has taught nothing, but keeps its likes away
    doubts = Doubts(np.stack(class_amounts), weakness) if detector else None
    return (images[positions[row]] for row in rank(contents, positions >= first_labeled, doubts))


def _way_to_look(detector: Trained | None) -> tuple[Callable[[np.ndarray], tuple[Patches, np.ndarray]], np.ndarray]:
    """Returns a function from an image to its patches and `class_amounts`, and the weakness of each class."""
    glance = Glance.of_run(detector) if detector else None
    if glance:
        return glance, glance.weakness
    encoder = PatchEncoder.pretrained()
    if detector is None:
        no_classes = np.zeros(0)
        return lambda image: (encoder(image), no_classes), no_classes
    doubt_meter = DoubtMeter(detector)
    return lambda image: (encoder(image), doubt_meter(image)), doubt_meter.weakness


def _read_with_progress(images: list[Identity], at_least: int | None) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the position and the pixels of each readable image. `at_least` is as for `read_image`."""
    batches = read_batches([image.file for image in images], at_least=at_least)
    return tracked((entry for batch in batches for entry in batch.items()), "Looking at the images", len(images))


def _write_batch(names: dict[Path, PurePosixPath], out: Path, detector: Trained | None) -> None:
    """Writes the chosen files under their `names`, with the detector's boxes if there is one."""
    mark_as_output(out)
    classes = detector.classes if detector else []
    with ExitStack() as open_files:
        writers = [open_files.enter_context(writer(out, classes)) for writer in (label_studio, cvat, contact_sheets)]
        for file, name in tracked(names.items(), "Writing the chosen images"):
            pixels = read_image(file)
            image = Prediction(file, name, pixels, detector.detect(pixels) if detector else Detections.empty())
            image.copy_into(out)
            for write in writers:
                write(image)
    logger.info("%d images are in %s, for Label Studio and CVAT. See %s.", len(names), out, out / FIRST_SHEET)
