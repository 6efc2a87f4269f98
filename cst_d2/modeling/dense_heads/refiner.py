"""A second look at each box: it is cut out at a fixed size, and each side is moved to the edge that is found there.

It knows no classes and no scales, and one set of weights finds all four sides. So it learns from few boxes.
"""

from collections.abc import Sequence

import torch
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.backbone.frozen_vit import conv_block
from cst_d2.modeling.matching import is_exact

_GRID = 16  # cells along each side of a window
_REACH = 0.8  # from the centre of a window to its sides, in widths or heights of its box
_SAMPLES = {"pixels": 2 * _GRID, "res2": _GRID, "tokens": _GRID // 2}  # along each side, by the backbone's output
_BOXES = 4  # that are learned from each image
_JITTER = 0.09  # the standard deviation by which their sides are moved first, in widths or heights
_AT_ONCE = 256  # boxes that are refined; each takes 0.3 MB
_TRUST = 0.7  # the share of the way that a detected side is moved; the first look is evidence too


def _outwards(boxes: Tensor) -> Tensor:
    """(..., 4): the change of the corners that moves each side outwards by the box's width or height."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([-sides, sides], dim=-1)


def _midpoints(count: int, like: Tensor) -> Tensor:
    """Of `count` equal parts of the span from −1 to 1."""
    return (torch.arange(count, device=like.device) + 0.5) * (2 / count) - 1


def _windows(level: Tensor, boxes: Tensor, samples: int) -> Tensor:
    """(N · R, C, samples, samples) from (N, C, H, W), around (N, R, 4) `boxes` that are shares of the map's sides."""
    x1, y1, x2, y2 = boxes[..., None, None].unbind(2)
    steps = 2 * _REACH * _midpoints(samples, boxes)
    x, y = x1 + x2 - 1 + steps * (x2 - x1), y1 + y2 - 1 + steps[:, None] * (y2 - y1)
    grid = torch.stack([x + 0 * y, y + 0 * x], dim=-1).flatten(1, 2)
    sampled = F.grid_sample(level.detach().float(), grid, align_corners=False)
    return sampled.permute(0, 2, 3, 1).reshape(-1, samples, samples, level.shape[1]).permute(0, 3, 1, 2)


class BoxRefiner(nn.Module):
    def __init__(self, channels: dict[str, int], width: int) -> None:
        """`channels` are those of the backbone's outputs, which it reads but does not train."""
        super().__init__()
        self.from_pixels = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.SiLU(), nn.Conv2d(16, width, 4, 2, 1))
        self.from_res2, self.from_tokens = (nn.Conv2d(channels[name], width, 1) for name in ("res2", "tokens"))
        self.places = nn.Parameter(torch.zeros(_GRID * _GRID * width))
        self.join = conv_block(2 * width, width, kernel=1)
        self.blocks = nn.ModuleList(conv_block(width, width) for _ in range(3))
        self.profile = nn.Conv2d(2 * width, width, (1, 3), padding=(0, 1))
        self.edge_logits = nn.Conv2d(width, 1, (1, 3), padding=(0, 1), bias=False)
        self.edge_prior = nn.Parameter(torch.zeros(_GRID // 2))

    def forward(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """For (N, R, 4) `boxes`: how far each side is to move outwards, in widths or heights."""
        height, width = maps["pixels"].shape[2:]
        shares = torch.stack([side / size for side, size in zip(boxes.unbind(2), (width, height) * 2, strict=True)], 2)
        pixels, res2, tokens = (_windows(maps[name], shares, count) for name, count in _SAMPLES.items())
        pixels = pixels - pixels.mean(dim=(2, 3), keepdim=True)
        pixels = pixels * (pixels.square().mean(dim=(1, 2, 3), keepdim=True) + 0.003).rsqrt()
        x = self.from_pixels(pixels) + self.from_res2(res2)
        x = x + F.interpolate(self.from_tokens(tokens), scale_factor=2.0, mode="bilinear")
        middle, inner = slice(3 * _GRID // 8, 5 * _GRID // 8), slice(_GRID // 8, -_GRID // 8)
        unlike_the_middle = (x - x[:, :, middle, middle].mean(dim=(2, 3), keepdim=True)).abs()
        places = self.places.view(1, _GRID, _GRID, -1).permute(0, 3, 1, 2).to(x.dtype)
        x = self.join(torch.cat([x + places, unlike_the_middle], dim=1))
        for block in self.blocks:
            x = x + block(x)

        # A profile across each side, from outside the box inwards.
        x = x.permute(0, 2, 3, 1)  # so that its gradient is channels-last too
        bands = (x[:, inner], 1), (x[:, :, inner], 2)
        profiles = torch.stack([torch.cat([band.amax(axis), band.mean(axis)], dim=2) for band, axis in bands], dim=1)
        profiles = torch.cat([profiles, profiles.flip(2)], dim=1).permute(0, 3, 1, 2)
        logits = self.edge_logits(F.silu(self.profile(profiles)))
        chances = (logits[:, 0, :, : _GRID // 2].float() + self.edge_prior).softmax(dim=2)
        return (chances * (-_REACH * _midpoints(_GRID, boxes)[: _GRID // 2] - 0.5)).sum(dim=2).view_as(boxes)

    def refine(self, maps: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """(R, 4) `boxes` of the one image in `maps`, moved. It is traceable."""
        parts = [boxes] if torch.jit.is_tracing() else boxes.split(_AT_ONCE)
        return boxes + _TRUST * torch.cat([self(maps, part[None])[0] for part in parts]) * _outwards(boxes)

    def loss(self, maps: dict[str, Tensor], images: Sequence[Instances]) -> Tensor:
        """The mean error of the sides, on a few of each image's labels that have been moved at random."""
        boxes, weights = [], []
        for labels in images:
            own = labels.gt_boxes.tensor
            usable = labels.gt_boxes.nonempty(1) * (labels.gt_weights if labels.has("gt_weights") else 1.0)
            usable = usable * is_exact(labels, torch.arange(len(own), device=own.device))
            usable = usable * ~labels.gt_ignore if labels.has("gt_ignore") else usable
            # One more box of no weight, for an image that has no other.
            own, usable = torch.cat([own, F.pad(own.new_full((1, 2), 8), (2, 0))]), F.pad(usable, (0, 1))
            drawn = torch.multinomial(torch.cat([usable[:-1].sign(), usable[-1:] + 1e-9]), _BOXES, replacement=True)
            boxes.append(own[drawn])
            weights.append(usable[drawn])
        truth, weight = torch.stack(boxes), torch.stack(weights)
        moved = truth + _outwards(truth) * (_JITTER * torch.randn_like(truth)).clamp(-0.25, 0.25)
        errors = (self(maps, moved) - (truth - moved) / _outwards(moved)).abs().mean(dim=2)
        return (errors * weight).mean()
