"""Everything about building an environment that needs no network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, run_python

from cst_d2.utils import environment
from cst_d2.utils.environment import build_environment, repack, training_requirements
from cst_d2.utils.errors import UserError

INFO = "cst_d2-1.2.dist-info"
SHIPPED = {
    "cst_d2/__init__.py": "version = 1\n",
    "cst_d2/configs/base.yaml": "VERSION: 2\n",
    "cst_d2.pth": "import cst_d2_compat\n",
    "cst_d2_compat.py": "",
    f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: cst_d2\nVersion: 1.2\n",
    f"{INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    f"{INFO}/entry_points.txt": "[console_scripts]\ncst-d2 = cst_d2:main\n",
}
ADDED_BY_PIP = ["../bin/cst-d2", "cst_d2/__pycache__/__init__.pyc", f"{INFO}/direct_url.json", f"{INFO}/INSTALLER"]


@pytest.fixture
def installed(tmp_path):
    files = SHIPPED | dict.fromkeys(ADDED_BY_PIP, "")
    files[f"{INFO}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{INFO}/RECORD"])
    for name, text in files.items():
        file = (tmp_path / "site" / name).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return metadata.Distribution.at(tmp_path / "site" / INFO)


@pytest.fixture
def pip_calls(monkeypatch):
    """Stands in for pip, for putting it into a new environment, and for the step that adds Detectron2 there."""
    calls = []
    create = environment.venv.create
    monkeypatch.setattr(environment.venv, "create", lambda folder, **_: create(folder, symlinks=True))
    monkeypatch.setattr(environment, "_pip_install", lambda _, *arguments: calls.append(arguments))
    monkeypatch.setattr(environment, "subprocess", SimpleNamespace(run=lambda _: SimpleNamespace(returncode=0)))
    return calls


def site_packages(folder):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def test_an_installed_copy_becomes_a_wheel_that_pip_takes(installed, tmp_path):
    wheel = repack(installed, tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        assert sorted(archive.namelist()) == sorted([*SHIPPED, f"{INFO}/RECORD"])
    target = tmp_path / "target"
    result = run_python("-m", "pip", "install", "--no-index", "--disable-pip-version-check", "--target", target, wheel)
    assert result.returncode == 0, result.stderr
    assert {name: (target / name).read_text() for name in SHIPPED} == SHIPPED
    assert (target / "bin" / "cst-d2").is_file()


def test_a_copy_without_a_list_of_files_is_refused(installed, tmp_path):
    installed.locate_file(f"{INFO}/RECORD").unlink()
    with pytest.raises(UserError, match="Install it again"):
        repack(installed, tmp_path)


def test_outside_a_checkout_pip_gets_the_wheel_and_never_the_name(installed, pip_calls, tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "IS_CHECKOUT", False)
    monkeypatch.setattr(metadata, "distribution", lambda _: installed)
    build_environment(tmp_path / "env")
    (*options, wheel), (with_extra,) = pip_calls
    assert "--force-reinstall" in options
    assert wheel.endswith("/cst_d2-1.2-py3-none-any.whl")
    assert with_extra == f"{wheel}[train]"


@pytest.mark.parametrize("file", ["env", "env/notes.txt", "env/conda-meta/history", "env/pyvenv.cfg"])
def test_what_it_did_not_build_is_left_alone(file, tmp_path, pip_calls):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match="new or empty folder"):
        build_environment(tmp_path / "env")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_broken_off_build_starts_again_and_a_finished_one_keeps_its_packages(pip_calls, tmp_path, monkeypatch):
    package = site_packages(tmp_path) / "torch"

    def break_off(*_):
        package.mkdir(exist_ok=True)
        raise KeyboardInterrupt

    def build_and_break_off():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(environment, "_pip_install", break_off)
            build_environment(tmp_path)

    build_and_break_off()
    build_environment(tmp_path)
    assert not package.exists()
    build_and_break_off()
    build_environment(tmp_path)
    assert package.exists() and len(pip_calls) == 2


def test_an_environment_whose_python_is_gone_gets_the_running_one(pip_calls, tmp_path):
    build_environment(tmp_path)
    for link in (tmp_path / "bin").glob("python*"):
        link.unlink()
        link.symlink_to(tmp_path / "removed")
    build_environment(tmp_path)
    assert (tmp_path / "bin" / "python").resolve() == Path(sys.executable).resolve()


def test_a_conda_environment_of_ours_is_rebuilt_and_nothing_in_it_is_lost(pip_calls, tmp_path):
    folder = tmp_path / "env"
    (folder / "conda-meta").mkdir(parents=True)
    (folder / environment.MARKER).write_text("12.9")
    (folder / "notes.txt").write_text("mine")
    build_environment(folder)
    assert (folder / "pyvenv.cfg").is_file() and not (folder / "conda-meta").exists()
    assert [file.read_text() for file in tmp_path.glob("env-conda-*/env/notes.txt")] == ["mine"]


def test_a_failure_of_pip_says_what_to_do(tmp_path):
    with pytest.raises(UserError, match="Repeat the command"):
        environment._pip_install(Path(sys.executable), "--no-index", str(tmp_path / "absent.whl"))


@pytest.mark.parametrize(
    ("present", "own_detectron2", "wanted"),
    [
        ({}, False, ["torch>=2.16", "torchvision>=0.29", "omegaconf>=2.4"]),
        ({"torch": "2.9+cu126", "omegaconf": "2.3"}, False, ["torch==2.9+cu126", "torchvision", "omegaconf>=2.4"]),
        (
            {"torch": "2.9", "torchvision": "0.24", "omegaconf": "2.3"},
            True,
            ["torch==2.9", "torchvision==0.24", "omegaconf==2.3"],
        ),
    ],
)
def test_a_users_pytorch_and_detectron2_stay_as_they_are(present, own_detectron2, wanted, monkeypatch):
    stated = [f"{name}; extra == 'train'" for name in ("torch>=2.16", "torchvision>=0.29", "omegaconf>=2.4")]
    distributions = [SimpleNamespace(name=name, version=version) for name, version in present.items()]
    monkeypatch.setattr(metadata, "requires", lambda _: ["numpy>=2", *stated, "ruff; extra == 'dev'"])
    monkeypatch.setattr(metadata, "distributions", lambda: distributions)
    monkeypatch.setattr(environment.detectron2_files, "is_ours", lambda: not own_detectron2)
    assert training_requirements() == wanted


STAND_IN = """#!/bin/bash
# For Python. It builds an environment unless the file `offline` exists.
case "$*" in
  *sys.executable*) echo "$0" ;;
  "-m cst_d2"*) [ ! -e offline ] && mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && echo built >> builds ;;
esac
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="./run is a bash script")
def test_run_builds_once_replaces_a_conda_environment_and_recovers_from_a_failure(tmp_path):
    for name in ("run", ".python-version", "pyproject.toml", "cst_d2.pth", "cst_d2_compat.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    python = tmp_path / f"python{(ROOT / '.python-version').read_text().strip()}"
    python.write_text(STAND_IN)
    python.chmod(0o755)
    conda = tmp_path / ".environment" / "conda"
    conda.mkdir(parents=True)

    def run():
        variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(["./run", "cat", "builds"], cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout.count("built")

    (tmp_path / "offline").touch()
    assert run() == (1, 0) and conda.exists()
    (tmp_path / "offline").unlink()
    assert [run(), run()] == [(0, 1), (0, 1)] and not conda.exists()
    (tmp_path / "pyproject.toml").write_text("changed")
    assert run() == (0, 2)


def test_it_needs_the_standard_library_alone():
    result = run_python("-S", "-c", "import cst_d2.utils.environment", cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_the_wheel_holds_every_module_and_the_import_hook(tmp_path):
    result = run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    [wheel] = tmp_path.glob("*.whl")
    modules = {file.relative_to(ROOT).as_posix() for file in (ROOT / "cst_d2").rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        assert modules | {"cst_d2_compat.py", "cst_d2.pth", "cst_d2/configs/base.yaml"} <= set(archive.namelist())
