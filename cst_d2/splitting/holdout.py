"""Chooses validation images among the labelled ones, so that no source of images is on both sides."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from cst_d2.runs.history import History
from cst_d2.splitting.frames import alike_series, name_order, videos
from cst_d2.splitting.identity import Identity, copies_among, find_copies, find_siblings, identities, thumbnails
from cst_d2.splitting.sources import sources
from cst_d2.structures.dataset import Dataset

_SHARE, _MOST = 0.2, 500
Group = list[int]  # positions of images that stay on one side


def hold_out(dataset: Dataset, share: float | None = None) -> tuple[Dataset, Dataset]:
    """The rest, and a share of the images; by default a fifth."""
    return divide(dataset, choose_validation(dataset, share, History())[0])


def divide(dataset: Dataset, files: set[str]) -> tuple[Dataset, Dataset]:
    """The images that are not among `files`, and those that are."""
    return (
        replace(dataset, samples=[sample for sample in dataset.samples if sample.file not in files]),
        replace(dataset, samples=[sample for sample in dataset.samples if sample.file in files]),
    )


def choose_validation(
    dataset: Dataset, share: float | None, history: History, others: Sequence[Identity] = ()
) -> tuple[set[str], bool]:
    """The files to hold out, and whether they are whole sources. The choice is the same for every seed.

    Nothing that `history` trained on is chosen, and all its validation images are. A `share` of 0 takes only those.
    The `others` may show that two labelled ones are frames of one video.
    """
    images = identities(dataset)
    count = len(images)
    wanted = max(1, round(share * count if share else min(_SHARE * count, _MOST))) if share != 0 else 0
    copies, earlier = find_copies(history.trained, images), find_copies(history.val, images)
    kept = earlier.keys() - copies.keys()
    shown = [{label.category for label in sample.objects} for sample in dataset.samples]

    def choose(groups: list[Group], *, scenes: bool) -> set[str]:
        trained = {*copies, *find_siblings(history.trained, images, scenes=scenes)}
        free = [at for at, group in enumerate(groups) if not any(images[each].file in trained for each in group)]
        first = [at for at in free if any(images[each].file in earlier for each in groups[at])]
        classes = [set().union(*(shown[each] for each in group)) for group in groups]
        chosen = _choose([len(group) for group in groups], classes, free, first, wanted)
        return {images[each].file for at in chosen for each in groups[at]} | kept

    groups = _groups(images, others, scenes=True)
    whole = choose([groups[at] for at in np.random.RandomState(0).permutation(len(groups))], scenes=True)
    apart = kept.isdisjoint(find_siblings(history.trained, images))
    if 4 * len(whole) >= wanted and apart:
        return whole, True
    # Nearly everything has one source. Its last images are the least like the others.
    lateness = {
        each: (rank + 1) / len(group)
        for group in groups
        for rank, each in enumerate(sorted(group, key=lambda each: name_order(images[each].file)))
    }
    ends = choose(sorted(_groups(images, (), scenes=False), key=lambda group: -lateness[group[0]]), scenes=False)
    return (ends, False) if len(ends) > len(whole) or not apart else (whole, True)


def _choose(sizes: list[int], classes: list[set[int]], free: list[int], first: list[int], wanted: int) -> set[int]:
    """Positions of `free` groups, `first` and then in their order, with about `wanted` images and every class.

    The last group that shows a class is never taken, and no more than half of the images for the sake of a class.
    """
    totals, half = Counter(category for each in classes for category in each), sum(sizes) / 2
    showing = defaultdict(list)
    for at in free:
        for category in classes[at]:
            showing[category].append(at)
    scorable = sorted((category for category in showing if totals[category] > 1), key=totals.__getitem__)

    def attempt(to_cover: list[int]) -> tuple[set[int], set[int]]:
        chosen: set[int] = set()
        held: Counter[int] = Counter()
        size = 0

        def take(at: int, most: float) -> bool:
            nonlocal size
            if at in chosen or size + sizes[at] > most or any(held[each] + 1 >= totals[each] for each in classes[at]):
                return False
            chosen.add(at)
            held.update(classes[at])
            size += sizes[at]
            return True

        for at in first:
            take(at, np.inf)
        for category in to_cover:
            if not held[category]:
                best = sorted(showing[category], key=lambda at: -len(classes[at] - held.keys()) / sizes[at])
                any(take(at, half) for at in best)
        for at in free:
            if size < wanted and (held or classes[at]):  # the first one must have a box
                take(at, 1.25 * wanted)
        if 2 * size < wanted:  # the sources are large
            any(take(at, half) for at in sorted(free, key=sizes.__getitem__) if classes[at])
        return chosen if held else set(), set(held)

    chosen, covered = attempt([])
    return chosen if not wanted or covered.issuperset(scorable) else attempt(scorable)[0]


def _groups(images: Sequence[Identity], others: Sequence[Identity], *, scenes: bool) -> list[Group]:
    """Equal files and the augmented copies of a photo; with `scenes` also other copies, frames and tiles."""
    leader, both = list(range(len(images))), [*images, *others]
    files = [image.file for image in both]

    def root(at: int) -> int:
        while leader[at] != at:
            leader[at] = leader[leader[at]]
            at = leader[at]
        return at

    owners: dict[tuple[int, str | None], int] = {}
    links = [
        (at, owners.setdefault(key, at))
        for at, (image, source) in enumerate(zip(images, sources(files), strict=False))
        for key in enumerate((image.checksum, *source[: 1 + scenes]))
        if key[1]
    ]
    if scenes:
        links += [(owners[0, one.checksum], owners[0, other.checksum]) for one, other in copies_among(images)]
        series = alike_series(files[: len(images)], thumbnails(images)) + videos(files, thumbnails(both))
        links += [pair for each in series for pair in pairwise(at for at in each if at < len(images))]
    for one, other in links:
        leader[root(one)] = root(other)
    groups = defaultdict(list)
    for at in range(len(images)):
        groups[root(at)].append(at)
    return list(groups.values())
