"""Builds an environment that has Detectron2, with nothing but Python to start from."""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
import yaml

from cst_d2.errors import UserError, exit_on_user_error
from cst_d2.resources import ROOT


def conda_specs(*, cuda: bool) -> list[rattler.MatchSpec]:
    file = ROOT / ("environment-cuda.yml" if cuda else "environment.yml")
    return [rattler.MatchSpec(spec) for spec in yaml.safe_load(file.read_text())["dependencies"]]


async def _install_conda_packages(prefix: Path) -> None:
    machine = rattler.VirtualPackage.detect()
    cuda = any(package.into_generic().name.normalized == "__cuda" for package in machine)
    print(f"Installing Detectron2 ({'CUDA' if cuda else 'CPU'} build) into {prefix} ...", file=sys.stderr)
    records = await rattler.solve(["conda-forge"], conda_specs(cuda=cuda), virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def build_environment(prefix: Path) -> None:
    """Create the environment at `prefix`, or bring it up to date, and install this package into it."""
    prefix = prefix.resolve()
    asyncio.run(_install_conda_packages(prefix))
    print("Installing cst_d2 and its Python dependencies ...", file=sys.stderr)
    pip = [str(prefix / "bin" / "python"), "-I", "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    if subprocess.run([*pip, "--editable", f"{ROOT}[train,dev]"]).returncode:
        raise UserError(f"pip could not install cst_d2 into {prefix}; its own message is above.")


if __name__ == "__main__":
    with exit_on_user_error():
        build_environment(Path(sys.argv[1]))
