"""What every registered detector must do."""

import pytest
import torch
from detectron2.modeling import build_model
from helpers import DETECTORS, instances, liven, random_batch, random_image, same_tensors, tiny_config, with_masks
from training_steps import accumulate_gradients

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.detector import DETECTOR_REGISTRY, Targets
from cst_d2.runs.checkpointer import Checkpointer
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import initialize, load_teachers
from cst_d2.semisup import cycle  # noqa: F401  (it registers the meta-architecture)
from cst_d2.solver.optimizer import StudentOptimizer

every_detector = pytest.mark.parametrize("settings", DETECTORS.values(), ids=DETECTORS)
EMPTY, SPECK, PLAIN = [], [[20, 20, 21, 21]], [[8, 8, 40, 36]]


def test_none_is_left_out():
    assert {tiny_config(each).MODEL.DETECTOR for each in DETECTORS.values()} == {name for name, _ in DETECTOR_REGISTRY}


@every_detector
@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "bf16"])
def test_empty_images_empty_batches_and_specks_give_finite_gradients(settings, mixed):
    detector, names = liven(build_detector(tiny_config(settings))), set()
    images = [random_image(), torch.zeros(3, 20, 40, dtype=torch.uint8)]
    for boxes, progress in (
        ((PLAIN, EMPTY), 1),
        ((EMPTY, EMPTY), 0),
        ((EMPTY, EMPTY), 1),
        ((SPECK, EMPTY), 0),
        ((SPECK, EMPTY), 1),
    ):
        labels = [
            with_masks(instances(own, [0] * len(own), image.shape[1:]))
            for own, image in zip(boxes, images, strict=True)
        ]
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            losses = detector.losses(detector.features(detector.stem(images)), Targets(labels, progress=progress))
        names.add(tuple(losses))
        (total := torch.stack(list(losses.values())).sum()).backward()
        assert total.dtype == torch.float32 and 0 < total < torch.inf
        assert all(p.grad.isfinite().all() for p in detector.parameters() if p.grad is not None)
    assert len(names) == 1


@every_detector
def test_a_loose_box_is_not_regressed(settings):
    detector, labels = liven(build_detector(tiny_config(settings))), instances(PLAIN, [0])
    for loose in (False, True):
        labels.gt_loose = torch.tensor([loose])
        losses = detector.losses(detector.features(detector.stem([random_image()])), Targets([labels], progress=0))
        assert {bool(loss) for name, loss in losses.items() if "cls" not in name and "mask" not in name} == {not loose}


@every_detector
def test_nothing_found_is_an_empty_answer(settings):
    detector = build_detector(tiny_config(settings)).eval().requires_grad_(False)
    features = detector.features(detector.stem([torch.zeros(3, 1, 1, dtype=torch.uint8)]))
    (found,) = detector.detect(features, 1.0)
    assert len(found) == 0 and detector.classify(features, [found.pred_boxes]).shape == (0, 4)
    assert not detector.has_masks or len(detector.segment(features, [found])) == 0


@every_detector
def test_a_cycle_step_then_saving_and_loading(settings, tmp_path):
    cfg = tiny_config(f"{settings} SEMISUPNET.BBOX_THRESHOLD 0.001 SEMISUPNET.REGRESS_PSEUDO_BOXES True")
    model, batch = build_model(cfg).train(), random_batch()
    optimizer, before = StudentOptimizer(cfg, model.students), build_model(cfg).teachers[0].state_dict()
    batch.targets = [with_masks(labels) for labels in batch.targets]
    with torch.autocast("cpu", torch.bfloat16):
        outcome = accumulate_gradients(model, batch, optimizer.backward)
    optimizer.step(1), model.update_teachers(3)
    for (labels,) in outcome.pseudo_labels:
        assert len(labels) and ((labels.gt_weights > 0.23) & (labels.gt_weights <= 1)).all()
    assert optimizer.skipped == 0 and any(loss > 0 for name, loss in outcome.losses.items() if "2/unlabeled" in name)
    assert not same_tensors(model.teachers[0].state_dict(), before)

    Checkpointer(folder := RunFolder(tmp_path), model, optimizer, list("abc"), {}).save(1, final=True)
    weights = read_weights(str(folder.final))
    for loaded, teacher in zip(load_teachers(cfg, weights), model.teachers, strict=True):
        assert same_tensors(loaded.state_dict(), teacher.state_dict())
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 5
    initialize(cfg, [other := build_detector(cfg, seed=9)], weights, list("vwxyz"))
    backbones = (
        {key: value for key, value in each.backbone.state_dict().items() if "class_probe" not in key}
        for each in (other, model.teachers[0])
    )
    assert same_tensors(*backbones)
