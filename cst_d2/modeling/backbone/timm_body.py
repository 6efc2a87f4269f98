"""Makes a `Body` of any timm model. Its outputs are named by stride as a ResNet's are, from res2 (4) to res5 (32)."""

import copy
import math
from collections.abc import Sequence
from typing import Any, override

import timm
import torch
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from timm.layers import BatchNormAct2d
from timm.models import FeatureListNet, VisionTransformer, is_model_in_modules
from timm.models._features import FeatureGetterNet
from torch import Tensor
from torch.nn import functional as F

from cst_d2.modeling.backbone.body import LAST, Body
from cst_d2.modeling.backbone.necks import level_of
from cst_d2.modeling.kernels.replace import replace_modules
from cst_d2.utils.errors import UserError

FREEZE_ALL = 5  # the MODEL.BACKBONE.FREEZE_AT that freezes a whole body
_TRIAL_SIZE = 64, 96  # of the image on which a new body is tried
_VIT_FAMILIES = ("vision_transformer", "deit", "eva")
# What some families of models need in order to take images of any size, or to come as a plain sequence of layers.
_FAMILY_OPTIONS: dict[tuple[str, ...], dict[str, Any]] = {
    ("swin_transformer", "swin_transformer_v2"): {"strict_img_size": False, "always_partition": True},
    ("efficientnet", "mobilenetv3"): {"feature_cfg": {"flatten_sequential": True}},
    ("hrnet",): {"feature_location": ""},  # the default would add the bottlenecks of the classification head
}


def build_timm_body(name: str, freeze_at: int) -> Body:
    """Builds the timm model `name` as a body, with random weights and frozen batch norms.

    Args:
        name: One of `timm.list_models()`.
        freeze_at: How much of it is frozen, from 0 for nothing to `FREEZE_ALL`.

    Raises:
        UserError: With the reason, if the model cannot serve as a body.
    """
    try:
        extractor = _create_extractor(name)
        body = _body_class(extractor)(extractor, freeze_at)
        with torch.no_grad():
            maps = body.eval()(torch.zeros(1, 3, *_TRIAL_SIZE))
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:  # timm has no error class of its own
        raise UserError(f"timm's {name} cannot be a body, which must take images of any size: {error}") from error
    for output, shape in body.output_shape().items():
        height, width = (math.ceil(side / shape.stride) for side in _TRIAL_SIZE)
        if maps[output].shape[1:] != (shape.channels, height, width):
            raise UserError(f"timm's {name} cannot be a body: its maps are not whole fractions of the image's size.")
    # HRNet is trained whole at Detectron2's default of 2, as in the egg paper.
    if isinstance(body, _WholeBody) and 0 < freeze_at < FREEZE_ALL and not name.startswith("hrnet"):
        raise UserError(
            f"{name} cannot be frozen in part. Set MODEL.BACKBONE.FREEZE_AT to 0 (none) or {FREEZE_ALL} (all)."
        )
    return body.train()


def is_vit(name: str) -> bool:
    """Says whether `name` is one of timm's vision transformers that keep one resolution throughout."""
    return timm.is_model(name) and is_model_in_modules(name, _VIT_FAMILIES)


def _create_extractor(name: str) -> Any:
    """Returns timm's feature extractor for a model, with frozen batch norms."""
    if not timm.is_model(name):
        raise UserError(f"MODEL.BACKBONE.BODY must be resnet or a name from timm.list_models(), not {name}.")
    extractor: Any
    if is_vit(name):  # `features_only` would drop the final norm
        extractor = FeatureGetterNet(timm.create_model(name, dynamic_img_size=True), out_indices=1, norm=True)
    else:
        options = next((value for family, value in _FAMILY_OPTIONS.items() if is_model_in_modules(name, family)), {})
        extractor = timm.create_model(name, features_only=True, **copy.deepcopy(options))
    replace_modules(extractor, (BatchNormAct2d,), _FrozenBatchNormAct)
    return FrozenBatchNorm2d.convert_frozen_batchnorm(extractor)


def _body_class(extractor: Any) -> Any:
    """Returns the kind of body that can cut this extractor into layers."""
    model = getattr(extractor, "model", None)
    if isinstance(model, VisionTransformer) and model.dynamic_img_size:
        return _TransformerBody
    if type(extractor) is FeatureListNet:
        return _SequentialBody
    return _WholeBody


class _SequentialBody(Body):
    """Most convolutional networks, and Swin. FREEZE_AT n freezes the layers up to the output of stride 2ⁿ."""

    def __init__(self, extractor: Any, freeze_at: int) -> None:
        strides = dict(zip(extractor.return_layers, extractor.feature_info.reduction(), strict=True))
        frozen = 0
        if freeze_at > 0 and min(strides.values()) > 2:  # without an output of stride 2, the first layer stands for it
            frozen = 1
        for count, layer_name in enumerate(extractor, start=1):
            if freeze_at >= FREEZE_ALL or strides.get(layer_name, math.inf) <= 2**freeze_at:
                frozen = count
        outputs = {layer_name: _output_name(stride) for layer_name, stride in strides.items()}
        super().__init__(dict(extractor.items()), outputs, _output_shapes(extractor), frozen)
        self.output_fmt = extractor.output_fmt

    @override
    def forward(self, x: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: _channels_first(self, output) for name, output in super().forward(x).items()}


class _TransformerBody(Body):
    """A plain ViT. FREEZE_AT 1 freezes the patch embedding, and each step above that another quarter of the blocks.

    Its layers are `model`, which is what remains of timm's ViT and embeds the patches, then the blocks, then `norm`.
    """

    model: Any

    def __init__(self, extractor: Any, freeze_at: int) -> None:
        vit = extractor.model
        blocks = {f"blocks_{index}": block for index, block in enumerate(vit.blocks)}
        layers = {"model": vit, **blocks, "norm": vit.norm}
        del vit.blocks, vit.norm
        if freeze_at >= FREEZE_ALL:
            frozen = len(layers)
        elif freeze_at > 0:
            frozen = 1 + len(blocks) * (freeze_at - 1) // 4
        else:
            frozen = 0
        shapes = _output_shapes(extractor)
        super().__init__(layers, {"norm": next(iter(shapes))}, shapes, frozen)

    @override
    def run(self, layer_names: Sequence[str], maps: dict[str, Tensor]) -> dict[str, Tensor]:
        if "model" in layer_names:
            maps = self._embed(maps[LAST])
        maps = super().run([name for name in layer_names if name != "model"], maps)
        if "norm" in layer_names:
            return {self._outputs["norm"]: self._as_map(maps[LAST], maps["grid"])}
        return maps

    def block_maps(self, images: Tensor, count: int) -> Tensor:
        """Returns (N, count · C, h, w), the normalised tokens after `count` evenly spaced blocks, side by side."""
        embedded = self._embed(images)
        tokens, block_outputs = embedded[LAST], []
        for name, layer in self.named_children():
            if name.startswith("blocks_"):
                tokens = layer(tokens)
                block_outputs.append(tokens)
        norm = self.get_submodule("norm")
        chosen = [norm(block_outputs[index]) for index in _evenly_spaced(len(block_outputs), count)]
        return self._as_map(torch.cat(chosen, dim=2), embedded["grid"])

    def _embed(self, images: Tensor) -> dict[str, Tensor]:
        """Returns the (N, L, C) tokens as `LAST`, and as `grid` an (N, h, w, 1) tensor with the patch grid's shape."""
        vit = self.model
        patches = vit.patch_embed(_fit_patches(images, vit.patch_embed.patch_size[0]))  # (N, h, w, C)
        # timm would resample the position embedding with antialiasing, which cannot be exported to ONNX. So it is read
        # at its native size, by embedding zeros, and resampled here.
        zeros = patches.new_zeros(1, *vit.patch_embed.grid_size, vit.embed_dim)
        embedding = vit._pos_embed(zeros)
        positions = embedding[:, vit.num_prefix_tokens :].reshape(zeros.shape).permute(0, 3, 1, 2)
        positions = F.interpolate(positions, patches.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
        image_count = patches.shape[0]  # a trace would make `len(patches)` a constant
        prefix_tokens = embedding[:, : vit.num_prefix_tokens].expand(image_count, -1, -1)
        tokens = torch.cat([prefix_tokens, (patches + positions).flatten(1, 2)], dim=1)
        return {LAST: vit.norm_pre(tokens), "grid": torch.zeros_like(patches[..., :1])}

    def _as_map(self, tokens: Tensor, grid: Tensor) -> Tensor:
        """Turns (N, L, C) tokens into the (N, C, h, w) map of those that stand for patches."""
        patch_tokens = tokens[:, self.model.num_prefix_tokens :]
        return patch_tokens.reshape(*grid.shape[:3], -1).permute(0, 3, 1, 2)


class _WholeBody(Body):
    """A network that only its own `forward` can run, such as HRNet. Either all of it is frozen, or none."""

    def __init__(self, extractor: Any, freeze_at: int) -> None:
        layers = dict(extractor.named_children())
        super().__init__(layers, {}, _output_shapes(extractor), frozen=len(layers) if freeze_at >= FREEZE_ALL else 0)
        self._extractor = (extractor,)  # in a tuple it is no child module, so the keys stay timm's own

    @override
    def run(self, layer_names: Sequence[str], maps: dict[str, Tensor]) -> dict[str, Tensor]:
        if not layer_names:
            return maps
        (extractor,) = self._extractor
        strides = extractor.feature_info.reduction()
        outputs = extractor(_fit_patches(maps[LAST], strides[0]))
        return {
            _output_name(stride): _channels_first(extractor, output)
            for stride, output in zip(strides, outputs, strict=True)
        }

    def block_maps(self, images: Tensor, count: int) -> Tensor:
        """Returns (N, count · C, h, w), the tokens after `count` evenly spaced blocks of a ViT such as EVA."""
        vit = self._extractor[0].model
        images = _fit_patches(images, vit.patch_embed.patch_size[0])
        indices = _evenly_spaced(len(vit.blocks), count)
        return torch.cat(vit.forward_intermediates(images, indices, norm=True, intermediates_only=True), dim=1)


class _FrozenBatchNormAct(FrozenBatchNorm2d):
    """Freezes timm's batch norm together with its activation, which Detectron2's conversion would drop."""

    def __init__(self, norm: BatchNormAct2d) -> None:
        super().__init__(norm.num_features, norm.eps)
        self.load_state_dict(norm.state_dict(), strict=False)
        self.act = norm.act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(super().forward(x))


def _output_name(stride: int) -> str:
    return f"res{level_of(stride)}"


def _output_shapes(extractor: Any) -> dict[str, ShapeSpec]:
    """Returns the outputs' shapes by name. Of several with one stride, the last counts, and 14 counts as 16."""
    info = extractor.feature_info
    return {
        _output_name(stride): ShapeSpec(channels=channels, stride=2 ** level_of(stride))
        for channels, stride in zip(info.channels(), info.reduction(), strict=True)
    }


def _fit_patches(images: Tensor, patch_size: int) -> Tensor:
    """Resizes (N, 3, H, W) images so that a patch covers a power of two of their pixels, such as 16 for one of 14."""
    stride = 2 ** level_of(patch_size)
    if stride == patch_size:
        return images
    size = [side // stride * patch_size for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bilinear")


def _evenly_spaced(block_count: int, count: int) -> list[int]:
    """Returns the indices of `count` evenly spaced blocks, among them the last one."""
    return [math.ceil(block_count * part / count) - 1 for part in range(1, count + 1)]


def _channels_first(network: Any, output: Tensor) -> Tensor:
    """Returns an output as (N, C, H, W), also if the network's `output_fmt` has the channels last."""
    return output.permute(0, 3, 1, 2) if getattr(network, "output_fmt", None) == "NHWC" else output
