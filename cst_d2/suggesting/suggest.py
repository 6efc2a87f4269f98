"""`cst-d2 suggest`: from a pool of images to the next ones to label, ready for a labelling tool."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from cst_d2.inference.batches import read_batches
from cst_d2.inference.run import Trained, load_run
from cst_d2.media.images import read_image
from cst_d2.outputs.predict import require_empty
from cst_d2.outputs.prediction import Prediction
from cst_d2.outputs.writers import WRITERS
from cst_d2.splitting.history import History, read_history
from cst_d2.splitting.identity import Identity
from cst_d2.structures.detections import Detections
from cst_d2.suggesting.doubt import Doubt
from cst_d2.suggesting.patches import SIDE, PatchEncoder, Patches
from cst_d2.suggesting.pool import Pool, distinct, draw_pool, list_pool
from cst_d2.suggesting.ranking import rank
from cst_d2.suggesting.sheet import FIRST_SHEET, contact_sheets
from cst_d2.suggesting.vocabulary import describe
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import keep_freed_memory
from cst_d2.utils.output_folders import OUTPUT_MARKER

logger = logging.getLogger(__name__)


def suggest_files(
    inputs: Sequence[Path], count: int, out: Path, run: Path | None = None, candidates: int | None = None
) -> list[Path]:
    """Choose `count` of the images in `inputs`, and write them into the new or empty folder `out`.

    At most `candidates` images are compared. Returns the chosen files among the inputs, best first.
    """
    if count < 1:
        raise UserError(f"--count must be at least 1, not {count}.")
    if (most := max(2000, 5 * count) if candidates is None else candidates) < count:
        raise UserError(f"--candidates must be at least --count, which is {count}, not {most}.")
    require_empty(out)
    trained, names = load_run(run) if run else None, list_pool(inputs)
    pool = draw_pool(list(names), most, read_history(trained.folder) if trained else History())
    if not pool.candidates:
        raise UserError(f"No image of {', '.join(map(str, inputs[:3]))}{', …' * (len(inputs) > 3)} can be suggested.")
    out.mkdir(parents=True, exist_ok=True)  # if that fails, then before the long part
    files = [Path(image.file) for image in islice(distinct(_ranked(pool, trained), pool.candidates), count)]
    if len(files) < count:
        logger.warning("Only %d distinct images are left to suggest.", len(files))
    require_empty(out)
    _write({file: names[file] for file in files}, out, trained)
    return files


def _ranked(pool: Pool, run: Trained | None) -> Iterator[Identity]:
    keep_freed_memory()
    images = pool.candidates + pool.labeled + pool.held_out
    encoder, doubt = PatchEncoder(), Doubt(run) if run else None
    positions, doubts = [], []

    def encoded() -> Iterator[Patches]:
        logger.info("Looking at %s images.", f"{len(images):,}")
        with progress_bar() as bar:
            task = bar.add_task("encoding", total=len(images), status="")
            for batch in read_batches([image.file for image in images], at_least=None if run else SIDE):
                for position, pixels in batch.items():
                    positions.append(position)
                    doubts.extend([doubt(pixels)] if doubt else [])
                    yield encoder(pixels)
                    bar.advance(task)

    contents, read = describe(encoded()), np.array(positions)
    of_run = (np.stack(doubts), doubt.weakness) if doubt else ()
    for amounts in (contents.amounts, *of_run[:1]):  # a held-out image has taught nothing, but keeps its likes away
        amounts[read >= len(images) - len(pool.held_out)] = 0
    return (images[read[at]] for at in rank(contents, read >= len(pool.candidates), *of_run))


def _write(names: dict[Path, PurePosixPath], out: Path, run: Trained | None) -> None:
    (out / OUTPUT_MARKER).touch()
    with ExitStack() as stack:
        formats = WRITERS["label-studio"], WRITERS["cvat"], contact_sheets
        writers = [stack.enter_context(each(out, run.classes if run else [])) for each in formats]
        for file, name in names.items():
            pixels = read_image(file)
            image = Prediction(file, name, pixels, run.detect(pixels) if run else Detections.empty())
            image.place(out)
            for write in writers:
                write(image)
    logger.info("%d images are in %s, for Label Studio and CVAT. See %s.", len(names), out, out / FIRST_SHEET)
