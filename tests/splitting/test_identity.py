import numpy as np
import pytest
from helpers import SHARED, needs_shared
from pictures import CHANGES, save, scene
from PIL import Image

from cst_d2.splitting import identity
from cst_d2.splitting.identity import Identity, copies_among, find_copies, identify_images
from cst_d2.splitting.sources import sources


def identify(*files):
    return identify_images(map(str, files))


@pytest.mark.parametrize("change", CHANGES)
def test_a_picture_is_known_again_in_another_format_size_or_turn(change, tmp_path):
    known = identify(*(save(tmp_path / f"{number}.png", number) for number in range(6)))
    copies = [save(tmp_path / f"copy.{suffix}", 3, change) for suffix in ("jpg", "bmp", "webp")]
    found = find_copies(known, identify(*copies, save(tmp_path / "other.jpg", 6)))
    assert found == {str(file): (known[3], change in ("mirrored", "turned")) for file in copies}


def test_shots_of_a_fixed_camera_that_differ_in_one_small_object_are_distinct(tmp_path):
    for at in range(5):
        (shot := scene(0).resize((640, 320))).paste("white", (100 * at + 20, 150, 100 * at + 30, 160))
        shot.save(tmp_path / f"{at}.png")
    shot.resize((480, 240)).save(tmp_path / "copy.jpg")
    pairs = copies_among(identify(*tmp_path.iterdir()))
    assert [{image.file for image in pair} for pair in pairs] == [{str(tmp_path / "4.png"), str(tmp_path / "copy.jpg")}]


def test_featureless_images_are_copies_only_byte_for_byte(tmp_path):
    for at in range(4):
        Image.new("L", (64, 64), 100 + at).save(tmp_path / f"flat{at}.png")
        noise = np.random.default_rng(at).normal(100, 4, (64, 64))
        Image.fromarray(noise.astype(np.uint8)).save(tmp_path / f"noise{at}.png")
    images = identify(*tmp_path.iterdir())
    assert copies_among(images) == []
    assert len(find_copies(images, images)) == 8


def test_renderings_that_differ_in_tint_alone_are_distinct_but_their_jpegs_are_copies(tmp_path):
    for shade in range(3):
        (picture := Image.new("RGB", (80, 60), (50 + shade, 40, 40))).paste("cyan", (44, 20, 72, 48))
        picture.save(tmp_path / f"{shade}.png")
    known = identify(*tmp_path.iterdir())
    assert copies_among(known) == []
    for quality in (40, 75, 95):
        picture.save(tmp_path / f"{quality}.jpg", quality=quality)
    assert len(find_copies(known, identify(*tmp_path.glob("*.jpg")))) == 3


def test_an_object_in_another_colour_of_the_same_brightness_makes_another_picture(tmp_path):
    for name, colour in {"red": (255, 40, 40), "green": (0, 178, 0)}.items():
        (picture := scene(0).copy()).paste(colour, (40, 15, 60, 35))
        picture.save(tmp_path / f"{name}.png")
    red, green = identify(tmp_path / "red.png", tmp_path / "green.png")
    picture.convert("L").save(tmp_path / "grey.jpg")
    picture.save(tmp_path / "poor.jpg", quality=30)
    assert copies_among([red, green]) == []
    assert len(find_copies([green], identify(*tmp_path.glob("*.jpg")))) == 2


def test_a_file_that_was_replaced_is_read_again(tmp_path):
    (before,) = identify(save(tmp_path / "a.png", 0))
    assert find_copies([before], identify(save(tmp_path / "a.png", 1))) == {}


def test_among_many_images_only_near_thumbnails_are_compared(monkeypatch):
    levels = np.random.default_rng(0).integers(0, 256, (5000, 4, 4), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    known = [Identity(f"gone/{at}", 1, f"a{at}", each.tobytes()) for at, each in enumerate(levels)]
    turned = [Identity(f"new/{at}", 1, f"b{at}", np.rot90(levels[at], at).tobytes()) for at in range(0, 5000, 25)]
    compared, compare = [], identity._is_same_in_detail
    monkeypatch.setattr(identity, "_on_all_cores", lambda work, items: list(map(work, items)))
    monkeypatch.setattr(identity, "_is_same_in_detail", lambda pair: compared.append(pair) or compare(pair))
    assert [copy.original for copy in find_copies(known, turned).values()] == known[::25]
    assert len(compared) < 2 * len(turned)


@needs_shared
def test_circuit_boards_and_blood_smears_that_look_alike_are_distinct():
    files = [*SHARED.glob("pcb_defects/images/*/*.jpg"), *SHARED.glob("blood_cells/images/train/[23a4]*.jpg")]
    assert len(files) > 1600
    assert copies_among(identify(*files)) == []


@pytest.mark.parametrize(
    ("one", "sibling", "stranger"),
    [
        ("a_jpg.rf.01ab.jpg", "A.JPG", "b_jpg.rf.01ab.jpg"),
        ("train/7_png.rf.1.jpg", "valid/7_png.rf.2.jpg", "train/8_png.rf.3.jpg"),
        ("a_aug1.png", "a_flip.png", "b_aug1.png"),
        ("reef_mp4-12_jpg.rf.1.jpg", "reef_mp4-90_jpg.rf.2.jpg", "pond_mp4-12_jpg.rf.3.jpg"),
        ("cam1_frame_0001.jpg", "cam1_frame_0200.jpg", "cam2_frame_0001.jpg"),
        ("video3_0001.jpg", "video3_0200.jpg", "video4_0001.jpg"),
        ("reef.mp4#t=1.5.jpg", "reef.mp4#t=20.jpg", "pond.mp4#t=1.5.jpg"),
        ("reef/images/frame_01.png", "reef/images/frame_02.png", "pond/images/frame_03.png"),
        ("set/train/frame_01.png", "set/val/frame_02.png", "other/val/frame_03.png"),
        ("set/train/frame_01.png", "set/train/frame_02.png", "set/val/frame_01.png"),
        ("scan_tile_3_4.png", "scan.tif", "scan2_tile_3_4.png"),
        ("scan_x0_y512.png", "scan_x512_y0.png", "map_x0_y512.png"),
        ("scan_r1_c2.png", "scan_r2_c2.png", "map_r1_c2.png"),
        ("IMG_7_1_0_512.png", "IMG_7_1_512_0.png", "IMG_7_2_0_512.png"),
        ("a_jpg.rf.1_jpg.rf.2.jpg", "0b1c2d3e-a_jpg.rf.3.jpg", "0b1c2d3e-b_jpg.rf.3.jpg"),
        ("aug_1_reef.png", "reef_blurred_rot15.png", "aug_1_pond.png"),
        ("video_reef_1.jpg", "video_reef_90.jpg", "video_pond_1.jpg"),
        ("seq1/img1/0001.jpg", "seq1/img1/0090.jpg", "seq2/img1/0001.jpg"),
        ("reef.mp4/1.jpg", "reef.mp4/90.jpg", "pond.mp4/2.jpg"),
        ("scan_0x512.png", "scan_512x0.png", "map_0x512.png"),
        ("scan [x=0,y=512,w=512,h=512].png", "scan [x=0,y=0,w=512,h=512].png", "map [x=0,y=0,w=512,h=512].png"),
        ("scan_0_0_512_512.png", "scan_400_0_912_512.png", "map_0_0_512_512.png"),
        ("P0001__1__0___824.png", "P0001__1__824___0.png", "P0002__1__0___824.png"),
    ],
)
def test_names_tell_which_images_have_one_source(one, sibling, stranger):
    first, second, third = (set(source) - {None} for source in sources([one, sibling, stranger]))
    assert first & second
    assert not third & (first | second)


@pytest.mark.parametrize(
    "pattern",
    [
        *("IMG_000{}", "0004104{}", "2007_00002{}", "cat_{}", "IMG_20230101_12000{}", "shot_2023_05_0{}"),
        *("2023_aug_12_000{}", "wheat_crop_{}", "tile_000{}", "video_000{}", "wireframe_{}", "a ({})"),
    ],
)
def test_numbered_photos_have_no_source_in_common(pattern):
    assert sources([pattern.format(number) + ".jpg" for number in (1, 2, 3)]) == [(None, None)] * 3
