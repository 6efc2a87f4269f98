"""Run folders as releases wrote them. A checkpoint is stored as its layout, and is filled with numbers here."""

import json
import shutil

import pytest
import torch
from helpers import ROOT

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.planning.own_data import train_on_files
from cst_d2.planning.request import Request
from cst_d2.report import write_report


def filled(layout):
    if isinstance(layout, dict):
        return {int(key) if key.isdigit() else key: filled(value) for key, value in layout.items()}
    if isinstance(layout, str) and layout.startswith("@"):  # a tensor's shape
        return torch.full([int(side) for side in layout[1:].split()], 0.01)
    return layout


@pytest.mark.parametrize("version", sorted((ROOT / "tests" / "formats").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_predicts_reports_and_resumes(version, tmp_path):
    labels = write_shapes(tmp_path / "shapes", 10, 0, size=64)
    run = shutil.copytree(version, tmp_path / "run")
    for file in run.rglob("*.*"):
        file.write_text(file.read_text().replace("HERE", str(tmp_path)))
    torch.save(content := filled(json.loads((run / "checkpoint.json").read_text())), run / "model_final.pth")

    detector = cst_d2.load(run)
    assert (detector.classes, detector.step) == (["disc", "square", "triangle"], 2)
    assert detector.threshold == json.loads((run / "results.json").read_text())["teacher1"]["threshold"]
    assert detector(tmp_path / "shapes" / "0001.png").image_size == (64, 64)
    for key, value in detector.teachers[0].state_dict().items():
        assert torch.equal(value, content["model"][f"teachers.0.{key}"])
    assert "on 4 labelled and 4 unlabelled images" in " ".join(write_report([run]).read_text().split())
    train_on_files(Request(labeled=labels), run, resume=True, overrides=["SOLVER.MAX_ITER", "3"])
    assert torch.load(run / "model_final.pth")["step"] == 3
