"""The trainer as a researcher extends it."""

import copy
import json
import re

import pytest
import torch
from detectron2.engine import HookBase, TrainerBase, hooks
from detectron2.modeling import BACKBONE_REGISTRY
from detectron2.utils.events import CommonMetricPrinter, JSONWriter
from helpers import GUESSING, ROOT, metrics, random_batch, same_tensors, tiny_config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cst_d2
from cst_d2 import CycleTrainer
from cst_d2.config.files import dump_config, load_config
from cst_d2.engine.jobs import evaluate_weights
from cst_d2.modeling.detector import DETECTOR_REGISTRY
from cst_d2.report import write_report
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("shapes")


@pytest.fixture(autouse=True)
def without_report(monkeypatch):
    monkeypatch.setattr("cst_d2.report.trainer.write_report", lambda runs: None)


def test_the_examples_in_the_docs_train(tmp_path, monkeypatch):
    for registry in (BACKBONE_REGISTRY, DETECTOR_REGISTRY):
        monkeypatch.setattr(registry, "_obj_map", dict(registry._obj_map))
    monkeypatch.chdir(tmp_path)
    cfg = tiny_config(
        f"{GUESSING} TEST.DETECTIONS_PER_IMAGE 100 SOLVER.MAX_ITER 3 SEMISUPNET.BBOX_THRESHOLD 0.01 OUTPUT_DIR run"
    )
    (tmp_path / "my_config.yaml").write_text(dump_config(cfg))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL):
        exec(block, names)

    run, trainer, results = tmp_path / "run_extended", names["trainer"], names["results"]
    assert isinstance(trainer, TrainerBase) and results == json.loads((run / "results.json").read_text())
    stored = load_config(run / "config.yaml")
    assert (stored.MY_KEY, stored.DATASETS.TRAIN) == (1, ("my_train",))
    (teacher, _) = cst_d2.load(run).teachers
    assert {type(teacher), type(teacher.backbone)} <= {each for each in names.values() if isinstance(each, type)}
    assert write_report([run]).exists()

    assert all(figures["count"]["error"] > 0 for figures in results.values())
    assert [line["iteration"] for line in metrics(run) if "weight_norm" in line] == [1, 2, 3]
    logged = {"weight_norm", "fused/count/error", "teacher1/bbox/AP", "loss/unlabeled", "time", "data_time"}
    assert logged < set(EventAccumulator(str(run)).Reload().Tags()["scalars"])

    first = load_config("run/config.yaml", ["MODEL.WEIGHTS", "run/model_final.pth", "OUTPUT_DIR", "again"])
    evaluate_weights(first, trainer.build_evaluator)
    scores = json.loads((tmp_path / "again" / "results.json").read_text())["teacher1"]
    assert scores["bbox"]["AP50"] == pytest.approx(scores["AP50"]) and scores["AP50"] > 0  # Detectron2 reads the labels


class Counter(HookBase):
    steps = 0

    def after_step(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Customised(CycleTrainer):
    def build_hooks(self):
        self.counter = Counter()
        return [self.counter, *super().build_hooks()]

    def build_writers(self):
        return [*super().build_writers(), JSONWriter(f"{self.cfg.OUTPUT_DIR}/stock.json"), CommonMetricPrinter(9)]

    @classmethod
    def build_optimizer(cls, cfg, model):
        return torch.optim.RMSprop([each for each in model.students.parameters() if each.requires_grad], 1e-4)

    def build_train_loader(self, cfg):
        self.first_loaded = self.start_iter
        return ([*batches] for batches in super().build_train_loader(cfg))


def test_stock_hooks_and_writers_and_another_optimiser_work_and_resume(tmp_path):
    def run(name, steps, *, stock=False):
        settings = (
            f"SOLVER.MAX_ITER {steps} SEMISUPNET.BURN_UP_STEP 1 SOLVER.WARMUP_ITERS 0 TEST.EVAL_PERIOD {2 * stock}"
        )
        settings += " SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False" + " DATASETS.TEST ()" * (not stock)
        trainer = Customised(tiny_config(settings, "OUTPUT_DIR", tmp_path / name))
        if stock:
            saving = hooks.PeriodicCheckpointer(trainer.checkpointer, 2)
            best = hooks.BestCheckpointer(2, trainer.checkpointer, "teacher1/AP50")
            scoring = hooks.EvalHook(2, lambda: {"mine": {"step": trainer.step}})
            trainer.register_hooks([hooks.IterationTimer(), hooks.LRScheduler(), saving, best, scoring])
        trainer.resume_or_load(resume=True)
        trainer.train()
        return trainer

    whole, _, resumed = run("whole", 3, stock=True), run("broken", 2), run("broken", 3)
    assert same_tensors(whole.model.state_dict(), resumed.model.state_dict())
    assert (resumed.counter.steps, resumed.first_loaded, resumed.iter) == (3, 2, 3)
    saved = {file.name for file in (tmp_path / "whole" / "hooks").glob("*.pth")}
    assert saved == {"model_0000001.pth", "model_best.pth", "model_final.pth"}
    assert [(line["iteration"], line["mine/step"]) for line in metrics(whole.folder.path) if "mine/step" in line] == [
        (2, 2),
        (3, 3),
    ]
    stock = [json.loads(line) for line in (tmp_path / "whole" / "stock.json").read_text().splitlines()]
    assert [line["iteration"] for line in stock if "teacher1/AP" in line and "loss/labeled" in line] == [1, 2]


def test_an_optimiser_for_the_students_also_trains_the_control(tmp_path):
    trainer = Customised(tiny_config("SEMISUPNET.CONTROL True", "OUTPUT_DIR", tmp_path))
    (student, _), (control, _) = trainer.model.students, trainer.control.students
    start = copy.deepcopy(control.state_dict())
    trainer.run_step([random_batch(unlabeled=False)])
    assert same_tensors(control.state_dict(), student.state_dict()) and not same_tensors(control.state_dict(), start)
    trainer.run_step([random_batch()])
    assert not same_tensors(control.state_dict(), student.state_dict())


def test_the_trainer_leaves_the_hosts_allocator_alone(tmp_path, monkeypatch):
    libraries = []
    monkeypatch.setattr("ctypes.CDLL", lambda name, *_, **__: libraries.append(name))
    CycleTrainer(tiny_config("SOLVER.MAX_ITER 1 DATASETS.TEST ()", "OUTPUT_DIR", tmp_path)).train()
    assert None not in libraries  # that is the C library, whose `mallopt` only the commands call


def test_a_hook_whose_state_could_not_be_loaded_spoils_no_checkpoint(tmp_path):
    trainer = Customised(tiny_config("SOLVER.MAX_ITER 1", "OUTPUT_DIR", tmp_path))
    trainer.counter.state_dict = lambda: {"file": tmp_path}
    with pytest.raises(UserError, match=r"Counter\.state_dict\(\) may hold only tensors"):
        trainer.train()
    assert not trainer.folder.has_checkpoint()


def test_a_trainer_does_not_write_over_a_run_that_began_after_it(tmp_path):
    late, early = (
        CycleTrainer(tiny_config("SOLVER.MAX_ITER 1 DATASETS.TEST ()", "OUTPUT_DIR", tmp_path)) for _ in "ab"
    )
    late.resume_or_load(resume=True)
    early.train()
    with pytest.raises(UserError, match="Another job has written"):
        late.train()


def test_unknown_keys_are_taken_from_a_stored_config_alone(tmp_path):
    cfg = tiny_config()
    cfg.DATALOADER.REPEAT_SQRT, cfg.MINE = True, type(cfg)({"SIZES": [1, 2]})  # the first is in Detectron2's git main
    (file := tmp_path / "config.yaml").write_text(dump_config(cfg))
    with pytest.raises(UserError, match=r"DATALOADER\.REPEAT_SQRT|MINE"):
        load_config(file)
    (tmp_path / "split.json").write_text("{}")
    assert load_config(file, ["MINE.SIZES", "[3]"]).MINE.SIZES == [3]
    (new := tmp_path / "new.yaml").write_text("_BASE_: config.yaml\n")
    assert load_config(new).DATALOADER.REPEAT_SQRT
    new.write_text("_BASE_: config.yaml\nSOLVER: {MAX_ITERS: 3}")
    with pytest.raises(UserError, match=r"SOLVER\.MAX_ITERS"):
        load_config(new)


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "words", "- SEED", "SOLVER: 3", "SOLVER:", "VERSION: 9"])
def test_a_config_file_without_settings_is_one_message(text, tmp_path):
    (tmp_path / "base.yaml").write_text(text)
    (tmp_path / "child.yaml").write_text("_BASE_: base.yaml")
    for name in ("base", "child"):
        with pytest.raises(UserError, match=r"yaml is not a valid config"):
            load_config(tmp_path / f"{name}.yaml")
