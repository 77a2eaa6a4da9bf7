"""JPEG and PNG frames: recognising, decoding and resizing them."""

import io
import struct
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from tfh5rl.errors import DataError

_MAX_PIXELS = 1 << 26
_SKIP_HINT = "Skip the frame's episode with on_error='skip'."
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
# simplejpeg has no name for some subsamplings, and Pillow raises `SyntaxError` for a damaged PNG chunk.
_DECODE_ERRORS = (ValueError, RuntimeError, LookupError, OSError, SyntaxError, struct.error)
# libjpeg-turbo's messages for a file whose pixels are intact.
_HARMLESS_JPEG_ERRORS = ("extraneous bytes", "JFIF revision", "Adobe color transform", "Invalid SOS", "subsampling")
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By colour type, except for palettes.


def read_image_spec(data: bytes) -> tuple[tuple[int, ...], np.dtype] | None:
    """Return the shape and dtype of the encoded frame `data`, or `None`. Grey frames have no channel axis."""
    try:
        if data.startswith(_JPEG):
            return _get_jpeg_shape(data), np.dtype(np.uint8)
        if is_png(data):
            pixels = _decode_png(data)
            return pixels.shape, pixels.dtype
    except _DECODE_ERRORS:
        pass
    return None


def is_encoded(data: bytes) -> bool:
    """Return whether `data` starts with a JPEG or PNG signature, even if the rest is damaged."""
    return data.startswith((_JPEG, _PNG))


def is_png(data: Any) -> bool:
    """Return whether the buffer `data` starts with the PNG signature."""
    return bytes(data[:8]) == _PNG


def decode_image(data: Any, out: np.ndarray) -> None:
    """Decode the frame `data`, which may be padded with zeros, into `out`."""
    try:
        if is_png(data):
            _copy_pixels(_decode_png(data), out)
        else:
            _decode_jpeg(data, out)
    except _DECODE_ERRORS as error:
        raise DataError(f"A frame cannot be decoded ({error}). {_SKIP_HINT}") from error


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize a channel-last or grey `image` to `height` by `width` with Pillow's antialiased bilinear filter."""
    if image.dtype == np.uint8 and image.shape[2:] in ((), (3,)):
        return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
    planes = np.moveaxis(np.atleast_3d(image), -1, 0).astype(np.float32, order="C")
    resized = [Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes]
    pixels = np.stack([np.asarray(plane) for plane in resized], -1).reshape(height, width, *image.shape[2:])
    return (pixels if image.dtype.kind == "f" else np.rint(pixels)).astype(image.dtype)


def resize_nearest(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize channel-last or grey `images` to `height` by `width` by nearest neighbour, which preserves classes."""
    sizes = zip((height, width), images.shape[1:3], strict=True)
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in sizes)
    return images[:, rows[:, None], columns]


def convert_to_grey(images: np.ndarray) -> np.ndarray:
    """Return the ITU-R 601 luma of channel-last RGB `images`, in their dtype."""
    red, green, blue = (images[..., channel].astype(np.float64) for channel in range(3))
    luma = (red * 19595 + green * 38470 + blue * 7471) / 65536  # Pillow's fixed-point weights.
    return (luma if images.dtype.kind == "f" else np.floor(luma + 0.5)).astype(images.dtype)


def _get_jpeg_shape(data: bytes) -> tuple[int, ...]:
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:
        return _decode_by_pillow(JpegImagePlugin.JpegImageFile, data).shape
    _check_pixel_count(height, width)
    return (height, width) if colour_space == "Gray" else (height, width, 4 if colour_space in ("CMYK", "YCCK") else 3)


def _decode_jpeg(data: Any, out: np.ndarray) -> None:
    if out.shape[2:] != (4,):  # Pillow inverts CMYK, and simplejpeg does not.
        try:
            pixels = simplejpeg.decode_jpeg(data, "GRAY" if out.ndim == 2 else "RGB", buffer=out)
        except (ValueError, KeyError) as error:
            if isinstance(error, ValueError) and not any(text in str(error) for text in _HARMLESS_JPEG_ERRORS):
                raise
        else:
            if pixels.shape[:2] != out.shape[:2] or pixels.nbytes != out.nbytes:
                raise ValueError(f"expected the first frame's size {out.shape[:2]}, got {pixels.shape[:2]}")
            return
    # Without the padding, Pillow detects a truncated frame.
    _copy_pixels(_decode_by_pillow(JpegImagePlugin.JpegImageFile, bytes(data).rstrip(b"\0")), out)


def _decode_png(data: Any) -> np.ndarray:
    width, height, bit_depth, colour_type, is_interlaced = struct.unpack_from(">IIBB2xB", data, 16)
    _check_pixel_count(height, width)
    if colour_type not in _PNG_CHANNELS or bit_depth < 8 or (is_interlaced and bit_depth == 8):
        return _decode_by_pillow(PngImagePlugin.PngImageFile, data)
    # libpng adds an alpha channel for a tRNS chunk.
    pixels = np.atleast_3d(imagecodecs.png_decode(data))[..., : _PNG_CHANNELS[colour_type]]
    return pixels[..., 0] if colour_type == 0 else pixels


def _decode_by_pillow(image_class: type[ImageFile.ImageFile], data: Any) -> np.ndarray:
    image = image_class(io.BytesIO(data))
    _check_pixel_count(image.height, image.width)
    pixels = np.asarray(image)
    return pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels  # Pillow's true is the byte 255.


def _copy_pixels(pixels: np.ndarray, out: np.ndarray) -> None:
    if (pixels.shape, pixels.dtype) != (out.shape, out.dtype):
        raise ValueError(f"expected the first frame's {out.dtype} {out.shape}, got {pixels.dtype} {pixels.shape}")
    out[...] = pixels


def _check_pixel_count(height: int, width: int) -> None:
    if height * width > _MAX_PIXELS:
        raise DataError(f"A frame declares {height}x{width} pixels, past the limit of {_MAX_PIXELS:,}. {_SKIP_HINT}")
