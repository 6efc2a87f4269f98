"""The images that may be suggested."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from cst_d2.data.history import History
from cst_d2.data.identity import Identity, find_copies, find_siblings, inspect_images
from cst_d2.data.readers.paths import absolute, each_once
from cst_d2.data.readers.unlabeled import find_media, training_images
from cst_d2.data.sampled_frames import frames_folder, sampled_frames
from cst_d2.inference.predict import is_own_output, output_names
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)


def list_pool(inputs: Sequence[Path]) -> dict[Path, PurePosixPath]:
    """The images and sampled video frames, each with its name in the output. Folders are read as by `--unlabeled`."""
    if own := [path for path in inputs if is_own_output(path)]:
        logger.warning("Left out: %d inputs that cst-d2 wrote, such as %s.", len(own), own[0])
    folders = [path for path in inputs if absolute(path).is_dir() and path not in own]
    files, videos = find_media(list(filter(lambda path: path not in (*own, *folders), inputs)))
    files += sampled_frames(videos)
    for labels in (training_images(absolute(folder), videos=True) for folder in folders):
        files += [record.file for record in labels.records if record.file]
        for problem in labels.problems:
            logger.warning("%s: %s.", problem.file, problem.message)
    if not (files := sorted(each_once(files), key=str)):
        raise UserError(f"There is no image or video in {', '.join(map(str, inputs))}.")
    cache = frames_folder()
    frames = {file: None for file in files if file.parent.parent == cache}
    images = [file for file in files if file not in frames]
    names = [*output_names(images), *("video_frames" / name for name in output_names([*frames]))]
    return dict(zip([*images, *frames], names, strict=True))


def draw_candidates(files: Sequence[Path], most: int, history: History) -> tuple[list[Identity], list[Identity]]:
    """Up to `most` readable images in a fixed random order, without those that `history` rules out.

    Also the labelled images that were met, as they may have moved since the run.
    """
    rest = [str(files[at]) for at in np.random.default_rng(len(history.labeled)).permutation(len(files))]
    candidates: dict[str, Identity] = {}
    met, causes = [], Counter[str]()
    while rest and len(candidates) < most:
        size = max(100, most - len(candidates))
        block, rest = inspect_images(rest[:size]), rest[size:]
        for image, header in block:
            if isinstance(header, str):
                logger.warning("Left out: %s cannot be read as an image: %s", image.file, header)
        images = [image for image, header in block if not isinstance(header, str)]
        labeled = find_copies(history.labeled, images)
        met += [image for image in images if image.file in labeled]
        ruled_out = _ruled_out(images, history) | dict.fromkeys(labeled, "labelled already")
        causes.update(ruled_out.values())
        for image in images:
            if image.file not in ruled_out:
                candidates.setdefault(image.checksum, image)
    if causes:
        logger.info("Left out: %s.", "; ".join(f"{count:,} {cause}" for cause, count in causes.items()))
    if rest or len(candidates) > most:
        logger.info(f"A random {most:,} of the {len(files):,} images are compared. --candidates sets that number.")
    return list(candidates.values())[:most], met


def _ruled_out(images: list[Identity], history: History) -> dict[str, str]:
    """From files to the cause. `train` would drop the labels of an image that has a validation image's source."""
    shared = find_siblings(history.labeled, history.val)  # a run on a single video has to validate on it too
    related = find_siblings([image for image in history.val if image.file not in shared], images)
    related |= find_siblings(history.labeled + history.val, images, scenes=False)
    causes = dict.fromkeys(related, "from the source of a labelled or held-out image")
    return causes | dict.fromkeys(find_copies(history.val, images), "held out for validation")
