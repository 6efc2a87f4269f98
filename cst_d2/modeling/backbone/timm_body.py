"""Any timm model as a body. Its outputs are named by stride as a ResNet's are, from res2 (4) to res5 (32)."""

import copy
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import timm
import torch
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from timm.layers import BatchNormAct2d
from timm.models import FeatureListNet, VisionTransformer, is_model_in_modules
from timm.models._features import FeatureGetterNet
from torch import Tensor
from torch.nn import functional as F

from cst_d2.modeling.backbone.body import LAST, Body
from cst_d2.modeling.kernels.replace import replace_modules
from cst_d2.utils.errors import UserError

ALL = 5  # the FREEZE_AT that freezes a whole body
_PROBE = 64, 96
_VITS = ("vision_transformer", "deit", "eva")
# What a family of models needs to take images of any size, or to come as a plain sequence of layers.
_OPTIONS: dict[tuple[str, ...], dict[str, Any]] = {
    ("swin_transformer", "swin_transformer_v2"): {"strict_img_size": False, "always_partition": True},
    ("efficientnet", "mobilenetv3"): {"feature_cfg": {"flatten_sequential": True}},
    ("hrnet",): {"feature_location": ""},  # the default would add the bottlenecks of the classification head
}


class _FrozenBatchNormAct(FrozenBatchNorm2d):
    """timm's batch norm with its activation, which Detectron2's conversion would drop."""

    def __init__(self, norm: BatchNormAct2d) -> None:
        super().__init__(norm.num_features, norm.eps)
        self.load_state_dict(norm.state_dict(), strict=False)
        self.act = norm.act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(super().forward(x))


def _name(stride: int) -> str:
    return f"res{round(math.log2(stride))}"


def _shapes(net: Any) -> dict[str, ShapeSpec]:
    """By name; of several maps with one stride, the last counts. A patch size such as 14 counts as the stride 16."""
    pairs = zip(net.feature_info.channels(), net.feature_info.reduction(), strict=True)
    return {_name(stride): ShapeSpec(channels=width, stride=2 ** round(math.log2(stride))) for width, stride in pairs}


def _fit_patches(images: Tensor, patch: int) -> Tensor:
    """Resizes the images so that a patch covers a power of two of their pixels."""
    stride = 2 ** round(math.log2(patch))
    size = [side // stride * patch for side in images.shape[2:]]
    return images if patch == stride else F.interpolate(images, size, mode="bilinear")


def _spaced(blocks: int, count: int) -> list[int]:
    """The indices of `count` evenly spaced blocks, the last one among them."""
    return [math.ceil(blocks * part / count) - 1 for part in range(1, count + 1)]


def _channels_first(net: Any, x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2) if getattr(net, "output_fmt", None) == "NHWC" else x


class _SequentialBody(Body):
    """Most convolutional networks, and Swin. FREEZE_AT n freezes the layers up to the output of stride 2ⁿ."""

    def __init__(self, net: Any, freeze_at: int) -> None:
        strides = dict(zip(net.return_layers, net.feature_info.reduction(), strict=True))
        finest = min(strides.values())  # without an output of stride 2, FREEZE_AT 1 freezes the first layer
        ends = [at for at, name in enumerate(net, start=1) if strides.get(name, math.inf) <= 2**freeze_at]
        frozen = len(net) if freeze_at >= ALL else max(ends, default=int(freeze_at > 0 and finest > 2))
        super().__init__(dict(net.items()), {key: _name(each) for key, each in strides.items()}, _shapes(net), frozen)
        self.output_fmt = net.output_fmt

    def forward(self, x: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: _channels_first(self, each) for name, each in super().forward(x).items()}


class _TransformerBody(Body):
    """A plain ViT. FREEZE_AT 1 freezes the patch embedding, and each step above it another quarter of the blocks."""

    def __init__(self, net: Any, freeze_at: int) -> None:
        vit, shapes = net.model, _shapes(net)
        blocks = {f"blocks_{index}": block for index, block in enumerate(vit.blocks)}
        layers = {"model": vit, **blocks, "norm": vit.norm}
        del vit.blocks, vit.norm  # what is left embeds the patches
        frozen = len(layers) if freeze_at >= ALL else 1 + len(blocks) * (freeze_at - 1) // 4 if freeze_at else 0
        super().__init__(layers, {"norm": next(iter(shapes))}, shapes, frozen)

    @staticmethod
    def _embed(vit: Any, images: Tensor) -> dict[str, Tensor]:
        """The tokens (N, L, C), and under `grid` an (N, h, w, 1) tensor that carries the shape of the patch grid."""
        patches = vit.patch_embed(_fit_patches(images, vit.patch_embed.patch_size[0]))  # (N, h, w, C)
        # timm would resample the position embedding with antialiasing, which cannot be exported to ONNX.
        native = patches.new_zeros(1, *vit.patch_embed.grid_size, vit.embed_dim)
        embedding, count = vit._pos_embed(native), vit.num_prefix_tokens
        positions = embedding[:, count:].reshape(native.shape).permute(0, 3, 1, 2)
        positions = F.interpolate(positions, patches.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
        prefix = embedding[:, :count].expand(patches.shape[0], -1, -1)  # a trace would fix `len(patches)`
        tokens = torch.cat([prefix, (patches + positions).flatten(1, 2)], 1)
        return {LAST: vit.norm_pre(tokens), "grid": torch.zeros_like(patches[..., :1])}

    def run(self, names: Sequence[str], maps: dict[str, Tensor]) -> dict[str, Tensor]:
        vit: Any = self.model
        if "model" in names:
            maps = self._embed(vit, maps[LAST])
        maps = super().run([name for name in names if name != "model"], maps)
        if "norm" in names:
            return {self._outputs["norm"]: self._as_map(maps[LAST], maps["grid"])}
        return maps

    def _as_map(self, tokens: Tensor, grid: Tensor) -> Tensor:
        vit: Any = self.model
        return tokens[:, vit.num_prefix_tokens :].reshape(*grid.shape[:3], -1).permute(0, 3, 1, 2)

    def block_maps(self, images: Tensor, count: int) -> Tensor:
        """The normalised tokens after `count` evenly spaced blocks, side by side: (N, count · C, h, w)."""
        maps = self._embed(self.model, images)
        blocks = [layer for name, layer in self.named_children() if name.startswith("blocks_")]
        outputs = list(accumulate(blocks, lambda tokens, block: block(tokens), initial=maps[LAST]))[1:]
        chosen = [self.get_submodule("norm")(outputs[index]) for index in _spaced(len(blocks), count)]
        return self._as_map(torch.cat(chosen, dim=2), maps["grid"])


class _WholeBody(Body):
    """A network that only its own `forward` can run, such as HRNet: all of it is frozen, or none."""

    def __init__(self, net: Any, freeze_at: int) -> None:
        layers = dict(net.named_children())
        super().__init__(layers, {}, _shapes(net), len(layers) * (freeze_at >= ALL))
        self._net = (net,)  # not a child, so that the keys are timm's own

    def run(self, names: Sequence[str], maps: dict[str, Tensor]) -> dict[str, Tensor]:
        if not names:
            return maps
        (net,) = self._net
        strides = net.feature_info.reduction()
        outputs = net(_fit_patches(maps[LAST], strides[0]))
        return {_name(stride): _channels_first(net, each) for stride, each in zip(strides, outputs, strict=True)}

    def block_maps(self, images: Tensor, count: int) -> Tensor:
        """As that of a plain ViT, for one with rotary positions."""
        vit = self._net[0].model
        images, blocks = _fit_patches(images, vit.patch_embed.patch_size[0]), _spaced(len(vit.blocks), count)
        return torch.cat(vit.forward_intermediates(images, blocks, norm=True, intermediates_only=True), dim=1)


def is_vit(name: str) -> bool:
    return timm.is_model(name) and is_model_in_modules(name, _VITS)


def _create(name: str) -> Any:
    """timm's feature extractor, with random weights and frozen batch norms."""
    if not timm.is_model(name):
        raise UserError(f"MODEL.BACKBONE.BODY must be resnet or a name from timm.list_models(), not {name}.")
    if is_vit(name):  # `features_only` would drop the final norm
        net: Any = FeatureGetterNet(timm.create_model(name, dynamic_img_size=True), out_indices=1, norm=True)
    else:
        options = next((each for family, each in _OPTIONS.items() if is_model_in_modules(name, family)), {})
        net = timm.create_model(name, features_only=True, **copy.deepcopy(options))
    replace_modules(net, (BatchNormAct2d,), _FrozenBatchNormAct)
    return FrozenBatchNorm2d.convert_frozen_batchnorm(net)


def build_timm_body(name: str, freeze_at: int) -> Body:
    """The timm model `name` with random weights. One that cannot serve as a body is refused with the reason."""
    try:
        net = _create(name)
        plain_vit = isinstance(getattr(net, "model", None), VisionTransformer) and net.model.dynamic_img_size
        kind = _TransformerBody if plain_vit else _SequentialBody if type(net) is FeatureListNet else _WholeBody
        body = kind(net, freeze_at)
        with torch.no_grad():
            maps = body.eval()(torch.zeros(1, 3, *_PROBE))
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:  # timm has no error class of its own
        raise UserError(f"timm's {name} cannot be a body, which must take images of any size: {error}") from error
    for key, shape in body.output_shape().items():
        if maps[key].shape[1:] != (shape.channels, *(-(-side // shape.stride) for side in _PROBE)):
            raise UserError(f"timm's {name} cannot be a body: its maps are not whole fractions of the image's size.")
    # HRNet is trained whole at Detectron2's default of 2, as in the egg paper.
    if kind is _WholeBody and 0 < freeze_at < ALL and not name.startswith("hrnet"):
        raise UserError(f"{name} cannot be frozen in part. Set MODEL.BACKBONE.FREEZE_AT to 0 (none) or {ALL} (all).")
    return body.train()
