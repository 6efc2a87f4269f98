"""Files that hold many frames: videos, and stacks of images."""

from collections.abc import Iterator
from pathlib import Path

from cst_d2.media.images import VIDEO_SUFFIXES, count_frames, read_frames
from cst_d2.media.video import Frame, Video


class Stack:
    """A TIFF with several pictures, or an animation. It has what a `Video` has, as if it showed one frame a second."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.rate = 1.0
        self.seconds = float(count_frames(file))

    def frames(self) -> Iterator[Frame]:
        """Yields every frame, in order. Their sizes may differ."""
        for number, pixels in enumerate(read_frames(self.file)):
            yield Frame(number, float(number), pixels.copy)


def open_frames(file: Path) -> Video | Stack:
    """Opens a video, or an image file with several frames."""
    return Video(file) if file.suffix.lower() in VIDEO_SUFFIXES else Stack(file)
