"""What a long run meets. benchmarks/faults.py has the long form of the first test."""

import errno
import gc
import json
import multiprocessing
import re
import shutil
import signal
import time
from contextlib import closing

import cv2
import faults
import numpy as np
import pytest
import torch
from helpers import same_tensors, tiny_config

from cst_d2.data.catalog import load_dataset
from cst_d2.data.loader import MicroBatches
from cst_d2.data.workers import loading
from cst_d2.datasets.generated import write_shapes
from cst_d2.engine.failures import explaining_failures
from cst_d2.engine.jobs import build_trainer, evaluate_weights, train
from cst_d2.engine.stopping import StopRequest
from cst_d2.inference.run import TrainedRun
from cst_d2.report import write_report
from cst_d2.solver.optimizer import StudentOptimizer
from cst_d2.structures.dataset import Sample
from cst_d2.utils.console import logging_to_console
from cst_d2.utils.errors import Stopped, UserError


@pytest.mark.parametrize(
    "arguments",
    [
        ["--setups", "workers", "--kills", "1", "--others"],
        ["--setups", "processes", "--kills", "0", "--others", "SIGTERM"],
    ],
)
def test_the_real_command_survives_kills_and_signals(arguments, capsys):
    faults.main(arguments)
    assert sum(map(int, re.findall(r"\| (\d+) \|", capsys.readouterr().out))) == 1


def config(root, settings=""):
    data = ["DATASETS.TRAIN", [str(root / "train.json")], "DATASETS.TEST", [str(root / "val.json")]]
    return tiny_config(f"SOLVER.CHECKPOINT_PERIOD 1 {settings}", *data, "OUTPUT_DIR", root / "run")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    write_shapes(root / "train", 10, 0, size=64), write_shapes(root / "val", 2, 1, size=64)
    train(config(root))
    return root


@pytest.fixture
def root(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def weights(root):
    return torch.load(root / "run" / "model_final.pth")["model"]


def checkpoints(root):
    return sorted(path.name for path in (root / "run").glob("*model_*"))


@pytest.mark.parametrize("damage", ["cut", "changed"])
def test_a_damaged_last_checkpoint_costs_only_its_own_steps(damage, root, finished, caplog):
    assert checkpoints(root) == ["model_best.pth", "model_final.pth", "model_previous.pth"]
    for name in ("final", "best"):
        content = (file := root / "run" / f"model_{name}.pth").read_bytes()
        place = content.index(weights(finished)["teachers.0.roi_heads.box_head.fc1.weight"].numpy().tobytes()[:64])
        file.write_bytes(content[:place] + (b"\1\2\3\4" + content[place + 4 :]) * (damage == "changed"))
    train(config(root), resume=True)
    assert "model_final.pth is damaged" in caplog.text and "Resuming after step 3" in caplog.text
    assert same_tensors(weights(root), weights(finished))
    assert {"model_final.damaged", "model_best.pth", "model_previous.pth"} < set(checkpoints(root))


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_anew(root):
    for name in ("final", "previous"):
        (root / "run" / f"model_{name}.pth").write_bytes(b"")
    with pytest.raises(UserError, match="Every checkpoint"):
        train(config(root), resume=True)


def test_a_read_that_fails_is_no_damage_and_the_best_alone_is_no_start(root, finished, monkeypatch):
    def failing(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(torch, "load", failing)
        train(config(root), resume=True)
    assert checkpoints(root) == checkpoints(finished)
    for name in ("final", "previous"):
        (root / "run" / f"model_{name}.pth").unlink()
    with pytest.raises(UserError, match="has only model_best"):
        train(config(root), resume=True)


def test_a_run_that_diverges_keeps_its_last_good_weights(root, monkeypatch):
    before, backward = weights(root), StudentOptimizer.backward
    monkeypatch.setattr(StudentOptimizer, "backward", lambda self, loss: backward(self, loss * torch.nan))
    with pytest.raises(UserError, match="diverged"):
        train(config(root, "SOLVER.MAX_ITER 9 SOLVER.MAX_SKIPPED_STEPS 2"), resume=True)
    after = torch.load(root / "run" / "model_0000005.pth")["model"]
    assert all(after[key].isfinite().all() for key in after) and same_tensors(weights(root), before)
    assert all(torch.equal(after[key], before[key]) for key in after if key.startswith("students"))


def test_a_full_disk_leaves_the_checkpoints_as_they_were(root, finished, monkeypatch):
    def full(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(UserError, match=r"model_0000005\.pth cannot be written: No space"):
        train(config(root, "SOLVER.MAX_ITER 6"), resume=True)
    assert checkpoints(root) == checkpoints(finished) and same_tensors(weights(root), weights(finished))


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("refused", ["log", "events"])
def test_a_disk_that_is_too_full_for_the_logs_is_one_message(refused, root, monkeypatch, capfd):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if refused == "log":
        (root / "run" / "log.txt").unlink()
        (root / "run" / "log.txt").symlink_to("/dev/full")
    else:
        monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", full)
    with logging_to_console(), pytest.raises(UserError, match=r"moved/run cannot be written: No space.*--resume"):
        train(config(root, "SOLVER.MAX_ITER 6"), resume=True)
    assert "Traceback" not in capfd.readouterr().err


def test_eval_only_keeps_out_of_a_run_that_has_no_checkpoint_yet(root, finished):
    for name in [*checkpoints(root), "results.json"]:
        (root / "run" / name).unlink()
    evaluate_weights(config(root, f"MODEL.WEIGHTS {finished}/run/model_final.pth"))
    assert [*(root / "run").rglob("results.json")] == [root / "run" / "eval" / "model_final" / "results.json"]


def relabel(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def shift(content):
    for entry in content["annotations"]:
        entry["bbox"][0] += 1


@pytest.mark.parametrize(
    ("settings", "file", "change", "message"),
    [
        (
            "MODEL.ANCHOR_GENERATOR.SIZES [[8]]",
            None,
            None,
            r"cannot be resumed with MODEL.ANCHOR_GENERATOR.SIZES \[\[8",
        ),
        ("SOLVER.OPTIMIZER adamw", None, None, "started with SOLVER.OPTIMIZER sgd"),
        ("SOLVER.BACKBONE_LR_FACTOR 0.5", None, None, "group the weights otherwise"),
        ("MODEL.RPN.BBOX_REG_WEIGHTS (2,2,2,2)", None, None, "started with MODEL.RPN.BBOX_REG_WEIGHTS"),
        ("DATALOADER.SUP_PERCENT 20", None, None, "3 of the 5 labelled images of .* are gone"),
        ("", "train", shift, "5 labelled images, such as .* have other boxes"),
        ("", "val", shift, "2 validation images, such as"),
        ("", "*", lambda content: content["categories"][0].update(name="coin"), r"classes \['disc'.* not \['coin'"),
    ],
)
def test_resuming_with_another_model_or_other_data_is_refused(root, settings, file, change, message):
    for labels in root.glob(f"{file}.json"):
        relabel(labels, change)
    with pytest.raises(UserError, match=message):
        train(config(root, settings), resume=True)


def test_images_that_vanish_or_break_mid_run_are_named_and_passed_over(root, caplog):
    shutil.rmtree(root / "run")
    trainer = build_trainer(config(root, "SOLVER.MAX_ITER 5"))
    gone, broken, unscored = (
        trainer.data.labeled[0].file,
        trainer.data.unlabeled[0].file,
        trainer.test_sets[0].samples[0].file,
    )
    for file in (gone, unscored):
        shutil.move(file, root)
    shutil.copy(root / "train.json", broken)
    assert trainer.train()["fused"]["images"] == 1
    assert all(file in caplog.text for file in (gone, broken, unscored))


def test_a_run_that_has_lost_an_image_resumes_with_its_own_split(root):
    shutil.rmtree(root / "run")
    first = train(config(root, "SOLVER.MAX_ITER 1")).data
    shutil.move(first.unlabeled[0].file, root)
    again = train(config(root, "SOLVER.MAX_ITER 2"), resume=True).data
    assert (again.labeled, again.unlabeled) == (first.labeled, first.unlabeled[1:])


def test_one_missing_image_of_thousands_keeps_its_place_in_the_split(shapes, monkeypatch, caplog):
    samples = [Sample(str(shapes / "coco/train2017/0001.png"), 64, 64)] * 2000
    monkeypatch.setattr("cst_d2.data.catalog._samples", lambda *_: [*samples, Sample("lost.png", 64, 64)])
    assert len(load_dataset("coco_2017_train").samples) == 2001 and "lost.png" in caplog.text


@pytest.mark.parametrize("where", ["trainer.Trainer.run_step", "evaluation.evaluate_each"])
def test_running_out_of_device_memory_names_the_setting(where, root, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(f"cst_d2.engine.{where}", out_of_memory)
    with pytest.raises(UserError, match=r"Lower SOLVER.IMG_PER_PASS \(now 4\)"):
        train(config(root, "SOLVER.MAX_ITER 5"), resume=True)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(2**60, np.uint8),
        lambda: torch.empty(2**58),
        lambda: cv2.resize(np.eye(1), (2**28, 2**28)),
    ],
    ids=["numpy", "torch", "opencv"],
)
def test_running_out_of_host_memory_names_the_setting(allocate):
    message = r"The machine ran out of memory. Lower INPUT.CACHE.MEGABYTES \(now 7\)"
    with pytest.raises(UserError, match=message), explaining_failures(tiny_config("INPUT.CACHE.MEGABYTES 7")):
        allocate()


def test_steps_leave_no_tensors_behind(root):
    shutil.rmtree(root / "run")
    trainer, counts = build_trainer(config(root, "SOLVER.MAX_ITER 8")), []
    with closing(trainer.build_train_loader(trainer.cfg)) as steps:
        for batches in steps:
            trainer.run_step(batches)
            if trainer.step in (4, 8):
                gc.collect()
                counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
    assert counts[0] == counts[1]


def test_the_collector_leaves_the_labels_alone_while_steps_are_loaded(root):
    def is_visited():
        return any(each is trainer.data.labeled for each in gc.get_objects())

    trainer = build_trainer(config(root, "SOLVER.MAX_ITER 5"), resume=True)
    with closing(trainer.build_train_loader(trainer.cfg)) as steps:
        next(steps)
        assert not is_visited()
    assert is_visited()


def test_workers_share_the_labels_instead_of_copying_them(root):
    trainer = build_trainer(config(root, "SOLVER.MAX_ITER 5 DATALOADER.NUM_WORKERS 1"), resume=True)
    samples = MicroBatches(trainer.cfg, trainer.data, 1)._labeled._samples
    assert samples[0] == samples[0] and samples[0] is not samples[0]  # from one buffer, whose pages stay shared

    class Frozen:
        def __getitem__(self, _):
            return gc.get_freeze_count()

    with loading(Frozen(), trainer.cfg, [0]) as counts:
        assert next(counts) > gc.get_freeze_count() + 100_000  # so the collector leaves the parent's objects alone


def test_scores_follow_labels_that_have_changed(root):
    shutil.rmtree(root / "run")
    trainer = train(config(root, "SOLVER.MAX_ITER 1 MODEL.ROI_HEADS.SCORE_THRESH_TEST 0"))
    found = TrainedRun(root / "run", threshold=0).detect_all(trainer.test_sets[0].samples)
    labels = [
        {
            "image_id": number,
            "category_id": int(each.classes[0]) + 1,
            "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]],
        }
        for number, each in enumerate(found, start=1)
        for box in each.boxes[:1].tolist()
    ]
    before = json.loads((root / "run" / "results.json").read_text())["teacher1"]["AP"]
    relabel(root / "val.json", lambda content: content.update(annotations=labels))
    evaluate_weights(config(root, f"MODEL.ROI_HEADS.SCORE_THRESH_TEST 0 MODEL.WEIGHTS {root}/run/model_final.pth"))
    assert json.loads((root / "run" / "results.json").read_text())["teacher1"]["AP"] > before + 10


def test_a_run_of_a_newer_format_is_refused(root):
    relabel(root / "run" / "split.json", lambda content: content.update(cst_d2_format=2))
    for use in (TrainedRun, lambda run: write_report([run]), lambda _: train(config(root), resume=True)):
        with pytest.raises(UserError, match="has format 2, which needs a newer cst_d2"):
            use(root / "run")


def test_a_signal_that_lands_in_a_finaliser_still_stops_an_evaluation():
    class Unlucky:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    stop = StopRequest()
    with pytest.raises(Stopped, match="Step 8 is saved"), stop.deferred(), stop.immediate(8):
        Unlucky()
        time.sleep(60)


def test_a_stop_while_the_workers_are_sent_home_is_not_taken_for_their_death(monkeypatch):
    def interrupted(_):
        monkeypatch.undo()
        raise Stopped(signal.SIGTERM)

    monkeypatch.setattr("torch.utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers", interrupted)
    with pytest.raises(Stopped), loading(range(9), tiny_config("DATALOADER.NUM_WORKERS 1")) as items:
        assert next(items) == 0
    time.sleep(0.3)  # PyTorch would raise from its handler of SIGCHLD
    assert not multiprocessing.active_children()
