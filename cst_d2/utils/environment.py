"""Builds an environment that has Detectron2, with nothing but Python to start from."""

import asyncio
import base64
import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from importlib import metadata
from pathlib import Path

import rattler
import yaml
from rattler.exceptions import DetectVirtualPackageError, SolverError

from cst_d2.utils.errors import UserError, exit_on_user_error
from cst_d2.utils.resources import IS_CHECKOUT, ROOT

# An update removes every conda package that it did not ask for, so only a folder with this file is ever updated.
MARKER = ".cst_d2_environment"  # holds the CUDA version that the last build was asked for
UNFINISHED = ".cst_d2_unfinished"  # `run` knows this name too
OVERRIDE = "CONDA_OVERRIDE_CUDA"
_WRITTEN_BY_INSTALLERS = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")


def conda_specs(*, cuda: bool) -> list[rattler.MatchSpec]:
    file = ROOT / ("environment-cuda.yml" if cuda else "environment.yml")
    return [rattler.MatchSpec(spec) for spec in yaml.safe_load(file.read_text())["dependencies"]]


def repack(installed: metadata.Distribution, folder: Path) -> Path:
    """An installed copy of this package as a wheel in `folder`. No index has it, and its source may be gone."""
    if not installed.files:
        raise UserError("This copy of cst_d2 has no list of its files. Install it again with pip.")
    name = f"cst_d2-{installed.version}"
    info, path, record = f"{name}.dist-info", folder / f"{name}-py3-none-any.whl", ""
    with zipfile.ZipFile(path, "w") as wheel:
        for file in installed.files:
            in_package = file.parts[0] == "cst_d2" and file.suffix != ".pyc"
            if in_package or (file.parts[0] == info and file.name not in _WRITTEN_BY_INSTALLERS):
                content = file.read_binary()
                digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
                wheel.writestr(str(file), content)
                record += f"{file},sha256={digest},{len(content)}\n"
        wheel.writestr(f"{info}/RECORD", f"{record}{info}/RECORD,,\n")
    return path


def _machine(cuda: str | None = None) -> list[rattler.GenericVirtualPackage]:
    """What the solver knows of this machine. `cuda` replaces the driver's version; "" says that there is no driver."""
    overrides = rattler.VirtualPackageOverrides.from_env()
    if cuda is not None:
        overrides.cuda = rattler.Override.string(cuda)
    try:
        return [package.into_generic() for package in rattler.VirtualPackage.detect(overrides)]
    except DetectVirtualPackageError as error:
        raise UserError(f"{OVERRIDE} takes a version such as 12.9, or nothing for the CPU build: {error}") from error


def _built_for(prefix: Path) -> str:
    return (prefix / MARKER).read_text() if (prefix / MARKER).is_file() else ""


def wanted_cuda(prefix: Path) -> str:
    """The CUDA version to build `prefix` for, or "" for the CPU: the user's word, or else the driver's.

    The nodes of a cluster share one environment, so a CUDA build stays where there is no driver or a newer one.
    """
    driver = next((str(package.version) for package in _machine() if package.name.normalized == "__cuda"), "")
    if OVERRIDE in os.environ:
        return driver
    built = _built_for(prefix)
    if driver and built and any(prefix.glob("conda-meta/pytorch-*-cuda*.json")):
        return built if int(driver.split(".")[0]) >= int(built.split(".")[0]) else driver
    return driver or built


def fits_machine(prefix: Path) -> bool:
    return not (prefix / UNFINISHED).exists() and wanted_cuda(prefix) == _built_for(prefix)


async def _install_conda_packages(prefix: Path, cuda: str) -> None:
    solve = partial(rattler.solve, ["conda-forge"], virtual_packages=_machine(cuda))
    print(f"Installing Detectron2 for {f'CUDA {cuda}' if cuda else 'the CPU'} into {prefix} ...", file=sys.stderr)
    try:
        records = await solve(conda_specs(cuda=bool(cuda)))
    except SolverError:
        if not cuda:
            raise
        records = await solve(conda_specs(cuda=False))
        print(
            f"Warning: conda-forge has no build of the tested PyTorch and Detectron2 for CUDA {cuda} on this machine, "
            "so the CPU build is installed, and no GPU will be used. A newer NVIDIA driver may help.",
            file=sys.stderr,
        )
    prefix.mkdir(parents=True, exist_ok=True)
    (prefix / MARKER).touch()  # before any package, so that an interrupted build can be taken up again
    (prefix / UNFINISHED).touch()
    (prefix / MARKER).write_text(cuda)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def _pip_install(prefix: Path, *arguments: str) -> None:
    options = ["--quiet", "--no-user", "--no-warn-script-location", "--disable-pip-version-check"]
    settings = {"PIP_ROOT_USER_ACTION": "ignore", "PIP_REQUIRE_VIRTUALENV": "0"}
    command = [str(prefix / "bin" / "python"), "-I", "-m", "pip", "install", *options, *arguments]
    if subprocess.run(command, env=os.environ | settings).returncode:
        raise UserError(f"pip could not install cst_d2 into {prefix}; its own message is above.")


def _compile(prefix: Path) -> None:
    """conda's packages come without bytecode. Where none may be written later, every start would take twice as long."""
    subprocess.run([str(prefix / "bin" / "python"), "-I", "-c", "import cst_d2.rounds.pipeline"], capture_output=True)


def build_environment(prefix: Path) -> None:
    """Create the environment at `prefix`, or bring it up to date, and install this package into it."""
    prefix = prefix.resolve()
    if prefix.exists() and not (prefix.is_dir() and ((prefix / MARKER).is_file() or not any(prefix.iterdir()))):
        raise UserError(f"{prefix} exists and is not an environment that cst_d2 built. Name a new or empty folder.")
    cuda = wanted_cuda(prefix)
    with tempfile.TemporaryDirectory() as scratch:
        # First, because this copy may lie in the environment that is about to change.
        wheel = None if IS_CHECKOUT else repack(metadata.distribution("cst_d2"), Path(scratch))
        try:
            asyncio.run(_install_conda_packages(prefix, cuda))
        except Exception as error:  # rattler's exceptions share no base class
            raise UserError(f"Detectron2 could not be installed from conda-forge into {prefix}: {error}") from error
        print("Installing cst_d2 and its Python dependencies ...", file=sys.stderr)
        if wheel is None:
            _pip_install(prefix, "--editable", f"{ROOT}[train,dev]")
        else:
            _pip_install(prefix, "--force-reinstall", "--no-deps", str(wheel))  # other code may have the same version
            _pip_install(prefix, f"{wheel}[train]")
    _compile(prefix)
    (prefix / UNFINISHED).unlink()


if __name__ == "__main__":
    with exit_on_user_error():
        if sys.argv[2:] == ["--check"]:
            sys.exit(not fits_machine(Path(sys.argv[1])))
        build_environment(Path(sys.argv[1]))
