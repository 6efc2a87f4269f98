"""Decodes a video into upright RGB frames, with PyAV."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.media.orientation import Turn
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

# FFmpeg's names. Playlists are not among them, because they name other files.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,h264,hevc,asf,flv,ogg,mxf,yuv4mpegpipe"
_HDR_CURVES = (16, 18)  # PQ and HLG, in which phones record
_TO_BT709 = {"dst_color_trc": 1, "dst_color_primaries": 1}


@dataclass(frozen=True)
class Frame:
    """One frame of a video or a stack, whose colours are converted only if they are asked for.

    Attributes:
        number: Its position, from 0.
        seconds: Its time after the first frame.
        pixels: Returns (H, W, 3) uint8 RGB as a player shows it. For a video, `pixels(side)` gives it squeezed into a
            square of that side, which is much faster.
    """

    number: int
    seconds: float
    pixels: Callable[..., np.ndarray]


class Video:
    """A video file. All its frames get the size of the first.

    Attributes:
        file: Its path.
        rate: Its frames a second.
        seconds: Its stated length, or 0 if that is unknown.

    Raises:
        UserError: If no frame can be decoded.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        with self._opened() as stream:
            first = next(iter(_Decoding(stream)), None)
            if first is None:
                raise ValueError("it has no frame that can be decoded")
            self.rate = float(stream.average_rate or stream.guessed_rate or 25)
            self.seconds = float(stream.duration * stream.time_base) if stream.duration else _stated_seconds(stream)
            self._stored_size = round(first.width * float(stream.sample_aspect_ratio or 1)), first.height
            self._turn = _display_turn(first)

    def frames(self) -> Iterator[Frame]:
        """Yields every frame that can be decoded, in order. A warning at the end says if the file is damaged."""
        from av.video.reformatter import VideoReformatter

        converters: dict[int | None, Any] = defaultdict(VideoReformatter)  # by size, as each is slow to set up
        count, start, seconds = 0, None, -1 / self.rate
        with self._opened() as stream:
            decoding = _Decoding(stream)
            for decoded in decoding:
                time = decoded.time or 0
                start = time if start is None else start
                # Raw streams have no times, and those of joined recordings may jump back.
                seconds = time - start if time - start > seconds else seconds + 1 / self.rate
                yield Frame(count, seconds, partial(self._pixels, decoded, converters))
                count += 1
            is_cut_off = max(decoding.seconds_read, seconds + 1 / self.rate) < 0.95 * _stated_seconds(stream) - 0.5
        if decoding.met_damage or is_cut_off:
            message = "%s is damaged or cut off. %d frames could be read, up to %.1f seconds."
            logger.warning(message, self.file, count, seconds)

    def _pixels(self, decoded: Any, converters: dict[int | None, Any], side: int | None = None) -> np.ndarray:
        width, height = (side, side) if side else self._stored_size
        colours = _TO_BT709 if decoded.color_trc in _HDR_CURVES else {}
        converted = converters[side].reformat(decoded, width, height, "rgb24", interpolation="AREA", **colours)
        return np.ascontiguousarray(self._turn.apply(converted.to_ndarray()))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Yields PyAV's video stream, and turns whatever goes wrong with it into a UserError."""
        import av  # which takes a while to import

        options = {"format_whitelist": _CONTAINERS}
        try:
            # Given a name, FFmpeg would take `a:b.mp4` for an address.
            with self.file.open("rb") as file, av.open(file, "r", container_options=options) as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise ValueError("it has no pictures in a known encoding")
                stream.thread_type = "AUTO"  # type: ignore[attr-defined]
                yield stream
        except (av.FFmpegError, OSError, ValueError) as error:
            is_ffmpegs = isinstance(error, av.FFmpegError)
            cause = "it is empty, damaged, unfinished or of an unknown kind" if is_ffmpegs else error
            raise UserError(f"{self.file} cannot be read as a video: {cause}.") from error


class _Decoding:
    """One pass over a file, which yields PyAV's frames of one stream and steps over damaged parts.

    Attributes:
        met_damage: Whether any part could not be decoded.
        seconds_read: How far the file's streams have reached. The sound may outlast the pictures.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.met_damage = False
        self.seconds_read = 0.0

    def __iter__(self) -> Iterator[Any]:
        import av

        for packet in self._packets():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                self.met_damage = True
                continue
            self.met_damage |= any(frame.is_corrupt for frame in frames)
            yield from frames

    def _packets(self) -> Iterator[Any]:
        import av

        container = self._stream.container
        start = (container.start_time or 0) / 1e6
        try:
            for packet in container.demux():
                if packet.pts is not None:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self.seconds_read = max(self.seconds_read, end - start)
                if packet.stream is self._stream:
                    self.met_damage |= packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            self.met_damage = True
            yield None  # which makes the decoder hand over the frames that it holds


def _stated_seconds(stream: Any) -> float:
    """Returns the length of the whole file, sound included, or 0."""
    return (stream.container.duration or 0) / 1e6


def _display_turn(decoded: Any) -> Turn:
    matrix = decoded.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return Turn()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) goes to (a·x + c·y, b·x + d·y)
    if abs(b) > abs(a):
        return Turn(swap_axes=True, mirror_x=c < 0, mirror_y=b < 0)
    return Turn(mirror_x=a < 0, mirror_y=d < 0)


def frame_name(video: str, number: int) -> str:
    """Returns the file name of a frame, such as `reef_mp4_frame_000012.jpg` for frame 12 of `reef.mp4`."""
    printable = "".join(letter if letter.isprintable() else "_" for letter in video)
    stem, _, suffix = printable.rpartition(".")
    short_stem = stem.encode()[:180].decode(errors="ignore")  # file systems allow 255 bytes
    return f"{short_stem}_{suffix.lower()}_frame_{number:06}.jpg"
