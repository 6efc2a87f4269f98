"""Whatever is done to an output, the user's own files stay as they are."""

import pytest
from clips import panning, write_video
from helpers import TINY_VIT
from PIL import Image
from untrained_runs import write_run

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.inference.fuse_files import fuse_files
from cst_d2.outputs.writers import WRITERS
from cst_d2.pseudo_masks.write import write_masks
from cst_d2.utils.errors import UserError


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


@pytest.mark.parametrize("command", ["predict", "suggest", "masks"])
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


@pytest.mark.parametrize("target", ["labels/0001.txt", "images/0001.png", "data.yaml"])
def test_overwrite_never_replaces_a_file_of_the_data(target, tmp_path):
    write_shapes(tmp_path / "images", 1, 0, size=64).unlink()
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/0001.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [egg]\n")
    (tmp_path / "none.json").write_text("[]")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="also an input"):
        write_masks(tmp_path, tmp_path / target, "ellipse", overwrite=True)
    with pytest.raises(UserError, match="also an input"):
        fuse_files([tmp_path / "none.json"], tmp_path / target, Ensemble(), data=tmp_path, overwrite=True)
    assert contents(tmp_path) == before
