"""Compares a detector's training step on a device with the same step on the CPU, in fp32 with stock kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn

from cst_d2.config.files import load_config
from cst_d2.config.models import DEFAULT_MODEL, MODELS, preset_file
from cst_d2.doctor.checks import Verdict
from cst_d2.doctor.comparing import DrawingOnCpu, SameChoices, judge, relative_error, stock_kernels, without_tf32
from cst_d2.doctor.workload import RANDOM_START, Workload, damp_residuals
from cst_d2.inference.encoding import Encoder
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.targets import Targets
from cst_d2.solver.build import build_optimizer
from cst_d2.solver.precision import Precision
from cst_d2.structures.features import Features
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.resources import CONFIGS

PAPER = "paper"  # the paper's Faster R-CNN R50-FPN. The other names are those of `--model`, at the preset `small`.
_IMAGE_SIZE = 128, 192
_LOSS_SCALE = 128  # keeps fp16's gradients from underflowing. As a power of two, it changes no other type's rounding.
# A gradient gets more room than what is computed forwards, because rounding switches some ReLUs on or off.
_FP32_LIMITS = {"features": 1e-3, "losses": 1e-3, "backbone gradient": 0.02, "head gradient": 0.02}
_16_BIT_LIMITS = {"features": 0.05, "losses": 0.05, "backbone gradient": 0.3, "head gradient": 0.3}

type _Results = dict[str, list[Tensor]]  # under the names of the limits
type _StemRunner = Callable[[Detector, Sequence[Tensor]], Features]


@dataclass
class StepComparison:
    """One detector's step, from seeded random weights on two random images.

    Attributes:
        name: `PAPER`, or a name that `--model` takes.
    """

    name: str

    def __post_init__(self) -> None:
        self._choices = SameChoices()

    def check(self, precision: Precision) -> Verdict:
        """Compares the features, losses and gradients in `precision` with the reference, and then uses them.

        The optimiser's update and the detections that follow it must be finite. They are not compared, because an
        adaptive optimiser magnifies the rounding of small gradients.
        """
        weights, expected = self._reference
        detector = build_detector(self._cfg)
        detector.load_state_dict(weights)
        detector.to(precision.device)
        is_reduced = precision.dtype is not torch.float32
        run_stem: _StemRunner = precision.autocast()(Detector.stem)
        if self.name == DEFAULT_MODEL:  # it trains on views that the encoder has made, with kernels of its own
            run_stem = Encoder(precision.device, amp=is_reduced)
        actual = self._take_step(detector, precision, run_stem)
        errors = {name: relative_error(actual[name], expected[name]) for name in expected}
        ok, detail = judge(errors, _16_BIT_LIMITS if is_reduced else _FP32_LIMITS)
        if ok and not self._updates_and_detects(detector, precision):
            return False, f"{detail} After the optimiser's update, the weights or detections are not finite."
        return ok, detail

    @cached_property
    def _cfg(self) -> CfgNode:
        settings = dict(RANDOM_START)
        if self.name == PAPER:
            file = CONFIGS / f"{Workload.config}.yaml"
        else:
            file = CONFIGS / "custom" / f"{preset_file(self.name, 'small')}.yaml"
            settings |= MODELS[self.name].settings
            settings["MODEL.DENSE.DEFORMABLE_CONVS"] = 1  # TOOD has them only at its full size
        return load_config(file, as_pairs(settings))

    @cached_property
    def _reference(self) -> tuple[dict[str, Tensor], _Results]:
        """The weights, and the results of their step on the CPU, in fp32 with stock kernels."""
        with stock_kernels():
            detector = build_detector(self._cfg)
            _roughen(detector)
            precision = Precision(torch.device("cpu"), torch.float32)
            return detector.state_dict(), self._take_step(detector, precision, Detector.stem)

    def _take_step(self, detector: Detector, precision: Precision, run_stem: _StemRunner) -> _Results:
        """Runs the forward and the backward pass, with the same random numbers and choices at every call."""
        device = precision.device
        images, labels = _images_with_masks(device)  # which also seeds the generator
        trained = {name: weight for name, weight in detector.named_parameters() if weight.requires_grad}
        gradients = {name: torch.zeros_like(weight) for name, weight in trained.items()}
        for name, weight in trained.items():  # as in training, so that each lies in memory as its weight does
            weight.grad = gradients[name]
        with without_tf32():
            stem = run_stem(detector, images)
            with precision.autocast(), DrawingOnCpu(device), self._choices.step(detector, device):
                features = detector.features(stem)
                losses = detector.losses(features, Targets(labels))
            (_LOSS_SCALE * torch.stack(list(losses.values())).sum()).backward()

        results = {
            "features": [level.detach() for level in features.maps.values() if level.requires_grad],
            "losses": [loss.detach() for loss in losses.values()],
            "backbone gradient": [],
            "head gradient": [],
        }
        for name, gradient in gradients.items():
            part = "backbone gradient" if name.startswith("backbone.") else "head gradient"
            results[part].append(gradient.div_(_LOSS_SCALE))
        return results

    def _updates_and_detects(self, detector: Detector, precision: Precision) -> bool:
        """Applies the gradients with the detector's own optimiser, detects, and says whether all stays finite."""
        build_optimizer(self._cfg, nn.ModuleList([detector])).step()
        images, _ = _images_with_masks(precision.device)
        with torch.no_grad(), precision.autocast():
            (detections,) = detector.eval().detect(detector.features(detector.stem(images[:1])), min_score=0)
        tensors = [*detector.parameters(), detections.pred_boxes.tensor, detections.scores]
        return all(tensor.isfinite().all() for tensor in tensors)


def _images_with_masks(device: torch.device) -> tuple[list[Tensor], list[Instances]]:
    """Returns two random images on `device`, and their labels, whose objects fill their boxes.

    The masks' bitmaps are so coarse that their edges are gentle slopes, on which no target is a tie between 0 and 1.
    """
    batch = Workload(*_IMAGE_SIZE, batch=1).draw()
    for labels in batch.targets:
        labels.gt_masks = torch.ones(len(labels), 4, 4, dtype=torch.bool)
        labels.gt_frames = labels.gt_boxes.tensor[:, [0, 1, 2, 1, 0, 3]].view(-1, 3, 2)
    batch = batch.to(device)
    assert isinstance(batch.labeled, list)
    return batch.labeled, batch.targets


@torch.no_grad()
def _roughen(detector: Detector) -> None:
    """Moves the weights away from their first values, of which many are 0 or 1 and would hide a wrong kernel.

    A ViT's blocks start switched off, for example, and they attend to all tokens alike. A deformable layer's offsets
    start on a kink of its interpolation.
    """
    damp_residuals(detector)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in detector.state_dict().items():
        if name.endswith(".gamma"):  # a ViT's layer scale
            tensor.fill_(0.5)
        elif name.endswith(".qkv.weight"):
            tensor *= 4
        elif tensor.dim() == 1:
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
        elif tensor.dim() > 1 and not tensor.any():
            tensor += 0.01 * torch.randn(tensor.shape, generator=generator).half()  # as a frozen ViT rounds its own
