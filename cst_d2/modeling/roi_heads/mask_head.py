"""The mask head of one cascade stage, and its training targets."""

import torch
from detectron2.layers import Conv2d
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F


class MaskHead(nn.Module):
    """Mask R-CNN's head, which may also read the features of the stage before it, as in Hybrid Task Cascade.

    Args:
        inputs: The channels of the pooled features.
        width: The channels of its convolutions.
        depth: The number of its 3×3 convolutions.
        classes: K.
        linked: Whether it reads the stage before it.
    """

    def __init__(self, *, inputs: int, width: int, depth: int, classes: int, linked: bool) -> None:
        super().__init__()
        self.link = Conv2d(width, inputs, 1, activation=F.relu) if linked else None
        self.convs = nn.Sequential(
            *(Conv2d(width if index else inputs, width, 3, padding=1, activation=F.relu) for index in range(depth))
        )
        self.enlarge = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.predictor = nn.Conv2d(width, classes, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
        nn.init.normal_(self.predictor.weight, std=0.001)  # by its fan-out, one class would start with huge logits

    def forward(self, pooled: Tensor, earlier: Tensor) -> Tensor:
        """Returns the features (R, width, S, S) of R boxes.

        Args:
            pooled: (R, inputs, S, S), the backbone's features under the boxes.
            earlier: This method's result at the stage before. A head that is not linked does not read it.
        """
        return self.convs(pooled if self.link is None else pooled + self.link(earlier))

    def logits(self, features: Tensor, classes: Tensor) -> Tensor:
        """Returns (R, 2S, 2S), each box's mask logits for its own class, from the result of `forward`."""
        logits_by_class = self.predictor(self.enlarge(features).relu())
        rows = torch.arange(classes.shape[0], device=classes.device)
        return logits_by_class[rows, classes].float()


@torch.no_grad()
def mask_targets(labels: Instances, matched: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Cuts the mask of each box's object to that box.

    Args:
        labels: Those of one image. `gt_masks` holds a small square bitmap for each object, and `gt_frames` (G, 3, 2)
            says where its top left, top right and bottom left corners lie in the image.
        matched: (R,), the position of each box's object in `labels`.
        boxes: (R, 4).
        side: The side of a target.

    Returns:
        (R, side, side) of 0 and 1.
    """
    # Two by two points in each cell of a target, measured from the origin of the object's bitmap.
    steps = (torch.arange(2 * side, device=boxes.device) + 0.5) / (2 * side)
    origin, top_right, bottom_left = labels.gt_frames[matched][:, None, None].unbind(3)
    x1, y1, x2, y2 = boxes.split(1, dim=1)
    x = (x1 + steps * (x2 - x1))[:, None, :] - origin[..., 0]
    y = (y1 + steps * (y2 - y1))[:, :, None] - origin[..., 1]

    # The same points as shares of the bitmap's top edge and left edge, by Cramer's rule.
    top_x, top_y = (top_right - origin).unbind(3)
    left_x, left_y = (bottom_left - origin).unbind(3)
    determinant = top_x * left_y - top_y * left_x
    shares = torch.stack([x * left_y - y * left_x, y * top_x - x * top_y], dim=3) / determinant[..., None]

    values = F.grid_sample(labels.gt_masks[matched, None].float(), 2 * shares - 1, align_corners=False)
    return (F.avg_pool2d(values, 2)[:, 0] >= 0.5).float()
