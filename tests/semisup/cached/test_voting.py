"""Training with corners, from a segmenter that only counts its prompts."""

from types import SimpleNamespace

import pytest
from helpers import TINY_DEFAULT

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.pseudo_masks.corners import Corners

TINY = TINY_DEFAULT | {"INPUT.MAX_SIZE_TEST": 64, "DATALOADER.NUM_WORKERS": 0, "INPUT.CACHE.FIRST_VIEWS": 2}
TINY |= {"SOLVER.MAX_ITER": 3, "SEMISUPNET.BURN_UP_STEP": 1, "SEMISUPNET.BBOX_THRESHOLD": 0.001}


@pytest.mark.parametrize("used", [False, True])
def test_sam_is_loaded_fitted_once_and_prompted_unless_it_is_turned_off(used, tmp_path, monkeypatch):
    loaded, fitted, prompts = [], [], []

    def load(model, *_):
        loaded.append(model)
        return SimpleNamespace(mask_boxes=lambda _, boxes: prompts.append(boxes) or boxes)

    def fit(samples, detect, classes, mask_boxes):
        fitted.append(len(samples))
        return Corners([[0] * 4] * classes, [0.5] * classes)

    monkeypatch.setattr("cst_d2.semisup.cached.voting.Sam2", load)
    monkeypatch.setattr(Corners, "fit", fit)
    files = {name: write_shapes(tmp_path / name, 4, seed, size=64) for seed, name in enumerate(("labeled", "val"))}
    settings = TINY | {"SEMISUPNET.CORNERS.MODEL": "sam" * used}
    run = cst_d2.train(**files, labeled_count=2, out=tmp_path / "run", settings=settings)
    assert (loaded, fitted) == (["sam"] * used, [2] * used)
    assert bool(prompts) == ("moved towards their SAM 2 masks" in (run / "log.txt").read_text()) == used
