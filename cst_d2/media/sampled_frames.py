"""Turns a video into image files, and finds out which other images are frames of it.

Each video gets a folder in the user's cache. It holds the sampled frames, and an index with a small grey picture of
every frame that differs from the one before.
"""

import logging
import os
import shutil
import tempfile
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cst_d2.media.images import read_image, resize
from cst_d2.media.video import Video, frame_name
from cst_d2.utils.console import progress_bar
from cst_d2.utils.digests import digest, file_digest
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_STEP, _MOST = 0.5, 2000  # seconds between sampled frames, unless a video would then give more frames than this
_SIDE = 48  # of a frame's small picture, which is called its signature
_SAME, _ALIKE = 4, 10  # the most grey levels by which a cell differs, between frames that count as one or as alike
_REMEMBERED = 100  # sampled frames, to none of which the next may be alike
_INDEX = "index.bin"
_ENTRY = np.dtype(
    [("number", "i4"), ("seconds", "f4"), ("sampled", "?"), ("thumbnail", "u1", 256), ("signature", "u1", _SIDE**2)]
)


def frames_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cst_d2", "frames").absolute()


def sampled_frames(videos: Sequence[Path]) -> list[Path]:
    """JPEG files of up to two frames a second, without those that look like earlier ones.

    A video is decoded only the first time. One that cannot be read is named in the log, and left out.
    """
    files: list[Path] = []
    with progress_bar() as bar:
        task = bar.add_task("sampling videos", total=len(videos), status="", visible=bool(videos))
        for file in videos:
            try:
                files += _frames_of(Video(file))
            except UserError as error:
                logger.warning("Left out: %s", error)
            bar.advance(task)
    if files := list(dict.fromkeys(files)):
        logger.info("%s frames were sampled from the videos, and are kept in %s.", f"{len(files):,}", frames_folder())
    return files


def _frames_of(video: Video) -> list[Path]:
    folder = frames_folder() / digest([file_digest(video.file), video.file.name])[:12]

    def listed() -> list[Path]:
        index = _index(folder)
        return [folder / frame_name(video.file.name, number) for number in index["number"][index["sampled"]]]

    if not ((folder / _INDEX).exists() and all(file.exists() for file in listed())):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _sample(video, own := Path(scratch, "frames"))
            if not (folder / _INDEX).exists() or not all(file.exists() for file in listed()):  # another job may be done
                shutil.rmtree(folder, ignore_errors=True)
                own.rename(folder)
    return listed()


def _sample(video: Video, folder: Path) -> None:
    folder.mkdir()
    step, due, last = max(_STEP, video.seconds / _MOST), 0.0, None
    recent: deque[np.ndarray] = deque(maxlen=_REMEMBERED)
    with (folder / _INDEX).open("wb") as index:
        for frame in video.frames():
            signature = _signature(frame.pixels(4 * _SIDE))
            sampled = frame.seconds >= due and (not recent or _differences(signature, np.stack(recent)).min() > _ALIKE)
            if sampled:
                Image.fromarray(frame.pixels()).save(folder / frame_name(video.file.name, frame.number), quality=95)
                due = frame.seconds + step - 1e-6
                recent.append(signature)
            if sampled or last is None or _differences(signature, last[None])[0] > _SAME:
                last, thumbnail = signature, resize(signature.reshape(_SIDE, _SIDE), 16, 16).ravel()
                index.write(np.array((frame.number, frame.seconds, sampled, thumbnail, signature), _ENTRY).tobytes())


def _index(folder: Path) -> np.ndarray:
    return np.memmap(folder / _INDEX, _ENTRY, "r")


def _signature(image: np.ndarray) -> np.ndarray:
    return resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _SIDE, _SIDE).ravel()


def _differences(signature: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For (N, cells) `others`, the largest difference in a cell, apart from a change of brightness in all of them."""
    gaps = others.astype(np.float32) - signature
    return np.abs(gaps - gaps.mean(axis=1, keepdims=True)).max(axis=1)


def moments(files: Sequence[str], levels: np.ndarray) -> list[dict[int, float]]:
    """For each video that has sampled frames among `files`: from positions in `files` to seconds, in order of time.

    Any other image is among them if it shows a frame of that video, sampled or not, whatever its name or size.
    `levels` are the files' (N, 256) thumbnails, with mean 0 and length 1.
    """
    root = f"{frames_folder()}{os.sep}"
    sampled: dict[Path, list[int]] = defaultdict(list)
    others: list[int] = []
    for at, file in enumerate(files):
        (sampled[Path(file).parent] if file.startswith(root) else others).append(at)
    videos: dict[Path, dict[int, float]] = {}
    for folder, positions in sampled.items():
        if (folder / _INDEX).exists():
            index, numbers = _index(folder), [int(Path(files[at]).stem.rpartition("_")[2]) for at in positions]
            videos[folder] = dict(zip(positions, np.interp(numbers, index["number"], index["seconds"]), strict=True))
    if videos:
        known, keys = _located(frozenset(videos)), {at: (files[at], hash(levels[at].tobytes())) for at in others}
        new = [at for at in others if keys[at] not in known]
        known |= {keys[at]: [] for at in new}
        for folder in videos if new else ():
            for row, seconds in _locate(_index(folder), [files[at] for at in new], levels[new]).items():
                known[keys[new[row]]].append((folder, seconds))
        for at, key in keys.items():
            for folder, seconds in known[key]:
                videos[folder][at] = seconds
    return [dict(sorted(own.items(), key=lambda item: item[1])) for own in videos.values()]


@lru_cache(maxsize=4)
def _located(_videos: frozenset[Path]) -> dict[tuple[str, int], list[tuple[Path, float]]]:
    """Where each image was found in these videos, because choosing a run's images asks that many times."""
    return {}


def _locate(index: np.ndarray, files: list[str], levels: np.ndarray) -> dict[int, float]:
    """From positions in `files` to the time of the frame that they show."""
    own = index["thumbnail"] - index["thumbnail"].mean(axis=1, keepdims=True, dtype=np.float32)
    own /= np.linalg.norm(own, axis=1, keepdims=True) + 1e-6
    found = {}
    for start in range(0, len(files), 128):
        likeness = levels[start : start + 128] @ own.T
        for row in np.flatnonzero(likeness.max(axis=1) > 0.97):
            with suppress(UserError):  # an earlier run's image that is gone
                signature = _signature(read_image(files[start + row], at_least=4 * _SIDE))
                near = np.argsort(-likeness[row])[:2000]  # with a fixed camera, all thumbnails are alike
                differences = _differences(signature, index["signature"][near])
                if differences.min() <= _ALIKE + signature.std() / 5:  # tools differ in how they convert colours
                    found[start + int(row)] = float(index["seconds"][near[differences.argmin()]])
    return found
