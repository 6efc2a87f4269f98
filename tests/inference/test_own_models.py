"""The commands on a run whose model has parts from the user's own file."""

import runpy
import sys
from contextlib import contextmanager

import pytest
from detectron2.modeling import BACKBONE_REGISTRY, ROI_HEADS_REGISTRY
from PIL import Image
from typer.testing import CliRunner
from untrained_runs import PIXELS, write_run

from cst_d2.commands.app import app
from cst_d2.export.run import FORMATS, export_run
from cst_d2.inference.run import TrainedRun
from cst_d2.modeling.detector import DETECTOR_REGISTRY
from cst_d2.utils.errors import UserError

OWN = """
from detectron2.modeling import BACKBONE_REGISTRY, ROI_HEADS_REGISTRY
from cst_d2.modeling.detector import DETECTOR_REGISTRY
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.modeling.meta_arch.faster_rcnn import FasterRCNN

@BACKBONE_REGISTRY.register()
def my_backbone(cfg, shape):
    return BACKBONE_REGISTRY.get("build_resnet_fpn_backbone")(cfg, shape)

@DETECTOR_REGISTRY.register()
class FirstBox(FasterRCNN):
    def detect(self, *args):
        return [found[:1] for found in super().detect(*args)]

@ROI_HEADS_REGISTRY.register()
class FirstBoxHeads(WeightedROIHeads):
    def select(self, *args):
        return [found[:1] for found in super().select(*args)]

@ROI_HEADS_REGISTRY.register()
class OtherLoss(WeightedROIHeads):
    def losses(self, *args):
        return {name: 2 * loss for name, loss in super().losses(*args).items()}

if __name__ == "__main__":
    raise SystemExit("This would start a training.")
"""


@contextmanager
def forgetting_registrations():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path[:])
        for registry in (BACKBONE_REGISTRY, DETECTOR_REGISTRY, ROI_HEADS_REGISTRY):
            patch.setattr(registry, "_obj_map", dict(registry._obj_map))
        yield


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "my_models.py").write_text(OWN)
    return file


@pytest.mark.parametrize("settings", ["MODEL.DETECTOR FirstBox", "MODEL.BACKBONE.NAME my_backbone"])
def test_predict_says_how_to_import_the_users_file_and_then_works(settings, file, tmp_path):
    with forgetting_registrations():
        runpy.run_path(str(file))
        run = write_run(tmp_path / "run", settings)
    Image.fromarray(PIXELS).save(tmp_path / "1.png")
    command = list(map(str, ["predict", run, tmp_path / "1.png", "--out", tmp_path / "out", "--threshold", 0]))
    with forgetting_registrations():
        error = CliRunner().invoke(app, command).exception
        assert isinstance(error, UserError) and settings.split()[1] in str(error) and "--import" in str(error)
        assert CliRunner().invoke(app, ["--import", str(file), *command]).exit_code == 0
    assert "score" in (tmp_path / "out" / "predictions.json").read_text()


def test_only_a_python_file_is_imported(tmp_path):
    (tmp_path / "notes.txt").touch()
    for name in ("notes.txt", "gone.py"):
        assert "needs a Python file" in str(
            CliRunner().invoke(app, [f"--import={tmp_path / name}", "models"]).exception
        )


@pytest.mark.parametrize(
    ("settings", "formats", "message"),
    [
        ("MODEL.DETECTOR FirstBox", FORMATS, r"your own FirstBox\.detect"),
        ("MODEL.ROI_HEADS.NAME FirstBoxHeads", FORMATS, r"your own FirstBoxHeads\.select"),
        ("MODEL.BACKBONE.NAME my_backbone MODEL.ROI_HEADS.NAME OtherLoss", ["detectron2"], "build this run's my_back"),
    ],
)
def test_an_export_that_would_not_be_the_users_model_is_refused(settings, formats, message, file, tmp_path):
    with forgetting_registrations():
        runpy.run_path(str(file))
        run = TrainedRun(write_run(tmp_path / "run", settings), threshold=0)
        for format in formats:
            with pytest.raises(UserError, match=message):
                export_run(run, format, tmp_path / "out")
        assert not (tmp_path / "out").exists()
        if "onnx" not in formats:
            assert export_run(run, "onnx", tmp_path / "model.onnx")[0].exists()
