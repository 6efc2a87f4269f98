"""Installs the Python files of Detectron2 0.6, which is not on PyPI, from conda-forge's package.

The package's compiled extension is left out, so the files serve every platform and every version of Python.
`cst_d2_compat.py` makes them run without it.
"""

import compileall
import hashlib
import http.client
import io
import tarfile
import tempfile
import urllib.request
import zipfile
from importlib import metadata
from pathlib import Path, PurePosixPath

from cst_d2.utils.errors import UserError

PACKAGE_URL = "https://conda.anaconda.org/conda-forge/linux-64/detectron2-0.6-cpu_py312hb2e3543_17.conda"
PACKAGE_SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"
INSTALLER = "cst-d2"
_SITE_PACKAGES = PurePosixPath("lib/python3.12/site-packages")  # inside the package
_METADATA_FOLDER = "detectron2-0.6.dist-info"
_TIMEOUT_SECONDS = 60


def is_ours() -> bool:
    """Says whether `install_package` has put the Detectron2 of the running environment there."""
    return any(copy.read_text("INSTALLER") == INSTALLER for copy in metadata.distributions(name="detectron2"))


def download_package() -> bytes:
    """Returns the content of conda-forge's package, after checking it against the pinned checksum."""
    try:
        with urllib.request.urlopen(PACKAGE_URL, timeout=_TIMEOUT_SECONDS) as response:
            package = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"Detectron2 could not be downloaded from {PACKAGE_URL}: {error}. "
            "Repeat the command where there is a network."
        ) from error
    if hashlib.sha256(package).hexdigest() != PACKAGE_SHA256:
        raise UserError(
            f"The download from {PACKAGE_URL} does not have the expected checksum, so it was not installed. "
            "A proxy may have changed it or cut it short. Repeat the command."
        )
    return package


def _read_files(package: bytes) -> dict[str, bytes]:
    """Returns the sources, configs and licence in a .conda package, by their paths below site-packages."""
    with zipfile.ZipFile(io.BytesIO(package)) as outer_archive:
        [payload_name] = [name for name in outer_archive.namelist() if name.startswith("pkg-")]
        payload = outer_archive.read(payload_name)

    files = {}
    with tarfile.open(None, "r:zst", io.BytesIO(payload)) as archive:
        for member in archive:
            path = PurePosixPath(member.name)
            is_wanted = path.suffix in (".py", ".yaml") or path.name == "LICENSE"
            if is_wanted and path.is_relative_to(_SITE_PACKAGES) and (stream := archive.extractfile(member)):
                files[str(path.relative_to(_SITE_PACKAGES))] = stream.read()
    return files


def install_package(package: bytes, site_packages: Path) -> None:
    """Writes Detectron2's files into `site_packages`, so that pip can list, replace and uninstall them.

    The `detectron2` folder appears last and in one step, so an interrupted call can be repeated.
    """
    files = _read_files(package)
    # Detectron2's own metadata pins tools that only its developers need, such as a version of black.
    files[f"{_METADATA_FOLDER}/METADATA"] = b"Metadata-Version: 2.1\nName: detectron2\nVersion: 0.6\n"
    files[f"{_METADATA_FOLDER}/INSTALLER"] = INSTALLER.encode()
    record = f"{_METADATA_FOLDER}/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record]).encode()

    with tempfile.TemporaryDirectory(prefix=".detectron2-", dir=site_packages) as scratch:
        for name, content in files.items():
            file = (site_packages if name.startswith(_METADATA_FOLDER) else Path(scratch)) / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        Path(scratch, "detectron2").rename(site_packages / "detectron2")
    compileall.compile_dir(site_packages / "detectron2", quiet=2)
