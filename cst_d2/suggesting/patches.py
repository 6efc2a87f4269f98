"""What the default detector's frozen encoder makes of each patch of an image."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cst_d2.checkpoint.weight_files import create_pretrained
from cst_d2.config.defaults import default_device
from cst_d2.config.files import read_config_file
from cst_d2.config.models import DEFAULT_MODEL, preset_file
from cst_d2.data.images import resize
from cst_d2.modeling.precision import reduced_dtype
from cst_d2.utils.resources import CONFIGS

_PATCHES = 324  # of an image, whatever its size and shape
_BLOCKS = (-4, -1)  # the earlier one tells shapes and textures apart, and the last one kinds of things


class Patches(NamedTuple):
    features: np.ndarray  # (h, w, D), of length 1
    attention: np.ndarray  # (h, w): how much the class token looks at each, 1 on average. It is high on objects


class PatchEncoder:
    """Called on (H, W, 3) RGB pixels. `vit` is one of timm's plain ViTs, by default the default detector's."""

    def __init__(self, vit: Any = None) -> None:
        if vit is None:
            source = read_config_file(CONFIGS / "custom" / f"{preset_file(DEFAULT_MODEL, 'small')}.yaml")
            vit = create_pretrained(source["MODEL"]["WEIGHTS"], dynamic_img_size=True)
        self._device = torch.device(default_device())
        self._dtype = reduced_dtype(self._device) or torch.float32
        self._vit = vit.eval().to(self._device, self._dtype)
        self._mean, self._std = 255 * torch.tensor([vit.pretrained_cfg[key] for key in ("mean", "std")])
        self._projections: list[Tensor] = []
        for block in _BLOCKS:
            vit.blocks[block].attn.qkv.register_forward_hook(lambda _, __, qkv: self._projections.append(qkv[0]))

    @torch.inference_mode()
    def __call__(self, image: np.ndarray) -> Patches:
        vit, aspect = self._vit, np.clip(image.shape[0] / image.shape[1], 1 / 16, 16)
        grid = round(math.sqrt(_PATCHES * aspect)), round(math.sqrt(_PATCHES / aspect))
        pixels = torch.tensor(resize(image, *(side * vit.patch_embed.patch_size[0] for side in grid)))
        batch = ((pixels - self._mean) / self._std).permute(2, 0, 1)[None].to(self._device, self._dtype)
        blocks = [block % len(vit.blocks) for block in _BLOCKS]
        self._projections.clear()
        maps = vit.forward_intermediates(batch, blocks, norm=True, intermediates_only=True, output_fmt="NLC")
        features = torch.cat([F.normalize(each[0].float(), dim=1) for each in maps], dim=1) / math.sqrt(len(maps))
        attention = torch.cat([self._attention(qkv) for qkv in self._projections], dim=1).mean(dim=1) * len(features)
        return Patches(features.view(*grid, -1).half().cpu().numpy(), attention.view(grid).cpu().numpy())

    def _attention(self, qkv: Tensor) -> Tensor:
        """From a block's (tokens, 3 · D) projections to the class token's attention on the patches, (h · w, heads)."""
        queries, keys, _ = qkv.float().unflatten(1, (3, self._vit.blocks[0].attn.num_heads, -1)).unbind(1)
        return ((keys[self._vit.num_prefix_tokens :] * queries[0]).sum(dim=2) / math.sqrt(keys.shape[2])).softmax(0)
