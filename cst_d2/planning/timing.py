"""Estimates how long a run takes: it counts the images that pass through each part, and times that part here."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from cst_d2.config.caches import cache_sizes
from cst_d2.config.recipe import uses_cached_views
from cst_d2.config.schedule import burn_in_steps, has_control
from cst_d2.inference.encoding import Encoder
from cst_d2.media.images import read_image, scaled_size
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import Detector
from cst_d2.modeling.targets import Targets
from cst_d2.planning.selection import Selection
from cst_d2.semisup.cached.view_cache import unlabeled_by, views_by
from cst_d2.solver.precision import Precision
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.features import Features
from cst_d2.tiling.cutting import as_trained
from cst_d2.tiling.geometry import windows
from cst_d2.tiling.sizes import labeled_sides
from cst_d2.utils.errors import UserError

_MEASURING_SECONDS = 0.25  # for each part, after a call that warms up
_STEP_OVERHEAD = 1.25  # a factor on the networks' time, for the optimiser, the EMA, augmentation and the log
_FIXED_SECONDS = 12.0  # for building the networks, the checkpoints and the report
_AUDITED_IMAGES = 100  # validation images on which a self-training run also checks its pseudo-labels


@dataclass(frozen=True, kw_only=True)
class Speed:
    """How many seconds each part of a run takes for one usual image, or for one tile of a large image.

    Attributes:
        read: To decode its file.
        encode_view: To run the frozen part on a training view of it.
        learn: For one student's forward and backward pass on that.
        label: For one teacher to detect on it, in training's precision.
        encode_whole: To run the frozen part on the whole of it, at the test size.
        detect: For one teacher to detect on that, as in validation.
        tiles: The mean number of tiles in a validation image.
        cached_tiles: How many of the validation tiles are encoded only once.
    """

    read: float
    encode_view: float
    learn: float
    label: float
    encode_whole: float
    detect: float
    tiles: float = 1.0
    cached_tiles: float = 0.0

    def run_seconds(self, cfg: CfgNode, validation_images: int, processes: int) -> float:
        """Returns the expected duration of a whole run, by the clock."""
        return _FIXED_SECONDS + (self._training_seconds(cfg) + self.scoring_seconds(cfg, validation_images)) / processes

    def scoring_seconds(self, cfg: CfgNode, validation_images: int) -> float:
        """Returns the time that one process would take for all evaluations of a run."""
        steps = cfg.SOLVER.MAX_ITER
        period = cfg.TEST.EVAL_PERIOD or math.inf
        evaluations = max(1, math.ceil(steps / period))
        burn_in = burn_in_steps(cfg)
        audits = (evaluations - burn_in // period) if burn_in < steps else 0  # the evaluations after the burn-in
        images = evaluations * validation_images + audits * min(validation_images, _AUDITED_IMAGES)

        cached_share = min(1, self.cached_tiles / max(1, self.tiles * validation_images))
        encoded_images = images - cached_share * (images - validation_images)
        networks = cfg.SEMISUPNET.PAIRS * (2 if has_control(cfg) else 1)
        return images * self.read + self.tiles * (encoded_images * self.encode_whole + images * networks * self.detect)

    def _training_seconds(self, cfg: CfgNode) -> float:
        pairs = cfg.SEMISUPNET.PAIRS
        steps = cfg.SOLVER.MAX_ITER
        self_training_steps = steps - burn_in_steps(cfg)
        labeled = steps * cfg.SOLVER.IMG_PER_BATCH_LABEL
        unlabeled = self_training_steps * cfg.SOLVER.IMG_PER_BATCH_UNLABEL

        if uses_cached_views(cfg):
            labeled_images = views_by(cfg, steps)
            unlabeled_images = unlabeled_by(cfg, steps) if self_training_steps else 0
            encoded_views = labeled_images + unlabeled_images * cfg.INPUT.CACHE.UNLABELED_VIEWS
            voted_area = sum(zoom**2 for zoom in cfg.SEMISUPNET.VOTE_ZOOMS)
            label_image = voted_area * (self.encode_whole + pairs * self.label)
        else:
            labeled_images = labeled
            unlabeled_images = unlabeled
            labeled *= 2 if cfg.INPUT.WEAK_LABELED_VIEW else 1
            encoded_views = labeled + unlabeled
            label_image = self.encode_view + pairs * self.label

        # The control is a copy of the students until the burn-in ends, and costs nothing before.
        control = labeled * self_training_steps / steps if has_control(cfg) else 0
        reading = (labeled_images + unlabeled_images) * self.read / (1 + cfg.DATALOADER.NUM_WORKERS)
        learning = _STEP_OVERHEAD * pairs * (labeled + unlabeled + control) * self.learn
        return reading + encoded_views * self.encode_view + unlabeled_images * label_image + learning


def measure_speed(cfg: CfgNode, selection: Selection, processes: int) -> Speed:
    """Times a run's network for a few seconds, with random weights, on blank images with a usual image's boxes.

    Args:
        cfg: The planned config.
        selection: The run's images.
        processes: The number of processes that will share this machine.

    Raises:
        UserError: If the run does not fit into the free memory. That is checked before any network is built.
    """
    _, validation_cache_megabytes = cache_sizes(cfg, processes, processes)
    cfg = cfg.clone()
    cfg.MODEL.MASK_ON = False
    device = torch.device(cfg.MODEL.DEVICE)
    detector = build_detector(cfg).to(device)

    sample = _usual_sample(cfg, selection)
    test_size = scaled_size(sample.height, sample.width, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    view_size = (cfg.INPUT.CACHE.VIEW_SIZE, cfg.INPUT.CACHE.VIEW_SIZE) if uses_cached_views(cfg) else test_size
    whole_image = detector.pixel_mean.expand(3, *test_size)
    view = detector.pixel_mean.expand(3, *view_size)
    training_precision = Precision.from_config(cfg)
    test_encoder = Encoder(device, amp=cfg.TEST.AMP, eight_bits=cfg.MODEL.BACKBONE.EIGHT_BITS)
    encode = training_precision.autocast()(Detector.stem)
    if uses_cached_views(cfg):
        encode = Encoder(device, amp=cfg.SOLVER.AMP.ENABLED, eight_bits=cfg.MODEL.BACKBONE.EIGHT_BITS)

    detector.eval()
    with torch.no_grad():
        encode_whole = _seconds(lambda: test_encoder(detector, [whole_image]), device)
        encoded_whole = test_encoder(detector, [whole_image])
        detect = _seconds(lambda: detector.detect(detector.features(encoded_whole)), device)
        encode_view = _seconds(lambda: encode(detector, [view]), device)
        encoded_view = encode(detector, [view])
        with training_precision.autocast():
            label = _seconds(lambda: detector.detect(detector.features(encoded_whole)), device)

    batch_size = min(cfg.SOLVER.IMG_PER_BATCH_LABEL, cfg.SOLVER.IMG_PER_PASS)
    encoded_batch = _as_batch(encoded_view, batch_size, training_precision.dtype)
    labels = [_labels_in_view(sample, view_size).to(device)] * batch_size
    detector.train()
    learn = _seconds(lambda: _learn(detector, encoded_batch, labels, training_precision), device) / batch_size

    encoded_bytes = sum(feature_map.nbytes for feature_map in encoded_whole.maps.values())
    return Speed(
        read=_read_seconds(sample),
        encode_view=encode_view,
        learn=learn,
        label=label,
        encode_whole=encode_whole,
        detect=detect,
        tiles=_tiles_per_image(cfg, selection.val.samples),
        cached_tiles=1e6 * validation_cache_megabytes / encoded_bytes,
    )


def _usual_sample(cfg: CfgNode, selection: Selection) -> Sample:
    """Returns the labelled image or tile that has the median number of objects."""
    samples = [sample for sample in as_trained(cfg, selection.labeled.samples) if sample.objects]
    samples.sort(key=lambda sample: len(sample.objects))
    return samples[len(samples) // 2]


def _tiles_per_image(cfg: CfgNode, samples: list[Sample]) -> float:
    if not samples:
        return 1.0
    tile_sides = labeled_sides(cfg, samples)
    counts = [len(windows(sample.width, sample.height, side)) for sample, side in zip(samples, tile_sides, strict=True)]
    return sum(counts) / len(samples)


def _labels_in_view(sample: Sample, size: tuple[int, int]) -> Instances:
    """Returns a sample's labels as they lie once its image is stretched to the height and width `size`."""
    boxes, classes = as_arrays(sample.objects)
    scaled_boxes = boxes * ([size[1] / sample.width, size[0] / sample.height] * 2)
    return Instances(size, gt_boxes=Boxes(torch.from_numpy(scaled_boxes)), gt_classes=torch.from_numpy(classes))


def _as_batch(encoded: Features, count: int, dtype: torch.dtype) -> Features:
    """Returns `count` copies of one encoded image, channels last as in training."""
    maps = {}
    for name, feature_map in encoded.maps.items():
        copies = feature_map.to(dtype).expand(count, *feature_map.shape[1:])
        maps[name] = copies.movedim(1, -1).contiguous().movedim(-1, 1)
    return Features(maps, encoded.image_sizes * count)


def _learn(detector: Detector, encoded: Features, labels: list[Instances], precision: Precision) -> None:
    """Runs one forward and one backward pass."""
    with precision.autocast():
        losses = detector.losses(detector.features(encoded), Targets(labels))
    torch.stack(list(losses.values())).sum().backward()


def _read_seconds(sample: Sample) -> float:
    start = time.perf_counter()
    with suppress(UserError):  # training names such a file, and goes on without it
        read_image(sample.file)
    return time.perf_counter() - start


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the mean time of a call of `work`, once it has warmed up."""

    def time_once() -> float:
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    first = time_once()
    if device.type == "cpu" and first > 10 * _MEASURING_SECONDS:  # warming up is a small part of so slow a call
        return first
    times = [time_once()]
    while sum(times) < _MEASURING_SECONDS:
        times.append(time_once())
    return sum(times) / len(times)
