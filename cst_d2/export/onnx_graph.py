"""A network, from the original pixels to the final boxes, as one ONNX graph."""

from collections.abc import Sequence

import onnx
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.ensemble.pairing import fuse_in_pairs
from cst_d2.export import onnx_fusion
from cst_d2.export.onnx_batch import loop_over_images
from cst_d2.export.onnx_heads import Maps, detect
from cst_d2.export.onnx_int8 import to_int8
from cst_d2.export.onnx_resize import resize, scaled_size_of
from cst_d2.export.onnx_tracing import clip, larger_than, select, shape_of, trace
from cst_d2.export.runner import INPUT_SIZE
from cst_d2.inference.limits import Caps, Crowding
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.sharing import SharedStem

_POSITION = "position"


def to_onnx(detectors: Sequence[Detector], cfg: CfgNode, *, batch: bool = False, int8: bool = False) -> onnx.ModelProto:
    """Returns the graph whose inputs and outputs docs/export.md describes.

    Args:
        detectors: One, or several to fuse, from `build_detector(cfg, fast=False)`.
        cfg: The run's config.
        batch: Whether the graph takes several images of one size at once.
        int8: Whether its weights have eight bits.
    """
    output_names = ["boxes", "scores", "classes"]
    if detectors[0].has_masks:
        output_names.append("masks")
    image = torch.zeros(48, 64, 3, dtype=torch.uint8)
    no_size = torch.zeros(2, dtype=torch.int64)
    if batch:
        output_names.append("image_indices")
        inputs = {"images": torch.stack([image, image]), INPUT_SIZE: no_size, _POSITION: torch.tensor(0)}
        free_axes = {"images": ["batch", "height", "width"]}
    else:
        inputs = {"image": image, INPUT_SIZE: no_size}
        free_axes = {"image": ["height", "width"]}
    free_axes |= {name: ["detections"] for name in output_names}

    model = trace(_Network(detectors, cfg), inputs, output_names, free_axes)
    if int8:  # before the loops are made, which the quantiser would put out of order
        model = to_int8(model)
    _make_constant(model.graph, INPUT_SIZE, no_size)
    if len(detectors) > 1 and not cfg.MODEL.FUSE_IN_PAIRS:
        onnx_fusion.insert_loop(model, cfg.TEST.FUSION_IOU)
    if batch:
        loop_over_images(model.graph, "images", _POSITION)
    return model


def _make_constant(graph: onnx.GraphProto, name: str, value: Tensor) -> None:
    """Stores a value in place of an input, if the graph uses that."""
    for graph_input in graph.input:
        if graph_input.name == name:
            graph.input.remove(graph_input)
            graph.initializer.append(onnx.numpy_helper.from_array(value.numpy(), name))
            return


def _extent(images: Tensor) -> Tensor:
    """Returns the width, height, width and height of (B, H, W, 3) images, which a box's corners are measured by."""
    return shape_of(images)[[2, 1, 2, 1]].float()


class _Network(nn.Module):
    """What `Predictor` does with an image or a tile, in steps that can be traced."""

    def __init__(self, detectors: Sequence[Detector], cfg: CfgNode) -> None:
        super().__init__()
        self.registered = nn.ModuleList(detectors)  # so that their weights are the graph's
        self.detectors = list(detectors)
        self.cfg = cfg
        self.shares_frozen_part = SharedStem(detectors).is_shared() and bool(detectors[0].frozen_modules())

    def forward(self, images: Tensor, input_size: Tensor, position: Tensor | None = None) -> tuple[Tensor, ...]:
        """Detects in one image.

        Args:
            images: (H, W, 3) 8-bit RGB; or (B, H, W, 3), with a `position`.
            input_size: The height and width at which the detectors see it, or zeros for the test size.
            position: Which image of a batch to detect in.

        Returns:
            Boxes in the image's own pixels, scores, classes and any masks; for a batch also each box's `position`.
        """
        images = images.float()[None] if position is None else images.float()
        scaled = self._scale(images, input_size)
        caps, crowding = Caps.from_config(self.cfg), Crowding.from_config(self.cfg)
        members = []
        for detector, maps in zip(self.detectors, self._pyramids(scaled), strict=True):
            if position is not None:
                maps = {name: level[position][None] for name, level in maps.items()}
            boxes, *other_fields = detect(detector, maps, _extent(scaled), caps, crowding)
            boxes = clip(boxes * (_extent(images) / _extent(scaled)), _extent(images))
            members.append(select(larger_than(boxes, 0), boxes, *other_fields))
        if len(members) == 1:
            outputs = members[0]
        elif self.cfg.MODEL.FUSE_IN_PAIRS:
            fused = fuse_in_pairs(members[0], members[1], self.cfg.TEST.FUSION_IOU)
            outputs = onnx_fusion.capped(fused, caps.detections, crowding)
        else:
            outputs = onnx_fusion.fuse(members, caps.detections, crowding)
        if position is not None:
            one_for_each_box = (outputs[2] >= 0).long()
            outputs.append(one_for_each_box * position)
        return tuple(outputs)

    def _scale(self, images: Tensor, input_size: Tensor) -> Tensor:
        short_side, max_side = self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST
        if short_side == 0:
            return images
        test_size = scaled_size_of(images, short_side, max_side)
        return resize(images, torch.where(input_size > 0, input_size, test_size))

    def _pyramids(self, images: Tensor) -> list[Maps]:
        """Returns each detector's maps of (B, H, W, 3) RGB images. A frozen part that they share runs once."""
        first = self.detectors[0]
        pixels = images.permute(0, 3, 1, 2)
        if self.cfg.INPUT.FORMAT == "BGR":
            pixels = pixels[:, [2, 1, 0]]
        pixels = (pixels - first.pixel_mean) / first.pixel_std
        multiple = max(first.backbone.size_divisibility, 1)
        rows_below, columns_right = ((multiple - side % multiple) % multiple for side in images.shape[1:3])
        pixels = F.pad(pixels, (0, columns_right, 0, rows_below))
        if not self.shares_frozen_part:
            return [detector.backbone(pixels) for detector in self.detectors]
        frozen_maps = first.backbone.forward_frozen(pixels)
        return [detector.backbone.forward_trained(frozen_maps) for detector in self.detectors]
