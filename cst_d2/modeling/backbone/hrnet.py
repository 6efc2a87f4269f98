"""timm's HRNet as a Detectron2 backbone, its four branches named as a ResNet's stages are."""

import timm
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import Backbone
from timm.models.hrnet import HighResolutionNetFeatures
from torch import Tensor

from cst_d2.utils.errors import UserError

_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class _HRNet(HighResolutionNetFeatures, Backbone):
    def forward(self, x: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        return dict(zip(_STRIDES, super().forward(x), strict=True))


def build_hrnet(name: str) -> Backbone:
    if name not in (known := timm.list_models("hrnet*")):
        raise UserError(f"MODEL.BACKBONE.BODY must be resnet or one of {', '.join(known)}, not {name}.")
    # The default location would add the bottlenecks of the classification head; index 0 is the stem.
    net: Backbone = timm.create_model(name, features_only=True, feature_location="", out_indices=(1, 2, 3, 4))
    net.__class__ = _HRNet  # timm's weights under timm's names
    net._out_features, net._out_feature_strides = list(_STRIDES), _STRIDES
    net._out_feature_channels = dict(zip(_STRIDES, net.feature_info.channels(), strict=True))
    return FrozenBatchNorm2d.convert_frozen_batchnorm(net)
