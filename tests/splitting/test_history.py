import hashlib
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT
from pictures import labeled, names, photos, save, scene, start

from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.history import read_history, record_images, require_same_images, warn_of_seen_images
from cst_d2.utils.errors import UserError


def seen(run, labels):
    return {kind: count for kind, count in warn_of_seen_images([RunFolder(run)], read_labels(labels)).items() if count}


def test_nothing_that_an_ancestor_trained_on_is_held_out_though_it_and_its_data_are_gone(tmp_path):
    labeled(tmp_path / "pool", photos(range(20, 26)))
    first = start(tmp_path / "run1", labeled=labeled(tmp_path / "a", photos(range(20))), unlabeled=tmp_path / "pool")
    second = start(tmp_path / "run2", tmp_path / "run1", labeled=labeled(tmp_path / "b", photos(range(40, 45))))
    for gone in ("run1", "a", "pool"):
        shutil.rmtree(tmp_path / gone)
    resaved = {f"{number}.jpg": number for number in range(45)}
    third = start(tmp_path / "run3", tmp_path / "run2", labeled=labeled(tmp_path / "c", resaved))
    held = set(photos(resaved[name] for name in names(third.val)))
    assert len(held) == 9
    assert not held & (names(first.labeled) | names(first.unlabeled) | names(second.labeled))


def test_the_earlier_validation_images_stay_when_the_labels_grow(tmp_path):
    first = start(tmp_path / "run1", labeled=labeled(tmp_path / "a", photos(range(20))))
    second = start(tmp_path / "run2", tmp_path / "run1", labeled=labeled(tmp_path / "a", photos(range(30))))
    assert names(first.val) < names(second.val) <= names(first.val) | set(photos(range(20, 30)))
    assert len(names(second.val)) == 6


def test_given_validation_images_that_an_ancestor_trained_on_are_not_scored(tmp_path, caplog):
    start(
        tmp_path / "run1", labeled=labeled(tmp_path / "a", photos(range(4))), val=labeled(tmp_path / "v", photos([9]))
    )
    options = {"labeled": labeled(tmp_path / "b", photos(range(4, 8))), "val": labeled(tmp_path / "w", photos([3, 8]))}
    assert names(start(tmp_path / "run2", tmp_path / "run1", **options).val) == {"IMG_0008.png"}
    assert "an earlier run trained on" in caplog.text


def test_shots_of_a_fixed_camera_are_still_validated_on_after_the_data_has_moved(tmp_path):
    for part, numbers in {"a": range(3), "v": [3]}.items():
        labeled(tmp_path / "here" / part, photos(numbers))
        for name, at in photos(numbers).items():
            (shot := scene(0).resize((640, 320))).paste("white", (100 * at + 20, 150, 100 * at + 30, 160))
            shot.save(tmp_path / "here" / part / name)
    start(tmp_path / "run1", labeled=tmp_path / "here/a.json", val=tmp_path / "here/v.json")
    there = (tmp_path / "here").rename(tmp_path / "there")
    chosen = start(tmp_path / "run2", tmp_path / "run1", labeled=there / "a.json", val=there / "v.json")
    assert names(chosen.val) == {"IMG_0003.png"}
    assert seen(tmp_path / "run1", there / "v.json") == {"validated": 1}


def test_scored_images_are_known_by_content_and_source_after_the_data_is_gone(tmp_path, caplog):
    save(tmp_path / "old/pool/u.png", 5)
    train, val = labeled(tmp_path / "old/a", {"x_frame_1.png": 0, "b.png": 1}), labeled(tmp_path / "old/v", photos([2]))
    start(tmp_path / "run", labeled=train, val=val, unlabeled=tmp_path / "old/pool")
    shutil.rmtree(tmp_path / "old")
    scored = labeled(tmp_path / "new", {"0.jpg": 0, "1.png": 1, "2.jpg": 2, "x_frame_2.png": 3, "4.jpg": 4, "5.jpg": 5})
    assert seen(tmp_path / "run", scored) == {"trained": 2, "unlabeled": 1, "siblings": 1, "validated": 1}
    assert "trained on 2 of these 6 images" in caplog.text


def test_a_run_without_a_record_is_known_by_the_checksums_in_its_lists(tmp_path):
    labels, run = labeled(tmp_path / "a", photos(range(10))), RunFolder(tmp_path / "run")
    run.data.mkdir(parents=True)
    listed = [
        {"file_name": f"/gone/{file.name}", "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
        for file in sorted((tmp_path / "a").iterdir())
    ]
    for role, images in {"labeled": listed[:5], "unlabeled": listed[5:8], "val": listed[8:9]}.items():
        (run.data / f"{role}.json").write_text(json.dumps({"images": images}))
    run.split.write_text(json.dumps({"labeled": [each["file_name"] for each in listed[:5]], "unlabeled_images": 3}))
    run.best.touch()
    assert seen(run.path, labels) == {"trained": 5, "unlabeled": 3, "validated": 1}
    assert names(start(tmp_path / "next", run.path, labeled=labels).val) == set(photos([8, 9]))


def test_a_very_large_set_is_recorded_unread_and_still_known_after_a_move(tmp_path, monkeypatch):
    samples = read_labels(labeled(tmp_path / "here/a", photos(range(3))), decode=False).samples
    with monkeypatch.context() as patch:
        patch.delattr("cst_d2.splitting.identity._inspect")
        record_images(RunFolder(tmp_path / "run"), samples, [], [], most_read=2)
    assert seen(tmp_path / "run", (tmp_path / "here").rename(tmp_path / "there") / "a.json") == {"trained": 3}


def test_a_resumed_run_takes_an_image_that_was_saved_again_but_no_other_under_its_name(tmp_path):
    folder, samples = (
        RunFolder(tmp_path / "run"),
        read_labels(labeled(tmp_path / "a", {"a.jpg": 0, "b.jpg": 1})).samples,
    )
    record_images(folder, samples, [], [])
    save(tmp_path / "a/a.jpg", 0, "larger")
    require_same_images(folder, samples, [], [])
    save(tmp_path / "a/b.jpg", 2)
    with pytest.raises(UserError, match=r"1 labelled images, such as .*b\.jpg"):
        require_same_images(folder, samples, [], [])


@pytest.fixture(params=["1", "1_default_detector"])
def released_run(request, tmp_path):
    """A run of each release, the first without a record, and its images' names by role. It had ten shapes."""
    write_shapes(tmp_path / "shapes", 10, 0, size=64)
    run = RunFolder(shutil.copytree(ROOT / "tests" / "formats" / request.param, tmp_path / "run"))
    for file in run.path.rglob("*.json"):
        file.write_text(file.read_text().replace("HERE", tmp_path.as_posix()))
    run.best.touch()
    listed = {role: json.loads(run.image_list(role).read_text())["images"] for role in ("labeled", "unlabeled", "val")}
    return run, {role: {Path(image["file_name"]).name for image in images} for role, images in listed.items()}


def recorded_names(run):
    history = read_history(run)
    return {role: {Path(image.file).name for image in images} for role, images in vars(history).items()}


def test_a_released_run_keeps_its_record_when_it_is_resumed(released_run):
    run, stored = released_run
    assert recorded_names(run) == stored
    samples = [read_labels(run.image_list(role)).samples for role in stored]
    require_same_images(run, *samples)
    record_images(run, *samples)
    assert recorded_names(run) == stored


def test_a_released_run_hands_on_its_validation_set_and_its_record(released_run, tmp_path):
    run, stored = released_run
    assert names(start(tmp_path / "same", run.path, labeled=tmp_path / "shapes.json").val) == stored["val"]

    more = labeled(tmp_path / "more", photos(range(20)))
    grown = start(tmp_path / "grown", run.path, labeled=[tmp_path / "shapes.json", more])
    assert stored["val"] < names(grown.val) <= stored["val"] | set(photos(range(20)))

    start(tmp_path / "other", run.path, labeled=more)
    shutil.rmtree(run.path)
    expected = {"trained": len(stored["labeled"]), "unlabeled": len(stored["unlabeled"])}
    assert seen(tmp_path / "other", tmp_path / "shapes.json") == expected


def test_an_earlier_validation_set_stays_though_it_overlaps_what_was_trained_on(tmp_path, caplog):
    labels = labeled(tmp_path / "a", photos(range(10)))
    for number, name in enumerate(photos(range(10))):
        scene(0).resize((190, 50)).crop((10 * number, 0, 10 * number + 100, 50)).save(tmp_path / "a" / name)
    samples, run = read_labels(labels).samples, RunFolder(tmp_path / "run")
    record_images(run, [*samples[:3], *samples[4:7], *samples[8:]], [], [samples[3], samples[7]])
    run.best.touch()
    chosen = start(tmp_path / "next", run.path, labeled=labels)
    assert (names(chosen.val), len(names(chosen.labeled))) == (set(photos([3, 7])), 8)
    assert "have to share a video or picture" in caplog.text
