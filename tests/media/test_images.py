import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from cst_d2.media.images import count_frames, read_frames, read_header, read_image, read_with_header
from cst_d2.media.orientation import EXIF_TURNS
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error")

GREY = np.add.outer(np.arange(16) * 16, np.arange(32) // 2).astype(np.uint8)  # every level from 0 to 255
COLOUR = np.stack([GREY, GREY[::-1], GREY // 2], axis=2)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def close(first, second):
    return first.shape == second.shape and first.dtype == np.uint8 and np.abs(first - second.astype(int)).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("pixels", [COLOUR, GREY, GREY.astype(np.uint16) * 257], ids=["colour", "grey", "deep"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_comes_out_upright(tmp_path, suffix, pixels, orientation):
    Image.fromarray(pixels).save(file := tmp_path / f"a.{suffix}", exif=exif(orientation))
    plain = Image.fromarray(COLOUR if pixels.ndim == 3 else GREY).convert("RGB")
    plain.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(plain))
    assert close(read_image(file), expected)
    assert read_header(file) == (expected.shape[1], expected.shape[0], orientation)


def test_a_pillow_image_is_turned_but_not_changed(tmp_path):
    Image.fromarray(COLOUR).save(file := tmp_path / "a.jpg", exif=exif(6))
    with Image.open(file) as image:
        assert read_image(image).shape == (32, 16, 3)
        assert np.array_equal(read_image(image), read_image(file))
        assert image.size == (32, 16)


def test_damaged_exif_is_ignored(tmp_path):
    Image.fromarray(COLOUR).save(file := tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xffbroken")
    assert read_image(file).shape == (16, 32, 3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("scale", "offset"), [(257, 0), (16, 0), (4, 30000)], ids=["16 bits", "12 bits", "narrow"])
@pytest.mark.parametrize("pixels", [GREY, COLOUR, np.dstack([COLOUR, GREY])], ids=["grey", "rgb", "rgba"])
def test_sixteen_bits_keep_their_contrast(tmp_path, capfd, pixels, scale, offset, suffix):
    stored = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 else pixels
    cv2.imwrite(str(file := tmp_path / f"a.{suffix}"), stored.astype(np.uint16) * scale + offset)
    assert close(read_image(file), COLOUR if pixels.ndim == 3 else np.dstack([GREY] * 3))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "rgb"])
def test_float_tiff(tmp_path, capfd, pixels):
    values = (pixels[..., ::-1] if pixels.ndim == 3 else pixels).astype(np.float32) / 255
    values[values == 0] = np.nan
    cv2.imwrite(str(file := tmp_path / "a.tif"), values, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert close(read_image(file), COLOUR if pixels.ndim == 3 else np.dstack([GREY] * 3))
    assert read_header(file) == read_with_header(file)[1] == (32, 16, 1)
    assert capfd.readouterr().err == ""


def test_a_hot_pixel_does_not_set_the_range(tmp_path):
    pixels = GREY.astype(np.uint16) * 16
    pixels[8, 8] = 65535
    Image.fromarray(pixels).save(file := tmp_path / "a.tif")
    assert read_image(file).std() > 0.95 * GREY.std()


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("LA", "png"), ("RGBA", "png"), ("P", "png"), ("CMYK", "jpg"), ("CMYK", "tif")]
)
def test_other_modes(tmp_path, mode, suffix):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(file := tmp_path / f"a.{suffix}", **{"quality": 100} if suffix == "jpg" else {})
    expected = np.asarray(image.convert("RGB")) if mode.startswith("L") else COLOUR
    assert np.abs(read_image(file) - expected.astype(int)).mean() < 3


def test_black_ink_on_a_transparent_ground_stays_visible(tmp_path):
    Image.fromarray(np.dstack([COLOUR * 0, GREY])).save(file := tmp_path / "a.png")
    assert close(read_image(file), np.dstack([255 - GREY] * 3))


@pytest.mark.parametrize("kept", [0, 0.02, 0.6])
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [
        ("jpg", np.uint8),
        ("png", np.uint8),
        ("png", np.uint16),
        ("tif", np.uint16),
        ("bmp", np.uint8),
        ("webp", np.uint8),
    ],
)
def test_a_truncated_image_is_named(tmp_path, capfd, suffix, dtype, kept):
    cv2.imwrite(
        str(file := tmp_path / f"cut.{suffix}"), np.random.default_rng(0).integers(255, size=(64, 64, 3), dtype=dtype)
    )
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    for read in (read_image, lambda file: read_with_header(file, 1)):
        with pytest.raises(UserError, match=f"cut.{suffix} cannot be read"):
            read(file)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_a_truncated_phone_photo_is_named(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(255, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := tmp_path / f"cut.{suffix}")
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(UserError, match=f"cut.{suffix} cannot be read"):
        read_image(file)


def test_an_absurd_size_is_refused_before_decoding(tmp_path):
    Image.fromarray(GREY).save(file := tmp_path / "huge.png")
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + content[24:29]
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match=r"huge\.png .* more than 178,956,970 pixels.* smaller tiles") as caught:
        read_image(file)
    assert "attack" not in f"{caught.value} {caught.value.__cause__}"


@pytest.mark.parametrize("suffix", ["HEIC", "avif"])
def test_phone_formats_come_out_upright(tmp_path, suffix):
    image = Image.new("RGB", (64, 80), "blue")
    image.paste("red", (0, 0, 32, 40))
    image.save(file := tmp_path / f"a.{suffix}", exif=exif(6).tobytes())
    assert read_with_header(file)[1][:2] == (80, 64)
    assert np.abs(read_image(file) - np.rot90(np.asarray(image, dtype=int), -1)).mean() < 8


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(("bands", "photometric"), [(3, "rgb"), (3, "minisblack"), (5, "minisblack"), (5, "rgb")])
def test_the_first_three_bands_of_a_tiff_are_its_colours(tmp_path, bands, photometric, planar, dtype):
    pixels = np.dstack([COLOUR, 255 - COLOUR])[..., :bands].astype(dtype)
    stored = np.moveaxis(pixels, 2, 0) if planar == "separate" else pixels
    options = {"bigtiff": bands == 5, "extratags": [(0x0112, "H", 1, 6)], "compression": "lzw"}
    extra = [0] * (bands - (3 if photometric == "rgb" else 1))
    tifffile.imwrite(
        file := tmp_path / "a.tif", stored, photometric=photometric, planarconfig=planar, extrasamples=extra, **options
    )
    assert close(read_image(file), np.rot90(COLOUR, -1))
    assert read_header(file) == (16, 32, 6)


def test_a_deep_tiff_takes_under_three_times_its_size_and_strips_change_no_pixel(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(4096, size=(600, 500, 3), dtype=np.uint16)
    pixels[299, 7] = 65535
    tifffile.imwrite(file := tmp_path / "a.tif", pixels)
    at_once = read_image(file)
    for module in ("bit_depth", "tiff"):
        monkeypatch.setattr(f"cst_d2.media.{module}.STRIP_VALUES", 15_000)
    tracemalloc.start()
    in_strips = read_image(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(at_once, in_strips) and peak < 2 * pixels.nbytes


def test_a_raw_photo_is_not_read_as_its_thumbnail(tmp_path):
    Image.fromarray(COLOUR).save(file := tmp_path / "a.NEF", "TIFF")
    with pytest.raises(UserError, match="raw files are not read"):
        read_image(file)


@pytest.mark.parametrize("turn", EXIF_TURNS.values())
def test_the_inverse_undoes_a_turn(turn):
    assert np.array_equal(turn.inverse().apply(turn.apply(COLOUR)), COLOUR)


@pytest.mark.parametrize(
    ("dtype", "no_data"), [(np.float32, -9999), (np.float32, np.finfo(np.float32).min), (np.uint16, 65535)]
)
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "rgb"])
def test_a_geotiffs_no_data_is_black_and_does_not_set_the_range(tmp_path, pixels, dtype, no_data):
    def with_border(image, value):
        return np.concatenate([image, np.full_like(image, value)])

    tag = (42113, "s", 0, repr(float(no_data)))
    photometric = "rgb" if pixels.ndim == 3 else "minisblack"
    stored = with_border(pixels.astype(dtype) * 4 + 100, no_data)
    tifffile.imwrite(file := tmp_path / "a.tif", stored, photometric=photometric, extratags=[tag])
    assert close(read_image(file), with_border(COLOUR if pixels.ndim == 3 else np.dstack([GREY] * 3), 0))


def test_infrared_that_is_tagged_as_alpha_is_not_blended_but_a_mask_is(tmp_path):
    Image.fromarray(np.dstack([COLOUR, GREY])).save(file := tmp_path / "a.tif")  # saturated in one corner
    assert close(read_image(file), COLOUR)
    mask = np.where(GREY > 200, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([COLOUR, mask])).save(file)
    assert close(read_image(file), np.where(mask[..., None], COLOUR, 255))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("kind", "axes"), [("ome", "TCYX"), ("ome", "CZYX"), ("imagej", "ZCYX"), ("shaped", "TCYX")])
def test_pages_that_are_channels_are_joined_in_each_frame(tmp_path, kind, axes, dtype):
    frames = [COLOUR, COLOUR[:, ::-1]]
    stored = np.moveaxis(np.stack(frames), 3, axes.index("C")).astype(dtype)
    options = {"photometric": "minisblack", "metadata": {"axes": axes}, kind: True}
    tifffile.imwrite(file := tmp_path / "a.tif", stored, **options)
    assert count_frames(file) == 2 and close(read_image(file), COLOUR)
    assert all(close(read, frame) for read, frame in zip(read_frames(file), frames, strict=True))


@pytest.mark.parametrize("count", [2, 5, 9])
def test_every_channel_shows(tmp_path, count):
    channels = np.zeros((count, 16, 32), np.uint8)
    channels[range(count), range(count)] = 240  # each has one row
    tifffile.imwrite(file := tmp_path / "a.ome.tif", channels, photometric="minisblack", metadata={"axes": "CYX"})
    brightest = read_image(file).max(axis=(1, 2))
    assert count_frames(file) == 1 and brightest[:count].min() > 30 and not brightest[count:].any()


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "apng"])
def test_other_pages_and_the_frames_of_an_animation_are_images(tmp_path, suffix):
    frames = [GREY, GREY[::-1], GREY // 2]
    first, *others = map(Image.fromarray, frames)
    first.save(file := tmp_path / f"a.{suffix}", save_all=True, append_images=others, lossless=True)
    assert count_frames(file) == 3
    assert all(close(read, np.dstack([frame] * 3)) for read, frame in zip(read_frames(file), frames, strict=True))


def test_pages_may_differ_and_an_overview_is_no_frame(tmp_path):
    with tifffile.TiffWriter(file := tmp_path / "a.tif") as tiff:
        tiff.write(COLOUR, metadata=None)
        tiff.write(COLOUR[::2, ::2], subfiletype=1, metadata=None)
        tiff.write(COLOUR[:, :31].astype(np.uint16) * 16, photometric="rgb", metadata=None)
    first, second = read_frames(file)
    assert close(first, COLOUR) and close(second, COLOUR[:, :31])
