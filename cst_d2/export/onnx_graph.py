"""A detector, from the original pixels to the final boxes, as one ONNX graph."""

import io
import warnings

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.export.onnx_heads import clip, count_up, detect, larger_than, select, shape_of
from cst_d2.modeling.detector import Detector

OPSET = 16  # the first whose RoiAlign has Detectron2's half-pixel alignment
_ONE = 1 << 22  # Pillow's fixed-point unit


def to_onnx(model: Detector, image_format: str, short: int, longest: int) -> onnx.ModelProto:
    """`short` and `longest` are those of `scaled_size`."""
    outputs = ["boxes", "scores", "classes"] + ["masks"] * model.has_masks
    buffer = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of every assertion in Detectron2
        torch.onnx.export(
            _Graph(model, image_format, short, longest).eval(),
            (torch.zeros(48, 64, 3, dtype=torch.uint8),),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=outputs,
            dynamic_axes={"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs},
            opset_version=OPSET,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4  # the exporter cannot infer it
    return graph


def _resize_rows(image: Tensor, rows: Tensor) -> Tensor:
    """Pillow's bilinear filter along the first axis, in its own integer arithmetic, and so to the bit."""
    old = shape_of(image)[:1]  # not a scalar: the exporter would divide scalars in single precision
    scale = old.double() / rows.double()
    support = scale.clamp(min=1)
    centres = (count_up(rows).double() + 0.5) * scale
    first = (centres - support + 0.5).clamp(min=0).long()
    taps = first + count_up((2 * support).long()[0] + 1)[:, None]  # (T, rows): the old rows that each new one reads
    weights = (1 - ((taps.double() - centres + 0.5) / support).abs()).clamp(min=0) * (taps < old).double()
    weights = (weights / weights.sum(dim=0) * _ONE + 0.5).int()
    sums = (image[torch.minimum(taps, old - 1)].int() * weights[:, :, None, None]).sum(dim=0, dtype=torch.int32)
    return (sums + _ONE // 2).div(_ONE, rounding_mode="trunc").to(torch.uint8)


def _resize(image: Tensor, short: int, longest: int) -> Tensor:
    """What `cst_d2.data.images` makes of an (H, W, 3) 8-bit image."""
    if short == 0:
        return image
    size = shape_of(image)[:2].double()
    wanted, most, least = torch.tensor([short]).double(), torch.tensor([longest]).double(), size.min()[None]
    sides = torch.where(size == least, wanted, wanted / least * size)
    height, width = (sides * (most / sides.max()[None]).clamp(max=1) + 0.5).clamp(min=1).long().unbind()
    return _resize_rows(_resize_rows(image.transpose(0, 1), width).transpose(0, 1), height)


def _extent(image: Tensor) -> Tensor:
    """Width, height, width, height: what a box's coordinates are measured against."""
    return shape_of(image)[[1, 0, 1, 0]].float()


class _Graph(nn.Module):
    def __init__(self, model: Detector, image_format: str, short: int, longest: int) -> None:
        super().__init__()
        self.model, self.image_format, self.short, self.longest = model, image_format, short, longest

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """(H, W, 3) 8-bit RGB to what `detect` gives, with the boxes in the image's own pixels."""
        scaled = _resize(image, self.short, self.longest)
        maps, extent = self._features(scaled), _extent(scaled)
        boxes, *rest = detect(self.model, maps, extent)
        boxes = clip(boxes * (_extent(image) / extent), _extent(image))
        return tuple(select(larger_than(boxes, 0), boxes, *rest))

    def _features(self, image: Tensor) -> dict[str, Tensor]:
        model = self.model
        pixels = image.permute(2, 0, 1).float()
        if self.image_format == "BGR":
            pixels = pixels[[2, 1, 0]]
        multiple = max(model.backbone.size_divisibility, 1)
        below, right = ((multiple - side % multiple) % multiple for side in image.shape[:2])
        return model.backbone(F.pad((pixels - model.pixel_mean) / model.pixel_std, (0, right, 0, below))[None])
