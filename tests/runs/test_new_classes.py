import pytest
import torch
from helpers import DETECTORS, tiny_config

from cst_d2.modeling.build import build_detector
from cst_d2.runs.weight_files import Weights
from cst_d2.runs.weights import initialize


@pytest.mark.parametrize("name", DETECTORS)
def test_each_class_keeps_its_rows_when_others_are_added_dropped_or_moved(name):
    before, after = ["a", "b", "c", "d", "e"], ["new", "D", "a", "newer", "b", "newest", "last"]
    configs = [tiny_config(DETECTORS[name], "MODEL.ROI_HEADS.NUM_CLASSES", len(each)) for each in (before, after)]
    old, student = map(build_detector, configs)
    for parameter in old.parameters():
        parameter.data.random_(100)  # which half precision holds exactly
    learned, fresh = old.state_dict(), {key: value.clone() for key, value in student.state_dict().items()}
    initialize(configs[1], [student], Weights("run", [learned], before), after)

    resized = 0
    for key, value in student.state_dict().items():
        expected = learned[key]
        if value.shape != expected.shape:
            resized += 1
            rows = (len(value) - len(expected)) // 2
            theirs, own = expected.split(rows), fresh[key].split(rows)
            background = theirs[5:]
            expected = torch.cat([own[0], theirs[3], theirs[0], own[3], theirs[1], own[5], own[6], *background])
        assert torch.equal(value, expected), key
    assert resized >= 2
