"""Several CPU processes over gloo, on the path that GPUs take over NCCL."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import BASE, GUESSING, ROOT, TINY, metrics, run_python, same_tensors, tiny_config

from cst_d2.engine.jobs import train
from cst_d2.engine.launch import launch
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("shapes")
SETTINGS = f"{GUESSING} MODEL.DEVICE cpu SOLVER.IMG_PER_PASS 1 SEMISUPNET.CLASS_QUOTA 9 SEMISUPNET.BBOX_THRESHOLD 0.01"


def train_net(folder, *options, settings=""):
    overrides = [*TINY, *SETTINGS.split(), *settings.split(), "OUTPUT_DIR", folder]
    return run_python(ROOT / "train_net.py", "--config-file", BASE, *options, *overrides)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_processes_keep_identical_weights_when_one_has_no_boxes_or_a_bad_loss(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"]
    done = run_python(*torchrun, free_port(), Path(__file__).with_name("two_processes.py"), tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert same_tensors(first["model"], second["model"])
    assert metrics(tmp_path)[3]["skipped_steps"] == 1 and all(each.isfinite().all() for each in first["model"].values())
    assert first["labeled"] == second["labeled"] == json.loads((tmp_path / "split.json").read_text())["labeled"]
    assert metrics(tmp_path)[3]["pseudo/per_image"] == 2.5  # five on the first process, none on the second


@pytest.mark.parametrize("how", ["processes", "machines"])
def test_two_processes_train_and_score_as_one_that_accumulates(how, tmp_path):
    train(tiny_config(SETTINGS, "OUTPUT_DIR", tmp_path / "one"))
    options = [["--num-gpus", 2]]
    if how == "machines":
        url = f"tcp://127.0.0.1:{free_port()}"
        options = [["--num-machines", 2, "--machine-rank", rank, "--dist-url", url] for rank in range(2)]
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda each: train_net(tmp_path / "two", *each), options))
    for done in runs:
        assert done.returncode == 0, done.stderr
        assert not any(word in done.stdout + done.stderr for word in ("Traceback", "Warning", "warn")), done.stderr
    one, two = (torch.load(tmp_path / name / "model_final.pth")["model"] for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=1e-4, atol=1e-6)
    one, two = (json.loads((tmp_path / name / "results.json").read_text())["fused"] for name in ("one", "two"))
    assert (two["images"], two["AP"]) == (5, pytest.approx(one["AP"]))
    assert one["AP"] > 0


def test_a_mistake_on_several_processes_is_one_message(tmp_path):
    done = train_net(tmp_path / "run", "--num-gpus", 2, settings="DATASETS.TEST ('coco_2014_val',)")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Data is missing")
    assert done.stderr.count("Error") == 1
    assert not (tmp_path / "run").exists()


def test_several_processes_are_not_put_on_one_gpu():
    with pytest.raises(UserError, match="cuda:1 is one GPU"):
        launch(print, "cuda:1", 2)
