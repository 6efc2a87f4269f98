"""Generated videos."""

import av
import cv2
import numpy as np


def panning(count, seed=0, size=(48, 64), step=3):
    """RGB frames of a camera that moves over a smooth random scene."""
    height, width = size
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, (width + step * count) // 8, 3), np.uint8)
    scene = cv2.resize(coarse, (width + step * count, height), interpolation=cv2.INTER_CUBIC)
    return [scene[:, step * at : step * at + width].copy() for at in range(count)]


def write_video(file, frames, rate=10, codec="libx264", options=None, prepare=lambda stream: None, sound_seconds=0):
    """`prepare` may change the stream before the first frame. The sound is silence."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{file}", "w", options=options) as container:
        stream = container.add_stream(codec, rate, {"preset": "ultrafast", "crf": "12"} if codec == "libx264" else {})
        stream.height, stream.width = frames[0].shape[:2]
        prepare(stream)
        if sound_seconds:
            sound = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence) + sound.encode())
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file


def opencv_frames(file):
    """As another decoder sees them."""
    capture, frames = cv2.VideoCapture(str(file)), []
    while (read := capture.read())[0]:
        frames.append(read[1][..., ::-1])
    return frames


def gap(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()
