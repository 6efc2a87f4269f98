import io

import pytest
import torch
from detectron2.modeling import build_model
from helpers import random_batch, random_image, same_tensors, tiny_config
from training_steps import accumulate_gradients

from cst_d2.runs.weight_files import BACKBONE, Weights
from cst_d2.runs.weights import initialize, load_teachers

STEM = BACKBONE + "stem.conv1.weight"


def pretrained(settings=""):
    model = build_model(cfg := tiny_config(settings))
    state = {key: value + 0.01 for key, value in model.students[0].state_dict().items() if key.startswith(BACKBONE)}
    initialize(cfg, model.students, Weights("pretrained", [state]), ["a"])
    model.update_teachers(0)
    return model


def copies(*networks):
    """How many copies there are in memory of a frozen parameter, and of a frozen buffer."""
    keys = STEM, BACKBONE + "res2.0.conv1.norm.bias"
    return {len({network.state_dict()[key].data_ptr() for network in networks}) for key in keys}


def test_the_frozen_part_is_held_once_after_starting_converting_and_loading():
    model, resumed = pretrained(), build_model(tiny_config())
    resumed.load_state_dict(model.state_dict())
    for each in (resumed, model.double()):
        assert copies(*each.students, *each.teachers) == {1}
    states = [teacher.state_dict() for teacher in resumed.teachers]
    assert copies(*load_teachers(tiny_config(), Weights("run", states))) == {1}


def test_the_frozen_part_is_saved_once():
    torch.save(pretrained("MODEL.BACKBONE.FREEZE_AT 5").state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    stored = [value.data_ptr() for key, value in state.items() if BACKBONE in key]
    assert len(stored) == 4 * len(set(stored))


def test_pairs_with_different_frozen_weights_load_whole_into_networks_that_shared_theirs():
    state, model = build_model(tiny_config()).state_dict(), pretrained()
    assert not torch.equal(state[f"students.0.{STEM}"], state[f"students.1.{STEM}"])
    model.load_state_dict(state)
    assert same_tensors(model.state_dict(), state)
    assert copies(*model.students, *model.teachers) == {2}
    with pytest.raises(ValueError, match="different frozen weights"):
        model.stem.view(model.students[0].stem([random_image()]))


def test_a_view_of_a_stored_stem_output_is_the_view_of_its_images():
    model, images = pretrained(), [random_image()]
    stored = model.stem.view(model.teachers[0].stem(images))
    for network in (*model.students, *model.teachers):
        assert same_tensors(stored(network).maps, model.stem.view(images)(network).maps)


def test_a_plain_detectron2_backbone_trains():
    settings = "MODEL.BACKBONE.NAME build_retinanet_resnet_fpn_backbone MODEL.DETECTOR GFL MODEL.DENSE.NUM_CONVS 1"
    model = build_model(tiny_config(settings)).train()
    accumulate_gradients(model, random_batch(), torch.Tensor.backward)
    for student in model.students:
        assert not student.frozen_modules() and student.backbone.bottom_up.res3[0].conv1.weight.grad.any()
