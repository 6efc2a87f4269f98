"""Compares this project's NMS, ROIAlign and transformer kernels on a device with the stock ones on the CPU.

The steps in `steps.py` leave these open: they set aside what NMS keeps, their small boxes reach few levels, and their
encoder never computes in eight bits.
"""

import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from torch import Tensor, nn
from torchvision.ops import nms

from cst_d2.doctor.checks import Verdict
from cst_d2.doctor.comparing import judge, relative_error
from cst_d2.inference.encoding import Encoder
from cst_d2.modeling.kernels.nms import suppress
from cst_d2.modeling.kernels.roi_align import pool

_NMS_IOU = 0.50001  # no two small boxes with whole corners have an IoU so near to this that rounding could decide
_STRIDES = (4, 8, 16, 32)
_ENCODER_LIMITS = {"output": 0.05}
_ROI_ALIGN_LIMITS = {"output": 1e-3, "gradient": 1e-3}


def check_nms(device: torch.device) -> Verdict:
    """Checks that NMS keeps exactly the boxes that torchvision's keeps on the CPU, in two crowded images."""
    generator = torch.Generator().manual_seed(0)
    count = 2000
    corners = torch.randint(200, (2, count, 2), generator=generator)
    sides = torch.randint(16, 64, (2, count, 2), generator=generator)
    boxes = torch.cat([corners, corners + sides], dim=2).float()
    scores = torch.linspace(1, 0, count).repeat(2, 1)

    survivors = suppress(boxes[:, None].to(device), scores[:, None].to(device), _NMS_IOU, most=count)
    wrong_count = 0
    for image, kept_count in enumerate(survivors.counts):
        actual = survivors.positions[image, :kept_count].tolist()
        expected = nms(boxes[image], scores[image], _NMS_IOU).tolist()
        wrong_count += len(set(actual) ^ set(expected))
    return wrong_count == 0, f"{wrong_count} of {2 * count:,} boxes are wrongly kept or dropped (limit 0)."


def check_roi_align(device: torch.device) -> Verdict:
    """Checks ROIAlign and its gradient against Detectron2's on the CPU, for boxes on every level of a pyramid."""
    generator = torch.Generator().manual_seed(0)
    side, count, channels = 640, 64, 8
    maps = [torch.randn(2, channels, side // stride, side // stride, generator=generator) for stride in _STRIDES]
    corners = 0.3 * side * torch.rand(2, count, 2, generator=generator)
    sizes = torch.linspace(10, 0.9 * side, count)[:, None] * (0.8 + 0.2 * torch.rand(2, count, 2, generator=generator))
    boxes = torch.cat([corners, corners + sizes], dim=2)
    pooler = ROIPooler(7, [1 / stride for stride in _STRIDES], sampling_ratio=0, pooler_type="ROIAlignV2")

    def gradients(pooled: Tensor, levels: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(pooled.square().sum(), levels)

    device_maps = [level.to(device, copy=True).requires_grad_() for level in maps]
    actual = pool(pooler, device_maps, list(boxes.to(device)))
    expected = pooler([level.requires_grad_() for level in maps], [Boxes(image_boxes) for image_boxes in boxes])
    errors = {
        "output": relative_error([actual], [expected]),
        "gradient": relative_error(gradients(actual, device_maps), gradients(expected, maps)),
    }
    return judge(errors, _ROI_ALIGN_LIMITS)


@torch.no_grad()
def check_encoder(device: torch.device) -> Verdict:
    """Checks the linear layers of three transformer blocks, in the 8 or 16 bits that predicting uses on `device`."""
    torch.manual_seed(0)
    width = 384
    layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(12)))
    tokens = torch.randn(200, width)
    expected = [layer(tokens) for layer in layers]
    layers.to(device)
    with Encoder(device, amp=True, eight_bits=True).kernels:
        actual = [layer(tokens.to(device)) for layer in layers]
    return judge({"output": relative_error(actual, expected)}, _ENCODER_LIMITS)
