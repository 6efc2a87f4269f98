"""Turns videos and stacks into image files, which stay in the user's cache, in one folder for each."""

import logging
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cst_d2.media.frames import Stack, open_frames
from cst_d2.media.images import resize
from cst_d2.media.video import Frame, Video, frame_name
from cst_d2.utils.digests import digest, file_digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.progress import tracked

logger = logging.getLogger(__name__)

_SECONDS_APART = 0.5  # between sampled frames, unless a video would then give more than the following number
_MOST_FRAMES = 2000
_THUMBNAIL_SIDE = 48
_ALIKE = 10  # grey levels, by which some cell of a frame's thumbnail must differ from that of each recent one
_RECENT = 100  # sampled frames
_INDEX = "frames.json"  # lists a folder's frames, so that a deleted one is noticed


def frames_folder() -> Path:
    """Returns the folder that holds the frames of all videos and stacks."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "cst_d2", "frames").absolute()


def sampled_frames(videos: Sequence[Path]) -> list[Path]:
    """Returns image files of the frames of videos and stacks, which are decoded only the first time.

    A video gives up to two frames a second, without those that look like earlier ones. A stack gives every frame.
    A file that cannot be read is named in the log, and left out.
    """
    files: list[Path] = []
    for video in tracked(videos, "Sampling videos"):
        try:
            files += _cached_frames(open_frames(video))
        except UserError as error:
            logger.warning("Left out: %s", error)
    files = list(dict.fromkeys(files))  # copies of one video share a folder
    if files:
        logger.info("%s frames were sampled from the videos, and are kept in %s.", f"{len(files):,}", frames_folder())
    return files


def _cached_frames(source: Video | Stack) -> list[Path]:
    folder = frames_folder() / digest([file_digest(source.file), source.file.name])[:12]
    if not _complete_frames(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            new_folder = Path(scratch, "frames")
            _write_frames(source, new_folder)
            if not _complete_frames(folder):  # another job may have finished meanwhile
                shutil.rmtree(folder, ignore_errors=True)
                new_folder.rename(folder)
    return _complete_frames(folder)


def _complete_frames(folder: Path) -> list[Path]:
    """Returns the files that the folder's index lists, or none unless all are there."""
    files = [folder / name for name in load_json(folder / _INDEX).get("frames", ())]
    return files if all(file.exists() for file in files) else []


def _write_frames(source: Video | Stack, folder: Path) -> None:
    folder.mkdir()
    # A stack's frames are images in their own right, so all are kept, without loss.
    frames, suffix = (source.frames(), ".png") if isinstance(source, Stack) else (_distinct_frames(source), ".jpg")
    names = []
    for frame in frames:
        file = (folder / frame_name(source.file.name, frame.number)).with_suffix(suffix)
        Image.fromarray(frame.pixels()).save(file, quality=95, compress_level=1)
        names.append(file.name)
    write_json(folder / _INDEX, {"frames": names})


def _distinct_frames(video: Video) -> Iterator[Frame]:
    """Yields the frames that are far enough apart in time, and unlike the recent ones. A fixed camera gives few."""
    seconds_apart = max(_SECONDS_APART, video.seconds / _MOST_FRAMES)
    next_due = 0.0
    recent: deque[np.ndarray] = deque(maxlen=_RECENT)
    for frame in video.frames():
        if frame.seconds < next_due:
            continue
        grey = cv2.cvtColor(frame.pixels(4 * _THUMBNAIL_SIDE), cv2.COLOR_RGB2GRAY)
        thumbnail = resize(grey, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE).ravel()
        if not recent or _largest_differences(thumbnail, np.stack(recent)).min() > _ALIKE:
            recent.append(thumbnail)
            next_due = frame.seconds + seconds_apart - 1e-6
            yield frame


def _largest_differences(thumbnail: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the largest difference in a cell from each of (N, cells) `others`, less the change of brightness."""
    differences = others.astype(np.float32) - thumbnail
    return np.abs(differences - differences.mean(axis=1, keepdims=True)).max(axis=1)
