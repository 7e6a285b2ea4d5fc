"""From whatever a user gives as a picture to the RGB image that a person sees. Pillow is imported at the first one."""

import base64
import functools
import hashlib
import io
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from covey.console import log
from covey.data.limits import MAX_PICTURE_BYTES, MAX_PIXELS, PICTURE_FILE
from covey.errors import UsageError

# Pillow knows others, some of which it hands to another program. HEIF is there once the user registers a plugin.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "HEIF")
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|jp2|p[bgp]m|ico|hei[cf]|svg)(\?\S*)?$", re.IGNORECASE)
_LOCKS = [threading.RLock() for _ in range(61)]  # an object in several rows must not be read by two threads at once
HIDING = "To train on the words alone, set hide_image_column=True (--hide_image_column). Rewards still get the column."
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
    """A run that has no processor has met one. hint: what to do if it was not meant as one."""

    def __init__(self, where: str, hint: str = "") -> None:
        super().__init__(
            f"{where} has a picture, but this run was set up for text only. Pictures need a vision-language model, "
            "and one in train_dataset or eval_dataset when the trainer is made (in a stream, in its first row). "
            f"Without a train_dataset, pass the processor as processing_class. {hint}".strip()
        )
        self.where = where
        self.hint = hint

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return UnexpectedPicture, (self.where, self.hint)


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
    return isinstance(value, bytes | bytearray | io.IOBase) or is_array or is_pillow_image(value)


def is_encoded(text: str) -> bool:
    """Whether it is a data: URL, or a picture's file in base64."""
    try:
        start = base64.b64decode(text[:32], validate=True)
    except ValueError:
        return text.startswith("data:")
    return bool(PICTURE_FILE.match(start)) and not ends_like_a_picture(text)


def names_a_picture(value: Any, folder: Path | None) -> bool:
    """Whether it is a path or a URL, as against a caption or a name."""
    if isinstance(value, Mapping):
        value = value.get("path")
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    text = value.strip()
    if text.startswith(("http://", "https://")) or is_encoded(text) or ends_like_a_picture(text):
        return True
    if os.path.isfile(path := os.path.join(folder or "", text)):
        with suppress(OSError), open(path, "rb") as file:
            return bool(PICTURE_FILE.match(file.read(24)))
    return False


def ends_like_a_picture(text: str) -> bool:
    return bool(_SUFFIX.search(text[-2000:]))


def picture(value: Any, where: str, folder: Path | None = None) -> Any:
    """A new RGB image: upright, on white, and of an animation the first frame. folder: where a path starts from."""
    with _opened(value, where, folder) as (image, _):
        return _as_seen(image)


def _as_seen(image: Any) -> Any:
    from PIL import Image, ImageOps

    image = _in_eight_bits(ImageOps.exif_transpose(image), is_file=bool(image.format))
    image = image.convert("LA") if image.mode == "La" else image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}
    return image


def checked(value: Any, where: str, folder: Path | None = None) -> Checked:
    """Refuses what `picture` would. It is quicker, as a JPEG is decoded small and common modes are not converted."""
    with _opened(value, where, folder) as (image, data):
        size = image.size
        if data is not None:
            image.draft(None, (1, 1))
        image.load()
        if image.mode not in ("RGB", "RGBA", "L", "P"):
            _as_seen(image)
        orientation = image.getexif().get(_ORIENTATION)
        if data is None:
            data = repr((image.mode, size, orientation, image.getpalette())).encode() + image.tobytes()
        is_turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # which Pillow turns as it reads
        return Checked(size[::-1] if is_turned else size, hashlib.sha256(data).hexdigest()[:16])


def load(image: Any, subject: str) -> None:
    """Reads a user's image that was only opened. subject: starts the sentence of an error."""
    with _lock_of(image):
        if getattr(image, "tile", None) and getattr(image.fp, "closed", image.fp is None):
            raise UsageError(f"{subject} was closed before it was read. Call its load() while the file is open.")
        image.load()


def _lock_of(value: Any) -> Any:
    return _LOCKS[id(value) % len(_LOCKS)]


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

    if isinstance(value, Mapping):  # as `datasets` stores one, or as OpenAI's API takes it
        name: Any = value.get("path") or value.get("url")
        value = value.get("bytes") or name or value
    else:
        name = getattr(value, "filename", value)
    is_named = isinstance(name, os.PathLike) or (isinstance(name, str) and 0 < len(name) < 1000)
    subject = f"{where} has the picture {os.fspath(name)!r}, which" if is_named else f"{where} has a picture that"
    too_large = f"is over the limit of {MAX_PIXELS:,} pixels. Shrink it"
    data = None
    held = ExitStack()
    try:
        if isinstance(value, str | os.PathLike | bytes | bytearray) or hasattr(value, "read"):
            data = _bytes_of(value, folder)
            Image.init()
            image = Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN])
        else:
            image = value if is_pillow_image(value) else _from_array(value)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise _Fault(too_large if image.width and image.height else "has no pixels")
        if image is value:
            held.enter_context(_lock_of(image))
            load(image, subject)
        yield image, data
    except UsageError:
        raise
    except _Fault as fault:
        raise UsageError(f"{subject} {fault}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UsageError(f"{subject} {too_large}.") from None
    except Image.UnidentifiedImageError:
        known = (fault for start, fault in _NOT_PICTURES.items() if re.match(start, (data or b"")[:1000]))
        raise UsageError(f"{subject} {next(known, 'is in no format that Covey reads. Save it as PNG')}.") from None
    except Exception as error:  # Pillow's decoders have no common error
        raise UsageError(f"{subject} is damaged or cut short ({error!s:.200}). Replace it.") from error
    finally:
        held.close()


class _Fault(Exception):
    """Ends the sentence that names the picture."""


def _bytes_of(value: Any, folder: Path | None) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if hasattr(value, "read"):
        with _lock_of(value):
            value.seek(0)
            data = value.read(MAX_PICTURE_BYTES + 1)
            value.seek(0)  # for a reward function
        if len(data) > MAX_PICTURE_BYTES:
            raise _Fault(f"is over the limit of {MAX_PICTURE_BYTES:,} bytes. Shrink it")
        return data
    text = os.fspath(value).strip()
    if is_encoded(text):
        head, comma, data = text.rpartition(",")
        if text.startswith("data:") and not (comma and head.endswith(";base64")):
            raise _Fault("is a data: URL that is not in base64. Write it as data:image/png;base64,DATA")
        try:
            return base64.b64decode(unquote(data))
        except ValueError as error:
            raise _Fault(f"is not whole base64 ({error})") from error
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    elif re.match(r"\w+://", text):
        raise _Fault("is a URL. Covey fetches none: download it and give its path")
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

    if not (isinstance(value, list | tuple) or (is_picture(value) and hasattr(value, "ndim"))):
        raise _Fault(f"is {value!r:.60}. Give a Pillow image, an array, a file's bytes or its path")
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16
    pixels = np.asarray(value)
    shape = pixels.shape
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size or pixels.ndim < 2:
        raise _Fault(f"is an array of shape {shape}. Give height x width, with 1, 3 or 4 channels")
    return Image.fromarray(_as_bytes(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _in_eight_bits(image: Any, is_file: bool) -> Any:
    """Pillow's own conversion would clip deeper grey to white. A file of 16 bits is as a viewer shows it."""
    from PIL import Image

    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    pixels = np.asarray(image)
    is_deep = image.mode != "F" and pixels.min() >= 0 and 255 < pixels.max() < 2**16
    grey = _upper_bytes(pixels) if is_deep or (is_file and image.mode.startswith("I;16")) else _as_bytes(pixels)
    return Image.fromarray(np.where(pixels == image.info.get("transparency", np.nan), np.uint8(255), grey))


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if pixels.dtype == np.uint16 and high > 255:
        return _upper_bytes(pixels)
    if not 0 <= low <= high <= 255:
        raise _Fault(f"has values from {low:g} to {high:g}. Give 0 to 255, or floats from 0 to 1, not normalised")
    is_unit = pixels.dtype.kind in "fb" and high < 2  # resizing overshoots 1
    return np.rint(np.minimum(pixels * 255.0, 255) if is_unit else pixels).astype(np.uint8)


def _upper_bytes(pixels: np.ndarray) -> np.ndarray:
    if 0 < pixels.max() < 2**12:
        _warn_of_darkness()
    return (pixels >> 8).astype(np.uint8)


@functools.cache
def _warn_of_darkness() -> None:
    log.warning("A 16-bit picture uses 12 bits at most, so the model sees it nearly black. Scale it to 0 to 255.")
