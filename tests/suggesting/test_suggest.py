"""`suggest`, with a tiny encoder of random weights."""

import json
import shutil
from itertools import islice
from zipfile import ZipFile

import numpy as np
import pytest
import timm
import torch
from clips import panning, write_video
from helpers import TINY_ENCODER, TINY_VIT
from pictures import labeled, photos, save, start
from PIL import Image
from torch.nn.functional import normalize
from typer.testing import CliRunner
from untrained_runs import CLASSES, write_results, write_run

import cst_d2
from cst_d2.commands.app import app
from cst_d2.data.images import to_tensor
from cst_d2.ensemble.fusion import prune
from cst_d2.media.images import read_image
from cst_d2.runs.history import History
from cst_d2.splitting.identity import Identity, identify_images
from cst_d2.structures.detections import Detections
from cst_d2.suggesting.doubt import DoubtMeter, Doubts, class_amounts, class_weakness
from cst_d2.suggesting.glance import Glance
from cst_d2.suggesting.patches import PatchEncoder, Patches
from cst_d2.suggesting.pool import _resembling, draw_pool
from cst_d2.suggesting.ranking import rank
from cst_d2.suggesting.vocabulary import Contents, describe
from cst_d2.utils.errors import UserError


@pytest.fixture(autouse=True)
def vit(monkeypatch, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(TINY_ENCODER, dynamic_img_size=True, depth=1).eval()
    monkeypatch.setattr("cst_d2.suggesting.patches.create_pretrained", lambda *_, **__: model)
    monkeypatch.setattr("cst_d2.suggesting.patches._GRID", 6)
    monkeypatch.setattr("cst_d2.suggesting.vocabulary._LEARNING_PATCHES", 1000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return model


def pool_of(folder, numbers):
    return [save(folder / name, number) for name, number in photos(numbers).items()]


def test_the_attention_is_that_of_timms_unfused_layer(vit):
    vit.blocks[-1].attn.fused_attn, seen = False, []
    vit.blocks[-1].attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    patches = PatchEncoder.pretrained()(np.random.default_rng(0).integers(0, 256, (40, 160, 3), np.uint8))
    wanted = seen[0][0, :, 0, 1:].float()
    assert patches.features.shape == (3, 12, 64)
    np.testing.assert_allclose(patches.attention.ravel(), (wanted / wanted.sum(1, keepdim=True)).mean(0), rtol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_few_images_cover_the_rare_kinds_of_objects_and_pass_over_empty_ones(seed, monkeypatch):
    monkeypatch.setattr("cst_d2.suggesting.vocabulary._LEARNING_IMAGES", 50)  # the last ten come one at a time
    rng = np.random.default_rng(seed)
    looks, kinds = np.eye(96)[:5], rng.permutation([0] * 20 + [1] * 28 + [2, 3, 4] * 4)  # 0 is the background

    def image(kind):
        cells = np.where(rng.permutation(64).reshape(8, 8) < 5, kind, 0)
        attention = 1.0 + 5 * (cells > 0)
        return Patches((looks[cells] + rng.normal(0, 0.01, (8, 8, 96))).astype(np.float16), attention / attention.sum())

    chosen = islice(rank(describe(map(image, kinds)), np.zeros(60, bool)), 4)
    assert sorted(kinds[list(chosen)]) == [1, 2, 3, 4]


def test_the_order_follows_the_gains_worked_by_hand():
    amounts, unlike = np.array([[9.0, 0], [8, 0], [0, 1], [1, 1]]), np.eye(4)
    contents, none = Contents(amounts, np.array([0.8, 0.2]), unlike), np.zeros(4, bool)
    # First 0.72, 0.71, 0.1 and 0.5; then 0.036, 0.1 and 0.107; then 0.031 and 0.033.
    assert list(rank(contents, none)) == [0, 3, 2, 1]
    assert list(rank(contents, np.arange(4) == 1)) == [3, 0, 2]
    assert list(rank(contents._replace(layouts=unlike[[0, 1, 2, 0]]), none)) == [0, 2, 1, 3]


def test_doubts_count_most_in_weak_classes_and_in_those_with_few_labels():
    found = Detections(np.zeros((4, 4)), np.array([0.1, 0.3, 0.4, 1.0]), np.array([0, 0, 1, 2]))
    np.testing.assert_allclose(class_amounts(found, np.full(4, 0.4)), [0.5, 1, 0.5, 0])
    weakness = class_weakness({"AP_per_class": {"a": 81, "b": 21, "c": None}}, ["a", "b", "c"])
    assert weakness.tolist() == [20, 80, 101]
    same, first = Contents(np.ones((4, 1)), np.ones(1), np.eye(4)), np.arange(4) == 0
    assert list(rank(same, first, Doubts(np.array([[0, 0], [0, 0], [1, 0], [0, 1]]), weakness[:2]))) == [3, 2, 1]
    assert list(rank(same, first, Doubts(np.array([[0, 9], [0, 0], [1, 0], [0, 1]]), weakness[:2]))) == [2, 3, 1]


def test_the_command_is_repeatable_and_gives_each_picture_once(tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.suggesting.sheet._PER_SHEET", 4)
    pool = tmp_path / "pool"
    shutil.copy(pool_of(pool, range(5))[0], pool / "again.png")
    save(pool / "sub" / "small.jpg", 1, "smaller"), save(pool / "mirror.png", 2, "mirrored")
    save(pool / "IMG_0003_aug1.png", 77), save(pool / "test" / "kept_apart.png", 78)
    (pool / "broken.jpg").write_text("no image")
    done = CliRunner().invoke(app, ["suggest", str(pool), "--count", "9", "--out", str(pool / "out"), "--json"])
    images = json.loads(done.stdout)["images"]
    scenes = {"again.png": 0, "sub/small.jpg": 1, "mirror.png": 2, "IMG_0003_aug1.png": 3} | photos(range(5))
    names = [image.removeprefix(f"{pool}/") for image in images]
    assert sorted(map(scenes.get, names)) == [0, 1, 2, 3, 4]
    tasks = json.loads((pool / "out" / "tasks.json").read_text())
    assert [task["data"]["image"].partition("out/images/")[2] for task in tasks] == names
    assert all((pool / "out" / "images" / name).read_bytes() == (pool / name).read_bytes() for name in names)
    assert {file.name for file in (pool / "out").glob("*.jpg")} == {"contact_sheet.jpg", "contact_sheet_2.jpg"}
    assert list(map(str, cst_d2.suggest(pool, count=3, out=tmp_path / "second"))) == images[:3]


def test_a_run_rules_out_its_ancestors_images_even_when_moved_and_gives_its_boxes(tmp_path):
    start(tmp_path / "first", labeled=labeled(tmp_path / "a", photos([0, 1])), val=labeled(tmp_path / "v", photos([2])))
    options = {
        "labeled": labeled(tmp_path / "b", photos([3, 4])),
        "val": labeled(tmp_path / "w", {"reef_frame_1.png": 5}),
    }
    start(tmp_path / "second", init=tmp_path / "first", **options)
    run = write_run(tmp_path / "run", "TEST.DETECTIONS_PER_IMAGE 3")
    write_results(run, "teacher2")
    shutil.copytree(tmp_path / "second" / "data", run / "data")
    shutil.rmtree(tmp_path / "a")
    pool = tmp_path / "pool"
    new = pool_of(pool, [0, 4, 6, 7])[2:]
    save(pool / "renamed.jpg", 1, "larger"), save(pool / "turned.png", 5, "turned"), save(pool / "reef_frame_9.png", 8)
    chosen = cst_d2.suggest(pool, count=5, run=run, out=tmp_path / "out")
    assert sorted(chosen) == new
    detector, tasks = cst_d2.load(run), json.loads((tmp_path / "out" / "tasks.json").read_text())
    for file, task in zip(chosen, tasks, strict=True):
        (prediction,) = task["predictions"]
        wanted = [CLASSES[category] for category in prune(detector.detect(read_image(file)), 0.5).classes]
        assert "model-labelled" in prediction["model_version"].lower() and "annotations" not in task
        assert [box["value"]["rectanglelabels"][0] for box in prediction["result"]] == wanted
    assert any(task["predictions"][0]["result"] for task in tasks)


def test_a_run_that_holds_its_encoder_needs_no_download(tmp_path, monkeypatch):
    monkeypatch.delattr("cst_d2.suggesting.patches.create_pretrained")
    run = write_run(tmp_path / "run", TINY_VIT)
    files = pool_of(tmp_path / "pool", range(2))
    assert sorted(cst_d2.suggest(tmp_path / "pool", count=2, run=run, out=tmp_path / "out")) == files


def test_a_glance_gives_the_last_tokens_and_the_doubts_of_the_better_teacher(tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.suggesting.patches._GRID", 18)
    settings = f"{TINY_VIT} TEST.AMP False INPUT.MIN_SIZE_TEST 64 INPUT.MAX_SIZE_TEST 96 INPUT.TILES.SIZE 96"
    folder = write_run(tmp_path / "run", f"{settings} MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.001")
    figures = {"teacher1": 10, "teacher2": 20, "fused": 30}
    results = {name: {"AP": ap, "threshold": 0.01, "step": 1} for name, ap in figures.items()}
    (folder / "results.json").write_text(json.dumps(results))
    run, better_teacher = cst_d2.load(folder, "fused"), cst_d2.load(folder, "teacher2")
    glance = Glance.of_run(run)
    small, tiled = (np.random.default_rng(0).integers(0, 256, (64, width, 3), np.uint8) for width in (96, 200))
    for image in (small, tiled):
        wanted = DoubtMeter(better_teacher)(image)
        assert wanted.sum() > 1
        np.testing.assert_allclose(glance(image)[1], wanted, rtol=1e-4)
    assert run.network == "fused" and all(teacher.refining for teacher in run.teachers)

    teacher = run.teachers[1]
    pixels = teacher.run_stem([to_tensor(small, run.cfg.INPUT.FORMAT)]).maps["pixels"]
    (tokens,) = teacher.backbone.bottom_up(pixels).values()
    patches, _ = glance(small)
    np.testing.assert_allclose(patches.features, normalize(tokens[0], dim=0).permute(1, 2, 0), atol=1e-3)
    assert patches.attention.shape == (4, 6) and patches.attention.sum() == pytest.approx(1)


def test_held_out_images_are_encoded_only_if_they_resemble_a_candidate(tmp_path):
    candidate, unlike = pool_of(tmp_path, range(2))
    Image.open(candidate).point(lambda level: 0.85 * level).save(darker := tmp_path / "darker.png")
    candidate, *held_out = identify_images(map(str, (candidate, unlike, darker)))
    without_thumbnail = Identity("old.png")
    assert _resembling([*held_out, without_thumbnail], [candidate]) == [held_out[1], without_thumbnail]


def test_rounds_rule_out_what_a_person_labelled_and_not_what_a_model_did(tmp_path):
    val = labeled(tmp_path / "v", photos([2]))
    start(tmp_path / "first", labeled=labeled(tmp_path / "a", photos([0, 1])), val=val)
    start(tmp_path / "second", labeled=labeled(tmp_path / "b", photos([0, 1, 3])), val=val)
    rounds = tmp_path / "rounds"
    for number, record in enumerate(["first", "second"]):
        (rounds / f"round{number}").mkdir(parents=True)
        shutil.copytree(tmp_path / record / "data", write_run(rounds / f"round{number}" / "only") / "data")
    summary = {"members": [{"name": "only"}], "fusion": {}, "rounds": [{"threshold": 0.5, "scores": None}] * 2}
    (rounds / "rounds.json").write_text(json.dumps(summary | {"result": 1, "classes": CLASSES}))
    files = pool_of(tmp_path / "pool", range(5))
    assert sorted(cst_d2.suggest(tmp_path / "pool", count=5, run=rounds, out=tmp_path / "out")) == files[3:]

    ensemble, image = cst_d2.load(rounds, threshold=0), read_image(files[0])
    detections = ensemble.detect(image)
    ensemble.threshold = 1.2 * float(detections.scores.max())  # so every doubt is about a box under the threshold
    amounts = DoubtMeter(ensemble)(image)
    assert amounts.sum() > 0
    np.testing.assert_allclose(amounts, class_amounts(detections, ensemble.thresholds))


def test_a_near_copy_comes_last_though_identity_takes_it_for_another_picture(tmp_path):
    files = pool_of(tmp_path / "pool", range(8))
    darker = Image.open(files[0]).crop((1, 0, 100, 50)).point(lambda level: 0.85 * level)
    darker.save(twin := tmp_path / "pool" / "burst.png")
    chosen = cst_d2.suggest(tmp_path / "pool", count=9, out=tmp_path / "out")
    assert len(chosen) == 9 and chosen[-1] in (files[0], twin)


def test_frames_of_videos_are_suggested_beside_images(tmp_path):
    write_video(tmp_path / "pool" / "reef.mp4", panning(8, step=9))
    pool_of(tmp_path / "pool", [0])
    cst_d2.suggest(tmp_path / "pool", count=3, out=tmp_path / "out")
    frames, images = [f"reef_mp4_frame_00000{number}.jpg" for number in (0, 5)], tmp_path / "out" / "images"
    assert sorted(file.name for file in images.rglob("*.*")) == ["IMG_0000.png", *frames]
    assert len(ZipFile(tmp_path / "out" / "cvat.zip").namelist()) == 4


def test_only_a_sample_of_a_large_pool_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.suggesting.pool._LEAST_BATCH", 1)
    monkeypatch.setattr("cst_d2.suggesting.pool._readable", lambda files: opened.extend(files) or identify(files))
    opened, files = [], [tmp_path / f"{number}.jpg" for number in range(10_000)]

    def identify(files):
        return [Identity(file, 1, file) for file in files]

    drawn = [image.file for image in draw_pool(files, 200, History()).candidates]
    assert drawn == opened and len({int(file.rpartition("/")[2][:-4]) // 1000 for file in drawn}) == 10


def test_a_mistake_is_named_and_nothing_is_written(tmp_path):
    (file,) = pool_of(tmp_path / "pool", [0])
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.png").touch()
    for change, message in (
        ({"count": 0}, "at least 1"),
        ({"count": 5, "candidates": 4}, "at least --count"),
        ({"out": file.parent}, "not empty"),
        ({"out": file}, "not empty"),
        ({"images": tmp_path / "empty"}, "no image"),
        ({"images": tmp_path / "absent"}, "does not exist"),
        ({"images": tmp_path / "broken.png"}, "broken.png can be suggested"),
        ({"run": tmp_path / "empty"}, "not a run's folder"),
    ):
        with pytest.raises(UserError, match=message):
            cst_d2.suggest(**{"images": file, "count": 1, "out": tmp_path / "out"} | change)
    assert not (tmp_path / "out").exists() and list(file.parent.iterdir()) == [file]
    Image.new("RGB", (1, 300)).save(blank := tmp_path / "blank.png")
    assert cst_d2.suggest(blank, count=1, out=tmp_path / "empty") == [blank]
