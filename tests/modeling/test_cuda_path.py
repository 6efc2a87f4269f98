"""Every detector's CUDA path, on the fake GPU of benchmarks/fake_cuda. One child process makes all the runs."""

import json
import math
import os
from pathlib import Path

import fake_cuda
import pytest
from helpers import DETECTORS, ROOT, run_python


def test_every_detector_trains_scores_and_resumes_on_cuda_and_a_planted_fault_is_caught(tmp_path):
    """It is one test so that the runs are made once, however the suite is spread over processes."""
    if reason := fake_cuda.why_unavailable():
        pytest.skip(reason)
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("", "tests", "benchmarks"))
    child = run_python(Path(__file__).with_name("on_fake_cuda.py"), tmp_path, env=os.environ | {"PYTHONPATH": paths})
    assert child.returncode == 0, child.stderr
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())

    for name in DETECTORS:
        for kind, dtype, steps in (("bf16", "bfloat16", 2), ("fp16", "float16", 2), ("resumed", "float16", 3)):
            run = outcomes[label := f"{name} {kind}"]
            assert "error" not in run, f"{label}\n{run['error']}"
            assert f"cuda:0 torch.{dtype}" in run["convolutions"] and run["scored"] == steps, label
            losses = [{key: value for key, value in row.items() if "/loss_" in key} for row in run["metrics"]]
            burn_in, *cycle = filter(None, losses)
            assert len(cycle) == steps - 1 and not any("unlabeled" in key for key in burn_in), label
            assert all(any("student2/unlabeled" in key for key in row) for row in cycle), label
            assert all(math.isfinite(value) for row in losses for value in row.values()), label
            assert run["pseudo_boxes"] > 0, label
            assert kind != "bf16" or run["skipped"] == 0, label  # fp16 may skip steps until its loss scale fits

    fault = outcomes["planted fault"]["error"]
    assert "sampling.py" in fault and "to be on the same device" in fault
