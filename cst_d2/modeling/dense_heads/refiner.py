"""A second look at each box: it is cut out at a fixed size, and each side is moved to the edge that is found there.

The refiner knows no classes and no scales, and one set of weights finds all four sides. So it learns from few boxes.
"""

from collections.abc import Sequence

import torch
from detectron2.layers import Conv2d, cat
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.batching import take
from cst_d2.modeling.kernels.folding import folding
from cst_d2.modeling.layers import conv_block, doubled
from cst_d2.modeling.targets import PaddedTargets, Targets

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

    cell_offsets: Tensor

    def __init__(self, channels: dict[str, int], width: int) -> None:
        super().__init__()
        self.from_pixels = nn.Sequential(Conv2d(3, 16, 3, 1, 1), nn.SiLU(), Conv2d(16, width, 4, 2, 1))
        self.from_res2 = Conv2d(channels["res2"], width, 1)
        self.from_tokens = Conv2d(channels["tokens"], width, 1)
        self.places = nn.Parameter(torch.zeros(_GRID * _GRID * width))  # a position embedding for each cell
        self.join = conv_block(2 * width, width, kernel=1)
        self.blocks = nn.ModuleList(conv_block(width, width) for _ in range(3))
        self.profile = Conv2d(2 * width, width, (1, 3), padding=(0, 1))
        self.edge_logits = Conv2d(width, 1, (1, 3), padding=(0, 1), bias=False)
        self.edge_prior = nn.Parameter(torch.zeros(_GRID // 2))
        # A side's edge lies in one of the cells between the window's border and its middle, so far out from the side.
        self.register_buffer("cell_offsets", -_REACH * _midpoints(_GRID)[: _GRID // 2] - 0.5, persistent=False)
        self.pixel_windows, self.res2_windows, self.token_windows = map(Windows, (2 * _GRID, _GRID, _GRID // 2))

    def forward(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Predicts how far the sides of R boxes in each image should move.

        Args:
            maps: `pixels`, `res2` and `tokens`, each (N, C, H, W).
            boxes: (N, R, 4).

        Returns:
            (N, R, 4): how far the left, top, right and bottom should move outwards, in widths or heights of the box.
        """
        with folding([self], boxes.device):
            profiles = _side_profiles(self._window_features(maps, boxes))
            logits = self.edge_logits(F.silu(self.profile(profiles)))
        edge_chances = (logits.squeeze(1)[..., : _GRID // 2] + self.edge_prior).softmax(dim=2)
        return (edge_chances * self.cell_offsets).sum(dim=2).view_as(boxes)

    def refine(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Returns the corrected (N, R, 4) `boxes` of the N images in `maps`, or (R, 4) of one. It can be traced."""
        by_image = boxes if boxes.dim() == 3 else boxes[None]
        parts = [by_image] if torch.jit.is_tracing() else by_image.split(_BOXES_AT_ONCE // len(by_image) or 1, dim=1)
        moves = cat([self(maps, part) for part in parts], dim=1).view_as(boxes)
        return boxes + _TRUST * moves * _outwards(boxes)

    def loss(self, maps: dict[str, Tensor], labels: Sequence[Instances]) -> Tensor:
        """Moves the sides of a few of each image's labels at random, and returns the mean error in moving them back."""
        true_boxes, weights = _draw_boxes(Targets.of(labels).padded)
        jitter = torch.randn_like(true_boxes).mul_(_JITTER).clamp_(-0.25, 0.25)
        moved_boxes = torch.addcmul(true_boxes, _outwards(true_boxes), jitter)
        true_moves = (true_boxes - moved_boxes) / _outwards(moved_boxes)
        errors = (self(maps, moved_boxes) - true_moves).abs()
        return (errors * weights[..., None]).mean()

    def _window_features(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Returns (N · R, width, grid, grid), the features of a window around each of the (N, R, 4) boxes."""
        height, width = maps["pixels"].shape[2:]
        corners = torch.stack([boxes[..., 0::2] / width, boxes[..., 1::2] / height], dim=3)
        centres, sides = corners.sum(dim=2) - 1, corners[:, :, 1] - corners[:, :, 0]
        pixels = self.pixel_windows(maps["pixels"].float(), centres, sides)
        res2 = self.res2_windows(maps["res2"], centres, sides)
        tokens = self.token_windows(maps["tokens"], centres, sides)

        # Every window gets the same brightness and contrast.
        pixels = (pixels - pixels.mean(dim=(2, 3), keepdim=True)).permute(0, 2, 3, 1)
        pixels = F.layer_norm(pixels, (2 * _GRID, 2 * _GRID, 3), eps=0.003).permute(0, 3, 1, 2)
        x = self.from_pixels(pixels) + self.from_res2(res2) + doubled(self.from_tokens(tokens), "bilinear")

        middle = slice(3 * _GRID // 8, 5 * _GRID // 8)  # which surely shows the object
        unlike_the_middle = (x - x[:, :, middle, middle].mean(dim=(2, 3), keepdim=True)).abs()
        places = self.places.view(1, _GRID, _GRID, -1).permute(0, 3, 1, 2).to(x.dtype)
        x = self.join(torch.cat([x + places, unlike_the_middle], dim=1))
        for block in self.blocks:
            x = x + block(x)
        return x


class Windows(nn.Module):
    """Samples a window around each box from a map, at so many `samples` along each side."""

    steps: Tensor

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        steps = 2 * _REACH * _midpoints(samples)
        self.register_buffer("steps", torch.cartesian_prod(steps, steps).flip(1), persistent=False)

    def forward(self, level: Tensor, centres: Tensor, sides: Tensor) -> Tensor:
        """Returns the (N · R, C, samples, samples) windows of an (N, C, H, W) map, in its type, without a gradient.

        Args:
            level: The map.
            centres: (N, R, 2), the x and y of each box's centre, from −1 to 1 across the map.
            sides: (N, R, 2), its width and height, as shares of the map's.
        """
        grid = torch.addcmul(centres[:, :, None], sides[:, :, None], self.steps)
        sampled = F.grid_sample(level.detach().float(), grid, align_corners=False)
        by_point = sampled.to(level.dtype, memory_format=torch.channels_last).permute(0, 2, 3, 1)
        return by_point.reshape(-1, self._samples, self._samples, level.shape[1]).permute(0, 3, 1, 2)


def _side_profiles(windows: Tensor) -> Tensor:
    """Turns (R, C, grid, grid) windows into (R, 2C, 4, grid): a profile across each side, from outside inwards.

    The sides are in the order left, top, right, bottom. A profile holds the maximum and the mean along its side.
    """
    inner = slice(_GRID // 8, -_GRID // 8)
    cells = windows.permute(0, 2, 3, 1)  # so that the gradient is channels-last too
    along_sides = torch.stack([cells[:, inner], cells[:, :, inner].transpose(1, 2)], dim=1)  # the left, then the top
    profiles = torch.cat([along_sides.amax(2), along_sides.mean(2)], dim=3)
    return torch.cat([profiles, profiles.flip(2)], dim=1).permute(0, 3, 1, 2)


def _draw_boxes(labels: PaddedTargets) -> tuple[Tensor, Tensor]:
    """Draws a few of each image's exact boxes, with replacement. Returns (N, B, 4) boxes and (N, B) weights."""
    is_speck = (labels.boxes[..., 2:] - labels.boxes[..., :2]).amin(dim=2) <= 1
    weights = labels.weights.masked_fill(is_speck | labels.loose | labels.ignore, 0)
    # An image that has no exact box draws another, which has no weight but must have an area.
    drawn = torch.multinomial(weights.sign().clamp_(min=1e-12), _BOXES_PER_IMAGE, replacement=True)
    boxes = labels.boxes.clone()
    boxes[..., 2:].add_(is_speck[..., None], alpha=8)
    return take(boxes, drawn), weights.gather(1, drawn)


def _outwards(boxes: Tensor) -> Tensor:
    """Returns (..., 4), the change of the corners that moves each side outwards by the box's width or height."""
    return boxes - torch.cat([boxes[..., 2:], boxes[..., :2]], dim=-1)


def _midpoints(count: int) -> Tensor:
    """Returns the midpoints of `count` equal parts of the span from −1 to 1."""
    return (torch.arange(count) + 0.5) * (2 / count) - 1
