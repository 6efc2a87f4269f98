"""Decoding videos, and their frames as unlabelled images."""

import os
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from clips import gap, opencv_frames, panning, write_video
from PIL import Image

from cst_d2.datasets.unlabeled import find_media, training_images
from cst_d2.media.images import read_image
from cst_d2.media.sampled_frames import sampled_frames
from cst_d2.media.video import Video, frame_name
from cst_d2.utils.errors import UserError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def decoded(file):
    return [frame.pixels() for frame in Video(file).frames()]


def numbers(files, video=""):
    return [int(Path(file).stem[-6:]) for file in files if Path(file).name.startswith(video)]


@pytest.mark.parametrize(("degrees", "mirrored"), [(0, False), (90, False), (-90, False), (180, False), (90, True)])
def test_a_phones_video_is_turned_upright(degrees, mirrored, tmp_path):
    frames = panning(3)
    file = write_video(tmp_path / "a.mov", frames, prepare=lambda own: own.set_display_rotation(degrees, mirrored))
    upright = np.rot90(frames[2], degrees // 90)  # FFmpeg turns anticlockwise, and then mirrors
    assert gap(decoded(file)[2], upright[:, ::-1] if mirrored else upright) < 8
    assert mirrored or gap(decoded(file)[2], opencv_frames(file)[2]) < 4


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((suffix, "libx264") for suffix in ("mts", "ts", "h264")),
        *((suffix, "mpeg2video") for suffix in ("mpg", "vob", "mxf")),
        ("avi", "mpeg4"),
        ("asf", "wmv2"),
    ],
)
def test_other_kinds_are_found_and_give_every_frame_and_its_time(suffix, codec, tmp_path, caplog):
    file = write_video(tmp_path / f"a.{suffix}", panning(30), 25, codec)
    assert find_media([tmp_path]) == ([], [file])
    frames = list(Video(file).frames())
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(30) / 25) and not caplog.text


@pytest.mark.parametrize("suffix", ["mkv", "flv", "mp4"])
def test_sound_that_outlasts_the_pictures_is_no_damage(suffix, tmp_path, caplog):
    file = write_video(tmp_path / f"a.{suffix}", panning(10), sound_seconds=4)
    assert len(decoded(file)) == 10 and not caplog.text


def test_wide_pixels_become_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert decoded(write_video(tmp_path / "a.mp4", panning(2), prepare=widen))[0].shape == (48, 96, 3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_video_that_is_cut_off_gives_what_it_holds_and_a_warning(suffix, tmp_path, caplog):
    file = write_video(
        tmp_path / f"a.{suffix}", panning(60), options={"movflags": "faststart"} if suffix == "mp4" else {}
    )
    whole = decoded(file)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert 10 < len(part := decoded(file)) < 50 and f"a.{suffix} is damaged or cut off" in caplog.text  # noqa: RUF018
    np.testing.assert_array_equal(part[:-1], whole[: len(part) - 1])


def test_what_is_no_video_is_refused_by_name_and_a_playlist_is_not_followed(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", panning(20)).read_bytes()
    playlist = b"ffconcat version 1.0\nfile whole.mp4\n"
    for content in (b"", b"text", whole[: len(whole) // 2], playlist):  # the index of an MP4 is usually at its end
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(UserError, match=r"bad\.mp4 cannot be read as a video"):
            training_images(tmp_path / "bad.mp4", videos=True)


@pytest.mark.parametrize("name", ["a:b %d 猫.MP4", "two\nlines.mov", os.fsdecode(b"caf\xe9.mp4"), "猫" * 83 + ".mp4"])
def test_a_video_with_an_odd_name_gives_frames_with_usable_names(name, tmp_path):
    files = sampled_frames([write_video(tmp_path / "a.mp4", panning(12)).rename(tmp_path / name)])
    assert numbers(files) == [0, 5, 10]
    assert all(file.name.isprintable() and file.name == frame_name(name, *numbers([file])) for file in files)


def test_a_still_scene_gives_one_frame_and_a_small_visitor_more(tmp_path):
    rng, (scene,) = np.random.default_rng(0), panning(1, size=(192, 256))
    frames = [(0.8 * scene + rng.normal(20 + at % 7, 4, scene.shape)).astype(np.uint8) for at in range(40)]
    for at in range(21, 28):
        frames[at][90:96, 4 * at : 4 * at + 6] ^= 128
    file = write_video(tmp_path / "trap.mp4", frames)
    assert numbers(files := sampled_frames([file])) == [0, 21, 26]  # noqa: RUF018
    content, made = files[1].read_bytes(), files[0].stat().st_mtime_ns
    assert sampled_frames([file]) == files and files[0].stat().st_mtime_ns == made
    files[1].unlink()
    assert sampled_frames([file]) == files and files[1].read_bytes() == content


def test_a_folders_videos_are_used_except_broken_ones_and_those_of_a_test_split(tmp_path, caplog):
    for seed, name in enumerate(["train/a.mp4", "test/b.mp4", "c.mp4"]):
        write_video(tmp_path / "data" / name, panning(3, seed))
    (tmp_path / "data" / "d.mp4").write_text("broken")
    labels = training_images(tmp_path / "data", videos=True)
    assert sorted(record.file.name[0] for record in labels.records) == ["a", "c"] and "d.mp4" in caplog.text


def test_every_frame_of_a_stack_is_an_unlabelled_image(tmp_path):
    frames = panning(1) * 2 + panning(1, seed=1)
    (folder := tmp_path / "data").mkdir()
    first, *others = map(Image.fromarray, frames)
    first.save(folder / "stack.tif", save_all=True, append_images=others)
    first.save(folder / "single.tif")
    assert find_media([folder]) == ([folder / "single.tif"], [folder / "stack.tif"])
    for path, count in ((folder, 4), (folder / "stack.tif", 3)):
        files = [record.file for record in training_images(path, videos=True).records]
        assert len(files) == count and numbers(files, "stack") == [0, 1, 2]
        np.testing.assert_array_equal([read_image(file) for file in files[-3:]], frames)


def test_a_file_of_an_unknown_kind_is_counted(tmp_path, caplog):
    for name in ("clip.dav", "README", "notes.md"):
        (tmp_path / name).write_text("something")
    assert find_media([tmp_path]) == ([], [])
    assert f"not known are left out: 1, such as {tmp_path / 'clip.dav'}" in caplog.text
