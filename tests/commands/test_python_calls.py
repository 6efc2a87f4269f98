"""The calls of docs/python.md, as a notebook makes them: repeatedly, off the main thread, with logging set up."""

import logging
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import GUESSING, NARROW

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
