"""Input past the stated limits, and mutated input."""

import json
import struct

import pytest
from fuzz import FORMATS, fuzz
from helpers import run_python
from PIL import Image

from cst_d2.config.files import load_config
from cst_d2.media.images import read_header
from cst_d2.utils.errors import UserError

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
ENTITIES = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12))
HOSTILE = {
    "aliases/data.yaml": (ALIASES + "train: images\nnames: *a11", "alias"),
    "loop/data.yaml": ("names: &a [*a]", "alias"),
    "deep/data.yaml": ("names: " + "[" * 100_000, "more than 100 levels"),
    "long/data.yaml": (5_000_000, "limit for such a file is 4 MB"),
    "deep.json": ("[" * 1_000_000, "nested too deeply"),
    "long.json": (5_000_000_000, "limit for such a file is 4,000 MB"),
    "entities/a.xml": (f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><annotation>&e11;</annotation>', "DOCTYPE"),
    "nested/a.xml": ("<a>" * 100_000 + "</a>" * 100_000, "more than 100 levels"),
    "large/a.xml": (17_000_000, "limit for such a file is 16 MB"),
}
CAPPED = """
import json, os, resource, sys
from cst_d2.datasets.check import check_data
from cst_d2.utils.errors import UserError
if sys.platform == "linux":
    cap = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + 200_000_000
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        check_data(path)
    except UserError as error:
        print(json.dumps(str(error)))
"""


def test_bombs_and_files_past_a_limit_are_refused_within_200_mb(tmp_path):
    for name, (content, _) in HOSTILE.items():
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        with file.open("w") as stream:
            stream.write(content) if isinstance(content, str) else stream.truncate(content)
    done = run_python("-c", CAPPED, *(tmp_path / name.removesuffix("/a.xml") for name in HOSTILE))
    assert done.returncode == 0, done.stderr
    for (name, (_, cause)), message in zip(HOSTILE.items(), map(json.loads, done.stdout.splitlines()), strict=True):
        assert name in message and cause in message


@pytest.mark.parametrize(("base", "cause"), [(ALIASES, "alias"), ("_BASE_: child.yaml", "_BASE_ of itself")])
def test_a_config_and_its_bases_have_the_same_limits(base, cause, tmp_path):
    (tmp_path / "base.yaml").write_text(base)
    (tmp_path / "child.yaml").write_text("_BASE_: base.yaml")
    with pytest.raises(UserError, match=cause):
        load_config(tmp_path / "child.yaml")


@pytest.mark.parametrize("channels", [1, 3])  # Pillow has a mode for floating point in grey, but not in colour
def test_an_image_past_the_limit_is_refused_by_its_header(channels, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as other libraries leave it
    tags = {256: 20_000, 257: 20_000, 258: 32, 262: (channels + 1) // 2, 273: 8, 277: channels, 279: 8, 339: 3}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4))
    with pytest.raises(UserError, match=r"a\.tif .* more than 178,956,970 pixels"):
        read_header(tmp_path / "a.tif")


@pytest.mark.parametrize("name", FORMATS)
def test_a_mutated_file_gives_a_result_or_a_clear_error(name, tmp_path):
    outcomes = fuzz(name, tmp_path, 200, seed=7)
    assert min(outcomes["results"], outcomes["errors"]) > 10
