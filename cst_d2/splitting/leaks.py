"""Finds the images that would give away a held-out set if they were trained on."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cst_d2.splitting.identity import Identity, find_copies, find_siblings, shared_images, sibling_images
from cst_d2.structures.dataset import Dataset, Problem


class Leak(NamedTuple):
    known_file: str
    kind: Literal["copy", "overlap", "source"]


def find_leaks(known: Sequence[Identity], images: Sequence[Identity], *, whole_sources: bool = True) -> dict[str, Leak]:
    leaks = {file: Leak(twin, "source") for file, twin in find_siblings(known, images, scenes=whole_sources).items()}
    return leaks | {file: Leak(copy.original.file, "copy") for file, copy in find_copies(known, images).items()}


def leak_problems(train: Dataset, held: Dataset, train_name: str, held_name: str) -> list[Problem]:
    problems = []
    for file, twin in shared_images(train, held).items():
        copy = "" if twin == file else f", as {twin}"
        problems.append(Problem(file, f"is in the {held_name} split and also in the {train_name} split{copy}"))
    if siblings := sibling_images(train, held):
        file, twin = next(iter(siblings.items()))
        more = f", as do {len(siblings) - 1:,} more images" if len(siblings) > 1 else ""
        message = f"is in the {held_name} split, and has the same source as {twin} in the {train_name} split{more}"
        problems.append(Problem(file, message))
    return problems
