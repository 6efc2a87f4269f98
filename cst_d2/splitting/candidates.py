"""The images among which a validation set is chosen, with all that is known about them beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass

from cst_d2.splitting.identity import Identity, copies_among, find_copies, identities
from cst_d2.splitting.leaks import find_leaks
from cst_d2.splitting.relations import Bond, Relations
from cst_d2.structures.dataset import Dataset


@dataclass
class Candidates:
    """A run's images. Each is known by its position in `images`, where the labelled ones come first.

    Attributes:
        images: The labelled images, and then the unlabelled ones.
        classes: For each labelled image, the classes that it shows.
        relations: The bonds among `images`.
        ancestors_images: What earlier runs trained on, from whose weights this run starts.
        trained_before: The files of `images` that are among those.
        validated_before: The labelled images that the last run validated on, and which stay validation images.
        given_away: The other labelled images that share pixels or a photo with one of `ancestors_images`.
        from_trained_source: The labelled images whose names say that they are of the video or picture of one of those.
    """

    images: list[Identity]
    classes: list[set[int]]
    relations: Relations
    ancestors_images: Sequence[Identity]
    trained_before: set[str]
    validated_before: set[int]
    given_away: set[int]
    from_trained_source: set[int]

    @property
    def labeled_count(self) -> int:
        """The number of labelled images."""
        return len(self.classes)


def examine(
    labeled: Dataset,
    unlabeled: Sequence[Identity],
    trained: Sequence[Identity],
    validated: Sequence[Identity],
    group: str | None,
) -> Candidates:
    """Relates a run's images to each other and to those of earlier runs. `choose_validation` explains the arguments."""
    labeled_images = identities(labeled)
    images = [*labeled_images, *unlabeled]
    position_of = {image.file: position for position, image in enumerate(labeled_images)}

    relations = Relations(images, search_from=len(labeled_images), group=group)
    copies = [(position_of[first.file], position_of[second.file]) for first, second in copies_among(labeled_images)]
    relations.join(Bond.PHOTO, copies)

    trained_before = set(find_copies(trained, images))
    validated_before = find_copies(validated, labeled_images).keys() - trained_before
    new_images = [image for image in labeled_images if image.file not in validated_before]
    given_away = find_leaks(trained, new_images, whole_sources=False, group=group)

    return Candidates(
        images=images,
        classes=[{label.category for label in sample.objects} for sample in labeled.samples],
        relations=relations,
        ancestors_images=trained,
        trained_before=trained_before,
        validated_before={position_of[file] for file in validated_before},
        given_away={position_of[file] for file in given_away},
        from_trained_source=_named_like(trained, labeled_images),
    )


def _named_like(known: Sequence[Identity], images: Sequence[Identity]) -> set[int]:
    """Returns the positions of the `images` whose names give them the source of a known image."""
    if not known:
        return set()
    leaders = Relations([*known, *images], search_from=0).groups(Bond.SOURCE)
    return {position for position, leader in enumerate(leaders[len(known) :]) if leader < len(known)}
