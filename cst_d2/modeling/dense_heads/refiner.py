"""A second look at each box: it is cut out at a fixed size, and each side is moved to the edge that is found there.

The refiner knows no classes and no scales, and one set of weights finds all four sides. So it learns from few boxes.
"""

from collections.abc import Sequence

import torch
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.layers import conv_block

_GRID = 16  # the number of cells along each side of a box's window
_REACH = 0.8  # from the centre of a window to its sides, in widths or heights of its box
_BOXES_PER_IMAGE = 4  # that are learned from in each step
_JITTER = 0.09  # the standard deviation by which the sides of those are first moved, in widths or heights
_BOXES_AT_ONCE = 256  # that are refined together; each takes 0.3 MB
_TRUST = 0.7  # the share of the way that a detected side is moved, since the first look is evidence too


class BoxRefiner(nn.Module):
    """Corrects the sides of boxes from the fine maps of `FrozenViTPyramid`, which it reads but does not train.

    Args:
        channels: The channels of the maps `res2` and `tokens`.
        width: The channels of its own layers.
    """

    def __init__(self, channels: dict[str, int], width: int) -> None:
        super().__init__()
        self.from_pixels = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.SiLU(), nn.Conv2d(16, width, 4, 2, 1))
        self.from_res2 = nn.Conv2d(channels["res2"], width, 1)
        self.from_tokens = nn.Conv2d(channels["tokens"], width, 1)
        self.places = nn.Parameter(torch.zeros(_GRID * _GRID * width))  # a position embedding for each cell
        self.join = conv_block(2 * width, width, kernel=1)
        self.blocks = nn.ModuleList(conv_block(width, width) for _ in range(3))
        self.profile = nn.Conv2d(2 * width, width, (1, 3), padding=(0, 1))
        self.edge_logits = nn.Conv2d(width, 1, (1, 3), padding=(0, 1), bias=False)
        self.edge_prior = nn.Parameter(torch.zeros(_GRID // 2))

    def forward(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Predicts how far the sides of R boxes in each image should move.

        Args:
            maps: `pixels`, `res2` and `tokens`, each (N, C, H, W).
            boxes: (N, R, 4).

        Returns:
            (N, R, 4): how far the left, top, right and bottom should move outwards, in widths or heights of the box.
        """
        profiles = _side_profiles(self._window_features(maps, boxes))
        logits = self.edge_logits(F.silu(self.profile(profiles)))
        # A side's edge lies in one of the cells between the window's border and its middle.
        edge_chances = (logits[:, 0, :, : _GRID // 2].float() + self.edge_prior).softmax(dim=2)
        cell_offsets = -_REACH * _midpoints(_GRID, boxes.device)[: _GRID // 2] - 0.5  # outwards from the box's side
        return (edge_chances * cell_offsets).sum(dim=2).view_as(boxes)

    def refine(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Returns the corrected (R, 4) `boxes` of the single image in `maps`. It can be traced."""
        parts = [boxes] if torch.jit.is_tracing() else boxes.split(_BOXES_AT_ONCE)
        moves = torch.cat([self(maps, part[None])[0] for part in parts])
        return boxes + _TRUST * moves * _outwards(boxes)

    def loss(self, maps: dict[str, Tensor], labels: Sequence[Instances]) -> Tensor:
        """Moves the sides of a few of each image's labels at random, and returns the mean error in moving them back."""
        draws = [_draw_boxes(image_labels) for image_labels in labels]
        true_boxes = torch.stack([boxes for boxes, _ in draws])
        weights = torch.stack([box_weights for _, box_weights in draws])
        jitter = (_JITTER * torch.randn_like(true_boxes)).clamp(-0.25, 0.25)
        moved_boxes = true_boxes + _outwards(true_boxes) * jitter
        true_moves = (true_boxes - moved_boxes) / _outwards(moved_boxes)
        errors = (self(maps, moved_boxes) - true_moves).abs().mean(dim=2)
        return (errors * weights).mean()

    def _window_features(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Returns (N · R, width, grid, grid), the features of a window around each of the (N, R, 4) boxes."""
        height, width = maps["pixels"].shape[2:]
        x1, y1, x2, y2 = boxes.unbind(2)
        relative_boxes = torch.stack([x1 / width, y1 / height, x2 / width, y2 / height], dim=2)
        pixels = _windows(maps["pixels"], relative_boxes, 2 * _GRID)
        res2 = _windows(maps["res2"], relative_boxes, _GRID)
        tokens = _windows(maps["tokens"], relative_boxes, _GRID // 2)

        pixels = pixels - pixels.mean(dim=(2, 3), keepdim=True)  # every window gets the same brightness and contrast
        pixels = pixels * (pixels.square().mean(dim=(1, 2, 3), keepdim=True) + 0.003).rsqrt()
        x = self.from_pixels(pixels) + self.from_res2(res2)
        x = x + F.interpolate(self.from_tokens(tokens), scale_factor=2.0, mode="bilinear")

        middle = slice(3 * _GRID // 8, 5 * _GRID // 8)  # which surely shows the object
        unlike_the_middle = (x - x[:, :, middle, middle].mean(dim=(2, 3), keepdim=True)).abs()
        places = self.places.view(1, _GRID, _GRID, -1).permute(0, 3, 1, 2).to(x.dtype)
        x = self.join(torch.cat([x + places, unlike_the_middle], dim=1))
        for block in self.blocks:
            x = x + block(x)
        return x


def _side_profiles(windows: Tensor) -> Tensor:
    """Turns (R, C, grid, grid) windows into (R, 2C, 4, grid): a profile across each side, from outside inwards.

    The sides are in the order left, top, right, bottom. A profile holds the maximum and the mean along its side.
    """
    inner = slice(_GRID // 8, -_GRID // 8)
    cells = windows.permute(0, 2, 3, 1)  # so that the gradient is channels-last too
    inner_rows, inner_columns = cells[:, inner], cells[:, :, inner]
    from_left = torch.cat([inner_rows.amax(1), inner_rows.mean(1)], dim=2)
    from_top = torch.cat([inner_columns.amax(2), inner_columns.mean(2)], dim=2)
    profiles = torch.stack([from_left, from_top], dim=1)
    return torch.cat([profiles, profiles.flip(2)], dim=1).permute(0, 3, 1, 2)


def _draw_boxes(labels: Instances) -> tuple[Tensor, Tensor]:
    """Draws a few of an image's exact boxes, with replacement. Returns them as (B, 4), and their (B,) weights."""
    boxes = labels.gt_boxes.tensor
    weights = labels.gt_boxes.nonempty(1).float()
    if labels.has("gt_weights"):
        weights = weights * labels.gt_weights
    for name in ("gt_loose", "gt_ignore"):
        if labels.has(name):
            weights = weights * ~labels.get(name)
    # One more box, which has no weight, is drawn if an image has no other.
    spare_box = F.pad(boxes.new_full((1, 2), 8), (2, 0))
    chances = F.pad(weights.sign(), (0, 1), value=1e-9)
    drawn = torch.multinomial(chances, _BOXES_PER_IMAGE, replacement=True)
    return torch.cat([boxes, spare_box])[drawn], F.pad(weights, (0, 1))[drawn]


def _outwards(boxes: Tensor) -> Tensor:
    """Returns (..., 4), the change of the corners that moves each side outwards by the box's width or height."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([-sides, sides], dim=-1)


def _midpoints(count: int, device: torch.device) -> Tensor:
    """Returns the midpoints of `count` equal parts of the span from −1 to 1."""
    return (torch.arange(count, device=device) + 0.5) * (2 / count) - 1


def _windows(level: Tensor, boxes: Tensor, samples: int) -> Tensor:
    """Samples a window around each box.

    Args:
        level: (N, C, H, W).
        boxes: (N, R, 4), as shares of the map's width and height.
        samples: The number of points along each side of a window.

    Returns:
        (N · R, C, samples, samples).
    """
    x1, y1, x2, y2 = boxes[..., None, None].unbind(2)
    steps = 2 * _REACH * _midpoints(samples, boxes.device)
    x = x1 + x2 - 1 + steps * (x2 - x1)  # from −1 to 1 across the map, as `grid_sample` counts
    y = y1 + y2 - 1 + steps[:, None] * (y2 - y1)
    grid = torch.stack([x + 0 * y, y + 0 * x], dim=-1).flatten(1, 2)
    sampled = F.grid_sample(level.detach().float(), grid, align_corners=False)
    return sampled.permute(0, 2, 3, 1).reshape(-1, samples, samples, level.shape[1]).permute(0, 3, 1, 2)
