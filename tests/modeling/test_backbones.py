import copy

import pytest
import timm
import torch
from detectron2.layers import ModulatedDeformConv
from helpers import liven, random_image, tiny_config

from cst_d2.modeling.build import build_detector
from cst_d2.modeling.kernels.deformable import use_portable_kernels
from cst_d2.runs.weight_files import BACKBONE, Weights, read_weights
from cst_d2.runs.weights import initialize

PYRAMID = "MODEL.BACKBONE.NAME build_pyramid"


def maps(detector):
    return detector.features(detector.stem([random_image()])).maps


@pytest.mark.parametrize("body", ["resnet", "hrnet_w18_small"])
@pytest.mark.parametrize("neck", ["fpn", "fpn_p7", "hrfpn"])
def test_every_body_takes_every_neck_and_only_scale_and_shift_of_its_norms_train(body, neck):
    settings = f"{PYRAMID} MODEL.BACKBONE.BODY {body} MODEL.BACKBONE.NECK {neck} MODEL.BACKBONE.TRAIN_NORM_AFFINE True"
    detector = liven(build_detector(tiny_config(f"{settings} MODEL.DETECTOR GFL"))).train()
    before = copy.deepcopy(dict(detector.named_buffers()))
    found = maps(detector)
    for name, shape in detector.backbone.output_shape().items():
        assert found[name].shape == (1, 8, -(-64 // shape.stride), -(-96 // shape.stride))
    sum(level.sum() for level in found.values()).backward()
    trained = [
        name for name, p in detector.backbone.bottom_up.named_parameters() if p.dim() == 1 and p.grad is not None
    ]
    assert trained and not any(name.startswith(("stem", "res2")) for name in trained)
    assert all(torch.equal(buffer, before[name]) for name, buffer in detector.named_buffers())


@pytest.mark.parametrize(("size", "coarsest"), [((96, 160), (1, 2)), ((32, 128), (1, 2))])
def test_an_hrfpn_that_rounds_down_keeps_one_cell(size, coarsest):
    cfg = tiny_config(f"{PYRAMID} MODEL.BACKBONE.NECK hrfpn MODEL.BACKBONE.HRFPN_ROUNDS_UP False")
    assert build_detector(cfg).backbone(torch.zeros(1, 3, *size))["p6"].shape[2:] == coarsest


def test_an_hrnet_takes_timms_weights_and_gives_timms_features(monkeypatch):
    whole, name = timm.create_model("hrnet_w18_small").eval(), "timm://hrnet_w18_small"
    cfg = tiny_config(f"{PYRAMID} MODEL.BACKBONE.BODY hrnet_w18_small INPUT.FORMAT RGB")
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    detector = build_detector(cfg)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: whole)
    initialize(cfg, [detector], read_weights(name), ["a"])
    x = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        expected = whole.stages(whole.act2(whole.bn2(whole.conv2(whole.act1(whole.bn1(whole.conv1(x)))))))
        torch.testing.assert_close(list(detector.backbone.bottom_up(x).values())[-4:], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("modulated", [False, True])
def test_a_deformable_resnet_starts_as_the_plain_one_and_its_offsets_train(modulated):
    plain = liven(build_detector(tiny_config("MODEL.RESNETS.NUM_GROUPS 2")))
    deform = f"MODEL.RESNETS.DEFORM_ON_PER_STAGE [False,True,True,True] MODEL.RESNETS.DEFORM_MODULATED {modulated}"
    detector = build_detector(cfg := tiny_config(f"{deform} MODEL.RESNETS.NUM_GROUPS 2"))
    state = {key: value for key, value in plain.state_dict().items() if key.startswith(BACKBONE)}
    initialize(cfg, [detector], Weights("plain", [state]), ["a"])
    x = torch.randn(1, 3, 64, 64)
    found = detector.backbone.bottom_up(x)["res5"]
    torch.testing.assert_close(found, plain.backbone.bottom_up(x)["res5"], rtol=1e-4, atol=1e-4)
    found.sum().backward()
    assert detector.backbone.bottom_up.res3[0].conv2_offset.weight.grad.any()


@pytest.mark.parametrize("stride", [1, 2])
def test_the_exportable_deformable_convolution_is_torchvisions(stride):
    conv = use_portable_kernels(ModulatedDeformConv(8, 4, 3, stride, 1, groups=2, deformable_groups=4))
    x, offset, mask = torch.randn(2, 8, 6, 8), *(torch.randn(2, n, 6 // stride, 8 // stride) for n in (72, 36))
    torch.testing.assert_close(conv.by_sampling(x, offset, mask), conv.by_kernel(x, offset, mask), atol=1e-4, rtol=1e-4)
