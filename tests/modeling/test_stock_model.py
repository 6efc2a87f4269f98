"""The RPN, the ROI heads and the mapper inside Detectron2's own model, loader and trainer."""

import pytest
import torch
from detectron2.data import build_detection_train_loader
from detectron2.engine import SimpleTrainer
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import PolygonMasks
from detectron2.utils.events import EventStorage
from helpers import instances, liven, random_image, stock_model, tiny_config

from cst_d2.data.dataset_mapper import WeakStrongMapper, both_views
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.modeling.targets import Targets

BOXES = [[8, 8, 40, 36], [50, 20, 90, 60]]


def model_with_our_heads(cfg):
    cfg = cfg.clone()
    cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    model = liven(build_model(cfg))
    parts = model, model.proposal_generator, model.roi_heads
    assert [type(part) for part in parts] == [GeneralizedRCNN, SampledRPN, WeightedROIHeads]
    return model


def losses(model, *labels):
    with EventStorage():
        return model.train()([{"image": random_image(), "instances": image_labels} for image_labels in labels])


def test_the_heads_learn_under_simple_trainer_with_the_mapper_in_its_loader(shapes):
    torch.manual_seed(0)
    cfg = tiny_config("MODEL.ROI_HEADS.NUM_CLASSES 80")
    cfg.SOLVER.IMS_PER_BATCH = 1
    model = model_with_our_heads(cfg)
    before = {name: weight.clone() for name, weight in model.named_parameters() if not name.startswith("backbone")}
    loader = build_detection_train_loader(cfg, mapper=WeakStrongMapper(cfg), collate_fn=both_views)
    trainer = SimpleTrainer(model, loader, torch.optim.Adam(model.parameters(), lr=0.01))
    trainer.train(0, 15)

    history = [loss for loss, _ in trainer.storage.history("total_loss").values()]
    assert sum(history[-3:]) < sum(history[:3]) / 2
    assert {"loss_rpn_cls", "loss_rpn_loc", "loss_cls", "loss_box_reg"} < set(trainer.storage.latest())
    assert not any(torch.equal(model.get_parameter(name), weight) for name, weight in before.items())


@pytest.mark.parametrize("masks", [False, True])
def test_without_weights_they_give_what_detectron2s_heads_give(masks, first_candidates):
    cfg = tiny_config("MODEL.PIXEL_STD [57.,57.,57.] MODEL.ROI_HEADS.FOCAL_GAMMA 0 MODEL.ROI_MASK_HEAD.CONV_DIM 8")
    cfg.MODEL.MASK_ON = masks
    torch.manual_seed(0)
    ours = model_with_our_heads(cfg)
    stock = stock_model(cfg, ours.state_dict())
    labels, no_labels = instances(BOXES, [0, 2]), instances([], [])
    labels.gt_masks = PolygonMasks([[[x1, y1, x2, y1, x1, y2]] for x1, y1, x2, y2 in BOXES])
    no_labels.gt_masks = PolygonMasks([])
    found = losses(ours, labels, no_labels)
    assert ("loss_mask" in found) == masks
    torch.testing.assert_close(found, losses(stock, labels, no_labels), rtol=1e-4, atol=1e-6)

    def outputs(model):
        inputs = [{"image": random_image()}]
        images = model.eval().preprocess_image(inputs)
        (proposals,), _ = model.proposal_generator(images, model.backbone(images.tensor))
        (detections,) = model.inference(inputs, do_postprocess=False)
        assert len(detections) == 5
        fields = proposals.get_fields() | detections.get_fields()
        return {name: getattr(value, "tensor", value) for name, value in fields.items()}

    with torch.no_grad():
        torch.testing.assert_close(outputs(ours), outputs(stock), rtol=1e-4, atol=1e-3)


def test_each_box_counts_by_its_weight_in_all_four_losses(first_candidates):
    torch.manual_seed(0)
    model = model_with_our_heads(tiny_config())
    neither, first, second, mixed = (
        losses(model, instances(BOXES, [0, 2], gt_weights=weights)) for weights in ([0, 0], [1, 0], [0, 1], [0.25, 0.5])
    )
    assert neither["loss_rpn_loc"] == neither["loss_box_reg"] == 0
    for name, background in neither.items():
        assert first[name] > background
        expected = background + 0.25 * (first[name] - background) + 0.5 * (second[name] - background)
        torch.testing.assert_close(mixed[name], expected)


def test_our_detector_runs_the_same_forward_methods(first_candidates):
    model, detector = model_with_our_heads(tiny_config()), build_detector(tiny_config())
    detector.load_state_dict(model.state_dict())
    called = []
    for head in (detector.proposal_generator, detector.roi_heads):
        head.register_forward_hook(lambda module, *_: called.append(type(module)))
    labels = instances(BOXES, [0, 2], gt_weights=[0.25, 0.5])
    features = detector.features(detector.stem([random_image()]))
    found = detector.losses(features, Targets([labels], weigh_anchors=True))
    torch.testing.assert_close(found, losses(model, labels), rtol=1e-4, atol=1e-6)
    detector.eval().detect(features)
    assert called == [SampledRPN, WeightedROIHeads] * 2
