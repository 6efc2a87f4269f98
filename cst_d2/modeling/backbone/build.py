"""Builds and registers the backbones that have a frozen part.

timm takes seconds to import, so it is imported only where a backbone needs it.
"""

import torch
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import nn

from cst_d2.modeling.backbone.body import Body, build_resnet_body
from cst_d2.modeling.backbone.frozen_vit import DetailEncoder, FrozenViTPyramid
from cst_d2.modeling.backbone.necks import HRFPN, SimplePyramid, SplitFPN, TwoMoreLevels
from cst_d2.utils.errors import UserError


def build_split_backbone(cfg: CfgNode) -> Backbone:
    """Builds MODEL.BACKBONE.NAME as Detectron2 does. Its ResNet-FPN comes as the same network, with a frozen part."""
    if cfg.MODEL.BACKBONE.NAME == "build_resnet_fpn_backbone":
        return build_pyramid(cfg, ShapeSpec(channels=len(cfg.MODEL.PIXEL_MEAN)))
    return build_backbone(cfg)


@BACKBONE_REGISTRY.register()
def build_pyramid(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Builds the neck MODEL.BACKBONE.NECK on the body MODEL.BACKBONE.BODY. A plain ViT gets a `SimplePyramid`."""
    body_name, neck_name, fpn = cfg.MODEL.BACKBONE.BODY, cfg.MODEL.BACKBONE.NECK, cfg.MODEL.FPN
    if body_name == "resnet":
        body = build_resnet_body(cfg, input_shape)
    else:
        from cst_d2.modeling.backbone.timm_body import build_timm_body

        body = build_timm_body(body_name, cfg.MODEL.BACKBONE.FREEZE_AT)
    if cfg.MODEL.BACKBONE.TRAIN_NORM_AFFINE:
        _train_norm_affine(body)

    outputs = list(body.output_shape())
    needs_simple_pyramid = body_name != "resnet" and len(outputs) == 1 and neck_name != "hrfpn"
    if not needs_simple_pyramid and not set(fpn.IN_FEATURES) <= set(outputs):
        raise UserError(
            f"The {neck_name} neck reads MODEL.FPN.IN_FEATURES {list(fpn.IN_FEATURES)}, "
            f"but the body {body_name} gives {outputs}."
        )
    if neck_name == "hrfpn":
        return HRFPN(body, fpn.IN_FEATURES, fpn.OUT_CHANNELS, rounds_up=cfg.MODEL.BACKBONE.HRFPN_ROUNDS_UP)
    top_block = TwoMoreLevels(fpn.OUT_CHANNELS) if neck_name == "fpn_p7" else LastLevelMaxPool()
    if needs_simple_pyramid:
        levels = [int(name[-1]) for name in fpn.IN_FEATURES]
        return SimplePyramid(body, levels, fpn.OUT_CHANNELS, top_block)
    return SplitFPN(body, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top_block, fpn.FUSE_TYPE)


@BACKBONE_REGISTRY.register()
def build_frozen_vit(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Builds the default detector's backbone, a `FrozenViTPyramid` around the ViT that MODEL.BACKBONE.BODY names."""
    import timm

    from cst_d2.modeling.backbone.timm_body import FREEZE_ALL, build_timm_body, is_vit

    name = cfg.MODEL.BACKBONE.BODY
    if not is_vit(name):
        raise UserError(f"MODEL.BACKBONE.BODY must name one of timm's ViTs for this backbone, not {name}.")
    with torch.random.fork_rng(devices=[]):  # all networks get the same frozen part, even without pretrained weights
        torch.default_generator.manual_seed(0)
        vit = build_timm_body(name, FREEZE_ALL)
        resnet = timm.create_model("resnet18", features_only=True, out_indices=(1, 2))
    if [shape.stride for shape in vit.output_shape().values()] != [16]:
        raise UserError(f"MODEL.BACKBONE.BODY must have patches of 14 or 16 pixels for this backbone, unlike {name}.")
    detail = DetailEncoder(resnet, torch.tensor(cfg.MODEL.PIXEL_MEAN), torch.tensor(cfg.MODEL.PIXEL_STD))
    return FrozenViTPyramid(vit, detail, cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.ROI_HEADS.NUM_CLASSES)


def _train_norm_affine(body: Body) -> None:
    """Lets the scale and shift of the batch norms outside the frozen layers train. Their statistics stay fixed."""
    frozen_modules = {module for layer in body.frozen_modules() for module in layer.modules()}
    for module in body.modules():
        if isinstance(module, FrozenBatchNorm2d) and module not in frozen_modules:
            module.weight = nn.Parameter(module.weight)
            module.bias = nn.Parameter(module.bias)
