"""Rounds with the frozen ViT as a member, with a tiny encoder from random weights."""

import json
from pathlib import Path

import pytest
import yaml
from helpers import TINY_ENCODER

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.rounds.downloads import needs_of_config
from cst_d2.rounds.pipeline import run_rounds
from cst_d2.rounds.settings import load_settings
from cst_d2.semisup.cached.crops import CropMapper
from cst_d2.utils.errors import UserError

TINY = f"""
    MODEL.BACKBONE.BODY {TINY_ENCODER}  MODEL.FPN.OUT_CHANNELS 16  INPUT.MAX_SIZE_TEST 64  SOLVER.MAX_ITER 8
    MODEL.DEVICE cpu  SOLVER.AMP.ENABLED False  DATALOADER.NUM_WORKERS 0  TEST.EVAL_PERIOD 0  SOLVER.PROBE_PERIOD 0
    MODEL.ROI_HEADS.SCORE_THRESH_TEST 0  TEST.DETECTIONS_PER_IMAGE 3  FUSION.THRESHOLD 0.001
"""


def config_in(folder, **content):
    (file := folder / "rounds.yaml").write_text(yaml.safe_dump({"MEMBERS": {"frozen_vit": {}}, **content}))
    return file


def test_it_is_fine_tuned_on_every_model_labelled_image(tmp_path, monkeypatch):
    labeled, _ = write_shapes(tmp_path / "labeled", 4, 0, size=64), write_shapes(tmp_path / "pool", 9, 1, size=64)
    data = {"LABELED": str(labeled), "UNLABELED": str(tmp_path / "pool"), "HOLD_OUT": 0.25}
    seen, crop = [], CropMapper.labeled
    monkeypatch.setattr(CropMapper, "labeled", lambda self, one, rng: seen.append(one) or crop(self, one, rng))
    settings = load_settings(config_in(tmp_path, DATA=data, ROUNDS=1), [*TINY.split(), "MODEL.WEIGHTS", ""], "small")
    run_rounds(settings, run := tmp_path / "run")
    assert {Path(sample.file) for sample in seen if sample.objects} >= set((tmp_path / "pool").glob("*.png"))
    assert len(json.loads((run / "rounds.json").read_text())["rounds"]) == 2
    assert len(cst_d2.load(run)(tmp_path / "pool" / "0001.png"))
    with pytest.raises(UserError, match="one member's folder"):
        cst_d2.train(labeled=labeled, init=run, out=tmp_path / "next")


def test_fetch_gets_the_weights_of_the_members_own_encoder(tmp_path):
    needs = needs_of_config(config_in(tmp_path), ["MODEL.BACKBONE.BODY", "vit_base_patch14_dinov2"])
    assert needs.weights == {"timm://vit_base_patch14_dinov2", "timm://resnet18.tv_in1k"}
