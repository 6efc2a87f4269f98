"""The images that may be suggested."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from cst_d2.datasets.paths import absolute, each_once
from cst_d2.datasets.unlabeled import find_media, training_images
from cst_d2.media.sampled_frames import frames_folder, sampled_frames
from cst_d2.outputs.predict import is_own_output, output_names
from cst_d2.splitting.history import History
from cst_d2.splitting.identity import Identity, find_copies, find_siblings, inspect_images
from cst_d2.splitting.sources import sources
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_BLOCK = 100  # images that are read at once, at least


def list_pool(inputs: Sequence[Path]) -> dict[Path, PurePosixPath]:
    """The images and sampled video frames, each with its name in the output. Folders are read as by `--unlabeled`."""
    if own := [path for path in inputs if is_own_output(path)]:
        logger.warning("Left out: %d inputs that cst-d2 wrote, such as %s.", len(own), own[0])
    folders = [path for path in inputs if absolute(path).is_dir() and not is_own_output(path)]
    files, videos = find_media(sorted({*inputs} - {*own, *folders}))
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


@dataclass
class Pool:
    candidates: list[Identity]  # in a fixed random order
    labeled: list[Identity]  # of a run and its ancestors, as far as they can still be read
    held_out: list[Identity]


def draw_pool(files: Sequence[Path], most: int, history: History) -> Pool:
    """Up to `most` of the `files` that `history` does not rule out, and up to half as many of each of its own kinds."""
    rng = np.random.default_rng(len(history.labeled))  # so each round sees another part of a large pool
    rest = [str(files[at]) for at in rng.permutation(len(files))]
    candidates: dict[str, Identity] = {}
    twins: dict[Identity, Identity] = {}  # these stand in for the run's images, if those have moved
    causes: Counter[str] = Counter()
    while rest and len(candidates) < most:
        size = max(_BLOCK, most - len(candidates))
        images, rest = _readable(rest[:size]), rest[size:]
        copies, related = find_copies(history.labeled + history.val, images), _related(images, history)
        for image in images:
            if copy := copies.get(image.file):
                twins[copy.original] = image
                causes["that the run has labelled or held out"] += 1
            elif image.file in related:
                causes["from the same photo, video or picture as one of the run's images"] += 1
            elif candidates.setdefault(image.checksum, image) is not image:
                causes["that repeat another file"] += 1
    if causes:
        logger.info("Left out: %s.", "; ".join(f"{count:,} {cause}" for cause, count in causes.items()))
    if rest or len(candidates) > most:
        logger.info(f"A random {most:,} of the {len(files):,} images are compared. --candidates sets that number.")

    def present(known: list[Identity]) -> list[Identity]:
        found = filter(None, (each if Path(each.file).is_file() else twins.get(each) for each in known))
        distinct = list({image.checksum or image.file: image for image in found}.values())
        return [distinct[at] for at in rng.permutation(len(distinct))[: max(_BLOCK, most // 2)]]

    return Pool(list(candidates.values())[:most], present(history.labeled), present(history.val))


def _readable(files: list[str]) -> list[Identity]:
    images = []
    for image, header in inspect_images(files):
        if isinstance(header, str):
            logger.warning("Left out: %s cannot be read as an image: %s", image.file, header)
        else:
            images.append(image)
    return images


def _related(images: list[Identity], history: History) -> set[str]:
    """Augmented copies of the run's images, and what `train` would leave out for its source in validation."""
    shared = find_siblings(history.labeled, history.val)  # a run on a single video has to validate on it too
    apart = [image for image in history.val if image.file not in shared]
    return {*find_siblings(apart, images), *find_siblings(history.labeled + history.val, images, scenes=False)}


def distinct(ranked: Iterable[Identity], among: list[Identity]) -> Iterator[Identity]:
    """Those of the `ranked` images that are no saved, resized, turned or augmented copy of an earlier one."""
    files = [image.file for image in among]
    photos = {file: source.photo or file for file, source in zip(files, sources(files), strict=True)}
    chosen: dict[str, Identity] = {}
    for image in ranked:
        if photos[image.file] not in chosen and not find_copies(list(chosen.values()), [image]):
            chosen[photos[image.file]] = image
            yield image
