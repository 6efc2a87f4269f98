"""Finds the image files that a label file names."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from cst_d2.datasets.path_index import PathIndex
from cst_d2.datasets.paths import absolute, descend, each_once, folded, parts, suffix_of, walk
from cst_d2.datasets.split_names import innermost_split, mentioned_split, split_name
from cst_d2.media.images import HEIF_SUFFIXES, IMAGE_SUFFIXES
from cst_d2.utils.output_folders import CONVERTED, PICTURES, SLASH, output_around

LABEL_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls", "json", "jsons", "csv")

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)(?=.)")  # Label Studio puts "-" before an upload, "__" on export
_COMPARED_FILES = 3  # to tell whether one folder is a copy of another

type _Names = dict[int, str]  # by their position among all the names that are looked for
type _Hits = dict[int, Path]


class Finder:
    """Looks images up by name, and lists each folder only once. Where two files fit equally well, it finds neither.

    Args:
        images: The folder that the user gave as `--images`. It is searched first, and at any depth.
    """

    def __init__(self, images: Path | None = None) -> None:
        self.images = images
        self._folder = cache(_Folder)
        self._tree = cache(_Tree)

    def locate(self, names: Sequence[str], places: Sequence[Path], *, any_suffix: bool = False) -> list[Path | None]:
        """Returns the file that each name means, or None.

        Names that share a folder are all taken from one folder, so a missing image is never replaced by a namesake.

        Args:
            names: Paths or URLs as a label file has them, perhaps from another machine.
            places: The folders in which the names may start, the likeliest first.
            any_suffix: Whether a name may lack its suffix, or have that of another image format.
        """
        outputs = (output_around(place) for place in places)
        search_root = self.images or next(filter(None, outputs), None)
        hits: _Hits = {}
        for group in _by_folder(dict(enumerate(names))):
            group_hits = self._locate_group(group, places, any_suffix)
            if len(group_hits) < len(group):
                decoded = {position: path_in_url(name) for position, name in group.items()}
                if decoded != group:
                    decoded_hits = self._locate_groups(decoded, places, any_suffix)
                    group_hits = max(group_hits, decoded_hits, key=len)
            hits |= group_hits or self._locate_uploads(group, places, search_root, any_suffix)

        for position, name in enumerate(names):
            if search_root and position not in hits and SLASH in name:
                hits |= _present({position: self._tree(search_root).sent_to_cvat(parts(name)[-1], any_suffix)})
        return [hits.get(position) for position in range(len(names))]

    def _locate_groups(self, names: _Names, places: Sequence[Path], any_suffix: bool) -> _Hits:
        hits: _Hits = {}
        for group in _by_folder(names):
            hits |= self._locate_group(group, places, any_suffix)
        return hits

    def _locate_group(self, group: _Names, places: Sequence[Path], any_suffix: bool) -> _Hits:
        """Finds names that all state the same folder."""
        stated_folder = _folder_and_name(next(iter(group.values())))[0]
        file_names = {position: _folder_and_name(name)[1] for position, name in group.items()}
        if self.images:
            own_places = [self.images, *(place for place in places if place.is_relative_to(self.images))]
            hits = self._in_best_folder(stated_folder, file_names, _readings(stated_folder, own_places), any_suffix)
            if not hits:
                tree = self._tree(self.images)
                hits = _present({position: tree.file(name, any_suffix) for position, name in group.items()})
            if hits:
                return hits
        folders = _readings(stated_folder, places, as_stated=Path(stated_folder).is_absolute())
        return self._in_best_folder(stated_folder, file_names, folders, any_suffix)

    def _in_best_folder(self, stated: str, file_names: _Names, folders: Iterator[Path], any_suffix: bool) -> _Hits:
        """Returns the hits in the first folder that has any, or in a later one that has more and contradicts none.

        A folder of images that bears the name of a split, or the `stated` name, is the right one even if it lacks
        some files. After it, only its subfolders are tried.
        """
        stated_names = {folded(step) for step in parts(stated)[-1:]} - {"images", ".."}
        best: _Hits = {}
        home: Path | None = None
        for folder in folders:
            if home and not folder.is_relative_to(home):
                continue
            listing = self._folder(folder)
            if not listing.names:
                continue
            hits = _present({position: listing.file(name, any_suffix) for position, name in file_names.items()})
            if len(hits) > len(best) and _are_copies(hits, best):
                best = hits
            if len(best) == len(file_names):
                break
            is_named = _is_split_folder(folder) or folded(folder.name) in stated_names
            if not home and is_named and listing.image_names:
                home = folder
        return best

    def _locate_uploads(self, group: _Names, places: Sequence[Path], root: Path | None, any_suffix: bool) -> _Hits:
        """Finds the originals of files that Label Studio renamed: below `root` if there is one, else in `places`."""
        file_names = {position: _folder_and_name(name)[1] for position, name in group.items()}
        prefixes = [name[:8] for name in file_names.values() if _UPLOAD_PREFIX.match(name)]
        if all(prefix.isdigit() for prefix in prefixes):  # none, or dates
            return {}

        hits: _Hits = {}
        if self.images or not root:
            stated_folder = _folder_and_name(next(iter(group.values())))[0]
            originals = {
                position: stated_folder + _UPLOAD_PREFIX.sub("", name) for position, name in file_names.items()
            }
            hits = self._locate_group(originals, places, any_suffix)

        # An upload has also lost its folder, and some of its letters.
        listings = [self._tree(root)] if root else [self._folder(place) for place in places]
        for position, name in file_names.items():
            original = _UPLOAD_PREFIX.sub("", name)
            was_exported = name[8:10] == "__"  # and so may have both prefixes
            for spelling in [original, _UPLOAD_PREFIX.sub("", original)] if was_exported else [original]:
                if position not in hits:
                    files = [file for listing in listings for file in listing.uploads(unquote(spelling), any_suffix)]
                    hits |= _present({position: only_one(files)})
        return hits


class _Listing:
    """The files in a folder, with indexes that are built when they are first needed."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self.folder = folder
        self.names = names
        self._index = cache(lambda any_suffix: PathIndex(self.image_names, any_suffix=any_suffix))
        self._upload_index = cache(self._index_as_uploaded)

    @cached_property
    def image_names(self) -> list[str]:
        return [name for name in self.names if suffix_of(name) in IMAGE_SUFFIXES]

    def file(self, name: str, any_suffix: bool) -> Path | None:
        """Returns the only image that `name` can mean."""
        return only_one(self._files(self._index(any_suffix).find(name)))

    def uploads(self, name: str, any_suffix: bool) -> list[Path]:
        """Returns the images that Label Studio would call `name` if they were uploaded to it."""
        return self._files(self._upload_index(any_suffix).find(_as_uploaded(name)))

    def _index_as_uploaded(self, any_suffix: bool) -> PathIndex:
        return PathIndex((_as_uploaded(Path(name).name) for name in self.image_names), any_suffix=any_suffix)

    def _files(self, positions: list[int]) -> list[Path]:
        return [self.folder / self.image_names[position] for position in positions]


class _Folder(_Listing):
    """What lies directly in a folder. Under its exact name, a file is found whatever its suffix."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, os.listdir(folder) if folder.is_dir() else [])  # noqa: PTH208  (faster)
        self._exact_names = set(self.names)

    def file(self, name: str, any_suffix: bool) -> Path | None:
        if name in self._exact_names and (not any_suffix or suffix_of(name) in IMAGE_SUFFIXES):
            return self.folder / name
        return super().file(name, any_suffix)


class _Tree(_Listing):
    """The images at any depth in a folder, less the spare copies that cst-d2 wrote."""

    def __init__(self, root: Path) -> None:
        output_of = cache(output_around)
        files = (file for file in walk(root, IMAGE_SUFFIXES) if not _is_spare(file, output_of(file.parent)))
        depth = len(root.parts)
        super().__init__(root, ["/".join(file.parts[depth:]) for file in files])
        self._cvat_index = cache(self._index_without_slash_marks)

    def sent_to_cvat(self, name: str, any_suffix: bool) -> Path | None:
        """Returns the image that `cvat.zip` gave this name, in which `SLASH` stands for each slash of its path."""
        return only_one(self._files(self._cvat_index(any_suffix).find(name.replace(SLASH, "/"))))

    def _index_without_slash_marks(self, any_suffix: bool) -> PathIndex:
        """Indexes the images with a slash for each `SLASH` mark, which a file's own name may have too."""
        return PathIndex((name.replace(SLASH, "/") for name in self.image_names), any_suffix=any_suffix)


def only_one(files: Sequence[Path]) -> Path | None:
    """Returns the one image among those that a name can mean, or None if there are none or several.

    Paths through linked folders count once. Of a phone's HEIC and its converted copy, tools label the copy.
    """
    if len(files) > 1:
        files = each_once(files)
    if len(files) > 1:
        files = [file for file in files if file.suffix.lower() not in HEIF_SUFFIXES]
    return files[0] if len(files) == 1 else None


def path_in_url(name: str) -> str:
    """Returns the decoded path in a URL, which for Label Studio's local files is its `d` parameter."""
    if "%" not in name and "?" not in name:
        return name
    try:
        url = urlsplit(name.replace("#", "%23"))
    except ValueError:
        return name
    parameters = parse_qs(url.query.replace("+", "%2B"))
    return parameters["d"][0] if "d" in parameters else unquote(url.path)


def usual_places(label_file: Path, images: Path | None) -> list[Path]:
    """Returns the existing folders in which the images of a COCO file or a table usually lie, the likeliest first.

    A folder that is named after the file comes first: `instances_val2017.json` goes with `val2017/`.
    """
    roots = [label_file.parent]
    if label_file.parent.name.lower() in LABEL_FOLDERS:
        roots.append(label_file.parent.parent)
    if images:
        roots.append(images)

    short_stem = re.sub(r"(?i)^(instances|image_info|annotations|labels|panoptic)_", "", label_file.stem)
    names = [label_file.stem, short_stem]
    split = mentioned_split(label_file.stem)
    if split:
        names += sorted(folder.name for root in roots for folder in split_folders(root, split))
    names = list(dict.fromkeys(names))

    routes: list[tuple[str, ...]] = [route for name in names for route in ((name,), ("images", name))]
    routes += [(name, "images") for name in names]
    routes += [(), ("images",), ("data",), ("JPEGImages",), ("data", "images")]
    places = (descend(root, *route) for route in routes for root in roots)
    return [place for place in places if place.is_dir()]


def split_folders(root: Path, split: str) -> list[Path]:
    """Returns the folders in `root` and in its `images/` that are named after a split, such as `Valid/` for val.

    A numbered one, such as `test2/`, may be only a part or a version of the split, and does not count.
    """
    folders = (*root.glob("*/"), *descend(root, "images").glob("*/"))
    return [folder for folder in folders if split_name(folder.name) == split and not re.search(r"\d", folder.name)]


def _folder_and_name(path: str) -> tuple[str, str]:
    """Splits a path after its last slash or backslash, unless the backslash is part of an existing file's name."""
    if "\\" in path and not (path.startswith("/") and Path(path).is_file()):
        path = path.replace("\\", "/")
    folder, slash, name = path.rpartition("/")
    return folder + slash, name


def _by_folder(names: _Names) -> list[_Names]:
    groups: dict[str, _Names] = defaultdict(dict)
    for position, name in names.items():
        groups[_folder_and_name(name)[0]][position] = name
    return list(groups.values())


def _present(files: dict[int, Path | None]) -> _Hits:
    return {position: file for position, file in files.items() if file}


def _readings(folder: str, places: Sequence[Path], *, as_stated: bool = False) -> Iterator[Path]:
    """Yields where a folder from another machine may be now: under one of `places`, less ever more of its start."""
    if as_stated:
        yield absolute(folder)
    steps = parts(folder)
    for start in range(len(steps) + 1):
        for place in places:
            yield descend(place, *steps[start:])


def _is_split_folder(folder: Path) -> bool:
    own_steps = 2 if folder.name.lower() == "images" else 1  # val/images is one too
    return innermost_split(folder.parts[-own_steps:]) is not None


def _are_copies(first: _Hits, second: _Hits) -> bool:
    """Tests whether the first few names that both folders have are the same files in both."""
    shared = sorted(first.keys() & second.keys())[:_COMPARED_FILES]
    pairs = [(first[position], second[position]) for position in shared]
    return all(one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False) for one, other in pairs)


def _is_spare(file: Path, output: Path | None) -> bool:
    """Tests whether a file in an output folder is a picture with boxes on it, or an image that has a converted copy."""
    if not output:
        return False
    folder, *rest = file.relative_to(output).parts
    if folder == "images":
        converted = output.joinpath(CONVERTED, *rest)
        return converted.with_suffix(".png").exists() or converted.with_suffix(".jpg").exists()
    return folder == PICTURES


def _as_uploaded(name: str) -> str:
    """Returns what Label Studio leaves of the name of a file that is uploaded to it."""
    return re.sub(r"[^-\w.]", "", folded(name).strip().replace(" ", "_"))
