"""Decides which checks apply to this machine, and runs them in order."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from typing import Any

from cst_d2.config.models import DEFAULT_MODEL, MODELS
from cst_d2.doctor.checks import Check, run_check
from cst_d2.doctor.machine import check_devices, check_libraries, versions

_QUICK_MODELS = (DEFAULT_MODEL, "faster_rcnn")
_PROCESSES_ON_CPU = 2


def examine(
    *, device: str | None = None, processes: int | None = None, quick: bool = False, show: Callable[[Check], None]
) -> dict[str, Any]:
    """Runs every check that applies, and returns the report that `cst-d2 doctor --json` prints.

    Args:
        device: A value of MODEL.DEVICE. By default it is the one that training would take.
        processes: How many take part in the collectives. By default there is one for each GPU, or two on a CPU.
        quick: Whether to compare only two detectors, and to leave out the timing.
        show: Is called with each check as soon as it has ended.

    Returns:
        `ok`, `device`, `versions` and `checks`. The device is None if the libraries do not load.
    """
    checks: list[Check] = []

    def record(check: Check) -> bool:
        checks.append(check)
        show(check)
        return check.ok

    can_train = record(run_check("libraries", check_libraries))
    has_device = find_spec("torch") is not None and record(run_check("devices", partial(check_devices, device)))
    if can_train and (has_device or device is None):
        from cst_d2.config.defaults import default_device

        device = device or default_device()
        for check in _computing_checks(device, processes, quick=quick):
            record(check)
    ok = all(check.ok for check in checks)
    return {"ok": ok, "device": device, "versions": versions(), "checks": [asdict(check) for check in checks]}


def _computing_checks(device_name: str, processes: int | None, *, quick: bool) -> Iterator[Check]:
    """Yields the checks that need PyTorch and Detectron2. The arguments are those of `examine`."""
    import torch

    from cst_d2.doctor.collectives import check_collectives
    from cst_d2.doctor.kernels import check_encoder, check_nms, check_roi_align
    from cst_d2.doctor.steps import PAPER, StepComparison
    from cst_d2.doctor.timing import check_paper_run
    from cst_d2.modeling.precision import reduced_dtype
    from cst_d2.solver.precision import Precision

    device = torch.device(device_name)
    yield run_check("NMS", partial(check_nms, device))
    yield run_check("ROIAlign", partial(check_roi_align, device))
    yield run_check("encoder", partial(check_encoder, device))

    dtypes = [dtype for dtype in (torch.float32, reduced_dtype(device)) if dtype]
    small_models = [name for name, model in MODELS.items() if not model.full_size]
    for name in _QUICK_MODELS if quick else (*small_models, PAPER):
        comparison = StepComparison(name)
        for dtype in dtypes:
            title = f"{name} step in {str(dtype).removeprefix('torch.')}"
            yield run_check(title, partial(comparison.check, Precision(device, dtype)))

    if processes is None:
        processes = {"cuda": torch.cuda.device_count(), "cpu": _PROCESSES_ON_CPU}.get(device_name, 1)
    if processes > 1:
        yield run_check("collectives", partial(check_collectives, device_name, processes))
    if not quick:
        gpus = processes if device_name == "cuda" else 1
        yield run_check("COCO run", partial(check_paper_run, device, gpus))
