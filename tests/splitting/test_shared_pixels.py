"""Tiles, panning cameras and altered copies under any names, judged by where each was really cut from its photo."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import SHARED, needs_shared
from label_files import coco
from PIL import Image, ImageEnhance, ImageOps

from cst_d2.datasets.check import check_data
from cst_d2.planning.selection import select_images
from cst_d2.splitting import overlaps
from cst_d2.utils.errors import UserError

SIDE = 96  # of a tile or frame
CHANGES = {
    "cropped": lambda image: image.crop((14, 8, 90, 84)),
    "padded": lambda image: ImageOps.expand(image, 20),
    "letterboxed": lambda image: ImageOps.pad(image, (120, 180), color="gray"),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "tinted": lambda image: Image.fromarray((np.asarray(image) * (1, 0.8, 0.6)).astype(np.uint8)),
    "cropped and mirrored": lambda image: ImageOps.mirror(image.crop((0, 16, 80, 96))),
    "rotated": lambda image: image.rotate(20, Image.Resampling.BILINEAR),
}
# From the number of a view's photo, its number in that photo, its number among all, and a shuffled one, to a name.
NAMES = {
    "counter": "PHOTO_{2}.jpg",
    "two counters": "slide{0}_{1}.jpg",
    "folders": "slide{0}/{1}.jpg",
    "digits": "{2:06d}.jpg",
    "shuffled": "{3}.jpg",
    "misleading": "slide{4}_{3}.jpg",
}


class View(NamedTuple):
    """A square of a photo, perhaps altered."""

    photo: int
    x: int = 0
    y: int = 0
    change: str | None = None

    def overlaps(self, other):
        return self.photo == other.photo and abs(self.x - other.x) < SIDE and abs(self.y - other.y) < SIDE


def generated_photo(number, size):
    """Coloured clouds with detail at several scales."""
    rng = np.random.default_rng(number)
    pixels = np.full((size[1], size[0], 3), 120.0)
    for cell in (48, 16, 6):
        noise = rng.integers(0, 256, (size[1] // cell + 2, size[0] // cell + 2, 3), dtype=np.uint8)
        pixels += (np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)) - 128.0) * cell**0.5 / 14
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def real_photo(number, size):
    files = sorted(SHARED.glob("VOC20*/JPEGImages/*.jpg"))
    with Image.open(files[number % len(files)]) as photo:
        return photo.convert("RGB").resize(size)


def tiles(photo, rng, columns=3, rows=2):
    step = round(SIDE * rng.uniform(0.5, 0.8))
    return [View(photo, column * step, row * step) for row, column in product(range(rows), range(columns))]


def pan(photo, rng, count=6):
    xs = np.cumsum(rng.integers(4, SIDE // 3, count))
    return [View(photo, int(x), int(rng.integers(8))) for x in xs]


def copies(photo, rng):
    return [View(photo), *(View(photo, change=change) for change in rng.choice(list(CHANGES), 2, replace=False))]


def single(photo, rng):
    return [View(photo)]


def write(folder, views, naming, rng, make_photo=generated_photo):
    """Saves the views as JPEGs, and returns them by their files."""
    shuffled, by_file = rng.permutation(len(views)), {}
    for photo_number in dict.fromkeys(view.photo for view in views):
        own = [(position, view) for position, view in enumerate(views) if view.photo == photo_number]
        size = max(view.x for _, view in own) + SIDE, max(view.y for _, view in own) + SIDE
        photo = make_photo(photo_number, size)
        for within, (position, view) in enumerate(own):
            image = photo.crop((view.x, view.y, view.x + SIDE, view.y + SIDE))
            file = folder / NAMES[naming].format(view.photo, within, position, shuffled[position], rng.integers(6))
            file.parent.mkdir(parents=True, exist_ok=True)
            (CHANGES[view.change](image) if view.change else image).save(file, quality=85)
            by_file[str(file)] = view
    return by_file


def add_noise_and_an_object(files, rng):
    """Makes frames of still views: each gets its own exposure and noise, and an object in another place."""
    for file in files:
        with Image.open(file) as frame:
            pixels = np.asarray(frame) * rng.uniform(0.9, 1.1) + rng.normal(0, 3, (SIDE, SIDE, 1))
        x, y = rng.integers(5, 75, 2)
        pixels[y : y + 12, x : x + 16] = 255
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)


def with_plain_band(left, right):
    """Returns a maker of photos that show nothing between two columns of pixels."""

    def make_photo(number, size):
        photo = generated_photo(number, size)
        photo.paste("gray", (left, 0, right, size[1]))
        return photo

    return make_photo


def label(file, images):
    names = [Path(image).relative_to(file.parent).as_posix() for image in images]
    return coco(file, names, [{"image_id": position} for position in range(len(names))], size=(0, 0))


def files_of(*datasets):
    return [sample.file for dataset in datasets for sample in dataset.samples]


def assert_no_leak(chosen, views):
    held, trained = files_of(chosen.val), files_of(chosen.labeled, chosen.unlabeled)
    assert held
    assert [(one, other) for one, other in product(held, trained) if views[one].overlaps(views[other])] == []


def check_random_mix(folder, seed, naming, make_photo):
    rng = np.random.default_rng(seed)
    cuts = rng.permutation([tiles, tiles, pan, pan, copies, copies, copies, single, single, single])
    cut_views = [view for number, cut in enumerate(cuts) for view in cut(10 * seed + number, rng)]
    views = write(folder, cut_views, naming, rng, make_photo)
    pool = [file for file in views if rng.random() < 0.2]
    labeled = [file for file in views if file not in pool]
    chosen = select_images(label(folder / "labels.json", labeled), label(folder / "pool.json", pool))
    assert_no_leak(chosen, views)
    assert len(chosen.labeled.samples) >= len(labeled) / 2


@pytest.mark.parametrize(("seed", "naming"), list(enumerate(NAMES)))
def test_no_validation_image_shares_pixels_with_a_trained_one(seed, naming, tmp_path):
    check_random_mix(tmp_path, seed, naming, generated_photo)


@needs_shared
@pytest.mark.parametrize(("seed", "naming"), [(0, "shuffled"), (1, "counter")])
def test_nor_does_one_that_was_cut_from_a_real_photo(seed, naming, tmp_path):
    check_random_mix(tmp_path, seed, naming, real_photo)


@pytest.mark.parametrize("naming", ["digits", "shuffled"])
@pytest.mark.parametrize("cut", ["tiles", "pan"])
def test_of_one_picture_or_video_an_end_is_held_out_and_half_still_trains(cut, naming, tmp_path, caplog):
    rng = np.random.default_rng(0)
    views = write(tmp_path, tiles(0, rng, 3, 10) if cut == "tiles" else pan(0, rng, 30), naming, rng)
    chosen = select_images(label(tmp_path / "labels.json", views))
    assert_no_leak(chosen, views)
    assert len(chosen.val.samples) >= 3
    assert len(chosen.labeled.samples) >= 15
    assert "have to share a video or picture" in caplog.text


@pytest.mark.parametrize("naming", ["digits", "shuffled"])
def test_frames_with_noise_and_moving_objects_stay_on_one_side(naming, tmp_path):
    rng = np.random.default_rng(0)
    views = write(tmp_path, [view for photo in range(4) for view in pan(photo, rng, 7)], naming, rng)
    add_noise_and_an_object(views, rng)
    files = list(views)
    pool = files[2::7]
    labeled = [file for file in files if file not in pool]
    assert_no_leak(select_images(label(tmp_path / "labels.json", labeled), label(tmp_path / "pool.json", pool)), views)


def test_a_video_whose_chain_of_overlaps_breaks_gets_a_gap_all_the_same(tmp_path):
    step = SIDE // 3
    frames = [View(0, step * number) for number in range(24)]
    plain = with_plain_band(19 * step, 18 * step + SIDE)  # all that frames 18 and 19 share
    views = write(tmp_path, frames, "digits", np.random.default_rng(0), plain)
    chosen = select_images(label(tmp_path / "labels.json", views))
    assert_no_leak(chosen, views)
    assert len(chosen.labeled.samples) >= 12


def test_the_frames_before_a_given_end_of_a_video_are_left_out_though_objects_move(tmp_path):
    rng = np.random.default_rng(2)
    views = write(tmp_path, [View(0, SIDE // 3 * number) for number in range(20)], "digits", rng)
    add_noise_and_an_object(views, rng)
    train, val = list(views)[:16], list(views)[16:]
    chosen = select_images(label(tmp_path / "train.json", train), val=label(tmp_path / "val.json", val))
    assert (files_of(chosen.labeled), files_of(chosen.val)) == (train[:14], val)


@pytest.mark.parametrize("naming", ["two counters", "folders"])
def test_names_that_some_overlaps_confirm_also_tie_the_tiles_whose_overlap_is_plain(naming, tmp_path):
    def make_photo(number, size):
        return (with_plain_band(SIDE // 2, SIDE) if number == 0 else generated_photo)(number, size)

    pairs = [View(photo, x) for photo in range(8) for x in (0, SIDE // 2)]
    views = write(tmp_path, pairs, naming, np.random.default_rng(0), make_photo)
    val = [file for file, view in views.items() if view.photo < 3 and view.x]
    train = [file for file in views if file not in val]
    chosen = select_images(label(tmp_path / "train.json", train), val=label(tmp_path / "val.json", val))
    assert files_of(chosen.val) == val
    assert {views[file].photo for file in files_of(chosen.labeled)} == {3, 4, 5, 6, 7}


@pytest.mark.parametrize("cameras", [1, 4])
def test_one_of_several_fixed_cameras_is_held_out_and_a_single_one_gets_a_warning(cameras, tmp_path, caplog):
    rng = np.random.default_rng(0)
    views = write(tmp_path, [View(camera) for camera in range(cameras) for _ in range(16 // cameras)], "digits", rng)
    add_noise_and_an_object(views, rng)
    chosen = select_images(label(tmp_path / "labels.json", views))
    held, trained = ({views[file].photo for file in files_of(part)} for part in (chosen.val, chosen.labeled))
    assert len(held) == 1
    assert bool(held & trained) == ("have to share a video or picture" in caplog.text) == (cameras == 1)


def test_images_beyond_the_index_are_still_compared_with_the_validation_images(tmp_path, monkeypatch):
    monkeypatch.setattr(overlaps, "MOST_INDEXED", 4)
    rng = np.random.default_rng(0)
    views = write(tmp_path, [view for photo in range(12) for view in tiles(photo, rng, 2, 1)], "shuffled", rng)
    assert_no_leak(select_images(label(tmp_path / "labels.json", views)), views)


@pytest.fixture
def splits_with_copies(tmp_path):
    """A train split with an altered copy of each validation image, and as many other images."""
    rng = np.random.default_rng(0)
    count = len(CHANGES)
    altered = [View(number, change=change) for number, change in enumerate(CHANGES)]
    train = write(tmp_path / "train", altered + [View(count + number) for number in range(count)], "shuffled", rng)
    val = write(tmp_path / "val", [View(number) for number in range(count)], "counter", rng)
    label(tmp_path / "train/labels.json", train)
    label(tmp_path / "val/labels.json", val)
    return train, val


def test_altered_copies_of_given_validation_images_are_left_out_and_nothing_else(splits_with_copies, tmp_path):
    train, val = splits_with_copies
    chosen = select_images(tmp_path)
    assert set(files_of(chosen.val)) == set(val)
    assert set(files_of(chosen.labeled)) == {file for file, view in train.items() if not view.change}


def test_check_reports_those_copies_without_pytorch(splits_with_copies, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from cst_d2.commands.app import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "check", tmp_path, "--json"], capture_output=True, text=True
    )
    problems = json.loads(result.stdout)["problems"]
    assert problems == check_data(tmp_path)["problems"]
    repeated = [problem for problem in problems if "also in the train split" in problem["message"]]
    (overlap,) = [problem["message"] for problem in problems if "shares pixels with" in problem["message"]]
    assert f"; {len(CHANGES) - len(repeated)} images of that split" in overlap


def test_the_users_groups_are_never_parted_though_nothing_else_ties_them(tmp_path):
    files = [tmp_path / f"{'abcdefghijklmnopqrst'[number]}-patient{number % 5}-x.jpg" for number in range(20)]
    for number, file in enumerate(files):
        generated_photo(number, (SIDE, SIDE)).save(file)
    labels = label(tmp_path / "labels.json", files)
    chosen = select_images(labels, group=r"patient\d")
    held, trained = ({file.split("-")[-2] for file in files_of(part)} for part in (chosen.val, chosen.labeled))
    assert (len(held), len(trained - held), len(chosen.labeled.samples)) == (1, 4, 16)
    with pytest.raises(UserError, match="matches the path of no image"):
        select_images(labels, group=r"donor\d")
