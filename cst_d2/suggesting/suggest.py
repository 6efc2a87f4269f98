"""`cst-d2 suggest`: from a pool of images to the next ones to label, ready for a labelling tool."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

import numpy as np

from cst_d2.data.history import History, read_history
from cst_d2.data.identity import Identity, find_copies
from cst_d2.data.images import read_image
from cst_d2.data.readers.paths import OUTPUT_MARKER
from cst_d2.inference.batches import read_batches
from cst_d2.inference.prediction import Prediction, with_folder
from cst_d2.inference.run import Trained, load_run
from cst_d2.inference.writers import WRITERS
from cst_d2.structures.detections import Detections
from cst_d2.suggesting.doubt import Doubt
from cst_d2.suggesting.patches import PatchEncoder, Patches
from cst_d2.suggesting.pool import draw_candidates, list_pool
from cst_d2.suggesting.ranking import rank
from cst_d2.suggesting.sheet import contact_sheets
from cst_d2.suggesting.vocabulary import describe
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import keep_freed_memory

logger = logging.getLogger(__name__)


def suggest_files(
    inputs: Sequence[Path], count: int, out: Path, run: Path | None = None, candidates: int | None = None
) -> list[Path]:
    """Choose `count` of the images in `inputs`, and write them into the new or empty folder `out`.

    At most `candidates` images are compared. Returns the chosen files among the inputs, best first.
    """
    most = max(2000, 5 * count) if candidates is None else candidates
    if not 1 <= count <= most:
        raise UserError(f"--count must be at least 1, and no more than --candidates, not {count}.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty, and may hold corrected labels. Choose another --out.")
    trained = load_run(run) if run else None
    history, names = read_history(trained.folder) if trained else History(), list_pool(inputs)
    images, met = draw_candidates(list(names), most, history)
    if not images:
        raise UserError(f"No image of {', '.join(map(str, inputs))} is left to suggest.")
    labeled = {each.checksum or each.file: each for each in (*met, *history.labeled) if Path(each.file).is_file()}
    chosen: list[Identity] = []
    for image in _ranked(images, list(labeled.values()), trained):
        chosen += [image] * (not find_copies(chosen, [image]))
        if len(chosen) == count:
            break
    else:
        logger.warning("Only %d distinct images are left to suggest.", len(chosen))
    files = [Path(image.file) for image in chosen]
    _write({file: names[file] for file in files}, out, trained)
    return files


def _ranked(images: list[Identity], labeled: list[Identity], run: Trained | None) -> Iterator[Identity]:
    keep_freed_memory()
    encoder, doubt, both = PatchEncoder(), run and Doubt(run), images + labeled
    positions, doubts = [], []

    def encoded() -> Iterator[Patches]:
        with progress_bar() as bar:
            task = bar.add_task("comparing", total=len(both), status="")
            for batch in read_batches([image.file for image in both]):
                for position, pixels in batch.items():
                    positions.append(position)
                    if doubt:
                        doubts.append(doubt(pixels))
                    yield encoder(pixels)
                    bar.advance(task)

    contents = describe(encoded())
    of_run = (np.stack(doubts), doubt.weakness) if doubt else ()
    return (both[positions[at]] for at in rank(contents, np.array(positions) >= len(images), *of_run))


def _write(names: dict[Path, PurePosixPath], out: Path, run: Trained | None) -> None:
    with_folder(out / OUTPUT_MARKER).touch()
    with ExitStack() as stack:
        formats = WRITERS["label-studio"], WRITERS["cvat"], contact_sheets
        writers = [stack.enter_context(each(out, run.classes if run else [])) for each in formats]
        for file, name in names.items():
            pixels = read_image(file)
            image = Prediction(file, name, pixels, run.detect(pixels) if run else Detections.empty())
            image.place(out)
            for write in writers:
                write(image)
    logger.info("%d images are in %s, for Label Studio and CVAT. See %s.", len(names), out, out / "contact_sheet.jpg")
