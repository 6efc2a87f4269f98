"""A run records the revisions of its pretrained weights, and one can be asked for again."""

import pytest
import timm
import torch
from helpers import TINY_DEFAULT, TINY_ENCODER, tiny_config
from safetensors.torch import save_file

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.pretrained import record_revisions
from cst_d2.runs.weight_files import BACKBONE, read_weights
from cst_d2.utils.files import load_json

OLD, NEW = "a" * 40, "b" * 40
SOURCE = f"timm://{TINY_ENCODER}"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Two revisions of the tiny encoder, whose class tokens are 0 and 1. The later is the hub's `main`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = timm.create_model(TINY_ENCODER)
    repository = tmp_path / "hub" / f"models--{model.pretrained_cfg['hf_hub_id'].replace('/', '--')}"
    for value, revision in enumerate((OLD, NEW)):
        (repository / "snapshots" / revision).mkdir(parents=True)
        torch.nn.init.constant_(model.cls_token, value)
        save_file(model.state_dict(), repository / "snapshots" / revision / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(NEW)


def recorded(folder, weights, *settings):
    folder.mkdir()
    record_revisions(RunFolder(folder), tiny_config("", "MODEL.WEIGHTS", weights, *settings))
    return load_json(RunFolder(folder).pretrained)


@pytest.mark.parametrize(("source", "revision", "token"), [(SOURCE, NEW, 1), (f"{SOURCE}@{OLD}", OLD, 0)])
def test_the_revision_that_was_loaded_is_recorded(source, revision, token, hub_cache, tmp_path):
    assert (read_weights(source).networks[0][f"{BACKBONE}cls_token"] == token).all()
    assert recorded(tmp_path / "run", source) == {"MODEL.WEIGHTS": f"{SOURCE}@{revision}"}


def test_training_writes_the_record(hub_cache, tmp_path):
    settings = TINY_DEFAULT | {"MODEL.WEIGHTS": f"{SOURCE}@{OLD}", "MODEL.BACKBONE.DETAIL_WEIGHTS": ""}
    settings |= {"SOLVER.MAX_ITER": 1, "INPUT.MAX_SIZE_TEST": 64, "DATALOADER.NUM_WORKERS": 0}
    run = cst_d2.train(labeled=write_shapes(tmp_path / "a", 2, 0, size=64), out=tmp_path / "run", settings=settings)
    assert load_json(run / "pretrained.json") == {"MODEL.WEIGHTS": f"{SOURCE}@{OLD}"}


def test_a_run_takes_over_the_record_of_the_run_that_it_starts_from(hub_cache, tmp_path):
    first = recorded(tmp_path / "first", f"{SOURCE}@{OLD}")
    RunFolder(tmp_path / "first").best.touch()
    RunFolder(tmp_path / "first").config.touch()
    assert recorded(tmp_path / "second", RunFolder(tmp_path / "first").best) == first


def test_weights_that_an_earlier_run_has_replaced_are_not_recorded(hub_cache, tmp_path):
    earlier = RunFolder(tmp_path)
    earlier.best.touch()
    earlier.config.touch()
    assert recorded(tmp_path / "run", earlier.best, "MODEL.BACKBONE.DETAIL_WEIGHTS", SOURCE) == {}
