import pytest
import timm
import torch
from helpers import random_image, tiny_config
from untrained_runs import onnx_session

from cst_d2.export.onnx_graph import to_onnx
from cst_d2.modeling.backbone.timm_body import build_timm_body
from cst_d2.modeling.build import build_detector
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import initialize
from cst_d2.utils.errors import UserError

CREATE = timm.create_model


def config(name, settings=""):
    return tiny_config(f"MODEL.BACKBONE.NAME build_pyramid MODEL.BACKBONE.BODY {name} INPUT.FORMAT RGB {settings}")


@pytest.fixture
def pretrained(monkeypatch):
    """Makes `timm://NAME` give a model with random weights and batch statistics, and returns that model."""

    def use(name):
        model = CREATE(name).eval()
        for key, tensor in model.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1) if key.endswith(("weight", "var")) else tensor.uniform_(-0.1, 0.1)
        monkeypatch.setattr(timm, "create_model", lambda *a, **k: model if k.get("pretrained") else CREATE(*a, **k))
        return model

    return use


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_a_body_takes_timms_weights_and_gives_timms_features(name, pretrained):
    model, cfg, x = pretrained(name), config(name), torch.randn(2, 3, 160, 160)
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = ([255 * v for v in model.pretrained_cfg[k]] for k in ("mean", "std"))
    initialize(cfg, [detector := build_detector(cfg)], read_weights(f"timm://{name}"), ["a"])
    with torch.no_grad():
        (expected,) = model.forward_intermediates(x, indices=1, norm=name == "test_vit", intermediates_only=True)
        found = list(detector.train().backbone.bottom_up(x).values())[-1]
        levels = detector.features(detector.stem([random_image()])).maps
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert [tuple(level.shape[1:]) for level in levels.values()] == [
        (8, 16, 24),
        (8, 8, 12),
        (8, 4, 6),
        (8, 2, 3),
        (8, 1, 2),
    ]


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_each_step_of_freeze_at_freezes_more_and_changes_no_output(name):
    trained, outputs = [], []
    for freeze_at in range(6):
        detector = build_detector(config(name, f"MODEL.BACKBONE.FREEZE_AT {freeze_at}")).train()
        outputs.append(detector.features(detector.stem([random_image()])).maps["p3"])
        sum(map(torch.sum, detector.features(detector.stem([random_image()])).maps.values())).backward()
        weights = list(detector.backbone.bottom_up.parameters())
        assert all(p.requires_grad == (p.grad is not None) for p in weights)
        trained.append(sum(p.numel() for p in weights if p.requires_grad))
    assert trained == sorted(set(trained), reverse=True) and trained[-1] == 0
    torch.testing.assert_close(outputs, outputs[:1] * 6)


def test_patches_of_14_pixels_land_on_a_grid_of_16(monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: CREATE(*a, **k, depth=1, embed_dim=12))
    body = build_timm_body("vit_small_patch14_dinov2", 5)
    assert body.output_shape()["res4"].stride == 16
    assert body(torch.zeros(1, 3, 224, 448))["res4"].shape == (1, 12, 14, 28)


def test_a_vit_exported_to_onnx_scores_an_image_of_another_size_alike(monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: CREATE(*a, **k, depth=1, embed_dim=12))
    settings = "MODEL.DETECTOR GFL MODEL.DENSE.NUM_CONVS 1 MODEL.ROI_HEADS.SCORE_THRESH_TEST 0"
    cfg = config("vit_small_patch14_dinov2", f"{settings} INPUT.MIN_SIZE_TEST 96")
    detector, image = build_detector(cfg, fast=False), random_image(96, 160)
    detector.eval().requires_grad_(False).class_logits.weight.mul_(50)
    (found,) = detector.detect(detector.features(detector.stem([image])))
    session = onnx_session(to_onnx([detector], cfg).SerializeToString())
    _, scores, _ = session.run(None, {"image": image.permute(1, 2, 0).contiguous().numpy()})
    assert len(set(scores)) == 5
    torch.testing.assert_close(torch.tensor(scores), found.scores, rtol=1e-3, atol=0)


def test_weights_for_other_pixels_or_another_body_are_refused(pretrained):
    pretrained("test_vit")
    detector, weights = build_detector(cfg := config("test_vit")), read_weights("timm://test_vit")
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    with pytest.raises(UserError, match=r"PIXEL_MEAN \[127.5, 127.5, 127.5\]"):
        initialize(cfg, [detector], weights, ["a"])
    with pytest.raises(UserError, match="BODY test_vit, not test_vit2"):
        initialize(config("test_vit2"), [detector], weights, ["a"])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnet_18", "", r"timm\.list_models"),
        ("test_vit", "MODEL.BACKBONE.NECK hrfpn", r"gives \['res4'\]"),
        ("eva02_tiny_patch14_224", "", "cannot be frozen in part"),
        ("mixer_s32_224", "", "cannot be a body"),
    ],
)
def test_a_body_that_cannot_work_is_refused(name, settings, message):
    with pytest.raises(UserError, match=message):
        build_detector(config(name, settings))
