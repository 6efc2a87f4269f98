"""Decoding a video into upright RGB frames, with PyAV."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,h264,hevc,asf,flv,ogg"  # not playlists, which name other files
_HDR_CURVES = (16, 18)  # PQ and HLG, in which phones record
_BT709 = 1


@dataclass(frozen=True)
class Frame:
    video: Video
    number: int  # from 0
    seconds: float  # from the first frame
    decoded: Any

    def pixels(self, side: int | None = None) -> np.ndarray:
        """(H, W, 3) RGB as a player shows it; with `side`, squeezed into a square of that side."""
        swap, mirror_x, mirror_y = self.video.turn
        width, height = (side, side) if side else self.video.stored_size
        colours = ("dst_color_trc", "dst_color_primaries") if self.decoded.color_trc in _HDR_CURVES else ()
        converted = self.video.converters[bool(side)].reformat(
            self.decoded, width, height, "rgb24", interpolation="AREA", **dict.fromkeys(colours, _BT709)
        )
        pixels = cv2.transpose(converted.to_ndarray()) if swap else converted.to_ndarray()
        if mirror_x or mirror_y:
            pixels = cv2.flip(pixels, -1 if mirror_x and mirror_y else int(mirror_x))
        return np.ascontiguousarray(pixels)


class Video:
    """A file whose first frame can be decoded; any other is a UserError. All its frames get the size of the first."""

    def __init__(self, file: Path) -> None:
        self.file = file
        with self._opened() as stream:
            if (first := next(filter(None, _decoded(stream)), None)) is None:
                raise ValueError("it has no frame that can be decoded")
            self.rate = float(stream.average_rate or stream.guessed_rate or 25)
            whole = (stream.container.duration or 0) / 1e6
            self.seconds = float(stream.duration * stream.time_base) if stream.duration else whole  # 0 if unknown
            self.stored_size = round(first.width * float(stream.sample_aspect_ratio or 1)), first.height
            matrix = first.side_data.get("DISPLAYMATRIX")
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
            # Swap the axes, mirror x, mirror y. The matrix takes (x, y) to (a·x + c·y, b·x + d·y).
            self.turn = (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import av  # which takes a while

        options = {"format_whitelist": _CONTAINERS}
        try:
            # Given a name, FFmpeg would take `a:b.mp4` for an address.
            with self.file.open("rb") as file, av.open(file, "r", container_options=options) as container:
                if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                    raise ValueError("it has no pictures in a known encoding")
                stream.thread_type = "AUTO"  # type: ignore[attr-defined]
                yield stream
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = "it is empty, damaged, unfinished or of an unknown kind"
            cause = cause if isinstance(error, av.FFmpegError) else str(error)
            raise UserError(f"{self.file} cannot be read as a video: {cause}.") from error

    def frames(self) -> Iterator[Frame]:
        """Every frame that can be decoded, in order. A warning at the end says if the file is damaged or cut off."""
        from av.video.reformatter import VideoReformatter

        self.converters = VideoReformatter(), VideoReformatter()  # one for each size, as setting one up is slow
        number, start, seconds, damaged = 0, None, -1 / self.rate, False
        with self._opened() as stream:
            for decoded in _decoded(stream):
                damaged |= decoded is None or decoded.is_corrupt
                if decoded is not None:
                    start = (decoded.time or 0) if start is None else start
                    stated = (decoded.time or 0) - start
                    seconds = stated if stated > seconds else seconds + 1 / self.rate
                    yield Frame(self, number, seconds, decoded)
                    number += 1
        if damaged or seconds + 1 / self.rate < 0.95 * self.seconds - 0.5:
            logger.warning(
                "%s is damaged or cut off. %d frames could be read, up to %.1f seconds.", self.file, number, seconds
            )


def frame_name(video: str, number: int) -> str:
    """`reef_mp4_frame_000012.jpg` for `reef.mp4`. By such a name, validation knows which video an image is from."""
    stem, _, suffix = "".join(letter if letter.isprintable() else "_" for letter in video).rpartition(".")
    return f"{stem.encode()[:180].decode(errors='ignore')}_{suffix.lower()}_frame_{number:06}.jpg"


def _decoded(stream: Any) -> Iterator[Any]:
    """PyAV's frames, and None for each part of the file that is damaged."""
    import av

    def packets() -> Iterator[Any]:
        try:
            yield from stream.container.demux(stream)
        except av.FFmpegError:
            yield None  # which makes the decoder hand over the frames that it holds

    for packet in packets():
        if packet is None or packet.is_corrupt:
            yield None
        try:
            yield from stream.decode(packet)
        except av.FFmpegError:
            yield None
