"""Several CPU processes over gloo, on the path that GPUs take over NCCL."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import BASE, GUESSING, ROOT, TINY, metrics, run_python, same_tensors, tiny_config

from cst_d2.engine.jobs import train
from cst_d2.engine.launch import argument_parser, launch, launch_main
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("shapes")
SETTINGS = f"{GUESSING} MODEL.DEVICE cpu SOLVER.IMG_PER_PASS 1 SEMISUPNET.CLASS_QUOTA 9 SEMISUPNET.BBOX_THRESHOLD 0.01"


def train_net(folder, *options, settings="", program=("-m", "cst_d2.commands.train_net")):
    overrides = [*TINY, *SETTINGS.split(), *settings.split(), "OUTPUT_DIR", folder]
    return run_python(*program, "--config-file", BASE, *options, *overrides)


def edited_copy(folder):
    """train_net.py with a key, a data set, a hook and an evaluator of its own."""
    setup = """
    cfg.MY_KEY = 1
    DatasetCatalog.register("mine", lambda: DatasetCatalog.get("coco_2017_train"))
    MetadataCatalog.get("mine").thing_classes = MetadataCatalog.get("coco_2017_train").thing_classes
"""
    main = """
    def note(_):
        with open(f"{cfg.OUTPUT_DIR}/rank{comm.get_rank()}", "w") as file:
            print(cfg.MY_KEY, comm.get_local_rank(), comm.get_local_size(), file=file)
    trainer.register_hooks([hooks.CallbackHook(after_step=note)])
    trainer.build_evaluator = lambda cfg, name: COCOEvaluator(name)
"""
    imports = """
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import hooks
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm
"""
    text = (ROOT / "train_net.py").read_text()
    for line, added in (("add_cst_config(cfg)", setup), ("CycleTrainer(cfg)", main), ("import Namespace", imports)):
        text = text.replace(line, line + added)
    (file := folder / "my_train_net.py").write_text(text)
    return file


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_processes_keep_identical_weights_when_one_has_no_boxes_or_a_bad_loss(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"]
    done = run_python(*torchrun, free_port(), Path(__file__).with_name("two_processes.py"), tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert same_tensors(first["model"], second["model"]) and same_tensors(first["model"], first["without_overlap"])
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
    own = {"program": [edited_copy(tmp_path)], "settings": "MY_KEY 7 DATASETS.TRAIN ('mine',)"}
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda each: train_net(tmp_path / "two", *each, **own), options))
    for done in runs:
        assert done.returncode == 0, done.stderr
        assert not any(word in done.stdout + done.stderr for word in ("Traceback", "Warning", "warn")), done.stderr
    one, two = (torch.load(tmp_path / name / "model_final.pth")["model"] for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=1e-4, atol=1e-6)
    one, two = (json.loads((tmp_path / name / "results.json").read_text())["fused"] for name in ("one", "two"))
    assert (two["images"], two["AP"]) == (5, pytest.approx(one["AP"]))
    assert one["AP"] > 0 and two["bbox"]["AP50"] > 0
    notes = [(tmp_path / "two" / f"rank{rank}").read_text().strip() for rank in range(2)]
    assert notes == (["7 0 2", "7 1 2"] if how == "processes" else ["7 0 1"] * 2)


def test_a_mistake_on_several_processes_is_one_message(tmp_path):
    done = train_net(tmp_path / "run", "--num-gpus", 2, settings="DATASETS.TEST ('coco_2014_val',)")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Data is missing")
    assert done.stderr.count("Error") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", ["--num-gpus 8", "--num-machines 2", "torchrun"])
def test_gpus_that_are_not_there_are_not_replaced_by_cpu_processes(options, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if options == "torchrun":
        options = ""
        monkeypatch.setenv("LOCAL_RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(SystemExit, match=r"GPUs are asked for, but PyTorch .* finds none.*MODEL\.DEVICE cpu"):
        launch_main(print, argument_parser().parse_args(["--config-file", str(BASE), *options.split()]))


def test_several_processes_are_not_put_on_one_gpu():
    with pytest.raises(UserError, match="cuda:1 is one GPU"):
        launch(print, "cuda:1", 2)
