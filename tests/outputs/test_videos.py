"""`predict` on videos."""

import csv
import json

import av
import numpy as np
import pytest
from clips import gap, opencv_frames, panning, write_video
from PIL import Image
from untrained_runs import write_run

import cst_d2
from cst_d2.media.video import Video
from cst_d2.outputs.predict import predict_files
from cst_d2.utils.errors import UserError


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return cst_d2.load(write_run(tmp_path_factory.mktemp("video") / "run", "TEST.DETECTIONS_PER_IMAGE 2"), threshold=0)


def rows(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def test_a_video_gives_results_for_each_frame_and_an_upright_copy_for_ordinary_players(detector, tmp_path):
    frames = panning(4, size=(46, 64))
    file = write_video(tmp_path / "=a:b.mov", frames, prepare=lambda stream: stream.set_display_rotation(-90))
    out = predict_files(detector, [file], tmp_path / "out:1")
    names = [f"'=a:b_mov/=a:b_mov_frame_00000{number}.jpg" for number in range(4)]
    assert [row["image"] for row in rows(out / "counts.csv")] == names and not (out / "images").exists()
    assert [list(row.values()) for row in rows(out / "frames.csv")][3] == [names[3], "'=a:b.mov", "3", "0.300"]
    wanted = detector([frame.pixels() for frame in Video(file).frames()][3]).pred_boxes.tensor
    boxes = [list(row.values())[3:] for row in rows(out / "predictions.csv") if row["image"] == names[3]]
    np.testing.assert_allclose(np.array(boxes, float), wanted, atol=0.01)

    content, shown = (out / "videos" / "=a:b.mp4").read_bytes(), opencv_frames(out / "videos" / "=a:b.mp4")
    assert len(shown) == 4 and content.index(b"moov") < content.index(b"mdat")
    assert gap(shown[3], np.array(Image.fromarray(np.rot90(frames[3], -1)).resize((460, 640)))) < 15
    with av.open(f"file:{out}/videos/=a:b.mp4") as container:
        (stream,) = container.streams
        assert (stream.name, stream.pix_fmt, container.duration) == ("h264", "yuv420p", 400_000)


def test_a_folder_of_images_and_videos_with_a_broken_one_and_fewer_frames(detector, tmp_path, caplog):
    write_video(tmp_path / "in" / "a.mp4", frames := panning(10))
    (tmp_path / "in" / "b.mp4").write_text("broken")
    Image.fromarray(frames[0]).save(tmp_path / "in" / "a.jpg")
    out = predict_files(detector, [tmp_path / "in"], tmp_path / "in" / "out", ["coco"], fps=2)
    names = [image["file_name"] for image in json.loads((out / "predictions.json").read_text())["images"]]
    assert names == ["a.jpg", "a_mp4/a_mp4_frame_000000.jpg", "a_mp4/a_mp4_frame_000005.jpg"]
    assert gap(np.array(Image.open(out / "images" / names[2])), frames[5]) < 10 and "b.mp4" in caplog.text

    again = predict_files(detector, [tmp_path / "in", out / "videos" / "a.mp4"], tmp_path / "again", (), False, 1)
    assert [row["image"] for row in rows(again / "counts.csv")] == names[:2]
    with pytest.raises(UserError, match=r"b\.mp4 cannot be read as a video"):
        predict_files(detector, [tmp_path / "in" / "b.mp4"], tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_the_pages_of_a_tiff_are_predicted_as_images(detector, tmp_path):
    first, *others = map(Image.fromarray, frames := panning(5))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    out = predict_files(detector, [tmp_path / "stack.tif"], tmp_path / "out")
    names = [image["file_name"] for image in json.loads((out / "predictions.json").read_text())["images"]]
    assert len(names) == 5 and gap(np.array(Image.open(out / "images" / names[4])), frames[4]) < 10
    assert len(list(out.glob("pictures/*/*.jpg"))) == 5 and not (out / "videos").exists()
