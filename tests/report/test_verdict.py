import json
import shlex

import pytest
import yaml

from cst_d2.report.record import Record
from cst_d2.report.verdict import judge

CLASSES = ["ant", "bee", "cat", "dog"]
# Truth, guess and count; 4 is the background. F1 is 0.9 for ant, 0.5 for bee and 0.1 for cat. There are two dogs.
CONFUSION = [[0, 0, 9], [0, 4, 1], [4, 0, 1], [1, 1, 5], [1, 2, 5], [4, 1, 5], [2, 2, 1], [2, 4, 13], [3, 3, 2]]


def verdict(folder, scores, steps=100, usual_steps=100, **figures):
    (folder / "data").mkdir(parents=True)
    semi = {"PAIRS": 1, "BURN_UP_STEP": 0, "UNSUP_LOSS_WEIGHT": 0}
    (folder / "config.yaml").write_text(yaml.safe_dump({"SEMISUPNET": semi, "SOLVER": {"MAX_ITER": 100}}))
    rows = [{"iteration": step, "teacher1/AP": ap} for step, ap in scores.items()] + [{"iteration": steps, "lr": 1}]
    (folder / "metrics.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    scored = {
        "results.json": {"teacher1": {"AP_per_class": dict.fromkeys(CLASSES, 1.0), "images": 40} | figures},
        "evidence.json": {"validation": {"scores": {}, "confusion": CONFUSION}},
    }
    for name, content in ({"data/request.json": {"usual_steps": usual_steps}} | (scored if scores else {})).items():
        (folder / name).write_text(json.dumps(content))
    return judge(Record(folder, "run"))


def test_each_class_is_graded_by_its_counts_and_the_weakest_is_the_one_to_label(tmp_path):
    said = verdict(tmp_path, {75: 30.0, 100: 30.2})
    assert said.findings == [
        "This class works: ant (9 of 10 found, 1 false).",
        "This class works in part: bee (5 of 10 found, 5 false).",
        "This class does not work yet: cat (1 of 14 found, 5 false).",
        "The validation images show too few objects to judge dog.",
        "AP went from 30.0 by step 75 to 30.2 at the end, so more labels are likely to add more than a longer run.",
    ]
    assert "cat, bee" in said.steps[0][0] and [each.split()[1] for _, each in said.steps] == ["suggest", "predict"]


@pytest.mark.parametrize("name", ["run", "my run; rm x", "-run"])
def test_a_run_that_was_still_improving_gets_a_command_that_a_shell_reads_right(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = shlex.split(verdict(tmp_path / name, {75: 30.0, 100: 33.0}).steps[0][1])
    assert command == ["cst-d2", "train", "--out", f"./{name}", "--resume", "SOLVER.MAX_ITER", "200"]


@pytest.mark.parametrize(
    ("scores", "settings", "said", "advises_longer"),
    [
        ({25: 20.0, 50: 27.0, 75: 30.0, 100: 30.0}, {}, "from 27.0 by step 50 to 30.0", True),  # a cosine's flat end
        ({25: 35.0, 50: 30.0, 100: 33.0}, {}, "more labels", False),  # a recovery from a dip
        ({50: 30.0, 100: 30.0}, {"usual_steps": 1000}, "The run was short", True),
        ({50: 30.0, 100: 30.0}, {"usual_steps": 1000, "images": 4}, "The run was short", True),
        ({50: 20.0, 100: 30.0}, {"images": 4}, "too few to tell", False),
    ],
)
def test_a_longer_run_is_advised_by_its_length_and_its_second_half(scores, settings, said, advises_longer, tmp_path):
    judged = verdict(tmp_path, scores, **settings)
    assert said in judged.findings[-1] and ("MAX_ITER 200" in str(judged)) == advises_longer


@pytest.mark.parametrize("images", [4, 40])
def test_ap_and_counts_come_with_intervals_and_few_images_are_said_to_be_few(images, tmp_path):
    counting = {"count_mae": 1.25, "interval": [-0.2, 0.31]}
    figures = {"AP": 30.0, "AP_interval": [21.2, 38.8], "cross_validated": counting, "images": images}
    said = str(verdict(tmp_path, {100: 30.0}, **figures))
    assert "AP is 30.0" in said and "21 to 39" in said and "-20% to +31%" in said
    assert ("too few images to know" in said) == (images == 4)


def test_no_interval_is_made_up_for_two_images(tmp_path):
    said = str(verdict(tmp_path, {100: 30.0}, AP=30.0, AP_interval=None, cross_validated=None, images=2))
    assert "Too few show objects to know" in said and "95%" not in said


def test_an_unfinished_or_unscored_run_is_not_judged(tmp_path):
    assert verdict(tmp_path / "a", {}, steps=40).steps[0][1].endswith("--resume")
    assert "not known" in str(verdict(tmp_path / "b", {}))


@pytest.mark.parametrize(
    ("scored_steps", "best_step", "said"),
    [
        ([25], 25, "so what those add is not known yet"),
        ([25, 100], 25, "No later step, with those images, has scored higher"),
        ([25, 100], 100, "The unlabelled images added 2.0 AP"),
    ],
)
def test_unlabelled_images_are_judged_only_by_a_network_that_has_trained_on_them(
    scored_steps, best_step, said, tmp_path
):
    verdict(tmp_path, dict.fromkeys(scored_steps, 30.0), steps=scored_steps[-1])
    semi = {"PAIRS": 1, "BURN_UP_STEP": 40, "UNSUP_LOSS_WEIGHT": 1}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"SEMISUPNET": semi, "SOLVER": {"MAX_ITER": 100}}))
    figures = {"AP_per_class": dict.fromkeys(CLASSES, 1.0), "step": best_step}
    gain = {"network": "teacher1", "AP": 2.0, "interval": None}
    results = {"teacher1": figures | {"AP": 30.0}, "supervised": figures | {"AP": 28.0, "gain": gain}}
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert said in judge(Record(tmp_path, "run")).findings[0]


@pytest.mark.parametrize(
    ("starved", "threshold", "said"),
    [(1, 0.45, "BBOX_THRESHOLD 0.45 would match"), (1, 0, "Lengthen SEMISUPNET.BURN_UP_STEP"), (0, 0.45, "ant")],
)
def test_a_starved_run_is_told_so_first(starved, threshold, said, tmp_path):
    verdict(tmp_path, {100: 30.0})
    with (tmp_path / "metrics.json").open("a") as log:
        print(
            json.dumps({"iteration": 100, "pseudo/starved": starved, "pseudo/matching_threshold": threshold}), file=log
        )
    run = Record(tmp_path, "run")
    run.settings["SEMISUPNET.BBOX_THRESHOLD"] = 0.7
    assert said in judge(run).findings[0]
