"""Reads from file names which photo, video or tiled picture an image says that it comes from.

A name counts here only if it says so in words or coordinates. Mere counters are left to `series`.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cst_d2.media.images import VIDEO_SUFFIXES
from cst_d2.splitting.series import own_folder, plain_stem
from cst_d2.utils.output_folders import as_originals

_IMAGE_SUFFIXES = re.compile(r"(?:[_.-](?:jpe?g|png|bmp|tiff?|webp|heic))+$")  # Roboflow makes NAME_jpg of NAME.jpg
_AUGMENTATION = (
    r"aug(?:mented)?(?:_?\d{1,3})?|[hv]?flip(?:ped)?(?:_?(?:[hv]|lr|ud))?|mirror(?:ed)?|rot(?:ated?)?_?\d{1,3}|rotated"
    r"|blur(?:red)?|nois[ey]|bright(?:ness)?"
)
_WORD_START = r"(?:^|[ _.-]+|(?<=\d))"
_VIDEO_WORD = "(?:video|vid|clip|movie|seq|sequence)"
_VIDEO = rf".*?{_WORD_START}{_VIDEO_WORD}(?:[ _-]?\d{{1,4}}|[ _-]?[a-h])|{_VIDEO_WORD}[ _-][a-z]+\d*"
_VIDEO_SUFFIX = f"[_.-](?:{'|'.join(suffix[1:] for suffix in sorted(VIDEO_SUFFIXES))})"

# Each alternative of these patterns has one group, which is the name of the source.
_AUGMENTED_COPY = re.compile(
    r"(.+?)(?:\.rf\..+|[_-]rf[_-][0-9a-f]{32}.*)"  # photo_jpg.rf.HASH
    rf"|(.+?)(?:[ _-](?:{_AUGMENTATION}))+"  # photo_flip
    r"|aug_?\d{0,3}_(\D.*)"  # aug_1_photo
)
_FRAME_OR_TILE = re.compile(
    rf"(.+?){_VIDEO_SUFFIX}(?:[ _.-]+(?:frame[ _-]*)?|#t=)\d.*"  # clip_mp4-12
    rf"|(.*?){_WORD_START}(?:frames?|frm)[ _-]*\d.*"  # clip_frame_0012
    rf"|(.+?){_WORD_START}(?:tile|patch|slice)[ _-]*[rxy]?\d.*"  # scan_tile_3
    rf"|(.*?){_WORD_START}(?:tile|patch|crop|chip)[ _-]*\d+[ _-]\d+"  # tile_3_4
    r"|(.*\d)[ _-]+(?:crop|chip)[ _-]*\d+"  # IMG_0001_crop2, but not wheat_crop_2
    rf"|({_VIDEO})[ _-]+[ft]?\d+"  # video3_0012, clip_reef_0012
    r"|(.+?)[ _-]+(?:[xy]|left|top)_?\d+[ _-]*(?:[xy]|left|top)_?\d+(?:[ _-].*)?"  # scan_x0_y512
    r"|(.+?)[ _-]+r(?:ow)?_?\d+[ _-]*c(?:ol)?_?\d+(?:[ _-].*)?"  # scan_r1_c2
    r"|(.+?) ?\[(?:d=[\d.]+,)?x=\d+,y=\d+,.*"  # QuPath's scan [x=0,y=512,w=512,h=512]
    r"|(.+?)[ _-]+f\d{3,}"  # clip_f0012
    r"|(.+?)__[\d.]+__\d+___\d+"  # DOTA's scan__1__0___824
)
_VIDEO_FOLDER = re.compile(rf"({_VIDEO})|(.+){_VIDEO_SUFFIX}")  # video3, reef.mp4
_NUMBER = re.compile(r"(?:img|image)?[ _-]?\d+")
_OFFSETS = (
    re.compile(r"(.+)[_-](\d{1,5})[_x-](\d{1,5})"),  # scan_0_512
    re.compile(r"(.+)_(\d{1,5})_(\d{1,5})_\d{2,5}_\d{2,5}"),  # SAHI's scan_0_0_512_512
)
_SMALLEST_TILE = 32  # pixels; smaller numbers are counters


class Source(NamedTuple):
    """The keys that an image shares with its siblings; None where its name tells of none."""

    photo: str | None  # shared by a photo and its augmented copies
    scene: str | None  # shared by the frames of a video, or the tiles of a picture


def sources(files: Sequence[str]) -> list[Source]:
    """Returns the source of each file. Keys of different calls cannot be compared, as each name is read in context."""
    files = as_originals(files)
    stems = [plain_stem(file) for file in files]
    copied_from = [_source_name(_AUGMENTED_COPY, stem) for stem in stems]
    names = [_IMAGE_SUFFIXES.sub("", photo or stem) for stem, photo in zip(stems, copied_from, strict=True)]
    copy_counts = Counter(name for name, photo in zip(names, copied_from, strict=True) if photo)
    # More copies of one photo than this are rather many photos that were all uploaded as image.jpg.
    most_copies = max(10, len(files) / 2)
    photos = {name for name, count in copy_counts.items() if count <= most_copies}

    scenes = _scenes(files, names)
    return [Source(name if name in photos else None, scene) for name, scene in zip(names, scenes, strict=True)]


def _scenes(files: Sequence[str], names: Sequence[str]) -> list[str | None]:
    """Returns the video or tiled picture of each file, whose name is given without the marks of augmentation."""
    stated = [_stated_scene(file, name) for file, name in zip(files, names, strict=True)]
    tiled_pictures = _pictures_by_offsets(names)
    known_scenes = {*stated, *tiled_pictures.values()}

    # A bare frame_0001 is of the video that its folder names, unless two folders of that name both hold one.
    folders = [os.path.dirname(file) for file in files]  # noqa: PTH120
    folders_of_frame = defaultdict(set)
    for file, folder, scene in zip(files, folders, stated, strict=True):
        if scene == "":
            folders_of_frame[own_folder(file), plain_stem(file)].add(folder)
    ambiguous = {folder_name for (folder_name, _), homes in folders_of_frame.items() if len(homes) > 1}

    scenes: list[str | None] = []
    for file, folder, name, scene in zip(files, folders, names, stated, strict=True):
        if scene == "":
            scenes.append(folder if own_folder(file) in ambiguous else f"{own_folder(file)}/")
        else:
            whole_picture = name if name in known_scenes else None  # it may lie beside its tiles
            scenes.append(scene or tiled_pictures.get(name) or whole_picture)
    return scenes


def _stated_scene(file: str, name: str) -> str | None:
    """Returns the video or picture that a name states, if any; an empty text if only the folder says which."""
    if _NUMBER.fullmatch(name) and _VIDEO_FOLDER.fullmatch(own_folder(file).lower()):
        return ""
    return _source_name(_FRAME_OR_TILE, name)


def _source_name(pattern: re.Pattern[str], name: str) -> str | None:
    match = pattern.fullmatch(name)
    return match[match.lastindex or 0] if match else None


def _pictures_by_offsets(names: Sequence[str]) -> dict[str, str]:
    """Maps the names that end in pixel offsets, which start at 0 on both axes, to the name of their picture."""
    pictures: dict[str, str] = {}
    for pattern in _OFFSETS:
        grids: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        for match in filter(None, map(pattern.fullmatch, names)):
            grids[match[1]][match[0]] = int(match[2]), int(match[3])
        for picture, grid in grids.items():
            xs, ys = map(set, zip(*grid.values(), strict=True))
            if min(xs) == min(ys) == 0 and min((xs | ys) - {0}, default=0) >= _SMALLEST_TILE:
                pictures |= dict.fromkeys(grid, picture)
    return pictures
