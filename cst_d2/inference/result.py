"""What a loaded detector returns for one image."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances, ROIMasks
from PIL import Image

from cst_d2.inference.inputs import ImageInput, as_pixels
from cst_d2.inference.predictor import as_instances
from cst_d2.media.drawing import annotated
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp")


class Result(Instances):
    """The objects in one image: Detectron2's `Instances`, which can also draw itself and shows itself in a notebook.

    So does a selection, such as `result[result.scores > 0.8]`. To be drawn, it keeps the path of an image file, or a
    copy of an image that was in memory.

    Attributes:
        pred_boxes: `Boxes` of (N, 4) corners x1, y1, x2, y2, in pixels of the upright image.
        scores: (N,) confidences from 0 to 1.
        pred_classes: (N,) positions in the detector's `classes`.
        pred_masks: `ROIMasks` over the boxes, if the model finds masks.
    """

    def __init__(self, instances: Instances, image: Path | np.ndarray, classes: Sequence[str]) -> None:
        super().__init__(instances.image_size, **instances.get_fields())
        self._image = image
        self._classes = classes

    def plot(self) -> Image.Image:
        """Returns a Pillow image with the boxes, masks, names and scores, sized as `cst-d2 predict` sizes its own."""
        return annotated(as_pixels(self._image), self._detections(), self._classes)

    def save(self, file: str | Path) -> Path:
        """Writes the picture of `plot` to a file, such as "boxes.jpg", and returns its path.

        It replaces an existing file, unless that is the image itself.
        """
        file = Path(file).expanduser()
        if file.suffix.lower() not in _PICTURE_SUFFIXES:
            raise UserError(f"{file} must end in one of {', '.join(_PICTURE_SUFFIXES)}, which decides its format.")
        picture = self.plot()
        if isinstance(self._image, Path) and file.exists() and file.samefile(self._image):
            raise UserError(f"{file} is the image itself, which the boxes would spoil. Choose another name.")
        file.parent.mkdir(parents=True, exist_ok=True)
        picture.save(file, quality=90)
        return file

    def to(self, *args: Any, **kwargs: Any) -> Result:
        """Returns the result with its tensors on another device."""
        return Result(super().to(*args, **kwargs), self._image, self._classes)

    def __getitem__(self, selection: int | slice | torch.Tensor) -> Result:
        return Result(super().__getitem__(selection), self._image, self._classes)

    def _repr_jpeg_(self) -> bytes:
        """Returns the picture that a notebook shows."""
        buffer = io.BytesIO()
        self.plot().save(buffer, "JPEG", quality=90)
        return buffer.getvalue()

    def _detections(self) -> Detections:
        """Returns the fields as they are now, since the user may have changed them."""
        fields = self.to("cpu")
        masks = (255 * fields.pred_masks.tensor).round().byte().numpy() if self.has("pred_masks") else None
        return Detections(fields.pred_boxes.tensor.numpy(), fields.scores.numpy(), fields.pred_classes.numpy(), masks)


def as_result(detections: Detections, image: ImageInput, pixels: np.ndarray, classes: Sequence[str]) -> Result:
    """Returns the detections in an image as a `Result`.

    Args:
        detections: Those in `pixels`.
        image: The image as the user gave it.
        pixels: (H, W, 3) RGB, as `as_pixels` made them of `image`.
        classes: The name of each class.
    """
    instances = as_instances(detections, pixels.shape[:2])
    if detections.masks is not None:
        instances.pred_masks = ROIMasks(torch.from_numpy(detections.masks) / 255)
    # A file is read again when it is drawn, so that the results of many files take little memory.
    kept_image = Path(image).expanduser().resolve() if isinstance(image, str | Path) else pixels.copy()
    return Result(instances, kept_image, classes)
