"""Writes a video that ordinary players open: H.264 in MP4, with 4:2:0 colour and the index at the start."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

_TICK = Fraction(1, 90_000)  # of the frames' times, in seconds
_BT709 = 1  # FFmpeg's number for that colour space
_LIMITED_RANGE = 1


@contextmanager
def writing_video(file: Path, rate: float) -> Iterator[Callable[[Image.Image, float], None]]:
    """Opens an MP4 file for writing. It plays also if the job is interrupted.

    Args:
        file: The file to write.
        rate: The nominal number of frames a second.

    Yields:
        A function that takes the next picture and its time in seconds. All are scaled to the size of the first.
    """
    import av  # which takes a while

    last_tick = -1

    def write(picture: Image.Image, seconds: float) -> None:
        nonlocal last_tick
        if last_tick < 0:
            stream.width = picture.width + picture.width % 2  # 4:2:0 needs even sides
            stream.height = picture.height + picture.height % 2
        frame: Any = av.VideoFrame.from_image(picture).reformat(
            stream.width, stream.height, "yuv420p", dst_colorspace="ITU709", dst_color_range=_LIMITED_RANGE
        )
        last_tick = max(last_tick + 1, round(seconds / _TICK))
        frame.pts = last_tick
        frame.time_base = _TICK
        container.mux(stream.encode(frame))

    with av.open(f"file:{file}", "w", "mp4", {"movflags": "faststart"}) as container:
        stream: Any = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast"})
        stream.pix_fmt = "yuv420p"
        stream.codec_context.time_base = _TICK
        stream.colorspace = stream.color_primaries = stream.color_trc = _BT709
        try:
            yield write
        finally:
            if last_tick >= 0:
                container.mux(stream.encode())  # the frames that the encoder still holds
