"""PNG and JPEG frames decode to the same pixels as in Pillow."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import tfh5rl
from tests.trees import encode_image, make_solid_frame, make_variable_length, pad_frames, write_tree
from tfh5rl.columns import image_codec

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
RGB, GREY = Image.fromarray(PIXELS), Image.fromarray(PIXELS[..., 0])


def encode_with_pillow(image, format, **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def build_grey_png(bit_depth, scanlines, width, height):
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, bit_depth, 0),
        b"IDAT" + zlib.compress(scanlines),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


JPEG = encode_with_pillow(RGB, "JPEG")
FRAMES = {
    "palette": encode_with_pillow(RGB.quantize(200), "PNG"),
    "4-bit palette with tRNS": encode_with_pillow(RGB.quantize(7), "PNG", transparency=0),
    "1-bit": encode_with_pillow(GREY.convert("1"), "PNG"),
    "4-bit grey": build_grey_png(4, b"".join(b"\0" + row.tobytes() for row in PIXELS[..., 0]), 48, 16),
    "grey with tRNS": encode_with_pillow(GREY, "PNG", transparency=3),
    "16-bit with tRNS": encode_with_pillow(Image.fromarray(PIXELS[..., 0].astype("u2") * 200), "PNG", transparency=0),
    "RGB with tRNS": encode_with_pillow(RGB, "PNG", transparency=(1, 2, 3)),
    "RGBA": encode_with_pillow(RGB.convert("RGBA"), "PNG"),
    "grey with alpha": encode_with_pillow(GREY.convert("LA"), "PNG"),
    "JFIF 2.01": JPEG.replace(b"JFIF\0\x01\x01", b"JFIF\0\x02\x01"),
    "extraneous bytes": JPEG.replace(b"\xff\xdb", b"\x00\x00\xff\xdb", 1),
    "progressive": encode_with_pillow(RGB, "JPEG", progressive=True),
    "CMYK": encode_with_pillow(RGB.convert("CMYK"), "JPEG"),
    "4:4:0": imagecodecs.jpeg8_encode(PIXELS, subsampling="440"),
    "4:1:1": imagecodecs.jpeg8_encode(PIXELS, subsampling="411"),
}


def read_frames(path, rows):
    return tfh5rl.open(write_tree(path, {"obs": rows, "act": [1, 2]}))[0]["obs"]


@pytest.mark.parametrize("pack_frames", [make_variable_length, pad_frames])
@pytest.mark.parametrize("name", FRAMES)
def test_frames_match_pillow(tmp_path, name, pack_frames):
    actual = read_frames(tmp_path / "a.h5", pack_frames([FRAMES[name]] * 2))
    expected = np.asarray(Image.open(io.BytesIO(FRAMES[name])))
    np.testing.assert_array_equal(actual[1], expected, strict=True)
    assert actual.dtype != bool or actual.view("u1").max() == 1


def test_16_bit_colour_keeps_low_bytes(tmp_path):
    pixels = PIXELS.astype("u2") * 251
    actual = read_frames(tmp_path / "a.h5", make_variable_length([imagecodecs.png_encode(pixels)] * 2))
    np.testing.assert_array_equal(actual[0], pixels, strict=True)


@pytest.mark.parametrize("name", ["JFIF 2.01", "palette"])
def test_truncated_frame_raises(tmp_path, name):
    with pytest.raises(tfh5rl.DataError, match="cannot be decoded"):
        read_frames(tmp_path / "a.h5", pad_frames([FRAMES[name], FRAMES[name][:-150]]))


@pytest.mark.parametrize("frame", [JPEG, encode_image(make_solid_frame((1, 2, 3)), "PNG")], ids=["JPEG", "PNG"])
def test_fuzzed_frames_decode_or_raise_data_error(frame):
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(1000):
        data = np.frombuffer(frame, np.uint8).copy()
        data[rng.integers(0, len(data), 2)] = rng.integers(0, 256, 2)
        try:
            image_codec.read_image_spec(data.tobytes())
            image_codec.decode_image(data, np.empty((16, 24, 3), np.uint8))
        except tfh5rl.DataError:
            error_count += 1
    assert error_count > 100


FRAME_PACKERS = {"variable": make_variable_length, "padded": pad_frames, "strings": np.array}


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("shape", [(16, 24, 3), (16, 24)], ids=["colour", "grey"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("packer", FRAME_PACKERS)
def test_frames_match_pillow_in_every_storage_format(tmp_path, packer, format, shape, options):
    images = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)
    images[0] = make_solid_frame((255, 0, 0) if len(shape) == 3 else 255)
    frames = [encode_image(image, format) for image in images]
    data = tfh5rl.open(
        write_tree(tmp_path / "a.h5", {"obs": FRAME_PACKERS[packer](frames), "act": np.ones(3)}, **options)
    )
    expected = np.array([Image.open(io.BytesIO(frame)) for frame in frames])
    np.testing.assert_array_equal(data[0]["obs"], expected, strict=True)
    assert (data.spec["obs"].shape, data.spec["obs"].high) == (shape, 255)


def test_decodes_16_bit_depth_frames(tmp_path):
    depth = np.arange(600, dtype=np.uint16).reshape(20, 30) * 100
    data = tfh5rl.open(write_tree(tmp_path / "a.h5", {"depth": make_variable_length([encode_image(depth, "PNG")])}))
    np.testing.assert_array_equal(data[0]["depth"][0], depth, strict=True)


def test_non_image_bytes_and_text_are_not_decoded(tmp_path):
    ram = np.random.default_rng(0).integers(0, 256, (2, 128), np.uint8)
    episode = tfh5rl.open(write_tree(tmp_path / "a.h5", {"obs": ram, "act": [0, 1], "task": ["lift", "wäve"]}))[0]
    np.testing.assert_array_equal(episode["obs"], ram, strict=True)
    assert episode["task"].tolist() == [b"lift", "wäve".encode()]
