import csv
import json
import os
import shlex
import subprocess
import sys

import miniature
import pytest
import yaml
from helpers import GUESSING, NARROW, ROOT
from typer.testing import CliRunner

from cst_d2.commands.app import app
from cst_d2.config.files import dump_config, load_config
from cst_d2.report.record import Record
from cst_d2.tables.commands import count_runs, job_array, launch_commands
from cst_d2.tables.filling import Figure, fill_tables
from cst_d2.tables.formats import FORMATS
from cst_d2.tables.hours import MICRO_BATCH_SECONDS, describe_hours
from cst_d2.tables.paper import TABLES
from cst_d2.utils.errors import UserError

ALL = list(TABLES)


def write_run(folder, config, ap, settings="", seed=0, own=None, steps=None):
    cfg = load_config(ROOT / "configs" / f"{config}.yaml", ["SEED", seed, *settings.split()])
    (folder / "data").mkdir(parents=True)
    (folder / "config.yaml").write_text(dump_config(cfg))
    (folder / "split.json").write_text(json.dumps({"labeled": ["a"] * 20, "unlabeled_images": 9}))
    (folder / "metrics.json").write_text(
        json.dumps({"iteration": steps or cfg.SOLVER.MAX_ITER, "teacher1/AP": ap}) + "\n"
    )
    scores = {"teacher1": ap, "teacher2": 99, "fused": ap + 1}
    results = {name: {"AP": value, "AP50": value + 30, "images": 50} for name, value in scores.items()}
    (folder / "results.json").write_text(json.dumps(results))
    if own is not None:
        (folder / "data" / "request.json").write_text(json.dumps({"labeled_count": 20, "settings": own}))


def yours(table):
    return {key: figure for key, figure in table.figures.items() if key[2] != "Paper"}


def text(kind, *paths, numbers=ALL):
    return "\n".join(FORMATS[kind](*fill_tables(paths, numbers)))


def test_every_config_lands_in_its_own_cells_and_no_other(tmp_path):
    configs = sorted({cell.config for table in TABLES.values() for cell in table.cells})
    for ap, config in enumerate(configs):
        write_run(tmp_path / config, config, ap)
    tables, notes = fill_tables([tmp_path], ALL)
    assert notes == [] and len(configs) == 30
    for filled in tables:
        assert yours(filled) == {
            (cell.row, cell.column, "Yours"): Figure(
                configs.index(cell.config) + (cell.row == "CST*") + 30 * cell.column.endswith("AP50"), None, 1
            )
            for cell in filled.table.cells
        }


def test_seeds_are_averaged_beside_the_paper_and_the_rest_is_missing(tmp_path):
    for seed, ap in enumerate([21, 22, 26]):
        write_run(tmp_path / f"s{seed}", "coco/cst_1pct", ap, f"DATALOADER.RANDOM_DATA_SEED {seed}", seed)
    write_run(tmp_path / "early", "coco/cst_1pct", 5, seed=3, steps=5000)
    page = " ".join(text("markdown", tmp_path).split())
    assert (
        "| CST | Yours | 23.00 ± 2.65 (3) | missing | missing | missing | missing | | | Paper | 22.20 ± 0.18 |" in page
    )
    assert "| Cycle and DCR | missing | 21.9 |" in page and "not finished or not scored: early." in page
    rows = list(csv.reader(text("csv", tmp_path).splitlines()))
    assert ["Table 1", "CST*", "1%", "Yours", "24", "2.6458", "3", ""] in rows
    assert ["Table 1", "CST*", "2%", "Yours", "", "", "0", "missing"] in rows
    assert r"CST & Yours & 23.00 $\pm$ 2.65 (3) & missing" in " ".join(text("latex", tmp_path).split())


def test_a_run_with_other_settings_is_never_averaged_with_the_papers_recipe(tmp_path):
    write_run(tmp_path / "a", "coco/cst_1pct", 22)
    write_run(tmp_path / "b", "coco/cst_1pct", 10, "SOLVER.MAX_ITER 9000", seed=1)
    write_run(tmp_path / "c", "coco/cst_1pct", 10, "SEMISUPNET.CYCLE False SEMISUPNET.DCR.ENABLED False")
    (table,), notes = fill_tables([tmp_path / "a", tmp_path / "b"], [1])
    assert [table.figures["CST", "1%", source].mean for source in table.sources] == [22, 10, 22.2]
    assert notes == ["[1] The paper's data, but with SOLVER.MAX_ITER 9000. Runs: b."]
    assert fill_tables([tmp_path], [1])[1][-1] == "Left out, as a variant that no table has: c."


def test_own_data_fills_the_methods_and_ablations_though_each_draw_has_its_own_plan(tmp_path):
    single = "SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False"
    write_run(tmp_path / "a", "custom/small", 40, "SOLVER.MAX_ITER 9000", own=[])
    write_run(tmp_path / "b", "custom/small", 42, "SOLVER.MAX_ITER 9200", seed=1, own=[])
    write_run(tmp_path / "c", "custom/small", 39, single, own=[])
    write_run(tmp_path / "d", "custom/small", 35, f"{single} SEMISUPNET.UNSUP_LOSS_WEIGHT 0", own=[])
    (methods, first, fourth), notes = fill_tables([tmp_path], [1, 4])
    assert [figure.mean for figure in methods.figures.values()] == [35, 39, 41, 42] and not yours(first)
    assert {key[0]: figure.runs for key, figure in yours(fourth).items()} == {"Neither": 1, "Cycle and DCR": 2}
    assert len(notes) == 1 and "Not the paper's data: 20 labelled and 50 validation images" in notes[0]


def test_the_default_recipe_has_its_rows_on_own_data_and_on_coco(tmp_path):
    write_run(tmp_path / "own", "custom/vit_small", 40, own=[])
    write_run(tmp_path / "plus", "coco/cst_plus_1pct", 30)
    write_run(tmp_path / "apart", "custom/vit_small", 20, "SEMISUPNET.CYCLE False", own=[])
    (methods, first), _ = fill_tables([tmp_path], [1])
    own, coco = ({key[0]: figure.mean for key, figure in yours(table).items()} for table in (methods, first))
    assert own == {"CST": 40, "CST*": 41, "CST without the cycle": 20, "CST* without the cycle": 21}
    assert coco == {"CST": 30, "CST*": 31}


def test_what_a_user_set_tells_runs_apart_and_one_control_serves_them_all(tmp_path):
    write_run(tmp_path / "a", "custom/small", 40, own=[])
    write_run(tmp_path / "b", "custom/small", 30, "SEMISUPNET.BURN_UP_STEP 5", own=["SEMISUPNET.BURN_UP_STEP"])
    write_run(tmp_path / "c", "custom/small", 35, "SEMISUPNET.UNSUP_LOSS_WEIGHT 0", own=[])
    config = tmp_path / "c" / "config.yaml"  # as an earlier release wrote it
    config.write_text(config.read_text().replace("  PROBE_PERIOD: 1000\n", "").replace("  BLEND_PROB: 0.5\n", ""))
    (methods,), notes = fill_tables([tmp_path], [])
    assert [methods.figures[row, "AP", source].mean for source in methods.sources for row in ("Supervised", "CST")] == [
        35,
        40,
        35,
        30,
    ]
    assert "SEMISUPNET.BURN_UP_STEP 5" in notes[1]


@pytest.mark.parametrize(
    "change", ["SOLVER.IMG_PER_BATCH_LABEL 8 SOLVER.IMG_PER_BATCH_UNLABEL 8", "DATALOADER.SUP_PERCENT 10"]
)
def test_ablations_at_another_size_fill_their_whole_table(change, tmp_path):
    for ap, cell in enumerate(TABLES[4].cells):
        write_run(tmp_path / cell.config, cell.config, ap, change)
    (table,), notes = fill_tables([tmp_path], [4])
    assert [figure.mean for figure in yours(table).values()] == [0, 1, 2, 3] and len(notes) == 1


def test_the_miniatures_rows_share_one_column_and_too_small_a_gain_is_a_failure(tmp_path):
    scores = {"supervised": 50, "ut": 57, "cst": 60, "cycle_only": 58, "dcr_only": 59}
    for row, ap in scores.items():
        write_run(tmp_path / row, f"miniature/{row}", ap)
    (methods, fourth), notes = fill_tables([tmp_path], [4])
    assert len(notes) == 1 and [figure.mean for figure in yours(fourth).values()] == [57, 58, 59, 60]
    assert methods.figures["Supervised", "AP", fourth.sources[0]].mean == 50

    runs = {row: [Record(tmp_path / row, row)] for row in miniature.ROWS}
    for (run,) in runs.values():
        run.results = {"teacher1": {"AP": scores[run.name]}}
    assert miniature.shortfalls(runs) == ["Unbiased Teacher gains 7.0 AP, not 8."]


def add_settings(folder, **settings):
    (folder / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load((folder / "config.yaml").read_text()) | settings))


def test_a_users_own_key_sets_a_run_apart_but_a_default_of_a_later_detectron2_does_not(tmp_path):
    for name, ap, seed in (("a", 22, 0), ("b", 24, 1), ("c", 30, 0)):
        write_run(tmp_path / name, "coco/cst_1pct", ap, seed=seed)
    add_settings(tmp_path / "b", FLOAT32_PRECISION="")
    add_settings(tmp_path / "c", MY={"LOSS": "focal"})
    (table,), notes = fill_tables([tmp_path], [1])
    assert [table.figures["CST", "1%", source].mean for source in table.sources] == [23, 30, 22.2]
    assert notes == ["[1] The paper's data, but with MY.LOSS focal. Runs: c."]


def test_teacher_1_of_each_test_set_counts_whichever_network_is_the_default(tmp_path):
    write_run(run := tmp_path / "a", "coco/cst_1pct", 40, "DATASETS.TEST ('mine','coco_2017_val')")
    for name, ap in (("mine", 40), ("coco_2017_val", 22)):
        (file := run / "inference" / name / "results.json").parent.mkdir(parents=True)
        results = {"teacher1": {"AP": ap, "images": 5}, "teacher2": {"AP": 99, "default": True}}  # and none fused
        file.write_text(json.dumps(results))
    (methods, first), notes = fill_tables([tmp_path], [1])
    assert yours(first) == {("CST", "1%", "Yours"): Figure(22, None, 1)}
    assert [figure.mean for figure in methods.figures.values()] == [40] and notes[0].endswith("Runs: a on mine.")


def test_one_seed_twice_and_a_folder_without_runs_are_errors(tmp_path):
    with pytest.raises(UserError, match="not a run's folder"):
        fill_tables([tmp_path], ALL)
    for name in "ab":
        write_run(tmp_path / name, "coco/ut_1pct", 20)
    with pytest.raises(UserError, match=r"a and .*b belong in one cell"):
        fill_tables([tmp_path], ALL)


def test_a_folders_name_stays_text(tmp_path):
    write_run(tmp_path / r"=1+1 <b>[x](y) \input{z}_%", "coco/ut_1pct", 20, steps=1)
    assert r"=1+1 \<b\>[x]\(y) \\input{z}\_%" in text("markdown", tmp_path)
    assert r"\textbackslash{}input\{z\}\_\%" in text("latex", tmp_path)
    assert list(csv.reader(text("csv", tmp_path).splitlines()))[-1][-1].startswith("Left out")


def test_the_commands_repeat_what_the_paper_repeats():
    assert [len(list(launch_commands([number], None, 8))) for number in ALL] == [63, 15, 5, 4, 2, 3]
    assert len(set(launch_commands([4, 5, 6], 2, 8))) == 14


def test_the_gpu_hours_follow_from_the_schedules_and_the_measured_step():
    assert all(f"{seconds:.3f}" in (ROOT / "docs/speed.md").read_text() for seconds in MICRO_BATCH_SECONDS.values())
    one_pair, two_pairs = MICRO_BATCH_SECONDS.values()
    hours = 5 * 180_000 * 8 * (one_pair + one_pair + two_pairs) / 3600  # five splits of three methods, 32 + 32 images
    assert f"about {round(hours, -1):,.0f} GPU hours. This is an estimate" in describe_hours(count_runs([2], None))


@pytest.fixture
def submit(tmp_path):
    """Runs one task of a job array as Slurm would. `srun` and `scontrol` are stand-ins that note their arguments."""
    (tmp_path / "bin").mkdir()
    for name, text in (("srun", 'echo "srun $1" >>calls; shift; exec "$@"'), ("scontrol", 'echo "$*" >>calls')):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(script, task, *settings, restarts=0):
        (tmp_path / "job.sh").write_text(script), (tmp_path / "calls").write_text("")
        slurm = {"ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": task, "CPUS_PER_TASK": 12, "RESTART_COUNT": restarts}
        env = os.environ | {f"SLURM_{key}": str(value) for key, value in slurm.items()}
        env["PATH"] = f"{tmp_path / 'bin'}:{env['PATH']}"
        command = ["bash", "job.sh", *map(str, settings)]
        done = subprocess.run(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        return done.returncode, done.stdout, (tmp_path / "calls").read_text().splitlines()

    return run


def test_a_task_of_the_job_array_gets_its_own_command_word_for_word_and_all_its_cores(submit, tmp_path, monkeypatch):
    python = tmp_path / "it's $(touch x) {a} *;; )" / "python"
    python.parent.mkdir(), python.write_text('#!/bin/sh\nprintf "%s\\n" "$0" "$@"\n'), python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    script = job_array(lines := list(launch_commands([1], None, 2)), 2)
    assert "--array=0-62\n" in script and "--gpus-per-node=2 --cpus-per-task=12 " in script
    for task in (0, 62):
        status, words, calls = submit(script, task, "A.B", "(1, 2)")
        assert (status, calls) == (0, ["srun --cpus-per-task=12"])
        assert words.splitlines() == [*shlex.split(lines[task]), "A.B", "(1, 2)"] and "--resume" in words
    assert submit(script, 63) == (2, "", [])


def test_only_a_task_that_was_stopped_for_its_time_limit_is_requeued(submit):
    script = job_array(["sh -c 'exit 143'", "sh -c 'exit 1'", "sh -c 'kill -TERM $PPID; exit 143'"], 1)
    outcomes = [submit(script, 0), submit(script, 1), submit(script, 2), submit(script, 0, restarts=100)]
    assert [(status, calls[1:]) for status, _, calls in outcomes] == [
        (143, ["requeue 7_0"]),
        (1, []),
        (143, []),
        (143, []),
    ]


def test_the_job_array_makes_runs_that_fill_their_table(shapes, submit, tmp_path):
    tiny = [*NARROW, *GUESSING.split(), "SOLVER.MAX_ITER", 2, "SEMISUPNET.BURN_UP_STEP", 1, "MODEL.DEVICE", "cpu"]
    tiny += ["DATALOADER.SUP_PERCENT", 50, "DATALOADER.RANDOM_DATA_SEED_PATH", ""]

    def tables(*words):
        return CliRunner().invoke(app, ["tables", "--table", "5", *map(str, words)], catch_exceptions=False).stdout

    script = tables("--commands", "--slurm", "--num-gpus", 1)
    assert all(f"run=({line})" in script for line in tables("--commands", "--num-gpus", 1).splitlines())
    assert submit(script, 0, *tiny)[0] == 0
    rows = list(csv.DictReader(tables("--format", "csv", tmp_path / "output").splitlines()))
    filled = {row["row"]: float(row["mean"]) for row in rows if row["table"] == "Table 5" and row["runs"] == "1"}
    results = json.loads((tmp_path / "output/ablations/table5_js/seed0/results.json").read_text())
    assert filled == {"JS divergence": pytest.approx(results["teacher1"]["AP"], abs=1e-4)}
