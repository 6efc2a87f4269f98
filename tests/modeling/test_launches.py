"""The launches and waits of an update on the fake GPU, and the results of the forms that save them."""

import json
import os
from pathlib import Path

import fake_cuda
import pytest
from helpers import ROOT, run_python


def test_an_update_on_cuda_keeps_to_its_launches_and_waits_and_gives_the_cpus_gradients():
    if reason := fake_cuda.why_unavailable():
        pytest.skip(reason)
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "benchmarks"))
    child = run_python(Path(__file__).with_name("step_on_fake_cuda.py"), env=os.environ | {"PYTHONPATH": paths})
    assert child.returncode == 0, child.stderr
    outcome = json.loads(child.stdout)

    assert outcome["planted waits"] == 7
    assert outcome["paper"]["launches"] <= 4400  # full-size images add about 100, in the bands of NMS and matching
    for update in (outcome["paper"], outcome["own data"]):
        assert update["pseudo/per_image"] > 0
        # NMS alone waits: for six batches of proposals, and for two teachers' detections.
        assert update["waits"] == {"_to_copy in modeling.kernels.nms._by_matrices": 8}
    assert outcome["against the CPU"] < 1e-4 and outcome["against single layers"] < 1e-4

    # Without new views, its step is the mosaics and the update of two students and two controls.
    default = outcome["default detector"]
    assert sum(default["launches"].values()) <= 3600 and sum(default["waits"].values()) <= 2
    assert outcome["default detector against the CPU"] < 1e-4
