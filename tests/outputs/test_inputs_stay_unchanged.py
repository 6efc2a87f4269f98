"""Whatever is done to an output, the user's own files stay as they are."""

import shutil

import pytest
from clips import panning, write_video
from helpers import TINY_VIT
from PIL import Image
from untrained_runs import write_run

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.outputs.writers import WRITERS
from cst_d2.pseudo_masks.write import write_masks


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("unchanged") / "run", TINY_VIT)


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Labelled images, a TIFF, a link to an image in another folder, and a video."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "inputs"
    write_shapes(folder / "photos", 3, 0, size=64)
    write_shapes(folder / "archive", 2, 1, size=64)
    (folder / "photos" / "linked.png").symlink_to(folder / "archive" / "0001.png")
    Image.open(folder / "archive" / "0002.png").save(folder / "photos" / "scan.tif")
    write_video(folder / "photos" / "clip.mp4", panning(2))
    return folder


def contents(*folders):
    return {file: file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("command", ["predict", "masks"])
def test_writing_to_every_file_of_an_output_changes_no_input(command, run, inputs, tmp_path):
    before = contents(inputs, run)
    out = tmp_path / "out"
    if command == "predict":
        cst_d2.predict(run, inputs / "photos", out=out, formats=list(WRITERS))
    elif command == "suggest":
        cst_d2.suggest(inputs / "photos", count=9, run=run, out=out)
    else:
        write_masks(inputs / "photos.json", out / "masks.json", "ellipse")

    written = contents(out)
    assert out / ("masks.json" if command == "masks" else "images/linked.png") in written
    for file in written:
        with file.open("r+b") as stream:  # in place, as an image editor does
            stream.write(b"edited")
    assert contents(inputs, run) == before
    shutil.rmtree(out)
    assert contents(inputs, run) == before
