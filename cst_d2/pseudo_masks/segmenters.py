"""Class-agnostic segmenters: an image and boxes in, one mask inside each box out."""

from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
import torch

from cst_d2.config.defaults import default_device
from cst_d2.media.images import resize
from cst_d2.modeling.precision import reduced_dtype
from cst_d2.structures.masks import Runs
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import keep_freed_memory

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
ELLIPSE = "ellipse"
_REACH = 0.25  # of a prompt's width and height, by which the box of its mask may pass it
Segmenter = Callable[[np.ndarray, np.ndarray], Iterator[Runs]]
"""From an (H, W, 3) RGB image and (N, 4) XYXY boxes to N masks."""


def build_segmenter(model: str) -> Segmenter:
    return ellipses if model == ELLIPSE else Sam2(model)


def _inside(box: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns whose centres lie in `box`; at least one of each."""
    first = np.minimum(np.ceil(box[:2] - 0.5), np.ceil(box[2:]) - 1).clip(0, (width - 1, height - 1)).astype(int)
    end = np.floor(box[2:] + 0.5).clip(first + 1, (width, height)).astype(int)
    return np.arange(first[1], end[1]), np.arange(first[0], end[0])


def _ellipse(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    y, x = ((2 * np.arange(len(side)) + 1) / len(side) - 1 for side in (rows, columns))
    return y[:, None] ** 2 + x**2 <= 1


def _encoded(part: np.ndarray, rows: np.ndarray, columns: np.ndarray, image: np.ndarray) -> Runs:
    pixels = np.zeros(image.shape[:2], np.uint8, order="F")
    pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = part
    return Runs.from_pixels(pixels)


def ellipses(image: np.ndarray, boxes: np.ndarray) -> Iterator[Runs]:
    for box in boxes:
        rows, columns = _inside(box, *image.shape[:2])
        yield _encoded(_ellipse(rows, columns), rows, columns, image)


class Sam2:
    """Masks from SAM 2, prompted with each box. Where it finds nothing, the mask is the ellipse in the box."""

    def __init__(self, model: str, side: int = 0, device: str | None = None) -> None:
        """It sees every image as a square of `side` pixels; by default of as many as it was trained on."""
        try:
            import transformers
        except ImportError as error:
            raise UserError('SAM 2 needs transformers: pip install "cst_d2[train]".') from error
        transformers.logging.set_verbosity_error()  # the published files also hold the layers for video
        transformers.logging.disable_progress_bar()
        try:
            config: Any = transformers.Sam2Config.from_pretrained(model)
            self._side = config.prompt_encoder_config.image_size = side or config.prompt_encoder_config.image_size
            config.vision_config.backbone_feature_sizes = [[self._side // stride] * 2 for stride in (4, 8, 16)]
            network, report = transformers.Sam2Model.from_pretrained(
                model, config=config, use_safetensors=True, output_loading_info=True
            )
        except Exception as error:  # transformers and the hub client share no base class
            raise UserError(
                f"The SAM 2 model {model} could not be downloaded or read: {str(error).splitlines()[0]} "
                "For a machine without a network, run `cst-d2 fetch --masks` on one that has it."
            ) from error
        if report["missing_keys"]:
            raise UserError(f"{model} is not a SAM 2 model: it lacks {min(report['missing_keys'])}.")
        self._device = torch.device(device or default_device())
        if self._device.type == "cpu":
            keep_freed_memory()
        self._network = network.float().to(self._device).eval()

    def __call__(self, image: np.ndarray, boxes: np.ndarray) -> Iterator[Runs]:
        height, width = image.shape[:2]
        for box, logits in zip(boxes, self._logits(image, boxes), strict=True):
            rows, columns = _inside(box, height, width)
            y, x = np.divide(logits.shape, (height, width))
            move = np.array([[x, 0, (columns[0] + 0.5) * x - 0.5], [0, y, (rows[0] + 0.5) * y - 0.5]])
            flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (len(columns), len(rows))
            part = cv2.warpAffine(logits, move, size, flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0
            yield _encoded(part if part.any() else _ellipse(rows, columns), rows, columns, image)

    def mask_boxes(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """(N, 4): the box of each prompt's mask, as far as that lies near the prompt. An empty mask's has no area."""
        scale, found = self._side / np.array(image.shape[1::-1] * 2), []
        for box, logits in zip(boxes * scale, self._logits(image, boxes), strict=True):
            reach = _REACH * (box[2:] - box[:2]) + 2
            rows, columns = _inside(np.concatenate([box[:2] - reach, box[2:] + reach]), self._side, self._side)
            near = cv2.resize(logits, (self._side, self._side))[np.ix_(rows, columns)] > 0
            x, y, width, height = cv2.boundingRect(near.astype(np.uint8))
            found.append(np.add([x, y, x + width, y + height], [columns[0], rows[0]] * 2))
        return np.reshape(found, (-1, 4)) / scale

    def _logits(self, image: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
        features = self._encode(image)
        at_once = 1 if self._device.type == "cpu" else 16  # more would not fit a processor's cache
        for start in range(0, len(boxes), at_once):
            yield from self._decode(features, boxes[start : start + at_once] / (image.shape[1::-1] * 2))

    @torch.inference_mode()
    def _encode(self, image: np.ndarray) -> list[torch.Tensor]:
        pixels = (resize(image, self._side, self._side) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        batch = torch.from_numpy(pixels).permute(2, 0, 1)[None].float().to(self._device)
        # The encoder alone: 16 bits would move a box's corners by several pixels.
        with torch.autocast(self._device.type, torch.bfloat16, enabled=reduced_dtype(self._device) is torch.bfloat16):
            return [level.float() for level in self._network.get_image_embeddings(batch)]

    @torch.inference_mode()
    def _decode(self, features: list[torch.Tensor], fractions: np.ndarray) -> np.ndarray:
        """From (N, 4) XYXY boxes, as fractions of the image's sides, to (N, S, S) mask logits over the whole image."""
        prompts = torch.from_numpy(fractions * self._side)[None].float().to(self._device)
        with torch.autocast(self._device.type, enabled=False):
            output = self._network(image_embeddings=features, input_boxes=prompts, multimask_output=False)
        return output.pred_masks[0, :, 0].cpu().numpy()
