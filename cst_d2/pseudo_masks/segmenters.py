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

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
ELLIPSE = "ellipse"  # in place of a model's name
_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)
_REACH = 0.25  # the share of a prompt's width and height by which the box of its mask may pass it

type Segmenter = Callable[[np.ndarray, np.ndarray], Iterator[Runs]]
"""From an (H, W, 3) RGB image and (N, 4) XYXY boxes to N masks."""


def build_segmenter(model: str) -> Segmenter:
    """Returns the segmenter that `model` names: `ellipse`, or a SAM 2 model by its hub name or folder."""
    return ellipses if model == ELLIPSE else Sam2(model)


def ellipses(image: np.ndarray, boxes: np.ndarray) -> Iterator[Runs]:
    """Yields the ellipse that fills each of the (N, 4) XYXY `boxes`, as a mask of the size of the (H, W, 3) `image`."""
    height, width = image.shape[:2]
    for box in boxes:
        rows, columns = _pixels_inside(box, height, width)
        yield _whole_mask(_ellipse(rows, columns), rows, columns, height, width)


class Sam2:
    """SAM 2, prompted with boxes. It is a `Segmenter`.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        side: Every image is resized to a square of this side. By default it is the side that the model was trained on.
        device: By default a GPU, if there is one.

    Raises:
        UserError: If the model cannot be downloaded or read.
    """

    def __init__(self, model: str, side: int = 0, device: str | None = None) -> None:
        network = _load_sam2(model, side)
        self._side: int = network.config.prompt_encoder_config.image_size
        self._device = torch.device(device or default_device())
        self._network = network.float().to(self._device).eval()

    def __call__(self, image: np.ndarray, boxes: np.ndarray) -> Iterator[Runs]:
        """Yields a mask inside each of the (N, 4) XYXY `boxes`. Where SAM 2 finds nothing, it is the box's ellipse."""
        height, width = image.shape[:2]
        for box, logits in zip(boxes, self._logits(image, boxes), strict=True):
            rows, columns = _pixels_inside(box, height, width)
            window = _logits_in_window(logits, rows, columns, height, width) > 0
            if not window.any():
                window = _ellipse(rows, columns)
            yield _whole_mask(window, rows, columns, height, width)

    def mask_boxes(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Finds the box around each prompt's mask, as far as the mask lies near the prompt.

        Args:
            image: (H, W, 3) RGB.
            boxes: (N, 4) XYXY prompts.

        Returns:
            (N, 4) XYXY. The box of an empty mask has no area.
        """
        side = self._side
        scale = side / _corner_extents(image)
        outlines = []
        for box, logits in zip(boxes * scale, self._logits(image, boxes), strict=True):
            reach = _REACH * (box[2:] - box[:2]) + 2
            surroundings = np.concatenate([box[:2] - reach, box[2:] + reach])
            rows, columns = _pixels_inside(surroundings, side, side)
            window = cv2.resize(logits, (side, side))[np.ix_(rows, columns)] > 0
            x, y, width, height = cv2.boundingRect(window.astype(np.uint8))
            left, top = columns[0] + x, rows[0] + y
            outlines.append([left, top, left + width, top + height])
        return np.reshape(outlines, (-1, 4)) / scale

    def _logits(self, image: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
        """Yields for each box the (S, S) logits of its mask, on a grid over the whole image."""
        features = self._encode(image)
        fractions = boxes / _corner_extents(image)
        batch_size = 1 if self._device.type == "cpu" else 16  # more would not fit a processor's cache
        for start in range(0, len(boxes), batch_size):
            yield from self._decode(features, fractions[start : start + batch_size])

    @torch.inference_mode()
    def _encode(self, image: np.ndarray) -> list[torch.Tensor]:
        pixels = (resize(image, self._side, self._side) / 255 - _PIXEL_MEAN) / _PIXEL_STD
        batch = torch.from_numpy(pixels).permute(2, 0, 1)[None].float().to(self._device)
        # Only the encoder runs in 16 bits. In the decoder they would move a box's corners by several pixels.
        has_bfloat16 = reduced_dtype(self._device) is torch.bfloat16
        with torch.autocast(self._device.type, torch.bfloat16, enabled=has_bfloat16):
            return [level.float() for level in self._network.get_image_embeddings(batch)]

    @torch.inference_mode()
    def _decode(self, features: list[torch.Tensor], fractions: np.ndarray) -> np.ndarray:
        """Returns (N, S, S) mask logits for (N, 4) XYXY boxes, which are fractions of the image's sides."""
        prompts = torch.from_numpy(fractions * self._side)[None].float().to(self._device)
        with torch.autocast(self._device.type, enabled=False):
            output = self._network(image_embeddings=features, input_boxes=prompts, multimask_output=False)
        return output.pred_masks[0, :, 0].cpu().numpy()


def _load_sam2(model: str, side: int) -> Any:
    """Loads transformers' `Sam2Model`, set up for squares of `side` pixels if that is not 0."""
    try:
        import transformers
    except ImportError as error:
        raise UserError('SAM 2 needs transformers: pip install "cst_d2[train]".') from error
    transformers.logging.set_verbosity_error()  # the published files also hold the layers for video
    transformers.logging.disable_progress_bar()
    try:
        config: Any = transformers.Sam2Config.from_pretrained(model)
        side = side or config.prompt_encoder_config.image_size
        config.prompt_encoder_config.image_size = side
        config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
        network, loading_info = transformers.Sam2Model.from_pretrained(
            model, config=config, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # transformers and the hub client share no base class
        raise UserError(
            f"The SAM 2 model {model} could not be downloaded or read: {str(error).splitlines()[0]} "
            "For a machine without a network, run `cst-d2 fetch --masks` on one that has it."
        ) from error
    if loading_info["missing_keys"]:
        raise UserError(f"{model} is not a SAM 2 model: it lacks {min(loading_info['missing_keys'])}.")
    return network


def _corner_extents(image: np.ndarray) -> np.ndarray:
    """Returns the image's width, height, width and height, by which XYXY boxes are scaled."""
    height, width = image.shape[:2]
    return np.array([width, height, width, height])


def _pixels_inside(box: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the columns of an image whose centres lie in an XYXY box; at least one of each."""
    first = np.minimum(np.ceil(box[:2] - 0.5), np.ceil(box[2:]) - 1)
    first = first.clip(0, (width - 1, height - 1)).astype(int)
    end = np.floor(box[2:] + 0.5).clip(first + 1, (width, height)).astype(int)
    return np.arange(first[1], end[1]), np.arange(first[0], end[0])


def _logits_in_window(logits: np.ndarray, rows: np.ndarray, columns: np.ndarray, height: int, width: int) -> np.ndarray:
    """Interpolates (S, S) logits that cover a whole image at these rows and columns of it alone."""
    y_scale, x_scale = np.divide(logits.shape, (height, width))
    window_to_grid = np.array(
        [
            [x_scale, 0, (columns[0] + 0.5) * x_scale - 0.5],
            [0, y_scale, (rows[0] + 0.5) * y_scale - 0.5],
        ]
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        logits, window_to_grid, (len(columns), len(rows)), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )


def _ellipse(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns (rows, columns) booleans that are true in the ellipse that touches all four sides."""
    y = (2 * np.arange(len(rows)) + 1) / len(rows) - 1
    x = (2 * np.arange(len(columns)) + 1) / len(columns) - 1
    return y[:, None] ** 2 + x**2 <= 1


def _whole_mask(window: np.ndarray, rows: np.ndarray, columns: np.ndarray, height: int, width: int) -> Runs:
    """Encodes the mask of a whole image that is empty but for `window` at these rows and columns."""
    pixels = np.zeros((height, width), np.uint8, order="F")
    pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = window
    return Runs.from_pixels(pixels)
