"""MLflow on a folder, and Weights & Biases offline."""

import json
import os
from unittest import mock

import pytest
from detectron2.utils.events import EventStorage
from helpers import tiny_config

from cst_d2.engine.jobs import train
from cst_d2.engine.trackers import MLflowWriter, WandbWriter
from cst_d2.utils.errors import UserError

ONE_PAIR = "SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False"


def test_mlflow_gets_one_run_with_its_settings_and_every_step(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    client = pytest.importorskip("mlflow").MlflowClient()
    for steps in (1, 2):
        cfg = tiny_config(f"TRACKERS ['mlflow'] SOLVER.MAX_ITER {steps} {ONE_PAIR}", "OUTPUT_DIR", tmp_path / "run")
        trainer = train(cfg, resume=True)
    (run,) = client.search_runs(["0"])
    history = client.get_metric_history(run.info.run_id, "loss/labeled")
    assert [each.step for each in history] == [1, 2] and history[1].value == trainer.storage.latest()["loss/labeled"][0]
    assert run.data.params["SEMISUPNET.PAIRS"] == "1" and "teacher1/AP" in run.data.metrics

    with EventStorage() as storage:
        writer = trainer.build_writers()[2]
        odd = ["=1+1", "ไข่ พยาธิ", "../up", "a/", "<b>"]
        storage.put_scalars(**{f"pseudo_per_image/{name}": 1 for name in odd})
        writer.write(), writer.close()
    assert len(client.get_run(run.info.run_id).data.metrics) == len(run.data.metrics) + len(odd)


def test_mlflow_works_with_its_default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    with mock.patch.dict(os.environ):
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE"):
            os.environ.pop(name, None)
        for iteration in range(2):  # the second job resumes the first
            with EventStorage(iteration) as storage:
                writer = MLflowWriter(tiny_config("", "OUTPUT_DIR", tmp_path))
                storage.put_scalar("lr", 0.5 + iteration, smoothing_hint=False)
                writer.write(), writer.close()
        client = mlflow.MlflowClient()
        (run,) = client.search_runs(["0"])
        assert [metric.value for metric in client.get_metric_history(run.info.run_id, "lr")] == [0.5, 1.5]
    assert {"mlruns", "mlflow.db"} & {path.name for path in tmp_path.iterdir()}


def test_wandb_stores_the_figures_offline_under_one_id(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    for iteration in (2, 1):  # a resumed run repeats steps
        with EventStorage(iteration) as storage:
            writer = WandbWriter(tiny_config("", "OUTPUT_DIR", tmp_path))
            storage.put_scalar("loss/labeled", 0.125 + iteration)
            writer.write(), writer.close()
    wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{json.loads((tmp_path / 'wandb.json').read_text())['id']}.wandb"}
    stored = b"".join(file.read_bytes() for file in files)
    assert all(text in stored for text in (b"loss/labeled", b"1.125", b"SEMISUPNET.PAIRS"))


def test_an_unknown_tracker_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match="may list mlflow and wandb, not 'comet'"):
        train(tiny_config("TRACKERS ['comet']", "OUTPUT_DIR", tmp_path / "run"))
    assert not (tmp_path / "run").exists()
