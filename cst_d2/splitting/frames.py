"""Finds the frames of a video by what they show, for files whose names are mere numbers.

Each function takes N files and their (N, S, S) grey thumbnails. A gap is 1 minus the correlation of two thumbnails.
"""

import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from cst_d2.media.sampled_frames import moments
from cst_d2.splitting.sources import own_folder

_NEAR = 0.1  # the gap of two images that show nearly the same
_NEXT = 0.25  # the largest gap from one frame of a video to the next
_MARGIN = 2.0  # seconds before and after known frames that count as their moment


def name_order(file: str) -> tuple[str | int, ...]:
    """Sorts frame_9 before frame_10, whatever their folders and suffixes."""
    stem = os.path.splitext(os.path.basename(file))[0]  # noqa: PTH119, PTH122  (several times as fast as Path)
    return tuple(int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", stem)))


def alike_series(files: Sequence[str], thumbnails: np.ndarray) -> list[list[int]]:
    """Positions of files that follow one another and show nearly the same, whether or not they are a video."""
    return [run for runs in _runs(files, _normalized(thumbnails), _NEAR) for run in runs]


def videos(files: Sequence[str], thumbnails: np.ndarray) -> list[list[int]]:
    """Positions of each video's frames, in order."""
    levels = _normalized(thumbnails)
    return _fading_series(files, levels) + [list(video) for video in moments(files, levels)]


def _fading_series(files: Sequence[str], levels: np.ndarray) -> list[list[int]]:
    """Unlike images that merely look alike, frames differ more with each step."""
    found = []
    for runs in _runs(files, levels, _NEXT):
        fading = []
        for run in runs:
            steps, strides = (_gaps(levels[run[lag:]], levels[run[:-lag]]) for lag in (1, 2))
            fading.append((strides > 1.3 * np.maximum(steps[1:], steps[:-1]) + 1e-4).tolist())
        everywhere = _mostly([each for own in fading for each in own])  # which speaks for the short ones too
        found += [run for run, own in zip(runs, fading, strict=True) if _mostly(own) or (everywhere and any(own))]
    return found


def video_siblings(files: Sequence[str], thumbnails: np.ndarray, known: int, *, near: bool) -> dict[int, int]:
    """From each position after the first `known` to a known frame of its video; with `near`, of nearly its moment."""
    levels, found = _normalized(thumbnails), {}
    for frames in videos(files, thumbnails):
        for order in (frames, frames[::-1]):
            last = None
            for at in order:
                if at < known:
                    last = at
                elif last is not None and not (near and _gaps(levels[at], levels[last]) > _NEAR):
                    found[at] = last
    for video in moments(files, levels) if near else ():  # times are known, so the whole stretch can be spared
        if own := [at for at in video if at < known]:
            start, end = video[own[0]] - _MARGIN, video[own[-1]] + _MARGIN
            found = {at: own[0] for at, seconds in video.items() if at >= known and start <= seconds <= end} | found
    return found


def _mostly(signs: list[bool]) -> bool:
    return len(signs) >= 5 and sum(signs) >= 0.7 * len(signs)


def _normalized(thumbnails: np.ndarray) -> np.ndarray:
    levels = (thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)).reshape(-1, thumbnails.shape[1] ** 2)
    return levels / (np.linalg.norm(levels, axis=1, keepdims=True) + 1e-6)


def _gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return 1 - np.einsum("...i,...i", first, second)


def _runs(files: Sequence[str], levels: np.ndarray, most: float) -> Iterator[list[list[int]]]:
    """Unbroken series of neighbours whose gaps are under `most`, and far smaller than those of distant files.

    It yields them for two orders, since one video may lie in several folders, or each video in a folder of its own.
    """
    names = list(map(name_order, files))
    if len(names) < 4:
        return
    orders = []
    for keys in (names, [(own_folder(file), *name) for file, name in zip(files, names, strict=True)]):
        first = {key: at for at, key in reversed(list(enumerate(keys)))}
        orders.append(tuple(first[key] for key in sorted(first)))
    for order in dict.fromkeys(orders):
        ordered = levels[list(order)]
        far = np.sort(_gaps(ordered, np.roll(ordered, len(order) // 2, axis=0)))[3 * len(order) // 4]
        limit = min(most, float(far) / 4)
        runs: list[list[int]] = []
        for step in np.flatnonzero(_gaps(ordered[1:], ordered[:-1]) < limit):
            one, other = order[step : step + 2]
            if names[one][::2] == names[other][::2]:
                if not runs or runs[-1][-1] != one:
                    runs.append([one])
                runs[-1].append(other)
        yield runs
