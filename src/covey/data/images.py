"""From whatever a user gives as a picture to the RGB image that a person sees. Pillow is imported at the first one."""

import base64
import binascii
import hashlib
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from covey.data.limits import MAX_PICTURE_BYTES, MAX_PIXELS, PICTURE_FILE
from covey.errors import UsageError

# Pillow knows others, some of which it hands to another program. HEIF is there once the user registers a plugin.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "HEIF")
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|jp2|p[bgp]m|ico|hei[cf]|svg)(\?\S*)?$", re.IGNORECASE)
_BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # how a PNG, a JPEG, a GIF and a WebP start in it
_ORIENTATION = 0x0112  # in EXIF, where 5 to 8 mean a quarter turn
_NOT_PICTURES = {
    rb"(?s).{4}ftyp(hei|hev|mif1|msf1)": "is a HEIC file, which Pillow does not read. Save it as JPEG or PNG",
    rb"(?s).{4}ftyp(?!avi)": "is a video, and Covey takes only still pictures",
    rb"(?is).*<(html|!doctype html)": "is a web page, not a picture. Download it again",
    rb"(?is).*<svg": "is an SVG drawing, which has no pixels. Export it as PNG",
    rb"%PDF": "is a PDF. Export its page as PNG",
    rb"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull`",
    rb"\Z": "is empty",
}


class UnexpectedPicture(UsageError):
    """A run that has no processor has met one."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"{where} has a picture, but this run was set up for text only. Pictures need a vision-language model, "
            "and one in train_dataset or eval_dataset when the trainer is made (in a stream, in its first row)."
        )
        self.where = where

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UnexpectedPicture, (self.where,)


class Checked(NamedTuple):
    """What is kept of a picture that was found whole."""

    size: tuple[int, int]  # width and height, upright
    digest: str


def is_pillow_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_picture(value: Any) -> bool:
    """Whether it holds pixels or an encoded picture, and not just text or numbers that describe one."""
    if isinstance(value, Mapping):
        return "bytes" in value
    is_array = hasattr(value, "__array__") and getattr(value, "ndim", 0) >= 2
    return isinstance(value, bytes | bytearray) or is_array or is_pillow_image(value)


def names_a_picture(value: Any, folder: Path | None) -> bool:
    """Whether it is a path or a URL, as against a caption or a name."""
    if isinstance(value, Mapping):
        value = value.get("path")
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    text = value.strip()
    if text.startswith(("data:image", "http://", "https://", *_BASE64)) or ends_like_a_picture(text):
        return True
    if os.path.isfile(path := os.path.join(folder or "", text)):
        with suppress(OSError), open(path, "rb") as file:
            return bool(PICTURE_FILE.match(file.read(12)))
    return False


def ends_like_a_picture(text: str) -> bool:
    return bool(_SUFFIX.search(text[-2000:]))


def picture(value: Any, where: str, folder: Path | None = None) -> Any:
    """A new RGB image: upright, on white, and of an animation the first frame. folder: where a path starts from."""
    with _opened(value, where, folder) as (image, _):
        from PIL import Image, ImageOps

        image = _in_eight_bits(ImageOps.exif_transpose(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
        image.info = {}
        return image


def checked(value: Any, where: str, folder: Path | None = None) -> Checked:
    """Refuses what `picture` would. It is quicker, as a JPEG is decoded small and nothing is converted."""
    with _opened(value, where, folder) as (image, data):
        size = image.size
        if data is not None:
            image.draft(None, (1, 1))
        image.load()
        orientation = image.getexif().get(_ORIENTATION)
        if data is None:
            data = repr((image.mode, size, orientation, image.getpalette())).encode() + image.tobytes()
        is_turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # which Pillow turns as it reads
        return Checked(size[::-1] if is_turned else size, hashlib.sha256(data).hexdigest()[:16])


def need_pillow() -> None:
    try:
        import PIL.Image  # noqa: F401
    except ImportError as error:
        raise UsageError("Pictures need Pillow: pip install 'covey[images]'.") from error


@contextmanager
def _opened(value: Any, where: str, folder: Path | None) -> Iterator[tuple[Any, bytes | None]]:
    """The image with its file's bytes, if it has any. Its size is checked before a pixel is decoded."""
    need_pillow()
    from PIL import Image

    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):  # as `datasets` stores one
        name: Any = value.get("path")
        value = value.get("bytes") or name
    else:
        name = getattr(value, "filename", value)
    is_named = isinstance(name, os.PathLike) or (isinstance(name, str) and 0 < len(name) < 1000)
    subject = f"{where} has the picture {os.fspath(name)!r}, which" if is_named else f"{where} has a picture that"
    if is_named and getattr(value, "tile", None) and not value.tell() and os.path.isfile(name):
        value, folder = name, None  # opened but not read, and reading it would leave its pixels with the user
    too_large = f"is over the limit of {MAX_PIXELS:,} pixels. Shrink it"
    data = None
    try:
        if isinstance(value, str | os.PathLike | bytes | bytearray):
            data = _bytes_of(value, folder)
            Image.init()
            image = Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN])
        else:
            image = value if is_pillow_image(value) else _from_array(value)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise _Fault(too_large if image.width and image.height else "has no pixels")
        yield image, data
    except _Fault as fault:
        raise UsageError(f"{subject} {fault}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UsageError(f"{subject} {too_large}.") from None
    except Image.UnidentifiedImageError:
        known = (fault for start, fault in _NOT_PICTURES.items() if re.match(start, (data or b"")[:1000]))
        raise UsageError(f"{subject} {next(known, 'is in no format that Covey reads. Save it as PNG')}.") from None
    except Exception as error:  # Pillow's decoders have no common error
        raise UsageError(f"{subject} is damaged or cut short ({error!s:.200}). Replace it.") from error


class _Fault(Exception):
    """Ends the sentence that names the picture."""


def _bytes_of(value: Any, folder: Path | None) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    text = os.fspath(value).strip()
    if text.startswith(("data:", *_BASE64)) and not os.path.exists(text):
        try:
            return base64.b64decode(unquote(text.rpartition(",")[2]))
        except binascii.Error as error:
            raise _Fault(f"is not whole base64 ({error})") from error
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    elif re.match(r"\w+://", text):
        raise _Fault("is a URL. Covey fetches none: download it and give its path, or rename a column that is not used")
    spellings = (os.fspath(value), text, text.replace("\\", "/"))  # the last, for a file that was written on Windows
    paths = [os.path.join(folder or "", os.path.expanduser(each)) for each in spellings]
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        fault = "is not a regular file" if os.path.exists(paths[1]) else "does not exist"
        raise _Fault(f"{fault}. A path starts from {folder or Path.cwd()}")
    if os.path.getsize(path) > MAX_PICTURE_BYTES:
        raise _Fault(f"is over the limit of {MAX_PICTURE_BYTES:,} bytes. Shrink it")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise _Fault(f"cannot be read: {error.strerror}") from error


def _from_array(value: Any) -> Any:
    """Height by width, with any channels last or first. Integers go up to 255, and floats up to 1 or 255."""
    from PIL import Image

    if not is_picture(value):
        raise _Fault(f"is {value!r:.60}. Give a Pillow image, an array, a file's bytes or its path")
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16
    pixels = np.asarray(value)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise _Fault(f"is an array of shape {tuple(value.shape)}. Give height x width, with 1, 3 or 4 channels")
    return Image.fromarray(_as_bytes(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _in_eight_bits(image: Any) -> Any:
    """Pillow's own conversion would clip deeper grey to white."""
    from PIL import Image

    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    pixels = np.asarray(image)
    is_deep = image.mode.startswith("I;16") or (image.mode == "I" and 255 < pixels.max() < 2**16)
    return Image.fromarray(_as_bytes(pixels.astype(np.uint16) if is_deep else pixels))


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        return (pixels >> 8).astype(np.uint8)
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255:
        raise _Fault(f"has values from {low:g} to {high:g}. Give 0 to 255, or floats from 0 to 1, not normalised")
    is_unit = pixels.dtype.kind in "fb" and high <= 1
    return np.rint(pixels * 255.0 if is_unit else pixels).astype(np.uint8)
