import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from reglab.data.image_files import find_images, read_images
from reglab.errors import Refusal

# Four uniform quadrants, which survive lossy compression and reveal any rotation or flip.
COLORS = np.array([[[200, 40, 40], [40, 160, 60]], [[50, 60, 190], [220, 210, 90]]], np.uint8)
SCENE = COLORS.repeat(16, 0).repeat(16, 1)
GRAYS = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.fixture
def round_trip(tmp_path):
    """Save an image, and read it back as (height, width, channels)."""

    def round_trip(image, name, size=(32, 32), channels=3, **options):
        image.save(tmp_path / name, **options)
        (decoded,) = read_images(find_images(tmp_path), size, channels)
        return decoded.transpose(1, 2, 0).astype(int)

    return round_trip


def assert_scene(image):
    np.testing.assert_allclose(image[8::16, 8::16], COLORS, atol=8)


@pytest.mark.parametrize(
    "suffix",
    ["png", "JPG", "Jpeg", "jfif", "bmp", "gif", "TIF", "webp", "avif", "ppm", "jp2", "tga"],
)
def test_format_is_decoded(round_trip, suffix):
    assert_scene(round_trip(Image.fromarray(SCENE), f"a.{suffix}"))


def test_format_is_detected_from_content(round_trip):
    assert_scene(round_trip(Image.fromarray(SCENE), "a.jpg", format="WEBP"))


@pytest.mark.parametrize(
    ("mode", "name"), [("P", "a.png"), ("RGBA", "a.png"), ("CMYK", "a.jpg"), ("LAB", "a.tif")]
)
def test_color_mode_is_converted_to_rgb(round_trip, mode, name):
    assert_scene(
        round_trip(Image.fromarray(SCENE).convert(mode, palette=Image.Palette.ADAPTIVE), name)
    )


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GRAYS, "a.png"),
        (GRAYS.astype("<u2") * 257, "a.png"),
        (GRAYS.astype("<u2") * 257, "a.pgm"),
        ((GRAYS.astype(int) * 257).astype(">u2"), "a.tif"),
        (GRAYS.astype(np.float32) / 255, "a.tif"),
        (GRAYS.astype(np.float32), "a.tif"),
        (GRAYS.astype(np.int32), "a.tif"),
        (GRAYS.astype(np.int32) * 257, "a.tif"),
    ],
)
def test_bit_depth_is_scaled_to_8_bits(round_trip, values, name):
    np.testing.assert_array_equal(
        round_trip(Image.fromarray(values), name, (16, 16))[..., 1], GRAYS
    )


def test_grayscale_is_luma(round_trip):
    gray = round_trip(Image.fromarray(SCENE), "a.png", channels=1)
    np.testing.assert_allclose(gray[..., 0], SCENE @ [0.299, 0.587, 0.114], atol=1)


@pytest.mark.parametrize(
    ("image", "options", "level"),
    [
        (Image.new("RGBA", (4, 4), (9, 99, 9, 0)), {}, 255),
        (Image.new("LA", (4, 4), (0, 204)), {}, 51),
        (Image.new("RGB", (4, 4)).convert("P"), {"transparency": 0}, 255),
    ],
)
def test_transparency_is_composited_on_white(round_trip, image, options, level):
    assert (round_trip(image, "a.png", **options) == level).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, SCENE[:, ::-1]), (3, np.rot90(SCENE, 2)), (6, np.rot90(SCENE)), (8, np.rot90(SCENE, -1))],
)
def test_exif_orientation_is_applied(round_trip, name, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_scene(round_trip(Image.fromarray(stored), name, exif=exif))


def test_large_wide_image_is_scaled_and_center_cropped(round_trip):
    wide = np.pad(SCENE.repeat(20, 0).repeat(20, 1), [(0, 0), (500, 500), (0, 0)])
    image = round_trip(Image.fromarray(wide), "a.jpg")
    assert image.shape == (32, 32, 3)
    assert_scene(image)


def test_size_is_height_then_width(round_trip):
    np.testing.assert_array_equal(
        round_trip(Image.fromarray(SCENE), "a.png", (16, 32)), SCENE[8:24]
    )


@pytest.fixture(params=["threads", "processes"])
def workers(request, monkeypatch):
    if request.param == "processes":
        monkeypatch.setattr("reglab.data.image_files.MIN_FILES_FOR_PROCESSES", 1)


def test_parallel_decoding_keeps_file_order(tmp_path, capfd, workers):
    for level in range(70):
        Image.new("L", (128, 128), level).save(tmp_path / f"{level:02}.bmp")
    assert read_images(find_images(tmp_path), (1, 1), 1).ravel().tolist() == list(range(70))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.8])
def test_error_names_corrupt_file(tmp_path, name, fraction, workers):
    path = tmp_path / name
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(Refusal, match=str(path)):
        read_images([path], (8, 8), 3)


def write_png_header(side, path):
    """Write a PNG whose header declares a size that its data does not have."""
    Image.new("L", (1, 1)).save(path)
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    return [path]


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_image_over_pixel_limit_is_refused_from_header(tmp_path, side):
    with pytest.raises(Refusal, match=r"a\.png has more than 150,000,000 pixels"):
        read_images(write_png_header(side, tmp_path / "a.png"), (8, 8), 3)


def test_image_over_free_memory_is_refused_from_header(tmp_path, set_free_memory):
    set_free_memory(10**8)
    with pytest.raises(Refusal, match=r"a\.png needs 1\.6 GB"):
        read_images(write_png_header(10_000, tmp_path / "a.png"), (8, 8), 3)


def test_too_many_images_are_refused_before_decoding(tmp_path, set_free_memory):
    set_free_memory(10**9)
    with pytest.raises(Refusal, match=r"600,000 images at 32×32 needs 1\.8 GB.* 1\.0 GB is free"):
        read_images([tmp_path / "absent.png"] * 600_000, (32, 32), 3)
