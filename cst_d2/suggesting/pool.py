"""Finds the images that may be suggested: readable ones that are new to the run, each picture once."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from cst_d2.datasets.paths import absolute, each_once
from cst_d2.datasets.unlabeled import find_media, training_images
from cst_d2.media.sampled_frames import frames_folder, sampled_frames
from cst_d2.outputs.names import distinct_names, output_names, without_own_outputs
from cst_d2.runs.history import History
from cst_d2.splitting.identity import Identity, find_copies, inspect_images, unit_thumbnails
from cst_d2.splitting.leaks import find_leaks
from cst_d2.splitting.sources import Source, sources
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_LEAST_BATCH = 100  # images that are read at once
_LEAST_RESEMBLANCE = 0.9  # the correlation of two thumbnails, from which the images may be near-copies


@dataclass
class Pool:
    """The images that are compared with each other."""

    candidates: list[Identity]  # those that may be suggested, in a fixed random order
    labeled: list[Identity]  # those that the run and its ancestors trained on, as far as they can still be read
    held_out: list[Identity]  # likewise, those that the run validated on, if they resemble a candidate


def list_pool(inputs: Sequence[Path]) -> dict[Path, PurePosixPath]:
    """Lists the images in `inputs` and the sampled frames of their videos. Folders are read as by `--unlabeled`.

    Returns:
        From each file to its name in the output.
    """
    paths = without_own_outputs(inputs)
    folders = [path for path in paths if absolute(path).is_dir()]
    files, videos = find_media(sorted(set(paths) - set(folders)))
    files += sampled_frames(videos)
    for folder in folders:
        labels = training_images(absolute(folder), videos=True)
        files += [record.file for record in labels.records if record.file]
        for problem in labels.problems:
            logger.warning("%s: %s.", problem.file, problem.message)
    files = sorted(each_once(files), key=str)
    if not files:
        raise UserError(f"There is no image or video in {', '.join(map(str, inputs))}.")

    frame_cache = frames_folder()
    frames = [file for file in files if file.parent.parent == frame_cache]
    images = [file for file in files if file.parent.parent != frame_cache]
    names = output_names(images) + ["video_frames" / name for name in output_names(frames)]
    return dict(zip(images + frames, distinct_names(names), strict=True))


def draw_pool(files: Sequence[Path], most: int, history: History) -> Pool:
    """Draws a random sample of the files that a run has not seen, opening no more of them than that takes.

    Args:
        files: All images of the pool.
        most: The number of candidates. The run's labelled and held-out images are each limited to half as many.
        history: What the run has seen; empty if there is no run.
    """
    rng = np.random.default_rng(len(history.labeled))  # so each round sees another part of a large pool
    unread = [str(files[position]) for position in rng.permutation(len(files))]
    by_checksum: dict[str, Identity] = {}
    stand_ins: dict[Identity, Identity] = {}  # copies of the run's images, in case those have moved
    left_out: Counter[str] = Counter()
    while unread and len(by_checksum) < most:
        batch_size = max(_LEAST_BATCH, most - len(by_checksum))
        images = _readable(unread[:batch_size])
        unread = unread[batch_size:]
        copies = find_copies(history.labeled + history.val, images)
        related = _related_files([image for image in images if image.file not in copies], history)
        for image in images:
            if image.file in copies:
                stand_ins[copies[image.file].original] = image
                left_out["that the run has labelled or held out"] += 1
            elif image.file in related:
                left_out["from the same photo, video or picture as one of the run's images"] += 1
            elif image.checksum in by_checksum:
                left_out["that repeat another file"] += 1
            else:
                by_checksum[image.checksum] = image

    if left_out:
        logger.info("Left out: %s.", "; ".join(f"{count:,} {cause}" for cause, count in left_out.items()))
    if unread or len(by_checksum) > most:
        logger.info(f"A random {most:,} of the {len(files):,} images are compared. --candidates sets that number.")
    most_of_run = max(_LEAST_BATCH, most // 2)
    candidates = list(by_checksum.values())[:most]
    return Pool(
        candidates=candidates,
        labeled=_draw_present(history.labeled, stand_ins, most_of_run, rng),
        held_out=_resembling(_draw_present(history.val, stand_ins, most_of_run, rng), candidates),
    )


def without_repeats(ranked: Iterable[Identity], candidates: list[Identity]) -> Iterator[Identity]:
    """Yields those of the `ranked` candidates that are no resized, turned or augmented copy of an earlier one."""
    source_of = _sources(candidates)
    chosen: dict[str, Identity] = {}
    for image in ranked:
        photo = source_of[image.file].photo or image.file
        if photo not in chosen and not find_copies(list(chosen.values()), [image]):
            chosen[photo] = image
            yield image


def _readable(files: list[str]) -> list[Identity]:
    images = []
    for image, header_or_fault in inspect_images(files):
        if isinstance(header_or_fault, str):
            logger.warning("Left out: %s cannot be read as an image: %s", image.file, header_or_fault)
        else:
            images.append(image)
    return images


def _sources(images: list[Identity]) -> dict[str, Source]:
    files = [image.file for image in images]
    return dict(zip(files, sources(files), strict=True))


def _related_files(images: list[Identity], history: History) -> set[str]:
    """Finds augmented copies of the run's images, and images that `train` would leave out to protect validation."""
    run_images = history.labeled + history.val
    source_of = _sources(run_images + images)
    run_photos = {source_of[image.file].photo for image in run_images} - {None}
    related = {image.file for image in images if source_of[image.file].photo in run_photos}

    # A run on a single video has to validate on that video too, and may go on learning from its other frames.
    trained_scenes = {source_of[image.file].scene for image in history.labeled} - {None}
    from_trained_scenes = [image for image in history.val if source_of[image.file].scene in trained_scenes]
    from_other_scenes = [image for image in history.val if source_of[image.file].scene not in trained_scenes]
    if from_other_scenes:
        related.update(find_leaks(from_other_scenes, images, whole_sources=True))
    if from_trained_scenes:
        related.update(find_leaks(from_trained_scenes, images, whole_sources=False))
    return related


def _resembling(images: list[Identity], candidates: list[Identity]) -> list[Identity]:
    """Returns the images that may be near-copies of a candidate by their thumbnails, and those that have none."""
    correlations = (unit_thumbnails(images) @ unit_thumbnails(candidates).T).max(axis=1, initial=0)
    is_resembling = correlations >= _LEAST_RESEMBLANCE
    return [image for image, resembles in zip(images, is_resembling, strict=True) if resembles or not image.thumbnail]


def _draw_present(
    images: list[Identity], stand_ins: dict[Identity, Identity], most: int, rng: np.random.Generator
) -> list[Identity]:
    """Draws up to `most` distinct ones of a run's images that can still be read, themselves or as a stand-in."""
    by_content = {}
    for image in images:
        present = image if Path(image.file).is_file() else stand_ins.get(image)
        if present:
            by_content[present.checksum or present.file] = present
    distinct = list(by_content.values())
    return [distinct[position] for position in rng.permutation(len(distinct))[:most]]
