"""How the options of `cst-d2 train` reach a run. Training itself is left out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import typer
from pictures import labeled, photos
from typer.testing import CliRunner

import cst_d2
from cst_d2.commands.app import app
from cst_d2.config.files import dump_config
from cst_d2.planning.options import TrainOptions
from cst_d2.planning.start import Start
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.errors import UserError


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def listed(run, role):
    return [image["file_name"] for image in json.loads((run / "data" / f"{role}.json").read_text())["images"]]


@pytest.fixture
def launched(monkeypatch):
    """The configs that were handed to the trainer."""
    configs = []

    def train(cfg, folder, processes):
        folder.config.write_text(dump_config(cfg))
        configs.append(cfg)

    monkeypatch.setattr("cst_d2.planning.pipeline._train", train)
    return configs


@pytest.fixture
def data(tmp_path):
    for at, name in enumerate(("a", "b", "p", "q")):
        labeled(tmp_path / "data" / name, photos(range(5 * at, 5 * at + 5)))
    return tmp_path / "data"


def both(data):
    return (
        "--labeled",
        data / "a.json",
        "--labeled",
        data / "b.json",
        "--unlabeled",
        data / "p",
        "--unlabeled",
        data / "q",
    )


def test_the_command_and_the_function_train_on_the_union_of_their_data(data, tmp_path, launched):
    cli("train", *both(data), "--out", tmp_path / "run", "--seed", 3, "SOLVER.MAX_ITER", 40)
    sets = {"labeled": [str(data / "a.json"), data / "b.json"], "unlabeled": [data / "p", data / "q"]}
    run = cst_d2.train(**sets, out=str(tmp_path / "again"), seed=3, settings={"SOLVER.MAX_ITER": 40})
    assert sorted(listed(run, "labeled") + listed(run, "val")) == sorted(map(str, data.glob("[ab]/*")))
    assert sorted(listed(run, "unlabeled")) == sorted(map(str, data.glob("[pq]/*")))
    assert listed(run, "labeled") == listed(tmp_path / "run", "labeled")
    assert launched[0] == launched[1]


def test_the_runs_folder_is_enough_to_resume(data, tmp_path, launched):
    run = tmp_path / "run"
    cli("train", *both(data), "--out", run, "--seed", 3, "--empty-is-background", "SOLVER.MAX_ITER", 40)
    cli("train", "--out", run, "--resume")
    RunFolder(run).config.unlink()  # as if it had been killed before its first step
    cli("train", "--out", run, "--resume")
    assert [(cfg.SEED, cfg.SOLVER.MAX_ITER) for cfg in launched] == [(3, 40)] * 3
    with pytest.raises(UserError, match="started with --seed 3, so it cannot be resumed with --seed 0"):
        cli("train", "--out", run, "--resume", "--seed", 0)
    with pytest.raises(UserError, match="holds no run"):
        cli("train", "--out", tmp_path / "other", "--resume")
    assert not (tmp_path / "other").exists()


def test_a_run_follows_moved_data_after_the_run_that_it_started_from_is_gone(data, tmp_path, launched):
    first = cst_d2.train(labeled=data / "a.json", out=tmp_path / "first", settings={"SOLVER.MAX_ITER": 40})
    torch.save({"model": {"scales": torch.ones(3)}}, RunFolder(first).best)
    cli("train", *both(data), "--out", run := tmp_path / "run", "--init", first, "SOLVER.MAX_ITER", 40)
    held, moved = listed(run, "val"), data.rename(tmp_path / "moved")
    assert set(listed(first, "val")) <= set(held)
    shutil.rmtree(first)
    with pytest.raises(UserError, match="name its new place"):
        cli("train", "--out", run, "--resume")
    cli("train", *both(moved), "--out", run, "--resume")
    assert listed(run, "val") == [file.replace(str(data), str(moved)) for file in held]


def test_a_name_that_the_function_does_not_know_is_one_error(data, tmp_path):
    with pytest.raises(UserError, match="method must be one of cst, ut, supervised, not 'mean'"):
        cst_d2.train(labeled=data / "a.json", out=tmp_path / "run", method="mean")


def test_every_option_that_takes_one_value_is_refused_when_repeated():
    options = [
        (name, option)
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        if option.opts[0].startswith("--") and not option.multiple
    ]
    assert len(options) > 40
    for name, option in options:
        with pytest.raises(UserError, match=f"{option.opts[0]} is given 2 times"):
            cli(name, *[option.opts[0], *["1"] * option.nargs * (not option.is_flag)] * 2)


def test_the_groups_are_recorded_and_held_on_resuming(data, tmp_path, launched):
    run = tmp_path / "run"
    cli("train", *both(data), "--out", run, "--group", "IMG(?=_000[2-7])", "SOLVER.MAX_ITER", 40)
    group = {f"IMG_000{number}.png" for number in range(2, 8)}  # three images of each folder
    assert listed(run, "val") and group <= {Path(file).name for file in listed(run, "labeled")}
    cli("train", "--out", run, "--resume")
    with pytest.raises(UserError, match=r"started with --group IMG\(.*cannot be resumed with --group IMG"):
        cst_d2.train(out=run, resume=True, group="IMG")


def test_a_group_that_is_no_regular_expression_is_one_error(data, tmp_path):
    with pytest.raises(UserError, match="--group"):
        cli("train", *both(data), "--out", tmp_path / "run", "--group", "(")


def test_the_user_says_what_many_images_without_boxes_are(data, tmp_path, launched):
    coco = json.loads((data / "a.json").read_text())
    with_boxes = {image["id"] for image in coco["images"][:2]}
    coco["annotations"] = [label for label in coco["annotations"] if label["image_id"] in with_boxes]
    (data / "a.json").write_text(json.dumps(coco))
    command = ("train", "--labeled", data / "a.json", "--val", data / "b.json", "SOLVER.MAX_ITER", 40, "--out")

    with pytest.raises(UserError, match=r"3 of the 5 images.*--empty-is-unlabeled"):
        cli(*command, tmp_path / "undecided")
    cli(*command, tmp_path / "background", "--empty-is-background")
    assert len(listed(tmp_path / "background", "labeled")) == 5
    cli(*command, tmp_path / "pool", "--empty-is-unlabeled")
    assert [len(listed(tmp_path / "pool", role)) for role in ("labeled", "unlabeled")] == [2, 3]
    with pytest.raises(UserError, match="cannot be resumed with --empty-is-background"):
        cli("train", "--out", tmp_path / "pool", "--resume", "--empty-is-background")


def test_a_run_that_adds_labels_keeps_the_earlier_validation_set_and_groups(data):
    first, val = data / "a.json", data / "p.json"
    start = Start("", "", earlier_options=TrainOptions(labeled=first, val=val, group="x").as_json())
    added = start.with_earlier_validation(TrainOptions(labeled=[first, data / "b.json"]))
    assert (Path(added.val), added.group) == (val, "x")
    assert start.with_earlier_validation(TrainOptions(labeled=data / "b.json")).val is None
    assert start.with_earlier_validation(TrainOptions(labeled=first, val="own.json")).val == "own.json"
