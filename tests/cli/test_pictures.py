"""`corten run` prepares pictures as Pillow would."""

import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import ExifTags, Image, ImageOps

from builders import EXAMPLE, call, echo, printed, refused, reported, save
from shared_data import shared

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)).resize((60, 40))
OPEN = [1, 3, "height", "width"]
LEVEL = 1 / 255


def prepared(picture, shape, *options, dtype="float32", format="PNG", **saving):
    picture.save("picture", format, **saving)
    if "float" in dtype and not {"--normalize", "--mean"} & set(options):
        options += ("--normalize", "unit")
    call("run", save(echo(dtype, shape)), "picture", "-o", "y.npy", *options)
    return np.load("y.npy")


def planes(picture):
    return np.atleast_3d(picture).transpose(2, 0, 1)[None] / 255


def test_the_readme_example():
    text = printed("run", EXAMPLE / "model.onnx", EXAMPLE / "star.png", "--labels", EXAMPLE / "labels.txt")
    assert text.splitlines()[2].split()[1] == "star"


@pytest.mark.parametrize(
    ("shape", "options", "arrange"),
    [
        (["n", 3, 40, 60], [], lambda pixels: pixels.transpose(2, 0, 1)[None]),
        (["batch_size", "num_channels", "height", "width"], [], lambda pixels: pixels.transpose(2, 0, 1)[None]),
        ([2, None, None, 3], [], lambda pixels: np.stack([pixels] * 2)),
        ([3, None, None], [], lambda pixels: pixels.transpose(2, 0, 1)),
        ([40, 60, 3], ["--bgr"], lambda pixels: pixels[..., ::-1]),
        ([None] * 4, ["--layout", "NHWC"], lambda pixels: pixels[None]),
    ],
)
def test_layouts(shape, options, arrange):
    np.testing.assert_array_equal(
        prepared(PHOTO, shape, *options, dtype="uint8"), arrange(np.array(PHOTO)), strict=True
    )


@pytest.mark.parametrize(
    ("shape", "options", "wanted"),
    [
        ([1, 3, 16, 25], [], PHOTO.resize((25, 16), Image.BILINEAR)),
        ([1, 3, 90, 70], [], PHOTO.resize((70, 90), Image.BILINEAR)),
        ([1, 3, 20, "width"], [], PHOTO.resize((30, 20), Image.BILINEAR)),
        (OPEN, ["--shape", "1x3x10x12"], PHOTO.resize((12, 10), Image.BILINEAR)),
        ([1, 3, 20, 20], ["--crop", "0.75"], PHOTO.crop((15, 5, 45, 35)).resize((20, 20), Image.BILINEAR)),
        (OPEN, ["--size", "12x10"], PHOTO.resize((12, 10), Image.BILINEAR)),
        ([1, 3, 20, 20], ["--fit", "crop"], PHOTO.crop((10, 0, 50, 40)).resize((20, 20), Image.BILINEAR)),
        (
            OPEN,
            ["--size=30", "--fit=pad", "--background=114"],
            ImageOps.pad(PHOTO, (30, 30), Image.BILINEAR, (114,) * 3),
        ),
        ([1, 1, 40, 60], [], PHOTO.convert("L")),
    ],
)
def test_sizes(shape, options, wanted):
    np.testing.assert_allclose(prepared(PHOTO, shape, *options), planes(wanted), atol=1.5 * LEVEL)


@pytest.mark.parametrize(
    ("options", "dtype", "mean", "std"),
    [
        ("--normalize signed", "float32", 0.5, 0.5),
        ("--normalize imagenet", "float32", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ("--normalize raw --mean 104,117,123", "float64", np.array([104, 117, 123]) / 255, LEVEL),
        ("--mean 0.25 --std 1,2,4", "float16", 0.25, [1, 2, 4]),
        ("", "int8", 128 / 255, LEVEL),
    ],
)
def test_values(options, dtype, mean, std):
    result = prepared(PHOTO, [1, 40, 60, 3], *options.split(), dtype=dtype)
    np.testing.assert_allclose(result[0], (np.array(PHOTO) / 255 - mean) / std, atol=1e-3)


def test_an_onnx_file_may_state_its_scaling_and_colour_order():
    model = echo("float32", [1, 40, 60, 3])
    helper.set_model_props(model, {"Image.NominalPixelRange": "Normalized_1_1", "Image.BitmapPixelFormat": "Bgr8"})
    PHOTO.save("photo.png")
    call("run", save(model), "photo.png", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy")[0], np.array(PHOTO)[..., ::-1] / 127.5 - 1, atol=1e-6)


def test_a_tflite_file_may_state_its_scaling():
    metadata = reported("inspect", shared("tflite/mobilenet_v1_025_128_uint8.tflite"), "--no-steps")["metadata"]
    assert (metadata["input_mean"], metadata["input_std"]) == ("127.5", "127.5")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    result = prepared(PHOTO, [1, 3, 30, "width"], format="JPEG", exif=exif, quality=100, subsampling=0)
    upright = ImageOps.exif_transpose(Image.open("picture"))
    wanted = upright.resize((30 * upright.width // upright.height, 30), Image.BILINEAR)
    np.testing.assert_allclose(result, planes(wanted), atol=4 * LEVEL)


@pytest.mark.parametrize(
    ("mode", "format"), [("1", "PNG"), ("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG")]
)
def test_colour_modes(mode, format):
    result = prepared(PHOTO.convert(mode), OPEN, format=format, quality=100, subsampling=0, progressive=True)
    np.testing.assert_allclose(result, planes(Image.open("picture").convert("RGB")), atol=3 * LEVEL)


def test_sixteen_bits_are_kept():
    levels = np.arange(30, dtype=np.uint16).reshape(5, 6) * 2001
    np.testing.assert_allclose(prepared(Image.fromarray(levels), ["n", 5, 6])[0], levels / 65535, atol=1e-6)


def test_transparency_shows_white_unless_the_model_takes_alpha():
    picture = PHOTO.copy()
    picture.putalpha(Image.linear_gradient("L").resize(PHOTO.size))
    flat = Image.alpha_composite(Image.new("RGBA", PHOTO.size, "white"), picture).convert("RGB")
    wanted = planes(flat.resize((30, 20), Image.BILINEAR))
    np.testing.assert_allclose(prepared(picture, [1, 3, 20, 30]), wanted, atol=2 * LEVEL)
    np.testing.assert_allclose(prepared(picture, [1, 4, 40, 60]), planes(picture), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "words"),
    [
        ([1, 784], "float32", "", "three or four axes"),
        ([1, 3, 8, 3], "float32", "", "--layout"),
        ([1, 5, 8, 8], "float32", "--layout nchw", "not 5"),
        ([1, 3, 8, 8], "float32", "--size 16000 --std 1", "--size 16000x16000 differs from the sides"),
        (OPEN, "float32", "--size 99999x99999", "pixels"),
        (OPEN, "float32", "--mean 0.1,0.2", "2 numbers for 3 channels"),
        (OPEN, "float32", "--mean 127.5", "--normalize raw"),
        (OPEN, "float32", "--std 255", "--normalize raw"),
        (OPEN, "float32", "", "--normalize imagenet"),
        (OPEN, "float32", "--std 0", "positive"),
        (OPEN, "uint8", "--normalize signed", "float inputs"),
    ],
)
def test_pictures_that_cannot_fit(shape, dtype, options, words):
    PHOTO.save("photo.png")
    assert words in refused("run", save(echo(dtype, shape)), "photo.png", *options.split())


@pytest.mark.parametrize(("format", "words"), [("PNG", "incomplete"), ("JPEG", "incomplete"), ("GIF", "GIF")])
def test_half_a_picture_is_refused(format, words):
    PHOTO.save("picture", format, quality=100)
    content = Path("picture").read_bytes()
    Path("picture").write_bytes(content[: len(content) * 3 // 4])
    assert words in refused("run", save(echo(shape=OPEN)), "picture")


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_a_picture_that_memory_cannot_hold_is_refused():
    Image.new("RGBA", (1, 1)).save("huge.png")
    content = bytearray(Path("huge.png").read_bytes())
    content[16:25] = struct.pack(">IIB", 16000, 16000, 16)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    capped = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh", sys.executable, "-m", "corten", "run"]
    done = subprocess.run([*capped, EXAMPLE / "model.onnx", "huge.png"], capture_output=True, text=True)
    assert "cannot allocate 2048000000 bytes" in done.stderr
