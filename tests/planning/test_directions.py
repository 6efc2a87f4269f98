from dataclasses import replace

import cv2
import numpy as np
import pytest
from arrows import write_arrows
from helpers import SHARED, needs_shared
from PIL import Image

from cst_d2.datasets.reading import read_labels
from cst_d2.planning.directions import find_swapped_classes, keep_safe_flips
from cst_d2.planning.models import model_config
from cst_d2.planning.plan import plan_run
from cst_d2.planning.selection import Selection
from cst_d2.structures.dataset import Annotation, Dataset, Sample


@pytest.fixture(scope="module")
def arrows(tmp_path_factory):
    return read_labels(write_arrows(tmp_path_factory.mktemp("arrows") / "labeled", 12, seed=0))


def only(dataset, *names):
    return dataset.map_annotations(lambda label: label if dataset.classes[label.category] in names else None)


def write_letters(folder, letters, count=24, seed=0):
    """Thin letters in several fonts and colours, slightly tilted, on coloured noise."""
    rng = np.random.default_rng(seed)
    samples = []
    for number in range(count):
        category = number % len(letters)
        ink = np.zeros((96, 96), np.uint8)
        cv2.putText(ink, letters[category], (25, 70), int(rng.choice([0, 2, 3])), 1.8, 255, int(rng.integers(1, 4)))
        ink = cv2.warpAffine(ink, cv2.getRotationMatrix2D((48, 48), rng.uniform(-10, 10), 1), (96, 96))
        background = cv2.resize(rng.integers(60, 200, (3, 3, 3), dtype=np.uint8), (96, 96))
        opacity = ink[..., None] / 255
        pixels = background * (1 - opacity) + opacity * rng.choice([0, 255], 3) + rng.normal(0, 10, background.shape)
        file = folder / f"{number}.png"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
        x, y, width, height = cv2.boundingRect(ink)
        samples.append(Sample(str(file), 96, 96, (Annotation((x, y, x + width, y + height), category),)))
    return Dataset("letters", list(letters), samples)


def flips_and_turns(dataset, flip="horizontal"):
    cfg = model_config("frozen_vit", "small")
    cfg.INPUT.RANDOM_FLIP = flip
    keep_safe_flips(cfg, dataset)
    return cfg.INPUT.RANDOM_FLIP, cfg.INPUT.CACHE.TURN_PROB > 0


@pytest.mark.parametrize(
    ("directions", "asked", "kept"),
    [
        (("left", "right", "up", "down"), "both", ("none", False)),
        (("left", "right"), "horizontal", ("none", False)),
        (("left", "right"), "both", ("vertical", False)),
        (("up", "down"), "both", ("horizontal", False)),
        (("up", "left"), "both", ("both", False)),
        (("up",), "horizontal", ("horizontal", True)),
    ],
)
def test_arrows_keep_the_flips_that_change_no_class(arrows, directions, asked, kept):
    assert flips_and_turns(only(arrows, *directions), asked) == kept


@pytest.mark.parametrize(
    ("letters", "kept"), [("69", ("horizontal", False)), ("bd", ("none", False)), ("AS8", ("horizontal", True))]
)
def test_letters_keep_the_flips_that_change_no_class(letters, kept, tmp_path):
    assert flips_and_turns(write_letters(tmp_path, letters)) == kept


@pytest.mark.parametrize("seed", range(3))
def test_classes_that_have_nothing_to_do_with_direction_are_not_swapped(arrows, seed):
    rng = np.random.default_rng(seed)
    shuffled = arrows.map_annotations(lambda label: replace(label, category=int(rng.integers(3))))
    assert find_swapped_classes(shuffled.samples) == {}


@pytest.mark.parametrize("model", ["frozen_vit", "faster_rcnn", "gfl"])
def test_the_plan_of_every_model_follows_the_data_unless_the_user_says_otherwise(arrows, model):
    selection = Selection(arrows, arrows, replace(arrows, samples=[]))
    planned = plan_run(selection, "small", "cst", 1, [], model).INPUT
    assert (planned.RANDOM_FLIP, planned.CACHE.TURN_PROB) == ("none", 0)
    stated = plan_run(selection, "small", "cst", 1, ["INPUT.RANDOM_FLIP", "vertical"], model).INPUT
    assert stated.RANDOM_FLIP == "vertical"


@needs_shared
@pytest.mark.parametrize("name", ["aquarium", "fruits", "pcb_defects", "blood_cells"])
def test_the_real_sets_keep_their_flips_and_turns(name):
    dataset = read_labels(SHARED / name / "data.yaml", split="train")
    assert flips_and_turns(dataset) == ("horizontal", True)
    assert flips_and_turns(replace(dataset, samples=dataset.samples[::20])) == ("horizontal", True)
