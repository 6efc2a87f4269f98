"""`cst-d2 setup` and `./run`: installs what training needs, into a new virtual environment or into the running one.

It uses the standard library alone, since `./run` calls it where nothing is installed yet.
"""

import base64
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from cst_d2.utils import detectron2_files
from cst_d2.utils.errors import UserError, exit_on_user_error
from cst_d2.utils.resources import IS_CHECKOUT, ROOT

MARKER = ".cst_d2_environment"  # only a folder that holds this file is ever changed
FINISHED = "finished"  # the marker's content, once a build has run to its end
_WRITTEN_BY_INSTALLERS = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")
_PYTORCH = ("torch", "torchvision")
_PINNED_BY_DETECTRON2 = ("fvcore", "iopath", "omegaconf")


def scripts_folder(environment: Path) -> Path:
    """Returns the folder of a virtual environment that holds `python` and `cst-d2`."""
    return Path(sysconfig.get_path("scripts", "venv", {"base": str(environment)}))


def build_environment(folder: Path) -> None:
    """Creates a virtual environment in `folder`, or brings it up to date, with this package and all that it needs.

    From a checkout the package is installed as editable, with the tools for its tests.
    """
    folder = folder.resolve()
    marker = folder / MARKER
    is_empty_or_absent = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_empty_or_absent or marker.is_file()):
        raise UserError(
            f"{folder} exists and is not an environment that cst_d2 built. Name a new or empty folder. "
            "To complete an environment of your own, install cst_d2 there and run `cst-d2 setup` without a folder."
        )

    with tempfile.TemporaryDirectory() as scratch:
        # First, because this copy may lie in the environment that is about to change.
        wheel = None if IS_CHECKOUT else repack(metadata.distribution("cst_d2"), Path(scratch))
        _create_virtual_environment(folder)
        python = scripts_folder(folder) / "python"
        _say(f"Installing cst_d2, PyTorch and the other libraries into {folder}. That takes a few minutes.")
        if wheel is None:
            _pip_install(python, "--editable", f"{ROOT}[train,dev]")
        else:
            _pip_install(python, "--force-reinstall", "--no-deps", str(wheel))  # other code may have the same version
            _pip_install(python, f"{wheel}[train]")
    marker.write_text(FINISHED)

    if subprocess.run([python, "-I", "-m", "cst_d2.utils.environment"]).returncode:
        raise UserError(
            f"The environment in {folder} is not complete. Repeat the command once the cause is mended, "
            "or delete that folder to start afresh."
        )


def _create_virtual_environment(folder: Path) -> None:
    """Makes `folder` a virtual environment of the running Python. The packages of a finished build stay."""
    marker = folder / MARKER
    if (folder / "conda-meta").is_dir():
        # The user may have put files or packages of their own there, so it is not deleted.
        kept = Path(tempfile.mkdtemp(prefix=f"{folder.name}-conda-", dir=folder.parent))
        folder.rename(kept / folder.name)
        _say(f"{folder} was a conda environment. It has been moved into {kept}, which you may delete.")
    if folder == Path(sys.prefix).resolve():
        return
    if marker.is_file() and marker.read_text() != FINISHED:
        # pip takes a package that it had half written for an installed one.
        shutil.rmtree(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    for link in scripts_folder(folder).glob("python*"):
        link.unlink()  # venv keeps a link that exists, even if its Python is gone
    try:
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    except subprocess.CalledProcessError as error:
        raise UserError(
            f"{sys.executable} could not put pip into {folder}. On Debian and Ubuntu, install the package python3-venv."
        ) from error


def complete_environment() -> None:
    """Installs what training needs into the running environment. Its own PyTorch and Detectron2 stay as they are."""
    _say(f"Installing the libraries for training into {sys.prefix}. That may take a few minutes.")
    _pip_install(Path(sys.executable), *training_requirements())
    _add_detectron2()


def training_requirements() -> list[str]:
    """Returns the requirements of the extra `train` for pip, with the user's own libraries held at their versions."""
    versions = {distribution.name.lower(): distribution.version for distribution in metadata.distributions()}
    held: tuple[str, ...] = _PYTORCH if "torch" in versions else ()
    if find_spec("detectron2") and not detectron2_files.is_ours():
        held += _PINNED_BY_DETECTRON2

    requirements = []
    for line in metadata.requires("cst_d2") or []:
        requirement, _, condition = line.partition(";")
        name = re.split(r"[^\w.-]", requirement)[0]
        if not re.search(r"""extra == ['"]train['"]""", condition):
            continue
        if name in held:
            # One that is missing gets whichever version fits the others.
            requirement = f"{name}=={versions[name]}" if name in versions else name
        requirements.append(requirement.strip())
    return requirements


def _add_detectron2() -> None:
    """Installs Detectron2 into the running environment unless it has one, and checks that the trainer imports."""
    if find_spec("detectron2") is None:
        _say("Installing Detectron2.")
        site_packages = Path(sysconfig.get_path("purelib"))
        detectron2_files.install_package(detectron2_files.download_package(), site_packages)
    trial = subprocess.run([sys.executable, "-c", "import cst_d2; cst_d2.CycleTrainer"], capture_output=True, text=True)
    if trial.returncode:
        cause = "\n".join(trial.stderr.splitlines()[-3:])
        raise UserError(f"Everything is installed in {sys.prefix}, but the trainer cannot be imported:\n{cause}")


def repack(installed: metadata.Distribution, folder: Path) -> Path:
    """Writes an installed copy of this package as a wheel in `folder`, and returns the wheel's path.

    No index has the package, and the wheel or clone that it came from may be gone.
    """
    if not installed.files:
        raise UserError("This copy of cst_d2 has no list of its files. Install it again with pip.")
    name = f"cst_d2-{installed.version}"
    wheel_file = folder / f"{name}-py3-none-any.whl"
    record_name = f"{name}.dist-info/RECORD"
    record_lines = []
    with zipfile.ZipFile(wheel_file, "w") as wheel:
        for file in installed.files:
            is_script = file.parts[0] == ".."
            if is_script or file.suffix == ".pyc" or file.name in _WRITTEN_BY_INSTALLERS:
                continue
            content = file.read_binary()
            checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            wheel.writestr(str(file), content)
            record_lines.append(f"{file},sha256={checksum},{len(content)}\n")
        wheel.writestr(record_name, "".join(record_lines) + f"{record_name},,\n")
    return wheel_file


def _pip_install(python: Path, *arguments: str) -> None:
    """Runs `pip install` for the environment of the interpreter `python`."""
    options = ["--quiet", "--no-warn-script-location", "--disable-pip-version-check", "--root-user-action", "ignore"]
    # With PYTHONPATH, pip would count packages that lie outside the environment as installed.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.run([python, "-m", "pip", "install", *options, *arguments], env=variables).returncode:
        raise UserError(
            f"pip could not install the libraries for {python}; its own message is above. "
            "It needs a network and about 6 GB of disk. Repeat the command once the cause is mended."
        )


def _say(message: str) -> None:
    print(message, file=sys.stderr)


if __name__ == "__main__":
    # `./run` names the folder to build. `build_environment` names none, to finish its work from inside the folder.
    with exit_on_user_error():
        if len(sys.argv) > 1:
            build_environment(Path(sys.argv[1]))
        else:
            _add_detectron2()
