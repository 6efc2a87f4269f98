"""`cst-d2 fetch`, against a server of the test's own and with stand-ins for the hub."""

import pickle
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from helpers import ROOT
from typer.testing import CliRunner

from cst_d2.commands.app import app
from cst_d2.runs.weight_files import read_weights
from cst_d2.utils.errors import UserError

SAM = "facebook/sam2.1-hiera-tiny"


def fetch(*words):
    return CliRunner().invoke(app, ["fetch", *map(str, words)], catch_exceptions=False).stdout


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache")), monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": {"stem.conv1.weight": np.ones(3)}}))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{serving.server_port}"
        serving.shutdown()


@pytest.fixture
def loaded(monkeypatch):
    names = []
    monkeypatch.setattr("cst_d2.runs.weight_files.read_weights", names.append)
    monkeypatch.setattr("cst_d2.pseudo_masks.segmenters.Sam2", names.append)
    return names


def test_a_failed_download_is_named_and_the_rest_is_there_without_the_network(server, tmp_path):
    for name in ("absent", "w"):
        (tmp_path / f"{name}.yaml").write_text(f"MODEL: {{WEIGHTS: '{server}/{name}.pkl'}}")
    with pytest.raises(UserError, match=r"absent\.pkl.*404") as failure:
        fetch("--config-file", tmp_path / "absent.yaml", "--config-file", tmp_path / "w.yaml")
    assert "download" in str(failure.value) and "w.pkl" not in str(failure.value)
    assert "HTTPS_PROXY" in str(failure.value) and "cst-d2 fetch" not in str(failure.value)
    (tmp_path / "w.pkl").unlink()
    assert read_weights(f"{server}/w.pkl").is_backbone


def test_the_egg_system_needs_three_backbones_and_the_mask_model_but_no_data(loaded):
    fetch("--config-file", ROOT / "configs/eggs/rounds.yaml")
    backbones = ("hrnet_w32.ms_in1k", "resnet101.tv_in1k", "resnext101_64x4d.tv_in1k")
    assert loaded == [*(f"timm://{name}" for name in backbones), SAM]


def test_a_login_node_fetches_what_a_gpu_node_will_choose(loaded, tmp_path):
    (tmp_path / "rounds.yaml").write_text("MEMBERS: {gfl: {}, htc: {SETTINGS: {MODEL.WEIGHTS: ''}}}")
    fetch("--config-file", tmp_path / "rounds.yaml", "MASK_MODEL", "ellipse")
    fetch("--model", "gfl", "--masks")
    assert loaded == ["timm://resnet18.tv_in1k", "timm://resnet50.tv_in1k"] * 2 + [SAM]


@pytest.mark.parametrize("text", ["", "[1]", "MODEL: {", "MEMBERS: 3"])
def test_a_broken_config_is_named(loaded, tmp_path, text):
    (tmp_path / "broken.yaml").write_text(text)
    with pytest.raises(UserError, match=r"broken\.yaml"):
        fetch("--config-file", tmp_path / "broken.yaml")
