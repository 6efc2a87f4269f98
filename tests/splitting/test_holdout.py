from pathlib import Path

import numpy as np
import pytest
from label_files import ROW, text
from pictures import labeled, names, photos, save, scene

from cst_d2.planning.selection import select_images

SIBLINGS = {
    "roboflow": "photo{0}_jpg.rf.{0}a{1}.jpg",
    "video": "cam{0}_frame_{1:03d}.jpg",
    "tiles": "scan{0}_x{1}_y0.png",
}


def family(pattern, sources, members):
    return {pattern.format(one, each): 100 * one + each for one in sources for each in members}


def sources_of(dataset):
    return {name.split("_")[0] for name in names(dataset)}


def frames(numbers):
    return {f"frame_{number}.png": number for number in numbers}


def filmed(folder, pattern, frames):
    """A labelled set of (video, step) frames. Each video pans across a scene of its own."""
    labels = labeled(folder, {pattern.format(*frame): 0 for frame in frames})
    for video, step in frames:
        picture = scene(video).resize((125, 50)).crop((2 * step, 0, 2 * step + 100, 50))
        picture.save(folder / pattern.format(video, step))
    return labels


@pytest.mark.parametrize("pattern", SIBLINGS.values(), ids=SIBLINGS)
def test_whole_sources_are_held_out_and_their_unlabelled_images_left_out(pattern, tmp_path):
    labeled(tmp_path / "pool", family(pattern, range(10), [3]))
    chosen = select_images(labeled(tmp_path / "set", family(pattern, range(10), range(3))), tmp_path / "pool")
    assert [len(names(part)) for part in (chosen.labeled, chosen.unlabeled, chosen.val)] == [24, 8, 6]
    assert not sources_of(chosen.val) & (sources_of(chosen.labeled) | sources_of(chosen.unlabeled))


@pytest.mark.parametrize("pattern", SIBLINGS.values(), ids=SIBLINGS)
def test_the_siblings_of_given_validation_images_are_not_trained_on(pattern, tmp_path, caplog):
    train = labeled(tmp_path / "a", family(pattern, range(5), range(2)))
    chosen = select_images(train, val=labeled(tmp_path / "b", family(pattern, [4, 5], [2])))
    assert (sources_of(chosen.labeled) & sources_of(chosen.val), len(names(chosen.val))) == (set(), 2)
    assert len(names(chosen.labeled)) == 8
    assert "2 labelled images come from the same photo, video or picture as a validation image" in caplog.text


def test_a_given_split_that_divides_every_source_is_replaced(tmp_path, caplog):
    train = labeled(tmp_path / "a", family(SIBLINGS["video"], range(5), range(3)))
    chosen = select_images(train, val=labeled(tmp_path / "b", family(SIBLINGS["video"], range(5), [3])))
    assert (len(sources_of(chosen.labeled) - sources_of(chosen.val)), len(names(chosen.val))) == (4, 3)
    assert "a new validation set is held out" in caplog.text


def test_of_two_videos_the_shorter_is_held_out(tmp_path):
    pictures = family(SIBLINGS["video"], [0], range(12)) | family(SIBLINGS["video"], [1], range(8))
    assert names(select_images(labeled(tmp_path / "set", pictures)).val) == set(list(pictures)[12:])


def test_of_a_single_video_the_end_is_held_out(tmp_path, caplog):
    chosen = select_images(labeled(tmp_path / "set", frames(range(20))))
    assert (names(chosen.labeled), names(chosen.val)) == (set(frames(range(16))), set(frames(range(16, 20))))
    assert "have to share a video" in caplog.text


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("held out", "{0}{1:03d}.png"),
        ("one video given", "take{0}-{1}.png"),
        ("every video given", "site {0}/{1}.png"),
        ("labelled sparsely", "{0}{1:03d}.png"),
    ],
)
def test_numbered_frames_of_one_video_stay_on_one_side(pattern, layout, tmp_path):
    frames = [(video, step) for video in range(5) for step in range(9)]
    val = {"one video given": [(2, 3), (2, 7)], "every video given": [(video, 4) for video in range(5)]}.get(layout, [])
    pool = [frame for frame in frames if frame[1] % 8 and layout == "labelled sparsely"]
    train = filmed(tmp_path / "train", pattern, [frame for frame in frames if frame not in val + pool])
    filmed(tmp_path / "unlabeled", pattern, pool)
    chosen = select_images(train, pool and tmp_path / "unlabeled", val and filmed(tmp_path / "val", pattern, val))
    video = {pattern.format(*frame): frame[0] for frame in frames}
    trained, held = (
        {video[Path(*Path(sample.file).relative_to(tmp_path).parts[1:]).as_posix()] for sample in samples}
        for samples in (chosen.labeled.samples + chosen.unlabeled.samples, chosen.val.samples)
    )
    assert (len(held), trained) == (1, set(range(5)) - held)


@pytest.mark.parametrize(
    "pattern",
    [
        *("IMG_{0}{1}.png", "cell_{0}_{1}.png", "2023-05-01_12-0{0}-0{1}.png", "cam_20230501_0{0}_0{1}.png"),
        *("pumpkin_patch_{0}{1}.png", "image_jpg.rf.{0}a{1}.png"),
    ],
)
def test_ordinary_images_that_look_alike_are_all_kept_and_validated_on_as_given(pattern, tmp_path):
    train, val = (
        labeled(tmp_path / part, {pattern.format(board, each): 0 for board in range(4) for each in shots})
        for part, shots in {"train": (0, 1, 3, 4), "val": (2,)}.items()
    )
    for board, each in np.ndindex(4, 5):  # each board has a defect in a place of its own
        (picture := scene(board).copy()).paste("white", (x := (37 * each + 11 * board) % 90, 20, x + 9, 29))
        picture.save(tmp_path / ("val" if each == 2 else "train") / pattern.format(board, each))
    chosen = select_images(train, val=val)
    assert (len(names(chosen.labeled)), names(chosen.val)) == (16, {pattern.format(board, 2) for board in range(4)})


def test_the_siblings_of_test_images_are_not_trained_on_from_any_set(tmp_path):
    labeled(tmp_path / "set/train", family(SIBLINGS["roboflow"], range(6), range(2)))
    labeled(tmp_path / "set/test", family(SIBLINGS["roboflow"], [0, 6, 7], [2]))
    more, pool = (labeled(tmp_path / f"more{n}", family(SIBLINGS["roboflow"], [n, n + 2], [3])) for n in (6, 7))
    chosen = select_images([tmp_path / "set", more], pool)
    assert sources_of(chosen.labeled) | sources_of(chosen.val) == {f"photo{n}" for n in (1, 2, 3, 4, 5, 8)}
    assert sources_of(chosen.unlabeled) == {"photo9"}


def test_the_images_of_a_split_that_is_not_used_are_counted(tmp_path, caplog):
    for split, numbers in {"train": range(3), "val": (3, 4)}.items():
        labeled(tmp_path / "set" / split, photos(numbers))
    with caplog.at_level("INFO", "cst_d2"):
        chosen = select_images(tmp_path / "set", val=labeled(tmp_path / "other", photos([5])))
    assert {Path(file).name for file in chosen.left_out} == set(photos((3, 4)))
    assert "2 images of the val split" in caplog.text


def test_frames_that_are_merely_numbered_are_known_by_their_likeness(tmp_path):
    labels = labeled(tmp_path / "set", photos(range(20)))
    for number, name in enumerate(photos(range(20))):  # five pans of four frames
        shift = 2 * (number % 4)
        scene(number // 4).resize((110, 50)).crop((shift, 0, shift + 100, 50)).save(tmp_path / "set" / name)
    held = names(select_images(labels).val)
    assert (len(held), len({int(name[4:8]) // 4 for name in held})) == (4, 1)


def test_a_picture_and_its_copies_are_held_out_together(tmp_path):
    twice = photos(range(10)) | {f"export {number}.jpg": number for number in range(10)}
    chosen = select_images(labeled(tmp_path / "set", twice))
    assert (len(names(chosen.labeled)), len(names(chosen.val))) == (16, 4)
    assert len({twice[name] for name in names(chosen.val)}) == 2


def test_resized_copies_of_validation_and_test_images_are_not_trained_on(tmp_path):
    for split, numbers in {"train": range(6), "val": [0, 6], "test": [1, 7]}.items():
        for number in numbers:
            save(
                tmp_path / "set/images" / split / f"{split}{number}.jpg",
                number,
                "same" if split == "train" else "larger",
            )
            text(tmp_path / "set/labels" / split / f"{split}{number}.txt", ROW)
    data = text(tmp_path / "set/data.yaml", "train: images/train\nval: images/val\ntest: images/test\nnames: [cat]")
    for number in (6, 7, 8):
        save(tmp_path / "pool" / f"{number}.png", number, "mirrored")
    chosen = select_images(data, tmp_path / "pool")
    assert names(chosen.labeled) == {f"train{number}.jpg" for number in range(2, 6)}
    assert (names(chosen.unlabeled), names(chosen.val)) == ({"8.png"}, {"val0.jpg", "val6.jpg"})


@pytest.mark.parametrize("seed", range(6))
def test_every_class_of_two_images_or_more_is_on_both_sides_and_others_are_named(seed, tmp_path, caplog):
    order = np.random.default_rng(seed).permutation(list(photos(range(20)))).tolist()
    shown = {"cat": order, "dog": order[:6], "owl": order[6:8], "eel": order[8:9]}
    labels = labeled(tmp_path / "set", photos(range(20)), lambda name: [each for each in shown if name in shown[each]])
    chosen = select_images(labels)
    learned, scored = (
        {part.classes[label.category] for sample in part.samples for label in sample.annotations}
        for part in (chosen.labeled, chosen.val)
    )
    assert (learned, scored, len(chosen.val.samples)) == (set(shown), {"cat", "dog", "owl"}, 4)
    assert "so they are not scored: eel" in caplog.text


def test_several_sets_are_joined_by_class_name_and_the_later_labelling_counts(tmp_path, caplog):
    first = labeled(tmp_path / "a", photos(range(3)))
    for number, category in {2: 0, 3: 1}.items():
        save(tmp_path / "b/images" / f"{number}.jpg", number, "larger")
        text(tmp_path / "b/labels" / f"{number}.txt", f"{category}{ROW[1:]}")
    save(tmp_path / "b/images/not labelled yet.jpg", 1)
    second = text(tmp_path / "b/data.yaml", "train: images\nnames: [dog, Cat]")
    pools = [save(tmp_path / name, int(name[2])).parent for name in ("p/5.png", "p/6.png", "q/6.jpg", "q/7.jpg")][::2]
    chosen = select_images([first, second], pools, labeled(tmp_path / "v", photos([9])))
    classes = {Path(s.file).name: chosen.labeled.classes[s.annotations[0].category] for s in chosen.labeled.samples}
    assert classes == {"IMG_0000.png": "cat", "IMG_0001.png": "cat", "2.jpg": "dog", "3.jpg": "cat"}
    assert names(chosen.unlabeled) == {"5.png", "6.jpg", "7.jpg"}
    assert f"1 images are labelled again in {second}, whose labels count" in caplog.text


def test_the_images_folder_serves_the_validation_set_too(tmp_path):
    files = [labeled(tmp_path / "store" / part, photos(each)) for part, each in {"a": range(3), "b": [3]}.items()]
    (tmp_path / "far/away").mkdir(parents=True)
    train, val = (file.rename(tmp_path / "far/away" / file.name) for file in files)
    assert names(select_images(train, val=val, images=tmp_path / "store").val) == {"IMG_0003.png"}
