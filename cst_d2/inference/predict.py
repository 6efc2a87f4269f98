"""`cst-d2 predict`: files and folders in, a labelled data set and pictures out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath

from cst_d2.data.images import read_image
from cst_d2.data.readers import find_images
from cst_d2.data.readers.paths import OUTPUT_MARKER, absolute, relative_names
from cst_d2.inference.drawing import draw, score_captions
from cst_d2.inference.run import Trained
from cst_d2.inference.writers import WRITERS, Prediction, Write, with_folder
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_PICTURES = "pictures"
_PICTURE_SIDES = (640, 1920)  # small images are enlarged, so that the captions do not hide them


def output_names(files: Sequence[Path]) -> list[PurePosixPath]:
    """Each file's path below the folder that all share, changed where two files would get one YOLO label file."""
    names, taken = [], set()
    for relative in relative_names(files):
        # YOLO finds a label file by replacing the last `images` of a path, which must be ours.
        name = PurePosixPath(*(part + "_" * (part.lower() == "images") for part in relative.split("/")))
        while (key := str(name.with_suffix("")).casefold()) in taken:
            name = name.with_stem(f"{name.stem}_{name.suffix[1:]}")
        taken.add(key)
        names.append(name)
    return names


def predict_files(run: Trained, inputs: Sequence[Path], out: Path, formats: Sequence[str], pictures: bool) -> None:
    """Detect in the images of `inputs`, and write each of the `formats` into the new or empty folder `out`."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty, and may hold corrected labels. Choose another --out.")
    if own := [path for path in inputs if _is_own_output(path)]:
        logger.warning("Left out: %d inputs that an earlier `cst-d2 predict` wrote, such as %s.", len(own), own[0])
    if not (files := find_images([path for path in inputs if path not in own])):
        raise UserError(f"There is no image in {', '.join(map(str, inputs))}.")

    writers: list[Write] = []
    images = boxes = 0
    with progress_bar() as bar, ExitStack() as stack:
        task = bar.add_task("predicting", total=len(files), status="")
        for file, name in zip(files, output_names(files), strict=True):
            bar.update(task, advance=1, status=f"{boxes:,} boxes")
            try:
                pixels = read_image(file)
            except UserError as error:
                logger.warning("Left out: %s", error)
                continue
            prediction = Prediction(file, name, pixels, run.detect(pixels))
            if not images:  # only now, so that a run that fails at once leaves `out` free for the next
                with_folder(out / OUTPUT_MARKER).touch()
                writers = [stack.enter_context(WRITERS[name](out, run.classes)) for name in dict.fromkeys(formats)]
                writers += [partial(_save_picture, out, run.classes)] * pictures
            for write in writers:
                write(prediction)
            images, boxes = images + 1, boxes + len(prediction.found)
    if not images:
        raise UserError("None of the images could be read.")
    source = f"{run.network}, scores from {run.threshold:.2f}"
    unread = f" {len(files) - images:,} more files could not be read." * (len(files) > images)
    logger.info(f"{boxes:,} boxes in {images:,} images (%s) are in %s.{unread}", source, out)


def _is_own_output(path: Path) -> bool:
    """An output folder, or any of its pictures: a shell's wildcard names them along with the user's images."""
    path = absolute(path)
    folders = [path, *(folder.parent for folder in (path, *path.parents) if folder.name == _PICTURES)]
    return any((folder / OUTPUT_MARKER).exists() for folder in folders)


def _save_picture(out: Path, classes: list[str], image: Prediction) -> None:
    side = min(max(_PICTURE_SIDES[0], *image.size), _PICTURE_SIDES[1])
    picture = draw(image.pixels, image.found, score_captions(image.found, classes), long_side=side)
    picture.save(with_folder(out / _PICTURES / image.name.with_suffix(".jpg")), quality=90)
