"""`cst-d2 doctor`: whether this machine is ready to train."""

import json
from typing import Annotated

from typer import Exit, Option

from cst_d2.commands.options import AsJson

_GPUS_HELP = "The processes that exchange tensors. By default one for each GPU, or two on a CPU."
_DEVICE_HELP = "The device to check, such as cpu, cuda:1 or mps. By default the one that training takes."


def command(
    as_json: AsJson = False,
    quick: Annotated[bool, Option("--quick", help="Compare only two detectors, and time nothing.")] = False,
    num_gpus: Annotated[int | None, Option(min=1, help=_GPUS_HELP)] = None,
    device: Annotated[str | None, Option(help=_DEVICE_HELP)] = None,
) -> None:
    """Check that this machine is ready, and that its GPU computes what its CPU does."""
    from cst_d2.doctor.examination import examine
    from cst_d2.doctor.machine import versions

    if as_json:
        report = examine(device=device, processes=num_gpus, quick=quick, show=lambda check: None)
        print(json.dumps(report, indent=2))
    else:
        print(", ".join(f"{name} {version or 'missing'}" for name, version in versions().items()), flush=True)
        report = examine(device=device, processes=num_gpus, quick=quick, show=lambda check: print(check, flush=True))
        failed = [check["name"] for check in report["checks"] if not check["ok"]]
        print(f"Failed: {', '.join(failed)}." if failed else f"All checks have passed on {report['device']}.")
    if not report["ok"]:
        raise Exit(1)
