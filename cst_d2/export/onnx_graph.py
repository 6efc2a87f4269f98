"""A detector, from the original pixels to the final boxes, as one ONNX graph."""

import io
import math
import warnings
from fractions import Fraction
from functools import cache

import onnx
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.data.images import scaled_size
from cst_d2.export.onnx_heads import clip, count_up, detect, larger_than, select, shape_of
from cst_d2.inference.limits import Caps, Crowding
from cst_d2.modeling.detector import Detector
from cst_d2.utils.errors import UserError

OPSET = 16  # the first whose RoiAlign has Detectron2's half-pixel alignment
_ONE = 1 << 22  # Pillow's fixed-point unit
_SIDES = 1 << 14  # images with shorter sides are scaled exactly as by `predict`; others to within a pixel


def to_onnx(model: Detector, cfg: CfgNode) -> onnx.ModelProto:
    """The graph has no float64, and uint8 only as its input, because TensorRT has no operators for those types."""
    outputs = ["boxes", "scores", "classes"] + ["masks"] * model.has_masks
    buffer, module = io.BytesIO(), _Graph(model, cfg).eval()
    # The exporter turns its log on before it traces, and on a failure would print the whole graph there.
    module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of every assertion in Detectron2
        try:
            torch.onnx.export(
                module,
                (torch.zeros(48, 64, 3, dtype=torch.uint8),),
                buffer,  # type: ignore[arg-type]
                input_names=["image"],
                output_names=outputs,
                dynamic_axes={"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs},
                opset_version=OPSET,
                dynamo=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error).partition("[Caused by")[0].strip()  # what follows is a part of the graph
            raise UserError(f"This run's model uses an operator that ONNX lacks: {cause}") from error
    graph = onnx.load_from_string(buffer.getvalue())
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4  # the exporter cannot infer it
    return graph


def _over(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return dividend.div(divisor, rounding_mode="trunc")


def _resize_rows(image: Tensor, rows: Tensor) -> Tensor:
    """Pillow's bilinear filter along the first axis of an int32 image. Its fractions are kept as whole numbers."""
    old = shape_of(image)[0]
    # In units of 1 / (2 · rows) of an old row:
    support, centres = 2 * torch.maximum(old, rows), (2 * count_up(rows) + 1) * old
    first = _over((centres - support + rows).clamp(min=0), 2 * rows)
    taps = first + count_up(_over(support, rows) + 1)[:, None]  # (T, rows): the old rows that each new one reads
    weights = (support - ((2 * taps + 1) * rows - centres).abs()).clamp(min=0) * (taps < old).long()
    weights = _over(2 * _ONE * weights + weights.sum(dim=0), 2 * weights.sum(dim=0)).int()
    sums = (image[torch.minimum(taps, old - 1)] * weights[:, :, None, None]).sum(dim=0, dtype=torch.int32)
    return _over(sums + _ONE // 2, _ONE)


@cache
def _halves_rounded_down(short: int, longest: int) -> list[int]:
    """Sizes, as `long · _SIDES + short`, for which a scaled side ends in a half and `scaled_size` rounds it down.

    It does so by the last bit of a float64, which a graph without that type can only look up.
    """
    sizes = {
        (max(side, other), min(side, other))
        for target in {short, longest}
        for odd in range(1, 2 * longest, 2)
        for side in range(0, _SIDES, 2 * target // math.gcd(odd, 2 * target))
        if 0 < (other := odd * side // (2 * target)) < _SIDES
    }
    keys = [0]
    for most, least in sorted(sizes):
        factor = min(Fraction(short, least), Fraction(longest, most))
        if sum(scaled_size(most, least, short, longest)) < sum((2 * factor * side + 1) // 2 for side in (most, least)):
            keys.append(most * _SIDES + least)
    return keys


def _resize(image: Tensor, short: int, longest: int) -> Tensor:
    """What `prepare_image` makes of (H, W, 3) 8-bit pixels, as int32."""
    if short == 0:
        return image
    size = shape_of(image)[:2]
    most, least = size.max(), size.min()
    too_long = short * most > longest * least
    old, new = torch.where(too_long, most, least), short + (longest - short) * too_long.long()
    down = (torch.tensor(_halves_rounded_down(short, longest)) == most * _SIDES + least).sum()
    height, width = _over(2 * size * new + old - down, 2 * old).clamp(min=1).unbind()
    return _resize_rows(_resize_rows(image.transpose(0, 1), width).transpose(0, 1), height)


def _extent(image: Tensor) -> Tensor:
    """Width, height, width, height: what a box's coordinates are measured against."""
    return shape_of(image)[[1, 0, 1, 0]].float()


class _Graph(nn.Module):
    def __init__(self, model: Detector, cfg: CfgNode) -> None:
        super().__init__()
        self.model, self.cfg = model, cfg

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """(H, W, 3) 8-bit RGB to what `detect` gives, with the boxes in the image's own pixels."""
        image = image.int()
        scaled = _resize(image, self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST)
        maps, extent = self._features(scaled), _extent(scaled)
        boxes, *rest = detect(self.model, maps, extent, Caps.of(self.cfg), Crowding.of(self.cfg))
        boxes = clip(boxes * (_extent(image) / extent), _extent(image))
        return tuple(select(larger_than(boxes, 0), boxes, *rest))

    def _features(self, image: Tensor) -> dict[str, Tensor]:
        model = self.model
        pixels = image.permute(2, 0, 1).float()
        if self.cfg.INPUT.FORMAT == "BGR":
            pixels = pixels[[2, 1, 0]]
        multiple = max(model.backbone.size_divisibility, 1)
        below, right = ((multiple - side % multiple) % multiple for side in image.shape[:2])
        return model.backbone(F.pad((pixels - model.pixel_mean) / model.pixel_std, (0, right, 0, below))[None])
