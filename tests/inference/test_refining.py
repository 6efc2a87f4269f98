"""Boxes that a threshold will drop are spared the refiner."""

import numpy as np
from helpers import TINY_VIT
from untrained_runs import PIXELS, write_run

from cst_d2.inference.run import TrainedRun
from cst_d2.modeling.meta_arch.light_gfl import LightGFL


def test_only_boxes_under_the_least_score_go_unrefined_and_only_in_that_call(tmp_path, monkeypatch):
    monkeypatch.setattr(LightGFL, "refined_score", 0.0)
    run = TrainedRun(write_run(tmp_path / "run", f"{TINY_VIT} MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.001"), threshold=0)

    def detect(least_score):
        return run.predictor.detect([PIXELS], "teacher1", least_score)[0]["teacher1"]

    full = detect(0)
    spared = detect(float(full.scores[3]))
    np.testing.assert_array_equal(spared.scores, full.scores)
    np.testing.assert_allclose(spared.boxes[:4], full.boxes[:4], atol=1e-3)
    assert np.abs(spared.boxes[4:] - full.boxes[4:]).max() > 0.1
    assert run.teachers[0].refined_score == 0
