"""What the default detector's frozen encoder makes of each patch of an image."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cst_d2.config.defaults import default_device
from cst_d2.config.files import read_config_file
from cst_d2.config.models import DEFAULT_MODEL, preset_file
from cst_d2.inference.encoding import Encoder
from cst_d2.media.images import resize
from cst_d2.runs.weight_files import create_pretrained
from cst_d2.utils.resources import CONFIGS

_GRID = 18  # an image of any size and shape has about the square of this in patches
SIDE = 14 * _GRID  # in pixels, of a square one


class Patches(NamedTuple):
    features: np.ndarray  # (h, w, D), of length 1
    attention: np.ndarray  # (h, w): the class token's, which sums to 1 and is high on objects


class PatchEncoder:
    """Called on (H, W, 3) RGB pixels."""

    def __init__(self) -> None:
        model = read_config_file(CONFIGS / "custom" / f"{preset_file(DEFAULT_MODEL, 'small')}.yaml")["MODEL"]
        self._mean, self._std = torch.tensor([model["PIXEL_MEAN"], model["PIXEL_STD"]])
        self._device = torch.device(default_device())
        self._kernels = Encoder(self._device, amp=True).kernels
        self._vit = create_pretrained(model["WEIGHTS"], dynamic_img_size=True).eval().to(self._device)
        self._vit.blocks[-1].attn.qkv.register_forward_hook(self._keep_attention)

    def _keep_attention(self, _layer: Any, _inputs: Any, qkv: Tensor) -> None:
        """From the last block's (1, tokens, 3 · D) projections. Its own fused attention does not show the weights."""
        queries, keys, _ = qkv[0].float().unflatten(1, (3, self._vit.blocks[-1].attn.num_heads, -1)).unbind(1)
        logits = (keys[self._vit.num_prefix_tokens :] * queries[0]).sum(dim=2) / math.sqrt(keys.shape[2])
        self._attention = logits.softmax(dim=0).mean(dim=1)

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> Patches:
        vit, aspect = self._vit, np.clip(image.shape[0] / image.shape[1], 1 / 16, 16)
        grid = round(_GRID * math.sqrt(aspect)), round(_GRID / math.sqrt(aspect))
        pixels = torch.tensor(resize(image, *(side * vit.patch_embed.patch_size[0] for side in grid)))
        batch = ((pixels - self._mean) / self._std).permute(2, 0, 1)[None].to(self._device)
        with self._kernels:
            tokens = vit.forward_features(batch)[0, vit.num_prefix_tokens :]
        features = F.normalize(tokens.float(), dim=1).half()
        return Patches(features.unflatten(0, grid).cpu().numpy(), self._attention.view(grid).cpu().numpy())
