"""Run folders as releases wrote them: of a Faster R-CNN, and of the default detector with its control and votes.

Each detections.json holds the three best boxes that release a9affa0 finds in the first image with the seeded weights.
"""

import json
import shutil

import pytest
import torch
from helpers import ROOT
from stored_checkpoints import filled

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.report import write_report


@pytest.mark.parametrize(
    ("name", "steps", "images"),
    [("1", 2, "4 labelled and 4 unlabelled"), ("1_default_detector", 6, "5 labelled and 3 unlabelled")],
)
def test_a_stored_run_predicts_the_same_reports_and_resumes(name, steps, images, tmp_path):
    labels = write_shapes(tmp_path / "shapes", 10, 0, size=64)
    run = shutil.copytree(ROOT / "tests" / "formats" / name, tmp_path / "run")
    for file in run.rglob("*.*"):
        # Without AMP in testing, the boxes do not depend on whether the processor has bf16.
        file.write_text(file.read_text().replace("HERE", str(tmp_path)).replace("  AMP: true", "  AMP: false"))
    checkpoint = filled(json.loads((run / "checkpoint.json").read_text()))
    torch.save(checkpoint, run / "model_final.pth")

    detector = cst_d2.load(run, "teacher1", device="cpu")
    assert (detector.classes, detector.step) == (["disc", "square", "triangle"], steps)
    assert detector.threshold == json.loads((run / "results.json").read_text())["teacher1"]["threshold"]
    for key, value in detector.teachers[0].state_dict().items():
        assert torch.equal(value, checkpoint["model"][f"teachers.0.{key}"].to(value.dtype))

    found = cst_d2.load(run, "teacher1", threshold=0, device="cpu")(tmp_path / "shapes" / "0001.png")
    best = found[found.scores.argsort(descending=True)[:3]]
    rows = torch.column_stack([best.pred_boxes.tensor, best.scores, best.pred_classes])
    torch.testing.assert_close(rows, torch.tensor(json.loads((run / "detections.json").read_text())), rtol=0, atol=1e-3)

    assert f"on {images} images" in " ".join(write_report([run]).read_text().split())
    validation = (run / "data" / "val.json").read_text()
    cst_d2.train(labeled=labels, out=run, resume=True, settings={"SOLVER.MAX_ITER": steps + 1})
    assert torch.load(run / "model_final.pth")["step"] == steps + 1
    assert (run / "data" / "val.json").read_text() == validation
