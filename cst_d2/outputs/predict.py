"""`cst-d2 predict`: images, videos and folders in; results and annotated copies out."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cst_d2.datasets.paths import absolute, relative_names
from cst_d2.datasets.unlabeled import find_media
from cst_d2.inference.batches import area, batched, read_batches
from cst_d2.inference.run import Trained
from cst_d2.media.images import VIDEO_SUFFIXES
from cst_d2.media.video import Video, frame_name
from cst_d2.outputs.drawing import annotated
from cst_d2.outputs.prediction import Prediction, Write, with_folder
from cst_d2.outputs.video import writing_video
from cst_d2.outputs.writers import WRITERS, as_text, writing_table
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import UserError
from cst_d2.utils.output_folders import OUTPUT_MARKER, PICTURES

logger = logging.getLogger(__name__)
_VIDEOS = "videos"
_IMAGE_FORMATS, _VIDEO_FORMATS = ["coco"], ["csv", "counts"]  # the defaults; a data set of every frame would be huge


def output_names(files: Sequence[Path]) -> list[PurePosixPath]:
    """Each file's path below the folder that all share, changed where two files would get one YOLO label file."""
    names, taken = [], set()
    for relative in relative_names(files):
        # YOLO finds a label file by replacing the last `images` of a path, which must be ours.
        name = PurePosixPath(*(part + "_" * (part.lower() == "images") for part in relative.split("/")))
        while (key := (str(name.with_suffix("")).casefold(), name.suffix.lower() in VIDEO_SUFFIXES)) in taken:
            name = name.with_stem(f"{name.stem}_{name.suffix[1:]}")
        taken.add(key)
        names.append(name)
    return names


def predict_files(
    run: Trained,
    inputs: Sequence[Path],
    out: Path,
    formats: Sequence[str] = (),
    pictures: bool = True,
    fps: float | None = None,
) -> Path:
    """Detect in the images and videos of `inputs`, and write the `formats` into the new or empty folder `out`.

    With `fps`, only so many frames of each second of video are looked at. Returns `out`.
    """
    if unknown := [name for name in formats if name not in WRITERS]:
        raise UserError(f"The format must be one of {', '.join(WRITERS)}, not {unknown[0]}.")
    if fps is not None and not fps > 0:
        raise UserError(f"--fps must be above 0, not {fps:g}.")
    require_empty(out)
    if own := [path for path in inputs if is_own_output(path)]:
        logger.warning("Left out: %d inputs that an earlier `cst-d2 predict` wrote, such as %s.", len(own), own[0])
    images, videos = find_media([path for path in inputs if path not in own])
    if not (images or videos):
        raise UserError(f"There is no image or video in {', '.join(map(str, inputs))}.")

    names = output_names(images + videos)
    with progress_bar() as bar, ExitStack() as stack:
        task = bar.add_task("predicting", total=len(images), status="")
        job = _Job(run, out, stack, pictures, lambda **fields: bar.update(task, **fields))
        job.images(images, names, formats or _IMAGE_FORMATS + _VIDEO_FORMATS * bool(videos))
        folders = {str(name.parent).casefold() for name in names}
        for file, name in zip(videos, names[len(images) :], strict=True):
            folder = name.with_name(frame_name(name.name, 0).rpartition("_frame_")[0])
            while str(folder).casefold() in folders:
                folder = folder.with_name(f"{folder.name}_")
            folders.add(str(folder).casefold())
            try:
                job.video(Video(file), name, folder, formats or _VIDEO_FORMATS, fps)
            except UserError as error:
                if len(names) == 1:
                    raise
                logger.warning("Left out: %s", error)
    if not job.files:
        raise UserError(f"None of the {'files' if videos else 'images'} could be read.")
    counts = {"images": job.done - job.frames, "frames": job.frames}
    done = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    unread = f" {len(names) - job.files:,} more files could not be read." * (len(names) > job.files)
    source = f"{run.network}, scores from {run.threshold:.2f}"
    logger.info("%s boxes in %s (%s) are in %s.%s", f"{job.boxes:,}", done, source, out, unread)
    return out


def require_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty, and may hold corrected labels. Choose another --out.")


def is_own_output(path: Path) -> bool:
    """An output folder, or any of its pictures: a shell's wildcard names them along with the user's images."""
    path = absolute(path)
    folders = [path, *(folder.parent for folder in (path, *path.parents) if folder.name in (PICTURES, _VIDEOS))]
    return any((folder / OUTPUT_MARKER).exists() for folder in folders)


class _Job:
    """Writes nothing before the first detections, so that a job that fails at once leaves `out` free for the next."""

    def __init__(self, run: Trained, out: Path, stack: ExitStack, pictures: bool, show: Callable[..., None]) -> None:
        self._run, self._out, self._stack, self._pictures, self._show = run, out, stack, pictures, show
        self._writers: dict[str, Write] = {}
        self.files = self.frames = self.done = self.boxes = 0

    def images(self, files: list[Path], names: list[PurePosixPath], formats: Sequence[str]) -> None:
        for images in read_batches(files):
            for position, found in zip(list(images), self._run.detect_batch(list(images.values())), strict=True):
                self._image(Prediction(files[position], names[position], images.pop(position), found), formats)

    def _image(self, image: Prediction, formats: Sequence[str]) -> None:
        self._write(image, formats)
        self.files += 1
        if self._pictures:
            file = with_folder(self._out / PICTURES / image.name.with_suffix(".jpg"))
            annotated(image.pixels, image.found, self._run.classes).save(file, quality=90)

    def video(
        self, video: Video, name: PurePosixPath, folder: PurePosixPath, formats: Sequence[str], fps: float | None
    ) -> None:
        """Its frames are named as images in `folder`."""
        rate, add = min(video.rate, fps or video.rate), None
        self._show(description=name.name, completed=0, total=round(video.seconds * rate) or None)
        with ExitStack() as stack:
            for batch in batched(_frames(video, fps), lambda frame: area(frame[2])):
                detections = self._run.detect_batch([pixels for *_, pixels in batch])
                for (number, seconds, pixels), found in zip(batch, detections, strict=True):
                    image = Prediction(video.file, folder / frame_name(name.name, number), pixels, found, number)
                    self._write(image, formats)
                    self._times.writerow([as_text(str(image.name)), as_text(str(name)), number, f"{seconds:.3f}"])
                    self.frames += 1
                    if self._pictures:
                        copy = self._out / _VIDEOS / name.with_suffix(".mp4")
                        add = add or stack.enter_context(writing_video(with_folder(copy), rate))
                        add(annotated(pixels, found, self._run.classes, steady=True), seconds)
        self.files += 1

    @cached_property
    def _times(self) -> Any:
        return self._stack.enter_context(
            writing_table(self._out / "frames.csv", ["image", "video", "frame", "seconds"])
        )

    def _write(self, image: Prediction, formats: Sequence[str]) -> None:
        if not self.done:
            with_folder(self._out / OUTPUT_MARKER).touch()
        for name in dict.fromkeys(formats):
            if name not in self._writers:
                self._writers[name] = self._stack.enter_context(WRITERS[name](self._out, self._run.classes))
            self._writers[name](image)
        self.done, self.boxes = self.done + 1, self.boxes + len(image.found)
        self._show(advance=1, status=f"{self.boxes:,} boxes")


def _frames(video: Video, fps: float | None) -> Iterator[tuple[int, float, np.ndarray]]:
    """Number, seconds and pixels of every frame, or of the first in each span of 1 / `fps` seconds."""
    last = -1.0
    for frame in video.frames():
        if (span := (frame.seconds + 1e-3) * fps // 1 if fps else frame.number) > last:
            last = span
            yield frame.number, frame.seconds, frame.pixels()
