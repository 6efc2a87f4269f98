"""What a frozen vision transformer makes of each patch of an image."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.models import VisionTransformer
from torch import Tensor
from torch.nn import functional as F

from cst_d2.config.defaults import default_device
from cst_d2.config.files import read_config_file
from cst_d2.config.models import DEFAULT_MODEL, preset_file
from cst_d2.inference.encoding import Encoder
from cst_d2.media.images import resize
from cst_d2.runs.pretrained import create_pretrained
from cst_d2.utils.resources import CONFIGS

_GRID = 18  # an image of any size and shape gets about the square of this in patches
SIDE = 14 * _GRID  # what the encoder sees of a square image, in pixels
_MOST_ELONGATED = 16  # a longer strip is squeezed to this ratio of its sides


class Patches(NamedTuple):
    """An encoded image, on a grid of h × w patches."""

    features: np.ndarray  # (h, w, D), each of length 1
    attention: np.ndarray  # (h, w): that of the class token, which sums to 1 and is high on objects


class PatchEncoder:
    """Encodes images of any size with a vision transformer.

    Args:
        vit: One of timm's, made with `dynamic_img_size`.
        pixel_mean: The RGB mean that it expects to be subtracted, from 0 to 255.
        pixel_std: Likewise, the standard deviation.
    """

    def __init__(self, vit: VisionTransformer, pixel_mean: Sequence[float], pixel_std: Sequence[float]) -> None:
        self._device = torch.device(default_device())
        self._kernels = Encoder(self._device, amp=True, eight_bits=True).kernels
        self._mean = torch.tensor(pixel_mean)
        self._std = torch.tensor(pixel_std)
        self._vit: Any = vit.eval().to(self._device)

    @classmethod
    def pretrained(cls) -> PatchEncoder:
        """Returns the encoder of the default detector, which is downloaded on first use."""
        model = read_config_file(CONFIGS / "custom" / f"{preset_file(DEFAULT_MODEL, 'small')}.yaml")["MODEL"]
        vit = create_pretrained(model["WEIGHTS"], dynamic_img_size=True)
        return cls(vit, model["PIXEL_MEAN"], model["PIXEL_STD"])

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> Patches:
        """Encodes an (H, W, 3) RGB image."""
        rows, columns = patch_grid(image)
        patch_side = self._vit.patch_embed.patch_size[0]
        pixels = torch.tensor(resize(image, rows * patch_side, columns * patch_side))
        batch = ((pixels - self._mean) / self._std).permute(2, 0, 1)[None].to(self._device)
        last_attention = self._vit.blocks[-1].attn
        projections: list[Tensor] = []
        with (
            last_attention.qkv.register_forward_hook(lambda _layer, _inputs, qkv: projections.append(qkv)),
            self._kernels,
        ):
            tokens = self._vit.forward_features(batch)[0, self._vit.num_prefix_tokens :]
        features = F.normalize(tokens.float(), dim=1).half().unflatten(0, (rows, columns))
        attention = class_attention(projections[0], last_attention.num_heads, rows * columns)
        return Patches(features.cpu().numpy(), attention.view(rows, columns).cpu().numpy())


def patch_grid(image: np.ndarray) -> tuple[int, int]:
    """Returns the rows and columns of patches by which an (H, W, 3) image is described."""
    aspect = np.clip(image.shape[0] / image.shape[1], 1 / _MOST_ELONGATED, _MOST_ELONGATED)
    return round(_GRID * math.sqrt(aspect)), round(_GRID / math.sqrt(aspect))


def class_attention(qkv: Tensor, head_count: int, patch_count: int) -> Tensor:
    """Returns the class token's attention to each patch, which a block's own fused kernel does not give out.

    Args:
        qkv: The block's (1, tokens, 3 · D) projections. The patches are the last tokens.
        head_count: The number of its heads, whose mean is taken.
        patch_count: The length of the result.
    """
    queries, keys, _ = qkv[0].float().unflatten(1, (3, head_count, -1)).unbind(1)
    logits = (keys[-patch_count:] * queries[0]).sum(dim=2) / math.sqrt(keys.shape[2])
    return logits.softmax(dim=0).mean(dim=1)
