"""The calls of docs/python.md, as a notebook makes them: repeatedly, off the main thread, with logging set up."""

import logging
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import GUESSING, NARROW, ROOT, run_python

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.utils.errors import UserError

SMALL = [*NARROW, *GUESSING.split(), "SOLVER.BASE_LR", "0.002", "INPUT.MAX_SIZE_TEST", "64", "SOLVER.MAX_ITER", "1"]


def test_the_calls_in_a_notebook(tmp_path, monkeypatch, capsys):
    def cells():
        for count in (2, 3):  # a cell is run again, on other data under the same names
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
            write_shapes(tmp_path / "a", 2, 0, size=64)
            write_shapes(tmp_path / "v", count, 1, size=64)
            run = cst_d2.train(labeled="~/a.json", val="~/v.json", out="~/run", preset="paper", settings=SMALL)
        out = cst_d2.predict(cst_d2.load("~/run", threshold=0), "~/v", out="~/out", formats="coco", pictures=False)
        files = cst_d2.export_model(run, format="detectron2", out="~/exported")
        return cst_d2.evaluate(run, "~/v.json"), cst_d2.score(out / "predictions.json", "~/v.json"), files

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(sys.stderr)])
    with ThreadPoolExecutor(1) as thread:
        evaluated, scored, files = thread.submit(cells).result()
    assert evaluated["teacher1"]["images"] == scored["images"] == 3
    assert evaluated["teacher1"]["AP"] == pytest.approx(scored["AP"], abs=1e-3)
    assert {file.parent for file in files} == {tmp_path / "exported"}
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("The run is in"), logging.getLogger("cst_d2").handlers) == ("", 2, [])
    with pytest.raises(UserError, match="not empty"):
        cst_d2.predict("~/run", "~/v", out="~/out")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cst_d2.train(labelled="a.json", out="run"), "no argument named labelled. Did you mean labeled?"),
        (lambda: cst_d2.train(labeled="a.json", out="run", zzz=3), "It takes out, labeled"),
        (lambda: cst_d2.train("a.json", out="run"), "train(out=, labeled="),
        (lambda: cst_d2.train(labeled="a.json"), "argument: 'out'"),
        (lambda: cst_d2.train(labeled=["a.json", 3], out="run"), "labeled of cst_d2.train must be a path or a list"),
        (lambda: cst_d2.train(labeled="a.json", out="run", minutes="5"), "must be a number, not '5'"),
        (lambda: cst_d2.train(labeled="a.json", out="run", seed=-1), "0 or more"),
        (lambda: cst_d2.train(labeled="a.json", out="run", resume="no"), "True or False"),
        (lambda: cst_d2.train(labeled="a.json", out="run", settings="SEED 3"), "config keys with their values"),
        (lambda: cst_d2.train(labeled="a.json", out="run", model="faster-rcnn"), "Did you mean faster_rcnn?"),
        (lambda: cst_d2.train(labeled="a.json", out="run", settings={"solver.max_iters": 3}), "mean SOLVER.MAX_ITER?"),
        (lambda: cst_d2.train(labeled="a.json", out="run", init="timm://resnet_18.tv_in1k"), "resnet18.tv_in1k?"),
        (lambda: cst_d2.load("run", treshold=0.5), "Did you mean threshold?"),
        (lambda: cst_d2.load(None), "must be a path, not None"),
        (lambda: cst_d2.predict("run", "images", out="out", format="coco"), "Did you mean formats?"),
        (lambda: cst_d2.predict(3, "images", out="out"), "what `cst_d2.load` gave"),
        (lambda: cst_d2.evaluate("run"), "argument: 'data'"),
        (lambda: cst_d2.score("a.json", {"images": []}), "must be a path"),
        (lambda: cst_d2.suggest("images", count=2.5, out="out"), "a whole number"),
        (lambda: cst_d2.export_model("run", output="model.onnx"), "Did you mean out?"),
    ],
)
def test_a_slip_is_a_user_error_that_says_what_is_right(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=re.escape(message)):
        call()
    assert not list(tmp_path.iterdir())


def test_importing_the_package_and_its_calls_loads_no_pytorch():
    script = "import sys, cst_d2; cst_d2.train, cst_d2.score; print('torch' in sys.modules, 'load' in dir(cst_d2))"
    assert run_python("-c", script, cwd=ROOT).stdout == "False True\n"


def test_no_gpus_is_refused_before_any_data_is_read(tmp_path):
    with pytest.raises(UserError, match="at least 1, not 0"):
        cst_d2.train(labeled="absent.json", out=tmp_path / "run", num_gpus=0)
