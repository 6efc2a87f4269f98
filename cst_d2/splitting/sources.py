"""What file names say about where images come from: one photo, one video or one tiled picture."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cst_d2.media.images import VIDEO_SUFFIXES
from cst_d2.utils.output_folders import as_originals

_UPLOADED = re.compile(r"^(?!(?:19|20)\d{6})[0-9a-f]{8}(?:-|__)")  # Label Studio's prefix, but no date
_EXPORTED = re.compile(r"(?:[_.-](?:jpe?g|png|bmp|tiff?|webp|heic))+$")  # Roboflow turns NAME.jpg into NAME_jpg
_CHANGE = (
    r"aug(?:mented)?(?:_?\d{1,3})?|[hv]?flip(?:ped)?(?:_?(?:[hv]|lr|ud))?|mirror(?:ed)?|rot(?:ated?)?_?\d{1,3}|rotated"
    r"|blur(?:red)?|nois[ey]|bright(?:ness)?"
)
_AUGMENTED = re.compile(rf"(.+?)(?:\.rf\..+|[_-]rf[_-][0-9a-f]{{32}}.*|(?:[ _-](?:{_CHANGE}))+)|aug_?\d{{0,3}}_(\D.*)")
_WORD = r"(?:^|[ _.-]+|(?<=\d))"  # the start of a word
_VIDEO_WORD = "(?:video|vid|clip|movie|seq|sequence)"
_VIDEO = rf".*?{_WORD}{_VIDEO_WORD}(?:[ _-]?\d{{1,4}}|[ _-]?[a-h])|{_VIDEO_WORD}[ _-][a-z]+\d*"  # video3, clip_reef
_VIDEO_SUFFIX = f"[_.-](?:{'|'.join(suffix[1:] for suffix in sorted(VIDEO_SUFFIXES))})"
_PARTS = re.compile(  # the one group that matches is the name of the video or picture
    "|".join(
        (
            rf"(.+?){_VIDEO_SUFFIX}(?:[ _.-]+(?:frame[ _-]*)?|#t=)\d.*",  # clip_mp4-12
            rf"(.*?){_WORD}(?:frames?|frm)[ _-]*\d.*",  # clip_frame_0012
            rf"(.+?){_WORD}(?:tile|patch|slice)[ _-]*[rxy]?\d.*",  # scan_tile_3
            rf"(.*?){_WORD}(?:tile|patch|crop|chip)[ _-]*\d+[ _-]\d+",  # tile_3_4
            r"(.*\d)[ _-]+(?:crop|chip)[ _-]*\d+",  # IMG_0001_crop2, but not wheat_crop_2
            rf"({_VIDEO})[ _-]+[ft]?\d+",  # video3_0012
            r"(.+?)[ _-]+(?:[xy]|left|top)_?\d+[ _-]*(?:[xy]|left|top)_?\d+(?:[ _-].*)?",  # scan_x0_y512
            r"(.+?)[ _-]+r(?:ow)?_?\d+[ _-]*c(?:ol)?_?\d+(?:[ _-].*)?",  # scan_r1_c2
            r"(.+?) ?\[(?:d=[\d.]+,)?x=\d+,y=\d+,.*",  # QuPath's scan [x=0,y=512,w=512,h=512]
            r"(.+?)[ _-]+f\d{3,}",  # clip_f0012
            r"(.+?)__[\d.]+__\d+___\d+",  # the tiles of DOTA's tools
        )
    )
)
_VIDEO_FOLDER = re.compile(rf"({_VIDEO})|(.+){_VIDEO_SUFFIX}")
_NUMBER = re.compile(r"(?:img|image)?[ _-]?\d+")
_CORNERS = re.compile(r"(.+)_(\d{1,5})_(\d{1,5})_\d{2,5}_\d{2,5}")  # SAHI's scan_0_0_512_512
_OFFSETS = re.compile(r"(.+)[_-](\d{1,5})[_x-](\d{1,5})")  # scan_0_512
_DATED = re.compile(  # ends in a date or a time
    r"(?<!\d)(?:(?:(?:19|20)\d\d(?:[_-]?\d\d){2}|(?:\d\d[_-]){2}(?:19|20)\d\d)(?:[ t_-]*\d\d){0,3}"
    r"|[012]\d(?:[_-][0-5]\d){2})$"
)
_COMMON_FOLDERS = re.compile(
    r"(?:train|val|valid|validation|test)(?:ing|val)?\d*|(?:un)?label+ed|(?:jpeg)?(?:images|imgs?)\d?|frames|tiles|data"
)


class Source(NamedTuple):
    photo: str | None  # shared by a photo and its augmented copies
    scene: str | None  # shared by the frames of a video, or the tiles of a picture


def sources(files: Sequence[str]) -> list[Source]:
    """For each file, the keys that it shares with its siblings among `files`. A mere number makes no siblings."""
    files = as_originals(files)
    folders = [os.path.dirname(file) for file in files]  # noqa: PTH120
    stems = [_UPLOADED.sub("", os.path.splitext(os.path.basename(file))[0].lower()) for file in files]  # noqa: PTH119, PTH122
    copied = [_group(_AUGMENTED, stem) for stem in stems]
    names = [_EXPORTED.sub("", copy or stem) for stem, copy in zip(stems, copied, strict=True)]
    copies = Counter(name for name, copy in zip(names, copied, strict=True) if copy)
    # So many copies of one photo are rather many photos that were all uploaded as image.jpg.
    originals = {name for name, count in copies.items() if count <= max(10, len(files) / 2)}
    tiled = _tiled(names, _OFFSETS) | _tiled(names, _CORNERS)

    scenes = []
    for file, name in zip(files, names, strict=True):
        if (scene := _group(_PARTS, name)) is None and _NUMBER.fullmatch(name):
            scene = "" if _group(_VIDEO_FOLDER, own_folder(file).lower()) else None
        scenes.append(tiled.get(name) if scene is None else scene or f"{own_folder(file)}/")
    wholes = set(scenes) | (copies.keys() - originals)  # the picture itself may lie beside its tiles
    scenes = [scene or (name if name in wholes else None) for scene, name in zip(scenes, names, strict=True)]

    # Two folders that both hold a frame_0001 hold two videos.
    homes: dict[tuple[str, str], str] = {}
    ambiguous = set()
    for folder, scene, stem in zip(folders, scenes, stems, strict=True):
        if scene and scene.endswith("/") and homes.setdefault((scene, stem), folder) != folder:
            ambiguous.add(scene)
    return [
        Source(name if name in originals else None, folder if scene in ambiguous else scene)
        for folder, name, scene in zip(folders, names, scenes, strict=True)
    ]


def _group(pattern: re.Pattern[str], text: str) -> str | None:
    match = pattern.fullmatch(text)
    return match[match.lastindex or 0] if match else None


def _tiled(names: list[str], pattern: re.Pattern[str]) -> dict[str, str]:
    """From names that end in two numbers to their picture, unless the numbers are a date, a time or counters."""
    grids: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for match in filter(None, map(pattern.fullmatch, names)):
        if not _DATED.search(match[0]):
            grids[match[1]][match[0]] = int(match[2]), int(match[3])
    pictures: dict[str, str] = {}
    for picture, grid in grids.items():
        xs, ys = map(set, zip(*grid.values(), strict=True))
        in_pixels = min(xs) == min(ys) == 0 and min((xs | ys) - {0}, default=0) >= 32
        in_rows = len(grids) > 1 and max(min(xs), min(ys)) <= 1 and min(len(xs), len(ys)) > 1
        if in_pixels or (in_rows and (picture[-1].isdigit() or len(grid) == len(xs) * len(ys))):
            pictures |= dict.fromkeys(grid, picture)
    return pictures


def own_folder(file: str) -> str:
    """The nearest folder whose name could be a video's."""
    return _named_folder(os.path.dirname(file))  # noqa: PTH120


@lru_cache(maxsize=1024)
def _named_folder(folder: str) -> str:
    return next((part for part in reversed(folder.split(os.sep)) if not _COMMON_FOLDERS.fullmatch(part.lower())), "")  # noqa: PTH206
