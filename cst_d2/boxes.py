"""Box geometry that never waits for the device."""

from torch import Tensor


def clip_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Clip (N, 4) corners to a height and width, in place. Detectron2's `Boxes.clip` first reads them for a check."""
    boxes[:, 0::2].clamp_(0, size[1])
    boxes[:, 1::2].clamp_(0, size[0])
    return boxes
