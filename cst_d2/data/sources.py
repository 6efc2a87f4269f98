"""What file names say about where images come from: one photo, one video or one tiled picture."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

_EXPORTED = re.compile(r"(?:[_.-](?:jpe?g|png|bmp|tiff?|webp|heic))+$")  # Roboflow turns NAME.jpg into NAME_jpg
_AUGMENTED = re.compile(r"(.+?)(?:\.rf\.\w+|[ _-](?:aug(?:mented)?_?\d{0,2}|[hv]?flip(?:ped)?|rot_?(?:90|180|270)))")
_WORD = r"(?:^|[ _.-]+|(?<=\d))"  # the start of a word
_PARTS = [
    re.compile(pattern)
    for pattern in (
        r"(.+?)[_.-](?:mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|mts)(?:[ _.-]+(?:frame[ _-]*)?|#t=)\d.*",  # clip_mp4-12
        rf"(.*?){_WORD}(?:frames?|frm)[ _-]*\d.*",  # clip_frame_0012
        rf"(.+?){_WORD}(?:tile|patch|slice)[ _-]*[rxy]?\d.*",  # scan_tile_3
        rf"(.*?){_WORD}(?:tile|patch|crop|chip)[ _-]*\d+[ _-]\d+",  # tile_3_4
        r"(.*\d)[ _-]+(?:crop|chip)[ _-]*\d+",  # IMG_0001_crop2, but not wheat_crop_2
        rf"(.*?{_WORD}(?:video|vid|clip|movie|seq|sequence)(?:[ _-]?\d{{1,4}}|[ _-]?[a-z]))[ _-]+\d+",  # video3_0012
        r"(.+?)[ _-]+(?:[xy]_?\d+[ _-]*[xy]|r(?:ow)?_?\d+[ _-]*c(?:ol)?)_?\d+(?:[ _-].*)?",  # scan_x0_y512, scan_r1_c2
        r"(.+?)[ _-]+f\d{3,}",  # clip_f0012
        r"(.+?)__[\d.]+__\d+___\d+",  # the tiles of DOTA's tools
    )
]
_CORNERS = re.compile(r"(.+)_(\d{1,5})_(\d{1,5})_\d{2,5}_\d{2,5}")  # SAHI's scan_0_0_512_512
_OFFSETS = re.compile(r"(.+)[_-](\d{1,5})[_-](\d{1,5})")  # scan_0_512
_COMMON_FOLDERS = re.compile(
    r"(?:train|val|valid|validation|test)(?:ing|val)?\d*|(?:un)?label+ed|(?:jpeg)?(?:images|imgs?)\d?|frames|tiles|data"
)


class Source(NamedTuple):
    photo: str | None  # shared by a photo and its augmented copies
    scene: str | None  # shared by the frames of a video, or the tiles of a picture


def sources(files: Sequence[str]) -> list[Source]:
    """For each file, the keys that it shares with its siblings among `files`. A mere number makes no siblings."""
    paths = [PurePath(file) for file in files]
    stems = [path.stem.lower() for path in paths]
    copied = [_AUGMENTED.fullmatch(stem) for stem in stems]
    names = [_EXPORTED.sub("", copy[1] if copy else stem) for stem, copy in zip(stems, copied, strict=True)]
    originals = {name for name, copy in zip(names, copied, strict=True) if copy}
    tiled = _tiled(names, _OFFSETS) | _tiled(names, _CORNERS)

    scenes = []
    for path, name in zip(paths, names, strict=True):
        match = next(filter(None, (pattern.fullmatch(name) for pattern in _PARTS)), None)
        scenes.append((match[1] or f"{_own_folder(path)}/") if match else tiled.get(name))
    wholes = set(scenes)  # the picture itself may lie beside its tiles
    scenes = [scene or (name if name in wholes else None) for scene, name in zip(scenes, names, strict=True)]

    # Two folders that both hold a frame_0001 hold two videos.
    folders: dict[tuple[str, str], PurePath] = {}
    ambiguous = set()
    for path, scene, stem in zip(paths, scenes, stems, strict=True):
        if scene and scene.endswith("/") and folders.setdefault((scene, stem), path.parent) != path.parent:
            ambiguous.add(scene)
    return [
        Source(name if name in originals else None, str(path.parent) if scene in ambiguous else scene)
        for path, name, scene in zip(paths, names, scenes, strict=True)
    ]


def _tiled(names: list[str], pattern: re.Pattern[str]) -> dict[str, str]:
    """From names that end in offsets to their picture. Unlike dates and counters, offsets form a grid from 0."""
    grids: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for match in filter(None, map(pattern.fullmatch, names)):
        grids[match[1]][match[0]] = int(match[2]), int(match[3])
    return {
        name: picture
        for picture, grid in grids.items()
        if len(grid) > 1 and not any(map(min, zip(*grid.values(), strict=True)))
        for name in grid
    }


def _own_folder(path: PurePath) -> str:
    """The nearest folder whose name could be a video's."""
    return next((part for part in reversed(path.parent.parts) if not _COMMON_FOLDERS.fullmatch(part.lower())), "")
