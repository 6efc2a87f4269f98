import pytest
from helpers import tiny_config

from cst_d2.engine.jobs import train
from cst_d2.modeling.build import build_detector
from cst_d2.utils.errors import UserError


@pytest.mark.parametrize("detector", ["CascadeRCNN", "GFL"])
@pytest.mark.parametrize("setting", ["MODEL.ROI_HEADS.NAME CascadeROIHeads", "MODEL.PROPOSAL_GENERATOR.NAME RPN"])
def test_a_head_name_without_effect_is_refused_in_a_new_run_but_a_stored_config_builds(
    detector, setting, shapes, tmp_path
):
    cfg = tiny_config(f"MODEL.DETECTOR {detector} {setting}", "OUTPUT_DIR", str(tmp_path))
    with pytest.raises(UserError, match=f"{setting.split()[0]} has no effect on {detector}"):
        train(cfg)
    assert type(build_detector(cfg)).__name__ == detector
