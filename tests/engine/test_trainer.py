import copy
import json

import pytest
import torch
from helpers import GUESSING, metrics, random_batch, same_tensors, tiny_config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from cst_d2.engine.jobs import build_trainer, evaluate_weights, train
from cst_d2.engine.trainer import Trainer
from cst_d2.modeling.build import build_detector
from cst_d2.solver.optimizer import StudentOptimizer
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("shapes")
LOGGED = "pseudo-labels per image", "consistency", "left", "step time", "data time", "peak memory"


def config(folder, settings=""):
    return tiny_config(
        f"SEMISUPNET.BBOX_THRESHOLD 0.01 MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.01 {settings}", "OUTPUT_DIR", folder
    )


def final(folder):
    return torch.load(folder / "model_final.pth", weights_only=True)


class Killed(Exception):
    pass


def train_until(step, cfg, monkeypatch):
    run_step = Trainer.run_step

    def dying(self):
        if self.step == step:
            raise Killed
        run_step(self)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "run_step", dying)
        train(cfg, resume=True)


@pytest.mark.parametrize("scaled", [False, True])
def test_resuming_in_burn_in_at_the_copy_and_in_the_cycle_changes_nothing(scaled, tmp_path, monkeypatch):
    if scaled:  # the loss scaler of fp16, without its slow arithmetic
        scaler = torch.amp.GradScaler
        monkeypatch.setattr(torch.amp, "GradScaler", lambda device, enabled: scaler(device, 4.0, growth_interval=3))
    settings = "SOLVER.MAX_ITER 8 SEMISUPNET.BURN_UP_STEP 4 SOLVER.CHECKPOINT_PERIOD 2 DATASETS.TEST ()"
    settings += " SOLVER.IMG_PER_BATCH_LABEL 1 SOLVER.IMG_PER_BATCH_UNLABEL 1"
    train(config(tmp_path / "whole", settings))
    for step in (7,) if scaled else (1, 3, 4, 7):
        train_until(step, config(tmp_path / "broken", settings), monkeypatch)
    assert [path.name for path in sorted((tmp_path / "broken").glob("*.pth"))] == [
        "model_0000004.pth",
        "model_0000006.pth",
    ]
    train(config(tmp_path / "broken", settings), resume=True)

    whole, broken = final(tmp_path / "whole"), final(tmp_path / "broken")
    assert same_tensors(whole["model"], broken["model"])
    torch.testing.assert_close(whole["optimizer"]["state"], broken["optimizer"]["state"], rtol=0, atol=0)
    assert whole["scaler"] == broken["scaler"]
    assert whole["scaler"].get("scale") == (16 if scaled else None)
    logs = [
        [(m["iteration"], m.get("lr"), m.get("loss/labeled")) for m in metrics(tmp_path / n)]
        for n in ("whole", "broken")
    ]
    assert logs[0] == logs[1]


def test_a_run_is_never_overwritten_but_can_be_made_longer(tmp_path):
    train(config(tmp_path, "SOLVER.MAX_ITER 1"))
    with pytest.raises(UserError, match="already holds a run"):
        train(config(tmp_path))
    with pytest.raises(UserError, match=r"started with MODEL\.FPN\.OUT_CHANNELS 8"):
        train(config(tmp_path, "MODEL.FPN.OUT_CHANNELS 16"), resume=True)
    with pytest.raises(UserError, match=r"are not in .*split\.json"):
        train(config(tmp_path, "DATALOADER.RANDOM_DATA_SEED 5"), resume=True)
    with pytest.raises(UserError, match="started with SEED 0"):
        train(config(tmp_path, "SEED 5"), resume=True)
    trainer = train(config(tmp_path, "SOLVER.MAX_ITER 3 SOLVER.MOMENTUM 0.5"), resume=True)
    assert trainer.optimizer.param_groups[0]["momentum"] == 0.5
    assert final(tmp_path)["step"] == 3


def test_a_run_leaves_its_figures_and_eval_only_repeats_them(tmp_path):
    train(config(tmp_path, f"{GUESSING} TEST.EVAL_PERIOD 1 MODEL.ROI_HEADS.NUM_CLASSES 7"))
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["teacher1", "teacher2", "fused"]
    assert len(final(tmp_path)["model"]["teachers.0.roi_heads.box_predictor.cls_score.bias"]) == 81
    assert len(json.loads((tmp_path / "split.json").read_text())["labeled"]) == 4

    scores = {line["iteration"]: line["teacher1/AP"] for line in metrics(tmp_path) if "teacher1/AP" in line}
    best = torch.load(tmp_path / "model_best.pth", weights_only=True)
    assert list(scores) == [1, 2, 3, 4]
    assert scores[best["step"]] == best["AP"] == max(scores.values()) > 0

    assert 0 < metrics(tmp_path)[0]["data_time"] < metrics(tmp_path)[0]["time"]
    assert 100 < metrics(tmp_path)[0]["peak_memory_mb"] < 100_000
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
    assert {"loss/labeled", "pseudo/per_image", "pseudo/consistency", "pseudo_per_image/person", "eta_seconds"} < set(
        tags
    )
    assert all(words in (tmp_path / "log.txt").read_text() for words in LOGGED)

    evaluate_weights(config(tmp_path / "again", f"{GUESSING} MODEL.WEIGHTS {tmp_path}/model_final.pth"))
    assert json.loads((tmp_path / "again" / "results.json").read_text()) == results

    torch.save(
        {"model": build_detector(tiny_config("MODEL.ROI_HEADS.NUM_CLASSES 80")).state_dict()}, tmp_path / "stock.pth"
    )
    evaluate_weights(config(tmp_path, f"MODEL.WEIGHTS {tmp_path}/stock.pth"))
    assert list(json.loads((tmp_path / "eval" / "stock" / "results.json").read_text())) == ["teacher1"]
    assert json.loads((tmp_path / "results.json").read_text()) == results


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_trains_as_fp32_does(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.solver.precision.reduced_dtype", lambda device: dtype)
    losses = []
    for enabled in (False, True):
        trainer = build_trainer(config(tmp_path, f"SOLVER.AMP.ENABLED {enabled}"))
        trainer.run_step([random_batch()])
        losses.append(trainer.losses.means()["loss/labeled"])
    assert trainer.student_optimizer.scaler.is_enabled() == (dtype is torch.float16)
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


def test_a_run_that_ends_in_burn_in_saves_trained_teachers(tmp_path):
    start = copy.deepcopy(build_trainer(config(tmp_path)).model.teachers.state_dict())
    trainer = train(config(tmp_path, "SOLVER.MAX_ITER 1"))
    best = {
        key.removeprefix("teachers."): value for key, value in torch.load(tmp_path / "model_best.pth")["model"].items()
    }
    assert same_tensors(best, trainer.model.students.state_dict())
    assert not same_tensors(best, start)


def test_a_non_finite_step_is_skipped_and_a_run_of_them_stops(tmp_path, monkeypatch):
    backward, poisoned = StudentOptimizer.backward, True
    monkeypatch.setattr(
        StudentOptimizer, "backward", lambda self, loss: backward(self, loss * (torch.inf if poisoned else 1))
    )
    trainer = build_trainer(config(tmp_path))
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.run_step([random_batch()])
    assert same_tensors(before, trainer.model.state_dict())
    poisoned = False
    trainer.run_step([random_batch()])
    assert (trainer.student_optimizer.skipped, trainer.student_optimizer.skipped_in_a_row) == (1, 0)
    assert all(tensor.isfinite().all() for tensor in trainer.model.state_dict().values())
    poisoned = True
    with pytest.raises(UserError, match="not finite in the 3 steps up to step 3"):
        train(config(tmp_path, "SOLVER.MAX_SKIPPED_STEPS 3"))


def test_accumulated_micro_batches_give_plain_sgd_on_the_whole_batch():
    torch.manual_seed(0)
    cfg = tiny_config("SOLVER.BASE_LR 0.1 SOLVER.WARMUP_FACTOR 0.5 SOLVER.WEIGHT_DECAY 0.01")
    plain = nn.Conv2d(3, 4, 3)
    ours = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    ours_optimizer, optimizer = (
        StudentOptimizer(cfg, [ours]),
        torch.optim.SGD(plain.parameters(), 0.1, 0.9, weight_decay=0.01),
    )
    for step, lr in enumerate([0.05, 0.075, 0.1, 0.1]):
        images = torch.randn(5, 3, 6, 6)
        for part in images.split(2):
            ours_optimizer.backward(ours(part).square().mean() * len(part) / 5)
        ours_optimizer.step(step)
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = lr
        plain(images).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_the_logged_learning_rate_is_not_the_backbones():
    cfg = tiny_config("SOLVER.BASE_LR 0.1 SOLVER.WARMUP_ITERS 0 SOLVER.BACKBONE_LR_FACTOR 0.1")
    backbone = nn.ModuleDict({"bottom_up": nn.Linear(1, 1), "neck": nn.Linear(1, 1)})
    optimizer = StudentOptimizer(cfg, [nn.ModuleDict({"backbone": backbone})])
    optimizer.step(1)
    assert (optimizer.optimizer.param_groups[0]["lr"], optimizer.lr) == pytest.approx((0.01, 0.1))


def test_the_loss_scalers_own_overflows_are_not_counted_as_divergence(monkeypatch):
    monkeypatch.setattr("cst_d2.solver.precision.reduced_dtype", lambda device: torch.float16)
    layer = nn.Linear(1, 1, bias=False)
    optimizer, start = StudentOptimizer(tiny_config("SOLVER.AMP.ENABLED True"), [layer]), layer.weight.item()

    def step(value):
        with optimizer.precision.autocast():
            optimizer.backward(layer(torch.tensor([value])).float().sum())
        optimizer.step(0)
        return optimizer.skipped.item(), optimizer.skipped_in_a_row.item(), layer.weight.item() != start

    # The scale starts at 2^16, and the gradient fits 16 bits once it is 2^13.
    assert [step(4.0) for _ in range(4)] == [(0, 0, False)] * 3 + [(0, 0, True)]
    assert step(torch.nan) == (1, 1, True)
