"""Downloading and unpacking Detectron2, with a made-up package in a local file."""

import hashlib
import io
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from cst_d2.utils import detectron2_files
from cst_d2.utils.detectron2_files import download_package, install_package
from cst_d2.utils.errors import UserError

WANTED = ["detectron2/__init__.py", "detectron2/model_zoo/configs/a.yaml", "detectron2-0.6.dist-info/licenses/LICENSE"]


@pytest.fixture
def package():
    payload = io.BytesIO()
    with tarfile.open(fileobj=payload, mode="w:zst") as archive:
        for name in [*WANTED, "detectron2/_C.cpython-312-x86_64-linux-gnu.so", "detectron2/__pycache__/a.pyc"]:
            archive.addfile(tarfile.TarInfo(f"lib/python3.12/site-packages/{name}"), io.BytesIO())
    outer = io.BytesIO()
    with zipfile.ZipFile(outer, "w") as archive:
        archive.writestr("pkg-detectron2.tar.zst", payload.getvalue())
    return outer.getvalue()


def test_only_the_pinned_package_is_taken_and_each_failure_is_named(package, tmp_path, monkeypatch):
    file = tmp_path / "detectron2.conda"
    monkeypatch.setattr(detectron2_files, "PACKAGE_URL", file.as_uri())
    with pytest.raises(UserError, match=r"could not be downloaded from .*detectron2\.conda"):
        download_package()
    file.write_bytes(package)
    with pytest.raises(UserError, match="expected checksum"):
        download_package()
    monkeypatch.setattr(detectron2_files, "PACKAGE_SHA256", hashlib.sha256(package).hexdigest())
    assert download_package() == package


def test_the_sources_arrive_whole_or_not_at_all_and_nothing_compiled(package, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupt)
        install_package(package, tmp_path)
    assert not list(tmp_path.rglob("*.py"))

    install_package(package, tmp_path)
    [installed] = metadata.distributions(path=[str(tmp_path)])
    assert (installed.name, installed.version, installed.requires) == ("detectron2", "0.6", None)
    assert set(WANTED) <= {str(file) for file in installed.files}
    assert not list(tmp_path.rglob("*.so"))
