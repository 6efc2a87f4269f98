"""How long a run will take, from a short measurement of its network on this machine."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from cst_d2.config.schedule import burn_in_steps, has_control, uses_unlabeled
from cst_d2.media.images import read_image, scaled_size
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Targets
from cst_d2.modeling.precision import reduced_dtype
from cst_d2.semisup.cached.view_cache import unlabeled_by, views_by
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.utils.errors import UserError

_MEASURING = 0.25  # seconds for each figure, after one call that warms up
_UNMEASURED = 1.25  # the optimiser, the EMA, augmentation and the log, as a factor on a step's time
_AROUND = 12.0  # seconds for building the networks, the checkpoints and the report
_SAM_COST = 2.2  # of SAM 2 on an image, in encodings of as many pixels by the default model's frozen part
_FITTED = 30  # labelled images on which SAM 2 is tried
_AUDITED = 100  # validation images on which a semi-supervised run also checks its pseudo-labels


@dataclass(frozen=True)
class Speed:
    """Seconds for one image."""

    read: float
    encode: float  # the frozen part, in training
    learn: float  # one student's forward and backward
    label: float  # one teacher
    encode_test: float  # the frozen part, at the test size and in fp32
    detect: float  # one teacher there
    test_megabytes: float  # of the frozen part's output there
    encode_whole: float  # the frozen part at the test size, but in training's precision

    def kept_images(self, cfg: CfgNode) -> int:
        """How many validation images are encoded only once."""
        return int(cfg.TEST.CACHE_MEGABYTES / self.test_megabytes)

    def scoring_seconds(self, cfg: CfgNode, images: int) -> float:
        """For all evaluations of a run on so many validation images."""
        period, total = cfg.TEST.EVAL_PERIOD or math.inf, cfg.SOLVER.MAX_ITER
        count = max(1, math.ceil(total / period))
        audits = (count - burn_in_steps(cfg) // period) * (burn_in_steps(cfg) < total)
        seen = count * images + audits * min(images, _AUDITED)
        encoded = seen - (seen - images) * min(1, self.kept_images(cfg) / max(images, 1))
        return encoded * self.encode_test + seen * (
            self.read + (1 + has_control(cfg)) * cfg.SEMISUPNET.PAIRS * self.detect
        )

    def _voting_seconds(self, cfg: CfgNode, images: int) -> float:
        """For the pseudo-labels of so many cached views. SAM 2 is counted although it may turn out to be of no use."""
        semi = cfg.SEMISUPNET
        votes = sum(zoom**2.5 for zoom in semi.VOTE_ZOOMS) * (self.encode_whole + semi.PAIRS * self.detect)
        sam = _SAM_COST * self.encode * (semi.CORNERS.SIZE / cfg.INPUT.CACHE.VIEW_SIZE) ** 2 * bool(semi.CORNERS.MODEL)
        return images * votes + (images + _FITTED * (images > 0)) * sam

    def seconds(self, cfg: CfgNode, validation_images: int, processes: int) -> float:
        solver = cfg.SOLVER
        steps, cycle_steps = solver.MAX_ITER, solver.MAX_ITER - burn_in_steps(cfg)
        labeled, unlabeled = steps * solver.IMG_PER_BATCH_LABEL, cycle_steps * solver.IMG_PER_BATCH_UNLABEL
        if cfg.INPUT.CACHE.MEGABYTES:
            new = unlabeled_by(cfg, steps) * (cycle_steps > 0)
            read = views_by(cfg, steps) + new
            encoded = views_by(cfg, steps) + new * cfg.INPUT.CACHE.UNLABELED_VIEWS
            labeling = self._voting_seconds(cfg, new)
        else:
            read, labeled = labeled + unlabeled, labeled * (1 + cfg.INPUT.WEAK_LABELED_VIEW)
            encoded, labeling = labeled + 2 * unlabeled, _UNMEASURED * cfg.SEMISUPNET.PAIRS * unlabeled * self.label
        learned = labeled * (1 + has_control(cfg) * cycle_steps / steps) + unlabeled
        training = (
            _UNMEASURED * cfg.SEMISUPNET.PAIRS * learned * self.learn
            + labeling
            + encoded * self.encode
            + read * self.read / (1 + cfg.DATALOADER.NUM_WORKERS)
        )
        return _AROUND + (training + self.scoring_seconds(cfg, validation_images)) / processes


def _time(work: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    if device.type == "cuda":  # its first call also loads the kernels, which can take seconds
        once()
    times = [once()]
    while times[0] < 10 * _MEASURING and sum(times[1:]) < _MEASURING:
        times.append(once())
    return sum(times[1:]) / len(times[1:]) if times[1:] else times[0]


def measure_speed(cfg: CfgNode, sample: Sample) -> Speed:
    """With random weights, on blank images that have the shape and the boxes of `sample`."""
    device = torch.device(cfg.MODEL.DEVICE)
    cfg = cfg.clone()
    cfg.MODEL.MASK_ON = False
    detector, dtype = build_detector(cfg).to(device), reduced_dtype(device) if cfg.SOLVER.AMP.ENABLED else None
    test_size = scaled_size(sample.height, sample.width, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    cached = cfg.INPUT.CACHE.MEGABYTES > 0
    size = (cfg.INPUT.CACHE.VIEW_SIZE,) * 2 if cached else test_size
    count = min(cfg.SOLVER.IMG_PER_BATCH_LABEL, cfg.SOLVER.IMG_PER_PASS)
    image, test_image = (detector.pixel_mean.expand(3, *each) for each in (size, test_size))
    boxes, classes = (torch.from_numpy(each).to(device) for each in as_arrays(sample.objects))
    boxes = boxes * boxes.new_tensor([size[1] / sample.width, size[0] / sample.height] * 2)
    targets = [Instances(size, gt_boxes=Boxes(boxes), gt_classes=classes)] * count

    def learn() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = sum(detector.losses(detector.features(stem), Targets(targets)).values())
        torch.autograd.backward(loss)  # type: ignore[arg-type]

    with torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False), torch.no_grad():
        encode = _time(lambda: detector.stem([image]), device)
        encode_whole = _time(lambda: detector.stem([test_image]), device) if cached and uses_unlabeled(cfg) else 0.0
        stem = detector.stem([image])
        stem.maps = {
            name: each.to(dtype or each.dtype).expand(count, *each.shape[1:]) for name, each in stem.maps.items()
        }
        stem.maps = {name: each.movedim(1, -1).contiguous().movedim(-1, 1) for name, each in stem.maps.items()}
        stem.image_sizes *= count
        label = _time(lambda: detector.eval().detect(detector.features(stem)), device) / count
    with torch.no_grad():
        encode_test, test = _time(lambda: detector.stem([test_image]), device), detector.stem([test_image])
        detect = _time(lambda: detector.detect(detector.features(test)), device)
    detector.train()
    megabytes = sum(each.nbytes for each in test.maps.values()) / 1e6
    start = time.perf_counter()
    with suppress(UserError):  # training names such a file, and goes on without it
        read_image(sample.file)
    read = time.perf_counter() - start
    return Speed(read, encode, _time(learn, device) / count, label, encode_test, detect, megabytes, encode_whole)
