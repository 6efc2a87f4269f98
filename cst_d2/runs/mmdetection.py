"""Translates a checkpoint of mmdetection's GFL, TOOD, Cascade R-CNN or HTC. Only the names of the keys differ."""

import re
from typing import Any

import torch
from torch import Tensor

from cst_d2.modeling.backbone.body import BODY_PREFIX, detectron2_resnet_key

SEMANTIC_HEAD = "roi_head.semantic_head."
"""The prefix of HTC's semantic branch. mmdetection's COCO checkpoints have one, and the egg paper's detectors none."""

PIXEL_MEAN = [123.675, 116.28, 103.53]
PIXEL_STD = [58.395, 57.12, 57.375]
SETTINGS: dict[str, Any] = {
    "INPUT.FORMAT": "RGB",
    "MODEL.PIXEL_MEAN": PIXEL_MEAN,
    "MODEL.PIXEL_STD": PIXEL_STD,
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.5, 1.0, 2.0]],
}
"""What mmdetection's configs of these detectors share, and their weights do not show."""

PICKLED_NAMES = (
    "mmengine.logging.history_buffer.HistoryBuffer",
    "mmengine.config.config.ConfigDict",
    "builtins.getattr",  # with which a pickle fetches the methods of a `HistoryBuffer`
)
"""The classes and functions that a checkpoint's training log and metadata name. The weights need none of them."""

_CONSTANTS = (".num_batches_tracked", ".integral.project")  # a counter, and the numbers of GFL's bins
_SCALE = "bbox_head.scales.{}.scale"
_OFFSET_BIAS = "conv.conv_offset.bias"  # of a deformable layer in TOOD's tower

# Each regular expression that matches the start of a key is replaced, from the top down.
_HEAD_NAMES = {
    # GFL
    r"bbox_head\.cls_convs": "class_tower",
    r"bbox_head\.reg_convs": "box_tower",
    r"bbox_head\.gfl_cls": "class_logits",
    r"bbox_head\.gfl_reg": "side_logits",
    # TOOD
    r"bbox_head\.inter_convs": "tower",
    r"bbox_head\.cls_decomp": "class_task",
    r"bbox_head\.reg_decomp": "box_task",
    r"(\w+_task)\.layer_attention": r"\1.attention",
    r"(\w+_task)\.reduction_conv": r"\1.reduction",
    r"bbox_head\.tood_cls": "class_logits",
    r"bbox_head\.tood_reg": "log_distances",
    r"bbox_head\.cls_prob_module": "anything",
    r"bbox_head\.reg_offset_module": "offsets",
    # Cascade R-CNN and HTC
    r"rpn_head\.rpn_conv": "proposal_generator.rpn_head.conv",
    r"rpn_head\.rpn_cls": "proposal_generator.rpn_head.objectness_logits",
    r"rpn_head\.rpn_reg": "proposal_generator.rpn_head.anchor_deltas",
    r"roi_head\.bbox_head\.(\d)\.shared_fcs\.0": r"stages.\1.box_head.fc1",
    r"roi_head\.bbox_head\.(\d)\.shared_fcs\.1": r"stages.\1.box_head.fc2",
    r"roi_head\.bbox_head\.(\d)\.fc_cls": r"stages.\1.box_predictor.cls_score",
    r"roi_head\.bbox_head\.(\d)\.fc_reg": r"stages.\1.box_predictor.bbox_pred",
    r"roi_head\.mask_head": "mask_heads",
    r"(mask_heads\.\d)\.conv_res": r"\1.link",
    r"(mask_heads\.\d)\.upsample": r"\1.enlarge",
    r"(mask_heads\.\d)\.conv_logits": r"\1.predictor",
}
_HRFPN_NAMES = {r"neck\.reduction_conv": "backbone.reduce", r"neck\.fpn_convs": "backbone.outputs"}


def is_mmdetection(state: dict[str, Tensor]) -> bool:
    """Says whether a state dict has mmdetection's keys."""
    return any(key.startswith("neck.fpn_convs.") for key in state)


def translate(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns mmdetection's state dict under our keys. A layer that we lack stays in it, for the loader to name."""
    is_hrnet = _is_hrnet(state)
    names = _HEAD_NAMES | (_HRFPN_NAMES if is_hrnet else _fpn_names(state))
    scale_keys = [_SCALE.format(level) for level in range(_count(state, _SCALE))]
    deformable_layers = tuple(key.removesuffix(_OFFSET_BIAS) for key in state if key.endswith(f".{_OFFSET_BIAS}"))

    translated = {"scales": torch.stack([state[key] for key in scale_keys])} if scale_keys else {}
    for key, value in state.items():
        if key.endswith(_CONSTANTS) or key in scale_keys:
            continue
        if key.startswith("backbone."):
            body_key = key.removeprefix("backbone.").replace(".conv_offset.", "_offset.")
            our_key = BODY_PREFIX + (body_key if is_hrnet else detectron2_resnet_key(body_key))
        else:
            our_key = _without_wrapper(key, is_deformable=key.startswith(deformable_layers))
            for pattern, replacement in names.items():
                our_key = re.sub(rf"^{pattern}\b", replacement, our_key)
        translated[our_key] = value
    return translated


def model_name(state: dict[str, Tensor]) -> str | None:
    """Returns the full-size model in `cst_d2.config.models.MODELS` that is nearest to mmdetection's state dict.

    It is None for another kind of detector, such as Faster R-CNN or RetinaNet.
    """
    if "bbox_head.gfl_cls.weight" in state:
        return "gfl_r101"
    if "bbox_head.tood_cls.weight" in state:
        return "tood_r101"
    if "roi_head.bbox_head.0.fc_cls.weight" not in state:  # only a cascade numbers its box heads
        return None
    if not _is_hrnet(state):
        return "htc_x101"
    if "roi_head.mask_head.1.conv_res.conv.weight" in state:
        return "htc_hrnet"
    return "cascade_mask_hrnet" if "roi_head.mask_head.0.upsample.weight" in state else "cascade_hrnet"


def class_names(meta: dict[str, Any]) -> list[str] | None:
    """Returns the class names in a checkpoint's `meta`, where mmdetection 3 or 2 keeps them, if it has any."""
    dataset_meta = meta.get("dataset_meta")
    names = dataset_meta.get("classes") if isinstance(dataset_meta, dict) else meta.get("CLASSES")
    return list(map(str, names)) if isinstance(names, list | tuple) else None


def is_caffe_style(meta: dict[str, Any]) -> bool:
    """Says whether the config in a checkpoint's `meta` has a Caffe-style ResNet, to which `SETTINGS` do not apply."""
    return "style='caffe'" in str(meta.get("cfg", meta.get("config")))


def _is_hrnet(state: dict[str, Tensor]) -> bool:
    return "neck.reduction_conv.conv.weight" in state


def _count(state: dict[str, Tensor], template: str) -> int:
    """Returns how many keys there are with 0, 1, 2 and so on in `template`."""
    count = 0
    while template.format(count) in state:
        count += 1
    return count


def _fpn_names(state: dict[str, Tensor]) -> dict[str, str]:
    """Returns our names for an FPN's layers. mmdetection numbers them from 0, and Detectron2 by level, up to 5."""
    lateral_count = _count(state, "neck.lateral_convs.{}.conv.weight")
    names = {}
    for index, level in enumerate(range(6 - lateral_count, 8)):
        if level <= 5:
            names[rf"neck\.lateral_convs\.{index}"] = f"backbone.fpn_lateral{level}"
            names[rf"neck\.fpn_convs\.{index}"] = f"backbone.fpn_output{level}"
        else:
            names[rf"neck\.fpn_convs\.{index}"] = f"backbone.top_block.p{level}"
    return names


def _without_wrapper(key: str, *, is_deformable: bool) -> str:
    """Returns a key without the level of mmcv's `ConvModule`, since here a convolution holds its own norm."""
    if is_deformable:  # in TOOD's tower, where we have such a level too
        return key.replace(".conv.conv_offset.", ".offset.").replace(".gn.", ".conv.norm.")
    return key.replace(".conv.", ".").replace(".gn.", ".norm.")
