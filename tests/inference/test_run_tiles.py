"""The scale that a run's folder gives."""

import json

import pytest
from helpers import tiny_config
from untrained_runs import write_run

import cst_d2
from cst_d2.inference.run_tiles import learn_scale_from_labels, trained_tile
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import write_json


def test_a_stored_run_gets_its_scale_from_its_labels_and_keeps_its_validation_images_whole(tmp_path):
    folder, cfg = RunFolder(tmp_path), tiny_config()
    learn_scale_from_labels(cfg, folder)
    assert cfg.INPUT.TILES.LEARNED == 0  # a run of train_net.py
    folder.data.mkdir()
    folder.request.write_text("{}")
    for role, side in {"labeled": 100, "val": 600}.items():
        labels = [{"image_id": 1, "bbox": [0, 0, 20, 20], "iscrowd": 0}]
        content = {"images": [{"id": 1, "width": side, "height": 50}], "annotations": labels}
        (folder.data / f"{role}.json").write_text(json.dumps(content))
    learn_scale_from_labels(cfg, folder)
    assert (cfg.INPUT.TILES.LEARNED, cfg.INPUT.TILES.OBJECT_SIZES) == (400, (0.2, 0.2))


def test_a_tile_that_is_too_small_is_refused(tmp_path):
    with pytest.raises(UserError, match="at least 32"):
        cst_d2.load(write_run(tmp_path / "run"), tile=4)


@pytest.mark.parametrize(("width", "tile"), [(1000, 128), (150, 0)])
def test_a_run_was_trained_on_tiles_if_its_usual_image_needs_them(width, tile, tmp_path):
    (folder := RunFolder(tmp_path)).data.mkdir()
    write_json(folder.data / "labeled.json", {"images": [{"id": 1, "width": width, "height": 100}]})
    assert trained_tile(tiny_config("INPUT.TILES.LEARNED 128"), folder) == tile
