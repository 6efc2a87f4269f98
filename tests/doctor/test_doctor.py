"""`cst-d2 doctor` passes on a healthy machine, and names what is wrong on one with a planted fault."""

import getpass
import json
import multiprocessing
import socket
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from typer.testing import CliRunner

from cst_d2.commands.app import app
from cst_d2.doctor import collectives, examination, machine, timing
from cst_d2.doctor.checks import run_check
from cst_d2.doctor.comparing import judge
from cst_d2.doctor.kernels import check_encoder, check_nms, check_roi_align
from cst_d2.doctor.steps import StepComparison
from cst_d2.inference.encoding import Encoder
from cst_d2.modeling.kernels import convolution, eight_bits, nms, roi_align, transformer
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.solver.precision import Precision
from cst_d2.utils import installation

CPU = torch.device("cpu")
FP32 = Precision(CPU, torch.float32)


def doctor(*options):
    return CliRunner().invoke(app, ["doctor", *options])


@pytest.fixture(autouse=True)
def _leave_the_allocator_alone(monkeypatch):
    monkeypatch.setattr("cst_d2.commands.app.keep_freed_memory", lambda huge: None)


@pytest.fixture(scope="module")
def faster_rcnn():
    return StepComparison("faster_rcnn")


def test_a_healthy_cpu_passes():
    result = doctor("--quick", "--json", "--device", "cpu")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["ok"], report
    assert list(report) == ["ok", "device", "versions", "checks"] and report["device"] == "cpu"
    assert report["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert "limit 0.001" in details["frozen_vit step in float32"]
    assert "2 processes over gloo" in details["collectives"]


def test_a_wrong_convolution_fails_the_command_and_the_other_checks_go_on(monkeypatch):
    monkeypatch.setattr(examination, "_QUICK_MODELS", ("no such model", "faster_rcnn"))
    monkeypatch.setattr(convolution, "winograd_conv2d", lambda x, weight, bias: F.conv2d(x, weight.mT, bias, padding=1))
    result = doctor("--quick", "--device", "cpu", "--num-gpus", "1")
    (line,) = [line for line in result.stdout.splitlines() if line.startswith("FAILED  faster_rcnn step in float32")]
    assert result.exit_code == 1 and "OVER the limit" in line
    assert "FAILED  no such model" in result.stdout and "ok      NMS" in result.stdout


def test_a_kernel_that_is_wrong_only_backwards_fails_the_step(monkeypatch, faster_rcnn):
    backward = convolution._ProductBackward.backward
    monkeypatch.setattr(convolution._ProductBackward, "backward", lambda ctx, grad: backward(ctx, 1.05 * grad))
    ok, detail = faster_rcnn.check(FP32)
    assert not ok and detail.index("OVER") > detail.index("backbone gradient")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the fast attention needs oneDNN")
def test_a_wrong_attention_fails_the_default_detector(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")  # where that kernel is used
    attention = transformer._attention
    monkeypatch.setattr(transformer, "_attention", lambda query, *more: attention(1.02 * query, *more))
    ok, detail = StepComparison("frozen_vit").check(FP32)
    assert not ok and detail.index("OVER") < detail.index("losses")


def test_other_proposals_do_not_fail_the_step(monkeypatch, faster_rcnn):
    """On a GPU, rounding decides ties in top-k and NMS otherwise."""
    assert faster_rcnn.check(FP32)[0]
    propose = SampledRPN.propose
    monkeypatch.setattr(SampledRPN, "propose", lambda *arguments: [boxes[3:] for boxes in propose(*arguments)])
    assert faster_rcnn.check(FP32)[0]


def test_integers_that_overflow_fail(monkeypatch):
    if not isinstance(Encoder(CPU, amp=True, eight_bits=True).kernels, eight_bits.EightBitLinears):
        pytest.skip("This CPU does not compute in eight bits.")
    assert check_encoder(CPU)[0]
    monkeypatch.setattr(eight_bits, "_INPUT_LEVELS", 255)
    assert not check_encoder(CPU)[0]


def test_a_wrong_nms_or_roi_align_fails(monkeypatch):
    stock_nms, axis_weights = nms.nms, roi_align._axis_weights
    monkeypatch.setattr(nms, "nms", lambda boxes, scores, iou: stock_nms(boxes, scores, iou + 0.01))
    monkeypatch.setattr(roi_align, "_axis_weights", lambda start, *more: axis_weights(start + 0.01, *more))
    assert not check_nms(CPU)[0]
    assert not check_roi_align(CPU)[0]


def test_nan_is_over_every_limit():
    assert not judge({"losses": float("nan")}, {"losses": 1.0})[0]


def test_a_dead_process_is_named(monkeypatch):
    # A new process must be able to import its job, so that is a built-in function.
    second_dies = "import os, torch.distributed as d; os.kill(os.getpid(), 9) if d.get_rank() else d.barrier()"
    monkeypatch.setattr(collectives, "partial", lambda *_: partial(exec, second_dies))
    check = run_check("collectives", partial(collectives.check_collectives, "cpu", 2))
    assert not check.ok and check.detail.startswith("Process 1 was ended by SIGKILL") and "resume" not in check.detail


def test_processes_that_hang_are_ended(monkeypatch):
    children_before = set(multiprocessing.active_children())
    monkeypatch.setattr(collectives, "partial", lambda *_: partial(exec, "import time; time.sleep(600)"))
    monkeypatch.setattr(collectives, "_PATIENCE_SECONDS", 0.5)
    ok, detail = collectives.check_collectives("cpu", 2)
    assert not ok and "hangs" in detail
    assert set(multiprocessing.active_children()) <= children_before


def test_the_hours_follow_from_the_time_of_a_pass(monkeypatch):
    monkeypatch.setattr(timing, "build_trainer", lambda workload, pairs: None)
    monkeypatch.setattr(timing, "time_steps", lambda step, count: [9.0])
    ok, detail = timing.check_paper_run(CPU, 1)
    assert ok and f"about {180_000 * 32 * 9 // 3600:,} hours" in detail


def test_a_missing_detectron2_is_one_clear_line(monkeypatch):
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    result = doctor()
    assert result.exit_code == 1 and "FAILED  libraries: This needs Detectron2: run `cst-d2 setup`" in result.stdout
    assert "devices" in result.stdout and "NMS" not in result.stdout


@pytest.mark.parametrize(("build", "reason"), [("13.0", "driver on your system is too old"), (None, "has no CUDA")])
def test_a_gpu_that_pytorch_cannot_use_fails_with_the_reason(monkeypatch, build, reason):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "_nvidia_driver", lambda: "535.104.05")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(torch.version, "cuda", build)
    ok, detail = machine.check_devices(None)
    assert not ok and reason in detail and "535.104.05" in detail
    assert machine.check_devices("cpu")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.check_devices(None)[0] and not machine.check_devices("cuda")[0]


def test_an_error_shows_no_user_host_or_folder(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    monkeypatch.setattr(Path, "home", lambda: Path("/Users/Ada King"))

    def fail():
        raise OSError("ada@node7 [192.0.2.7]:\ncannot adapt '/Users/Ada King/env/a.so' or C:\\Users\\bob\\b.dll")

    check = run_check("planted", fail)
    assert not check.ok and check.detail.startswith("OSError at ")
    assert check.detail.endswith(": USER@HOST [ADDRESS]: cannot adapt 'a.so' or b.dll")
