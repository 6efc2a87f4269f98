"""`cst-d2 predict`: files and folders in, a labelled data set and pictures out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from cst_d2.data.images import read_image
from cst_d2.data.readers import find_images
from cst_d2.data.readers.paths import relative_names
from cst_d2.inference.drawing import draw, score_captions
from cst_d2.inference.run import Trained
from cst_d2.inference.writers import WRITERS, Prediction
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_PICTURE_SIDES = (640, 1920)  # small images are enlarged, so that the captions do not hide them


def output_names(files: Sequence[Path]) -> list[PurePosixPath]:
    """Each file's path below the folder that all share. `a.jpg` and `a.png` would have one label file: rename."""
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
    if not (files := find_images(inputs)):
        raise UserError(f"There is no image in {', '.join(map(str, inputs))}.")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty, and may hold corrected labels. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)

    images = boxes = 0
    with ExitStack() as stack:
        writers = [stack.enter_context(WRITERS[name](out, run.classes)) for name in dict.fromkeys(formats)]
        bar = stack.enter_context(progress_bar())
        task = bar.add_task("predicting", total=len(files), status="")
        for file, name in zip(files, output_names(files), strict=True):
            bar.update(task, advance=1, status=f"{boxes:,} boxes")
            try:
                image = read_image(file)
            except UserError as error:
                logger.warning("Left out: %s", error)
                continue
            found = run.detect(image)
            for write in writers:
                write(Prediction(name, image.shape[1], image.shape[0], found))
            if {"coco", "yolo"} & set(formats):  # makes the folder a whole data set, without a second copy
                _place(out / "images" / name).symlink_to(file.resolve())
            if pictures:
                side = min(max(_PICTURE_SIDES[0], *image.shape[:2]), _PICTURE_SIDES[1])
                picture = draw(image, found, score_captions(found, run.classes), long_side=side)
                picture.save(_place(out / "pictures" / name.with_suffix(".jpg")), quality=90)
            images, boxes = images + 1, boxes + len(found)
    if not images:
        raise UserError("None of the images could be read.")
    source = f"{run.network}, scores from {run.threshold:.2f}"
    logger.info(f"{boxes:,} boxes in {images:,} images ({source}) are in %s.", out)


def _place(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
