"""The mask head of one cascade stage, and its targets."""

import torch
from detectron2.layers import Conv2d
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F


class MaskHead(nn.Module):
    def __init__(self, *, inputs: int, width: int, depth: int, classes: int, linked: bool) -> None:
        """A `linked` head also reads the features of the one before it."""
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
        return self.convs(pooled if self.link is None else pooled + self.link(earlier))

    def logits(self, features: Tensor, classes: Tensor) -> Tensor:
        """(R, S, S), for each box's own class."""
        maps = self.predictor(self.enlarge(features).relu())
        return maps[torch.arange(classes.shape[0], device=classes.device), classes].float()


@torch.no_grad()
def mask_targets(labels: Instances, matched: Tensor, boxes: Tensor, side: int) -> Tensor:
    """The mask of each of R boxes' objects, cut to that box: (R, side, side) of 0 and 1.

    `gt_masks` are small bitmaps, and `gt_frames` their top left, top right and bottom left corners in the image.
    """
    steps = (torch.arange(2 * side, device=boxes.device) + 0.5) / (2 * side)
    origin, right, below = labels.gt_frames[matched][:, None, None].unbind(3)
    (a, b), (c, d) = (right - origin).unbind(3), (below - origin).unbind(3)
    x = (boxes[:, :1] + steps * (boxes[:, 2:3] - boxes[:, :1]))[:, None, :] - origin[..., 0]
    y = (boxes[:, 1:2] + steps * (boxes[:, 3:] - boxes[:, 1:2]))[:, :, None] - origin[..., 1]
    within = torch.stack([x * d - y * c, y * a - x * b], dim=3) / (a * d - b * c)[..., None]  # 0 to 1 in the bitmap
    values = F.grid_sample(labels.gt_masks[matched, None].float(), 2 * within - 1, align_corners=False)
    return (F.avg_pool2d(values, 2)[:, 0] >= 0.5).float()
