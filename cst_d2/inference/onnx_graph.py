"""A stock Faster R-CNN, from the original pixels to the final boxes, as one ONNX graph.

Tracing freezes every Python branch and number. So here sizes stay tensors, and nothing branches on the image.
"""

import io
import warnings

import onnx
import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

OPSET = 16  # the first whose RoiAlign has Detectron2's half-pixel alignment
_ONE = 1 << 22  # Pillow's fixed-point unit


def to_onnx(model: GeneralizedRCNN, short: int, longest: int) -> onnx.ModelProto:
    """`short` and `longest` are those of `scaled_size`."""
    outputs = {"boxes": ["detections", 4], "scores": ["detections"], "classes": ["detections"]}
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of every assertion in Detectron2
        torch.onnx.export(
            _Graph(model, short, longest).eval(),
            (torch.zeros(48, 64, 3, dtype=torch.uint8),),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=list(outputs),
            dynamic_axes={"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs},
            opset_version=OPSET,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4  # the exporter cannot infer it
    return graph


def _size(tensor: Tensor) -> Tensor:
    return torch._shape_as_tensor(tensor)


def _range(count: Tensor) -> Tensor:
    return torch.arange(count)  # type: ignore[call-overload]


def _resize_rows(image: Tensor, rows: Tensor) -> Tensor:
    """Pillow's bilinear filter along the first axis, in its own integer arithmetic, and so to the bit."""
    old = _size(image)[:1]  # not a scalar: the exporter would divide scalars in single precision
    scale = old.double() / rows.double()
    support = scale.clamp(min=1)
    centres = (_range(rows).double() + 0.5) * scale
    first = (centres - support + 0.5).clamp(min=0).long()
    taps = first + _range((2 * support).long()[0] + 1)[:, None]  # (T, rows): the old rows that each new one reads
    weights = (1 - ((taps.double() - centres + 0.5) / support).abs()).clamp(min=0) * (taps < old).double()
    weights = (weights / weights.sum(dim=0) * _ONE + 0.5).int()
    sums = (image[torch.minimum(taps, old - 1)].int() * weights[:, :, None, None]).sum(dim=0, dtype=torch.int32)
    return (sums + _ONE // 2).div(_ONE, rounding_mode="trunc").to(torch.uint8)


def _resize(image: Tensor, short: int, longest: int) -> Tensor:
    """What `cst_d2.data.images` makes of an (H, W, 3) 8-bit image."""
    if short == 0:
        return image
    size = _size(image)[:2].double()
    wanted, most, least = torch.tensor([short]).double(), torch.tensor([longest]).double(), size.min()[None]
    sides = torch.where(size == least, wanted, wanted / least * size)
    height, width = (sides * (most / sides.max()[None]).clamp(max=1) + 0.5).clamp(min=1).long().unbind()
    return _resize_rows(_resize_rows(image.transpose(0, 1), width).transpose(0, 1), height)


def _extent(image: Tensor) -> Tensor:
    """Width, height, width, height: what a box's coordinates are measured against."""
    return _size(image)[[1, 0, 1, 0]].float()


def _clip(boxes: Tensor, extent: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), extent)


def _larger_than(boxes: Tensor, side: float) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0] > side) & (boxes[:, 3] - boxes[:, 1] > side)


def _select(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    rows = mask.nonzero()[:, 0]
    return [tensor[rows] for tensor in tensors]


def _grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, extent: Tensor, iou: float) -> Tensor:
    """Indices, best first. The groups are moved apart, so that none suppresses another."""
    return nms(boxes + groups.float()[:, None] * (extent.max() + 1), scores, iou)


class _Graph(nn.Module):
    def __init__(self, model: GeneralizedRCNN, short: int, longest: int) -> None:
        super().__init__()
        self.model, self.short, self.longest = model, short, longest

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """(H, W, 3) 8-bit RGB to boxes (N, 4) in its pixels, scores (N,) and classes (N,), best first."""
        scaled = _resize(image, self.short, self.longest)
        maps, extent = self._features(scaled), _extent(scaled)
        boxes, scores, classes = self._detect(*self._pool(maps, self._propose(maps, extent)), extent)
        boxes = _clip(boxes * (_extent(image) / extent), _extent(image))
        return tuple(_select(_larger_than(boxes, 0), boxes, scores, classes))

    def _features(self, image: Tensor) -> dict[str, Tensor]:
        model = self.model
        pixels = image.permute(2, 0, 1).float()
        if model.input_format == "BGR":
            pixels = pixels[[2, 1, 0]]
        multiple = max(model.backbone.size_divisibility, 1)
        below, right = ((multiple - side % multiple) % multiple for side in image.shape[:2])
        return model.backbone(F.pad((pixels - model.pixel_mean) / model.pixel_std, (0, right, 0, below))[None])

    def _propose(self, maps: dict[str, Tensor], extent: Tensor) -> Tensor:
        rpn = self.model.proposal_generator
        inputs = [maps[name] for name in rpn.in_features]
        picked = []
        predictions = zip(rpn.anchor_generator(inputs), *rpn.rpn_head(inputs), strict=True)
        for level, (anchors, logits, deltas) in enumerate(predictions):
            logits, deltas = logits.permute(0, 2, 3, 1).reshape(-1), deltas.permute(0, 2, 3, 1).reshape(-1, 4)
            best, rows = logits.topk(torch.minimum(_size(logits)[0], torch.tensor(rpn.pre_nms_topk[False])))
            decoded = rpn.box2box_transform.apply_deltas(deltas[rows], anchors.tensor[rows])
            picked.append((_clip(decoded, extent), best, torch.full_like(rows, level)))
        boxes, scores, levels = (torch.cat(part) for part in zip(*picked, strict=True))
        boxes, scores, levels = _select(_larger_than(boxes, rpn.min_box_size), boxes, scores, levels)
        return boxes[_grouped_nms(boxes, scores, levels, extent, rpn.nms_thresh)[: rpn.post_nms_topk[False]]]

    def _pool(self, maps: dict[str, Tensor], proposals: Tensor) -> tuple[Tensor, Tensor]:
        """The proposals, sorted by level, and their features: (R, 4) and (R, C, P, P)."""
        heads = self.model.roi_heads
        pooler = heads.box_pooler
        levels = assign_boxes_to_levels(
            [Boxes(proposals)], pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
        )
        boxes = [_select(levels == level, proposals)[0] for level in range(len(pooler.level_poolers))]
        pooled = [
            pool(maps[name], torch.cat([torch.zeros_like(own[:, :1]), own], dim=1))
            for pool, name, own in zip(pooler.level_poolers, heads.box_in_features, boxes, strict=True)
        ]
        return torch.cat(boxes), torch.cat(pooled)

    def _detect(self, proposals: Tensor, pooled: Tensor, extent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.model.roi_heads
        predictor = heads.box_predictor
        logits, deltas = predictor(heads.box_head(pooled))
        scores = logits.softmax(dim=1)[:, :-1]
        found = (scores > predictor.test_score_thresh).nonzero()
        rows, classes = found[:, 0], found[:, 1]
        scores = scores.reshape(-1)[rows * heads.num_classes + classes]
        own = rows if predictor.bbox_pred.out_features == 4 else rows * heads.num_classes + classes
        boxes = _clip(predictor.box2box_transform.apply_deltas(deltas.reshape(-1, 4)[own], proposals[rows]), extent)
        kept = _grouped_nms(boxes, scores, classes, extent, predictor.test_nms_thresh)
        if predictor.test_topk_per_image >= 0:
            kept = kept[: predictor.test_topk_per_image]
        return boxes[kept], scores[kept], classes[kept]
