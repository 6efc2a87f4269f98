"""Joins images into groups by what their names and their content say, from the surest bond to the loosest."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum

from cst_d2.splitting.identity import Identity
from cst_d2.splitting.overlaps import find_links
from cst_d2.splitting.registration import Likeness
from cst_d2.splitting.series import name_ranks, pattern_keys
from cst_d2.splitting.sources import sources
from cst_d2.utils.output_folders import as_originals

Pair = tuple[int, int]  # the positions of two images
_FEWEST_FRAMES = 4  # of a video that only its content shows to be one


class Bond(IntEnum):
    """What joins the images of a group. Each bond includes those before it."""

    PHOTO = 1  # equal files, augmented copies of one photo, and a match of `--group`: these are never parted
    SOURCE = 2  # one video or tiled picture, by its name or by a chain of overlaps
    BACKGROUND = 3  # one background with other objects in it


class Relations:
    """The bonds among a list of images, each of which is known by its position.

    Args:
        images: The images. The search by content covers the first `overlaps.MOST_INDEXED` of them.
        search_from: That search spreads out from this many of the first images. With 0, only names count.
        group: The user's `--group` pattern.

    Attributes:
        ranks: The rank of each image in name order.
    """

    def __init__(self, images: Sequence[Identity], search_from: int, group: str | None = None) -> None:
        files = as_originals([image.file for image in images])
        named = sources([image.file for image in images])
        self.ranks = name_ranks(files)
        self._pairs: dict[Bond, list[Pair]] = {
            Bond.PHOTO: [
                *equal_keys(image.checksum for image in images),
                *equal_keys(source.photo for source in named),
                *equal_keys(pattern_keys(files, group) if group else ()),
            ],
            Bond.SOURCE: equal_keys(source.scene for source in named),
            Bond.BACKGROUND: [],
        }
        self._overlapping: dict[int, set[int]] = defaultdict(set)
        self._add_links(find_links(images, search_from))

    def _add_links(self, links: dict[Pair, Likeness]) -> None:
        """Makes a bond of each link: of one source for shared pixels and for a video's frames, or else a looser one."""
        # Boards of one design differ just as frames with moving objects do. But frames follow each other by name, or
        # share a background so rich that it was hardly made twice. And they form a run, unlike two shots of one spot.
        frame_pairs = set()
        for (first, second), likeness in links.items():
            is_next = abs(self.ranks[first] - self.ranks[second]) == 1
            if likeness >= Likeness.PANNED_VIEW or (likeness == Likeness.MOVED_VIEW and is_next):
                frame_pairs.add((first, second))
        runs = self.groups(Bond.PHOTO, frame_pairs)
        run_lengths = Counter(runs)

        for (first, second), likeness in links.items():
            is_video = (first, second) in frame_pairs and run_lengths[runs[first]] >= _FEWEST_FRAMES
            if is_video or likeness == Likeness.SHARED_PIXELS:
                self._pairs[Bond.SOURCE].append((first, second))
                self._overlapping[first].add(second)
                self._overlapping[second].add(first)
            else:
                self._pairs[Bond.BACKGROUND].append((first, second))

    def join(self, bond: Bond, pairs: Iterable[Pair]) -> None:
        """Adds bonds that were found in another way."""
        self._pairs[bond].extend(pairs)

    def groups(self, bond: Bond, more_pairs: Iterable[Pair] = ()) -> list[int]:
        """Returns for each image the lowest position in its group under `bond`, with `more_pairs` joined as well."""
        leaders = list(range(len(self.ranks)))

        def leader_of(position: int) -> int:
            while leaders[position] != position:
                leaders[position] = leaders[leaders[position]]
                position = leaders[position]
            return position

        own_pairs = [pair for surer in Bond if surer <= bond for pair in self._pairs[surer]]
        for first, second in (*own_pairs, *more_pairs):
            lower, higher = sorted((leader_of(first), leader_of(second)))
            leaders[higher] = lower
        return [leader_of(position) for position in range(len(leaders))]

    def overlapping(self, position: int) -> set[int]:
        """Returns the images that were found to overlap this one, or to be the frames next to it."""
        return self._overlapping.get(position, set())

    def spatial_ranks(self) -> list[int]:
        """Ranks the images so that those that overlap lie close together, even if their names are shuffled.

        A chain or sheet of overlapping images is ranked from one end to the other, and all else in name order.
        """
        keys: dict[int, tuple[int, int, int]] = {}
        for last in sorted(range(len(self.ranks)), key=lambda position: -self.ranks[position]):
            if last not in keys:
                far_end = self._farthest(last)
                near_end = self._farthest(far_end)
                for position, steps in self._steps_from(near_end).items():
                    keys[position] = self.ranks[last], -steps, self.ranks[position]
        rank_of = {position: rank for rank, position in enumerate(sorted(keys, key=keys.__getitem__))}
        return [rank_of[position] for position in range(len(self.ranks))]

    def _farthest(self, start: int) -> int:
        """Returns the image that takes the longest chain of overlaps to reach."""
        steps = self._steps_from(start)
        return max(steps, key=lambda position: (steps[position], abs(self.ranks[position] - self.ranks[start])))

    def _steps_from(self, start: int) -> dict[int, int]:
        """Maps each image that a chain of overlaps reaches from `start` to the length of the shortest chain."""
        steps, queue = {start: 0}, deque([start])
        while queue:
            position = queue.popleft()
            for neighbour in self.overlapping(position) - steps.keys():
                steps[neighbour] = steps[position] + 1
                queue.append(neighbour)
        return steps


def equal_keys(keys: Iterable[Hashable]) -> list[Pair]:
    """Pairs each position with the first one that has the same key. None and the empty text are no keys."""
    first_with_key: dict[Hashable, int] = {}
    return [(first_with_key.setdefault(key, position), position) for position, key in enumerate(keys) if key]
