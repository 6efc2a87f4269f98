"""Detectron2 and fvcore work on today's libraries and without the compiled extension."""

import sys
from pathlib import Path

import pytest
import torch
from detectron2 import model_zoo
from detectron2.data import DatasetCatalog
from detectron2.data.build import print_instances_class_histogram
from detectron2.evaluation.fast_eval_api import COCOeval_opt
from detectron2.layers import nms_rotated
from detectron2.layers.rotated_boxes import pairwise_iou_rotated
from helpers import run_python
from pycocotools.cocoeval import COCOeval

import cst_d2_compat

uncompiled = pytest.mark.skipif(cst_d2_compat._has_extension(), reason="this Detectron2 has its compiled extension")

SCRIPT = """
import sys, numpy, torch
before = hasattr(torch.jit, "script")
import fvcore.nn, detectron2.modeling, detectron2.engine
assert "cst_d2" not in sys.modules
assert hasattr(torch.jit, "script") == before and "int" not in vars(numpy)
print(float(fvcore.nn.sigmoid_focal_loss_jit(torch.zeros(1), torch.ones(1), gamma=2)))
"""


def test_a_script_may_import_detectron2_first_and_pytorch_and_numpy_stay_as_they_are(tmp_path):
    done = run_python("-c", SCRIPT, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout) == pytest.approx(0.5**2 * 0.693147)  # (1 − p)² · −ln p at p = ½


def test_the_hook_is_installed_once():
    cst_d2_compat.install()
    assert sum(type(finder).__name__ == "Detectron2Finder" for finder in sys.meta_path) == 1


def test_the_model_zoo_finds_its_configs():
    assert Path(model_zoo.get_config_file("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")).is_file()


def test_detectron2_reads_and_counts_pascal_voc(shapes, caplog):
    records = DatasetCatalog.get("voc_2007_test")
    with caplog.at_level("INFO"):
        print_instances_class_histogram(records, [f"class{index}" for index in range(20)])
    assert [Path(record["file_name"]).stem for record in records] == ["0001", "0002"]
    assert "class7" in caplog.text


@uncompiled
def test_the_quick_coco_evaluation_is_that_of_pycocotools():
    assert COCOeval_opt is COCOeval


@uncompiled
def test_a_compiled_operator_says_how_to_build_it():
    boxes = torch.ones(1, 5)
    with pytest.raises(ImportError, match=r"box_iou_rotated .* pip install --no-build-isolation"):
        pairwise_iou_rotated(boxes, boxes)
    with pytest.raises(ImportError, match=r"nms_rotated .* pip install --no-build-isolation"):
        nms_rotated(boxes, torch.ones(1), 0.5)
