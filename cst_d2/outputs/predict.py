"""`cst-d2 predict`: images, videos and folders in; results and annotated copies out."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from cst_d2.datasets.paths import folded
from cst_d2.datasets.unlabeled import find_media
from cst_d2.inference.batches import area, batched, read_batches
from cst_d2.inference.run import Trained
from cst_d2.media.drawing import annotated
from cst_d2.media.frames import Stack, open_frames
from cst_d2.media.images import VIDEO_SUFFIXES
from cst_d2.media.video import Video, frame_name
from cst_d2.outputs.names import output_names, without_own_outputs
from cst_d2.outputs.prediction import Prediction, Write, with_folder
from cst_d2.outputs.video import writing_video
from cst_d2.outputs.writers import WRITERS, as_text, writing_table
from cst_d2.runs.folder import shown_name
from cst_d2.utils.errors import UserError
from cst_d2.utils.output_folders import PICTURES, VIDEOS, mark_as_output, require_empty
from cst_d2.utils.progress import tracked

logger = logging.getLogger(__name__)
_DEFAULT_IMAGE_FORMATS = ["coco"]
_DEFAULT_VIDEO_FORMATS = ["csv", "counts"]  # a data set of every frame would be huge


def predict_files(
    run: Trained,
    inputs: Sequence[Path],
    out: Path,
    formats: Sequence[str] = (),
    pictures: bool = True,
    fps: float | None = None,
) -> Path:
    """Detects objects in images and videos, and writes the results into a folder.

    Args:
        run: The detector.
        inputs: Images, videos and folders. A file that cannot be read is left out with a warning.
        out: A new or empty folder.
        formats: Keys of `WRITERS`. By default images get `coco`, and videos `csv` and `counts`.
        pictures: Whether to also write the images and videos with their boxes drawn on them.
        fps: How many frames to look at in each second of video. By default all.

    Returns:
        `out`.
    """
    for format_name in formats:
        if format_name not in WRITERS:
            raise UserError(f"The format must be one of {', '.join(WRITERS)}, not {format_name}.")
    if fps is not None and not fps > 0:
        raise UserError(f"--fps must be above 0, not {fps:g}.")
    require_empty(out)
    images, sequences = find_media(without_own_outputs(inputs))  # a sequence is a video, or an image of many frames
    if not (images or sequences):
        raise UserError(f"There is no image or video in {', '.join(map(str, inputs))}.")

    names = output_names(images + sequences)
    has_video = any(file.suffix.lower() in VIDEO_SUFFIXES for file in sequences)
    video_formats = formats or _DEFAULT_VIDEO_FORMATS
    image_formats = formats or _DEFAULT_IMAGE_FORMATS + (_DEFAULT_VIDEO_FORMATS if has_video else [])

    with ExitStack() as open_files:
        output = _Output(run, out, pictures, open_files)
        output.add_images(images, names[: len(images)], image_formats)
        taken_folders = {folded(str(name.parent)) for name in names}
        named_sequences = list(zip(sequences, names[len(images) :], strict=True))
        for file, name in tracked(named_sequences, "Videos") if len(sequences) > 1 else named_sequences:
            folder = _claim_frame_folder(name, taken_folders)
            try:
                sequence = open_frames(file)
                if isinstance(sequence, Stack):
                    output.add_stack(sequence, name, folder, image_formats)
                else:
                    output.add_video(sequence, name, folder, video_formats, fps)
            except UserError as error:
                if len(names) == 1:
                    raise
                logger.warning("Left out: %s", error)

    if not output.file_count:
        raise UserError(f"None of the {'files' if sequences else 'images'} could be read.")
    logger.info("%s", output.summary(unread_count=len(names) - output.file_count))
    return out


def _claim_frame_folder(name: PurePosixPath, taken_folders: set[str]) -> PurePosixPath:
    """Chooses the folder in which the frames of the file `name` are named, and adds it to `taken_folders`."""
    folder = name.with_name(frame_name(name.name, 0).rpartition("_frame_")[0])
    while folded(str(folder)) in taken_folders:
        folder = folder.with_name(f"{folder.name}_")
    taken_folders.add(folded(str(folder)))
    return folder


class _Frame(NamedTuple):
    number: int
    seconds: float
    pixels: np.ndarray


def _decoded_frames(sequence: Video | Stack, fps: float | None) -> Iterator[_Frame]:
    """Yields every frame, or with `fps` the first one in each span of 1 / `fps` seconds."""
    last_span = -1.0
    for frame in sequence.frames():
        span = (frame.seconds + 1e-3) * fps // 1 if fps else frame.number
        if span > last_span:
            last_span = span
            yield _Frame(frame.number, frame.seconds, frame.pixels())


class _Output:
    """The folder that is being written.

    Nothing is written before the first detections, so a job that fails at once leaves the folder free for the next.
    """

    def __init__(self, run: Trained, out: Path, pictures: bool, open_files: ExitStack) -> None:
        self._run = run
        self._out = out
        self._draws_pictures = pictures
        self._open_files = open_files
        self._writers: dict[str, Write] = {}
        self.file_count = 0  # of the inputs that were read
        self._image_count = 0
        self._frame_count = 0
        self._box_count = 0

    def add_images(self, files: Sequence[Path], names: Sequence[PurePosixPath], formats: Sequence[str]) -> None:
        """Detects in image files, and writes the results under their `names`."""
        for _ in tracked(self._add_each_image(files, names, formats), "Predicting", len(files)):
            self.file_count += 1

    def add_stack(self, stack: Stack, name: PurePosixPath, folder: PurePosixPath, formats: Sequence[str]) -> None:
        """Detects in each frame of an image file that has several. They count as images in `folder`."""
        predictions = self._predict_frames(stack, name, folder, fps=None)
        for image, _ in tracked(predictions, name.name, round(stack.seconds * stack.rate)):
            self._add_image(image, formats)
        self.file_count += 1

    def add_video(
        self, video: Video, name: PurePosixPath, folder: PurePosixPath, formats: Sequence[str], fps: float | None
    ) -> None:
        """Detects in the frames of a video, which are named as images in `folder`."""
        rate = min(video.rate, fps or video.rate)
        predictions = self._predict_frames(video, name, folder, fps)
        with ExitStack() as open_video:
            add_picture = None
            for image, seconds in tracked(predictions, name.name, round(video.seconds * rate) or None):
                self._write(image, formats)
                self._frame_table.writerow(
                    [as_text(str(image.name)), as_text(str(name)), image.frame, f"{seconds:.3f}"]
                )
                self._frame_count += 1
                if not self._draws_pictures:
                    continue
                if add_picture is None:
                    file = with_folder(self._out / VIDEOS / name.with_suffix(".mp4"))
                    add_picture = open_video.enter_context(writing_video(file, rate))
                add_picture(annotated(image.pixels, image.detections, self._run.classes, steady=True), seconds)
        self.file_count += 1

    def summary(self, unread_count: int) -> str:
        """Says what was found, by which network, and where it is."""
        counts = {"images": self._image_count, "frames": self._frame_count}
        looked_at = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        lowest, highest = self._run.thresholds.min(), self._run.thresholds.max()
        detector = f"{shown_name(self._run.network, self._run.networks)}, scores from {lowest:.2f}"
        if highest > lowest:
            detector += f" to {highest:.2f}, by class"
        text = f"{self._box_count:,} boxes in {looked_at} ({detector}) are in {self._out}."
        return f"{text} {unread_count:,} more files could not be read." if unread_count else text

    def _add_each_image(
        self, files: Sequence[Path], names: Sequence[PurePosixPath], formats: Sequence[str]
    ) -> Iterator[None]:
        """Yields once for each image that it has written. It yields no pixels, which the caller would keep alive."""
        for images in read_batches(files):
            batch_detections = self._run.detect_batch(list(images.values()))
            for position, detections in zip(list(images), batch_detections, strict=True):
                # With `pop`, a large image is freed before the next one is read.
                self._add_image(Prediction(files[position], names[position], images.pop(position), detections), formats)
                yield

    def _predict_frames(
        self, sequence: Video | Stack, name: PurePosixPath, folder: PurePosixPath, fps: float | None
    ) -> Iterator[tuple[Prediction, float]]:
        """Yields each frame's prediction, and its time in seconds."""
        for frames in batched(_decoded_frames(sequence, fps), lambda frame: area(frame.pixels)):
            batch_detections = self._run.detect_batch([frame.pixels for frame in frames])
            for frame, detections in zip(frames, batch_detections, strict=True):
                image_name = folder / frame_name(name.name, frame.number)
                yield Prediction(sequence.file, image_name, frame.pixels, detections, frame.number), frame.seconds

    def _add_image(self, image: Prediction, formats: Sequence[str]) -> None:
        self._write(image, formats)
        self._image_count += 1
        if self._draws_pictures:
            file = with_folder(self._out / PICTURES / image.name.with_suffix(".jpg"))
            annotated(image.pixels, image.detections, self._run.classes).save(file, quality=90)

    def _write(self, image: Prediction, formats: Sequence[str]) -> None:
        if not self._writers:
            mark_as_output(self._out)
        image = replace(image, threshold=float(self._run.thresholds.min()))
        for name in dict.fromkeys(formats):
            if name not in self._writers:
                self._writers[name] = self._open_files.enter_context(WRITERS[name](self._out, self._run.classes))
            self._writers[name](image)
        self._box_count += len(image.detections)

    @cached_property
    def _frame_table(self) -> Any:
        """The writer of `frames.csv`, which gives each frame's video and time."""
        header = ["image", "video", "frame", "seconds"]
        return self._open_files.enter_context(writing_table(self._out / "frames.csv", header))
