"""Writes a video that ordinary players open: H.264 in MP4, with 4:2:0 colour and the index at the start."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

_TICK = Fraction(1, 90_000)
_BT709, _LIMITED_RANGE = 1, 1


@contextmanager
def writing_video(file: Path, rate: float) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yields a function that takes the next picture and its time in seconds. An interrupted file plays too."""
    import av  # which takes a while

    last = -1

    def write(picture: Image.Image, seconds: float) -> None:
        nonlocal last
        if last < 0:
            stream.width, stream.height = (side + side % 2 for side in picture.size)  # 4:2:0 needs even sides
        frame: Any = av.VideoFrame.from_image(picture).reformat(
            stream.width, stream.height, "yuv420p", dst_colorspace="ITU709", dst_color_range=_LIMITED_RANGE
        )
        last = frame.pts = max(last + 1, round(seconds / _TICK))
        frame.time_base = _TICK
        container.mux(stream.encode(frame))

    with av.open(f"file:{file}", "w", "mp4", {"movflags": "faststart"}) as container:
        stream: Any = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast"})
        stream.pix_fmt, stream.codec_context.time_base = "yuv420p", _TICK
        stream.colorspace = stream.color_primaries = stream.color_trc = _BT709
        try:
            yield write
        finally:
            if last >= 0:
                container.mux(stream.encode())
