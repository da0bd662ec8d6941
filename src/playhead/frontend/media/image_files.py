"""Reads a message's image: its size from the header alone, and its pixels as a person sees them."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms
from PIL.Image import Image as Picture
from PIL.Image import Transpose

from playhead.errors import RequestError
from playhead.frontend.media.encoder import Part
from playhead.frontend.media.fetching import Fetcher
from playhead.frontend.media.image import FIELD, MAX_IMAGE_BYTES, Image
from playhead.models.vision.base import Size

# Pillow knows many more, and runs another program for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
# Each is a pass over all the pixels, and may take a few bytes. An encoder writes about ten.
_SCAN, _MOST_SCANS = b"\xff\xda", 1000
# What sets an image upright, by its EXIF orientation. From 5 on, its sides change places.
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def read_file(part: Part, fetcher: Fetcher, most_pixels: int) -> bytes:
    """Returns a part's file. Only an `Image`, which no JSON can make, may name a path."""
    match part:
        case {"image": Image(source) | (Picture() as source)}:
            with _as_request_errors():
                return _from_python(source, most_pixels)
        case {"image_url": {"url": str(url)} | str(url)} | {"url": str(url)} | {"image": str(url)}:
            url = url.strip()
            return _from_data_url(url) if url[:5].lower() == "data:" else fetcher.get(url)
    raise RequestError(FIELD, "needs image_url.url, such as data:image/png;base64,...")


def measure(file: bytes, most_pixels: int) -> Size:
    """Returns an image's size once it is upright, and decodes nothing."""
    with _as_request_errors(), _open(file) as picture:
        _check_pixels(picture, most_pixels)
        if picture.info.get("progressive") and file.count(_SCAN) > _MOST_SCANS:
            raise RequestError(FIELD, f"is a JPEG of more than {_MOST_SCANS:,} scans")
        return Size(*picture.size[:: -1 if _orientation(picture) >= 5 else 1])


def decode(file: bytes) -> Picture:
    """Returns the first frame of a file that `measure` has accepted."""
    with _as_request_errors():
        return _as_seen(_open(file))


def _open(file: bytes) -> Picture:
    return PIL.Image.open(io.BytesIO(file), formats=_FORMATS)


@contextmanager
def _as_request_errors() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except PIL.UnidentifiedImageError:
        formats = "JPEG, PNG, WebP, GIF, AVIF, BMP or TIFF"
        raise RequestError(FIELD, f"is not {formats}; convert HEIC, SVG or PDF first") from None
    except PIL.Image.DecompressionBombError:
        raise RequestError(FIELD, "has more pixels than --max-image-pixels allows") from None
    except Exception as error:  # Each of Pillow's formats has errors of its own.
        raise RequestError(FIELD, f"cannot be read: {error!s:.200}") from error


def _check_bytes(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise RequestError(FIELD, f"is larger than {MAX_IMAGE_BYTES >> 20} MiB")


def _check_pixels(picture: Picture, most: int) -> None:
    if not 0 < picture.width * picture.height <= most:
        size = f"{picture.width} by {picture.height} pixels"
        raise RequestError(FIELD, f"is {size}, and --max-image-pixels allows {most:,} in all")


def _from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError(FIELD, "must be in base64, as in data:image/png;base64,...")
    # Encoders wrap lines, leave out the padding, or take either way of being safe in a URL.
    data = "".join((unquote(data) if "%" in data else data).split()).rstrip("=")
    _check_bytes(len(data) * 3 // 4)
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError as error:
        raise RequestError(FIELD, f"is not valid base64: {error}") from None


def _from_python(source: object, most_pixels: int) -> bytes:
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            source = file.read(MAX_IMAGE_BYTES + 1)
    if isinstance(source, bytes | bytearray | memoryview):
        _check_bytes(len(source))
        return bytes(source)
    picture = source if isinstance(source, Picture) else PIL.Image.fromarray(np.asarray(source))
    _check_pixels(picture, most_pixels)
    _as_seen(picture).save(written := io.BytesIO(), "BMP")
    return written.getvalue()


def _orientation(picture: Picture) -> int:
    """Reads the header's. Pillow turns a TIFF itself, and would decode a PNG to look further."""
    if picture.format != "TIFF":
        with suppress(Exception):  # A viewer shows an image whose EXIF is damaged.
            found = Picture.getexif(picture).get(ExifTags.Base.Orientation)
            if found in _UPRIGHT:
                return int(found)
    return 1


def _as_seen(picture: Picture) -> Picture:
    """Returns the picture in 8-bit RGB, upright, and on white where it is transparent."""
    orientation = _orientation(picture)
    picture.load()
    if picture.mode.startswith(("I", "F")):
        picture = _in_eight_bits(picture)
    elif picture.mode == "CMYK":
        picture = _as_printed(picture)
    if picture.has_transparency_data:
        picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        paper = PIL.Image.new("RGB", picture.size, "white")
        paper.paste(picture, mask=picture)
        picture = paper
    elif picture.mode != "RGB":
        picture = picture.convert("RGB")
    return picture.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else picture


def _in_eight_bits(picture: Picture) -> Picture:
    """Scales deep greys. Pillow would clip them, which leaves nearly all of them white."""
    levels = np.asarray(picture)
    white = 1 if picture.mode == "F" else 0xFFFF
    scaled = np.nan_to_num(np.multiply(levels, 255 / white, dtype=np.float32), copy=False)
    grey = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    if "transparency" in picture.info:
        grey[levels == picture.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)


def _as_printed(picture: Picture) -> Picture:
    """Converts inks by the file's colour profile, if it has one that can be used."""
    if profile := picture.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                picture, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            return converted or picture
    return picture
