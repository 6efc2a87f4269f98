"""What a frozen vision transformer makes of each patch of an image."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from timm.models import VisionTransformer
from torch import Tensor
from torch.nn import functional as F

from cst_d2.config.defaults import default_device
from cst_d2.config.files import read_config_file
from cst_d2.config.models import DEFAULT_MODEL, preset_file
from cst_d2.inference.encoding import Encoder
from cst_d2.inference.run import Trained, TrainedEnsemble, TrainedRun
from cst_d2.media.images import resize
from cst_d2.runs.pretrained import create_pretrained
from cst_d2.runs.weight_files import BACKBONE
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
        self._kernels = Encoder(self._device, amp=True).kernels
        self._mean = torch.tensor(pixel_mean)
        self._std = torch.tensor(pixel_std)
        self._vit: Any = vit.eval().to(self._device)
        last_block: Any = vit.blocks[-1]
        self._head_count: int = last_block.attn.num_heads
        last_block.attn.qkv.register_forward_hook(self._keep_attention)

    @classmethod
    def pretrained(cls) -> PatchEncoder:
        """Returns the encoder of the default detector, which is downloaded on first use."""
        model = read_config_file(CONFIGS / "custom" / f"{preset_file(DEFAULT_MODEL, 'small')}.yaml")["MODEL"]
        vit = create_pretrained(model["WEIGHTS"], dynamic_img_size=True)
        return cls(vit, model["PIXEL_MEAN"], model["PIXEL_STD"])

    @classmethod
    def of_run(cls, run: Trained) -> PatchEncoder:
        """Returns the frozen encoder that a run holds, which needs no download; or `pretrained` if it holds none."""
        members = run.members.values() if isinstance(run, TrainedEnsemble) else [run]
        for member in members:
            if isinstance(member, TrainedRun) and member.cfg.MODEL.BACKBONE.NAME == "build_frozen_vit":
                model = member.cfg.MODEL
                vit = timm.create_model(model.BACKBONE.BODY, dynamic_img_size=True, num_classes=0)
                if isinstance(vit, VisionTransformer):  # others have no plain attention to read
                    vit.load_state_dict(_encoder_weights(member), strict=False)  # a detector has no pooling head
                    return cls(vit, model.PIXEL_MEAN, model.PIXEL_STD)
        return cls.pretrained()

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> Patches:
        """Encodes an (H, W, 3) RGB image."""
        aspect = np.clip(image.shape[0] / image.shape[1], 1 / _MOST_ELONGATED, _MOST_ELONGATED)
        rows = round(_GRID * math.sqrt(aspect))
        columns = round(_GRID / math.sqrt(aspect))
        patch_side = self._vit.patch_embed.patch_size[0]
        pixels = torch.tensor(resize(image, rows * patch_side, columns * patch_side))
        batch = ((pixels - self._mean) / self._std).permute(2, 0, 1)[None].to(self._device)
        with self._kernels:
            tokens = self._vit.forward_features(batch)[0, self._vit.num_prefix_tokens :]
        features = F.normalize(tokens.float(), dim=1).half().unflatten(0, (rows, columns))
        return Patches(features.cpu().numpy(), self._attention.view(rows, columns).cpu().numpy())

    def _keep_attention(self, _layer: Any, _inputs: Any, qkv: Tensor) -> None:
        """Computes the class token's attention from the last block's (1, tokens, 3 · D) projections.

        The block's own fused kernel does not give out its weights.
        """
        queries, keys, _ = qkv[0].float().unflatten(1, (3, self._head_count, -1)).unbind(1)
        patch_keys = keys[self._vit.num_prefix_tokens :]
        logits = (patch_keys * queries[0]).sum(dim=2) / math.sqrt(keys.shape[2])
        self._attention = logits.softmax(dim=0).mean(dim=1)


def _encoder_weights(run: TrainedRun) -> dict[str, Tensor]:
    """Returns the weights of a run's frozen transformer under timm's keys."""
    weights = {}
    for key, tensor in run.teachers[0].state_dict().items():
        if key.startswith(BACKBONE):
            timm_key = key.removeprefix(BACKBONE).removeprefix("model.")
            weights[re.sub(r"^blocks_", "blocks.", timm_key)] = tensor
    return weights
