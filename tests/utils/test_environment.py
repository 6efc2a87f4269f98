"""Everything about building an environment that needs no network."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
import rattler
from helpers import ROOT, run_python
from rattler.exceptions import SolverError

from cst_d2.utils import environment
from cst_d2.utils.environment import build_environment, fits_machine, repack
from cst_d2.utils.errors import UserError

INFO = "cst_d2-1.2.dist-info"
SHIPPED = {
    "cst_d2/__init__.py": "version = 1\n",
    "cst_d2/configs/base.yaml": "VERSION: 2\n",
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


@pytest.fixture(autouse=True)
def pip_calls(monkeypatch):
    """Stands in for the solver, the conda installer and pip."""

    async def solve(_, specs, virtual_packages):
        """There are builds for CUDA 12 and 13."""
        driver = [each.version.as_major_minor()[0] for each in virtual_packages if each.name.normalized == "__cuda"]
        if not any("cuda" in str(spec) for spec in specs):
            return ["cpu"]
        if not driver or driver[0] < 12:
            raise SolverError("nothing provides __cuda >=12")
        return [f"cuda{driver[0]}"]

    async def install(records, prefix, **__):
        shutil.rmtree(prefix / "conda-meta", ignore_errors=True)
        (prefix / "conda-meta").mkdir()
        (prefix / "conda-meta" / f"pytorch-2.10.0-{records[0]}.json").touch()

    calls = []
    monkeypatch.delenv("CONDA_OVERRIDE_CUDA", raising=False)
    monkeypatch.setattr("rattler.solve", solve)
    monkeypatch.setattr("rattler.install", install)
    monkeypatch.setattr(environment, "_pip_install", lambda _, *arguments: calls.append(arguments))
    monkeypatch.setattr(environment, "_compile", lambda _: None)
    return calls


def failing(error):
    async def fail(*_, **__):
        raise error

    return fail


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


@pytest.mark.parametrize("file", ["env", "env/notes.txt", "env/conda-meta/history"])
def test_what_it_did_not_build_is_left_alone(file, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match="new or empty folder"):
        build_environment(tmp_path / "env")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_solver_failure_gives_its_cause_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("rattler.solve", failing(SolverError("no detectron2 for this platform")))
    with pytest.raises(UserError, match="no detectron2 for this platform"):
        build_environment(tmp_path / "env")
    assert not any(tmp_path.iterdir())


def test_a_broken_off_build_and_a_finished_one_are_both_taken_up_again(pip_calls, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rattler.install", failing(ConnectionError("connection reset")))
        with pytest.raises(UserError, match="connection reset"):
            build_environment(tmp_path)
    assert not fits_machine(tmp_path)
    (tmp_path / "lib").mkdir()
    build_environment(tmp_path)
    build_environment(tmp_path)
    assert len(pip_calls) == 2


@pytest.fixture
def visit(tmp_path, monkeypatch):
    """Does what `./run` does on a node with this driver. Returns the build it has then, and whether it was made now."""
    from_env = rattler.VirtualPackageOverrides.from_env

    def on_node(driver, override=None):
        def overrides():
            found = from_env()
            if override is None:
                found.cuda = rattler.Override.string(driver)
            return found

        with monkeypatch.context() as patch:
            patch.setattr(rattler.VirtualPackageOverrides, "from_env", overrides)
            if override is not None:
                patch.setenv("CONDA_OVERRIDE_CUDA", override)
            if built := not (any(tmp_path.iterdir()) and fits_machine(tmp_path)):
                build_environment(tmp_path)
        return next(tmp_path.glob("conda-meta/*")).stem.split("-")[-1], built

    return on_node


def test_the_build_follows_the_driver_and_a_cuda_build_stays_wherever_it_runs(visit):
    assert [visit(driver) for driver in ("", "", "13.0", "", "12.4", "12.2", "13.0")] == [
        *(("cpu", True), ("cpu", False), ("cuda13", True), ("cuda13", False)),
        *(("cuda12", True), ("cuda12", False), ("cuda12", False)),
    ]


def test_the_users_word_builds_for_cuda_on_a_login_node_and_outlasts_an_update(visit, tmp_path):
    assert visit("", override="12.9") == ("cuda12", True)
    (tmp_path / environment.UNFINISHED).touch()
    assert [visit(""), visit("12.2"), visit("12.2", override="")] == [
        ("cuda12", True),
        ("cuda12", False),
        ("cpu", True),
    ]
    with pytest.raises(UserError, match="CONDA_OVERRIDE_CUDA takes a version"):
        visit("", override="the newest")


def test_an_old_driver_gets_the_cpu_build_and_a_message_until_it_is_updated(visit, capsys):
    assert [visit("11.4"), visit("11.4")] == [("cpu", True), ("cpu", False)]
    assert capsys.readouterr().err.count("for CUDA 11.4 on this machine, so the CPU build is installed") == 1
    assert visit("12.4") == ("cuda12", True)


def test_the_cuda_environment_has_the_tested_versions():
    cpu, cuda = ([str(spec) for spec in environment.conda_specs(cuda=cuda)] for cuda in (False, True))
    assert cuda == [spec.replace("cpu", "cuda") for spec in cpu] != cpu


STAND_IN = """#!/bin/bash
# For python3, pip and the builder. The file `node` names the driver, and `offline` and `torn` make a build fail.
case "$*" in
  "-m venv"*) mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; cp "$0" "$4/bin/pip" ;;
  *--check) cmp -s node "$3/node" ;;
  "-m cst_d2"*) mkdir -p "$3"; [ -e torn ] && touch "$3/.cst_d2_unfinished"; [ ! -e offline ] && cp node "$3" ;;
esac
"""


@pytest.mark.skipif(sys.platform != "linux", reason="./run is for Linux")
def test_run_rebuilds_for_another_driver_and_goes_on_without_a_network(tmp_path):
    for name in ("run", "environment.yml", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "python3").write_text(STAND_IN)
    (tmp_path / "python3").chmod(0o755)

    def run(node):
        (tmp_path / "node").write_text(node)
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = ["./run", "cat", ".environment/conda/node"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | path, capture_output=True, text=True)
        return done.returncode, done.stdout, "CONDA_OVERRIDE_CUDA" in done.stderr

    assert [run("login"), run("gpu")] == [(0, "login", False), (0, "gpu", False)]
    (tmp_path / "offline").touch()
    assert [run("gpu"), run("other")] == [(0, "gpu", False), (0, "gpu", True)]
    (tmp_path / "torn").touch()
    assert run("other") == (1, "", False)


def test_it_imports_without_torch():
    result = run_python("-c", "import sys; sys.modules['torch'] = None; import cst_d2.utils.environment")
    assert result.returncode == 0, result.stderr
