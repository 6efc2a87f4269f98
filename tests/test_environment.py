"""Everything about building an environment that needs no network."""

import zipfile
from importlib import metadata

import pytest
from helpers import run_python
from rattler.exceptions import SolverError

from cst_d2.utils import environment
from cst_d2.utils.environment import build_environment, repack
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

    async def solve(*_, **__):
        return []

    async def install(_, prefix, **__):
        (prefix / "conda-meta").mkdir(exist_ok=True)

    calls = []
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
    assert with_extra == f"{wheel}[train,masks]"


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
    (tmp_path / "lib").mkdir()
    build_environment(tmp_path)
    build_environment(tmp_path)
    assert len(pip_calls) == 2


def test_it_imports_without_torch():
    result = run_python("-c", "import sys; sys.modules['torch'] = None; import cst_d2.utils.environment")
    assert result.returncode == 0, result.stderr
