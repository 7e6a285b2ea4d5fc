"""A picture reads as a person sees it, in whatever form it comes, or is refused by name."""

import base64
import io
import os
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from covey import UsageError
from covey.data import images
from covey.data.copies import own_copies, picture_copies
from covey.data.images import checked, picture
from covey.data.limits import check_limits
from tests import vision

SAMPLE = vision.picture(0, 12, 8)
PIXELS = np.asarray(SAMPLE)


def stored(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def seen(value, folder=None):
    image = picture(value, "row 3", folder)
    assert image.mode == "RGB" and checked(value, "row 3", folder).size == image.size
    return np.asarray(image)


def test_every_form_gives_the_same_pixels(tmp_path):
    (tmp_path / "in here").mkdir()
    SAMPLE.save(path := tmp_path / "in here/a.png")
    text = base64.b64encode(data := stored(SAMPLE)).decode()
    first = torch.tensor(PIXELS).permute(2, 0, 1)
    forms = [SAMPLE, data, bytearray(data), {"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
    forms += [path, "in here/a.png", " in here\\a.png ", path.as_uri(), text, f"data:image/png;base64,{text}"]
    forms += [PIXELS, PIXELS.astype(np.int64), PIXELS / 255, PIXELS.astype(np.float32), first, first / 255]
    forms += [stored(SAMPLE, kind) for kind in ("BMP", "TIFF", "GIF", "PPM")] + [stored(SAMPLE, "WEBP", lossless=True)]
    forms += [PIXELS.tolist(), PIXELS.astype(np.uint16), io.BytesIO(data), {"url": f"data:image/png;base64,{text}"}]
    forms += [base64.b64encode(stored(SAMPLE, kind)).decode() for kind in ("BMP", "TIFF", "PPM", "JPEG2000")]
    for form in forms:
        np.testing.assert_array_equal(seen(form, tmp_path), PIXELS)
    assert picture(SAMPLE, "") is not SAMPLE


UPRIGHT = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.transpose(1, 0, 2),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).transpose(1, 0, 2),
    8: np.rot90,
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_it_is_turned_as_exif_says(kind):
    plain = np.asarray(Image.open(io.BytesIO(stored(SAMPLE, kind))))
    for orientation, turned in UPRIGHT.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = stored(SAMPLE, kind, exif=exif)
        for form in (data, Image.open(io.BytesIO(data)), picture(data, "")):
            np.testing.assert_array_equal(seen(form), turned(plain))


def test_what_is_transparent_is_on_white():
    palette = Image.new("P", (1, 1), 1)
    palette.putpalette([9, 9, 9, 200, 0, 0])
    cases = [
        (Image.new("RGBA", (1, 1), (0, 0, 0, 0)), (255, 255, 255)),
        (stored(Image.new("RGBA", (1, 1), (255, 0, 0, 51))), (255, 204, 204)),
        (stored(Image.new("LA", (1, 1), (0, 204))), (51, 51, 51)),
        (stored(palette, transparency=1), (255, 255, 255)),
        (stored(palette, transparency=0), (200, 0, 0)),
        (stored(palette, "GIF", transparency=1), (255, 255, 255)),
        (stored(Image.new("RGB", (1, 1), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (np.zeros((5, 5, 4), np.uint8), (255, 255, 255)),
    ]
    assert [tuple(seen(value)[0, 0]) for value, _ in cases] == [colour for _, colour in cases]


def test_other_depths_and_inks_keep_their_shade():
    deep = Image.fromarray(np.full((2, 2), 0x8040, np.uint16))
    frames = [Image.new("RGB", (2, 2), colour) for colour in ("red", "blue")]
    cases = [
        (stored(Image.new("L", (2, 2), 77)), (77, 77, 77)),
        (stored(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (stored(deep), (128, 128, 128)),
        (stored(deep, "TIFF"), (128, 128, 128)),
        (deep.convert("I"), (128, 128, 128)),
        (stored(deep, transparency=0x8040), (255, 255, 255)),
        (stored(Image.new("I;16", (2, 2), 200)), (0, 0, 0)),
        (Image.new("I;16", (2, 2), 200), (200, 200, 200)),
        (np.full((5, 5), 1.0001), (255, 255, 255)),
        (Image.new("La", (2, 2), (77, 255)), (77, 77, 77)),
        (Image.new("F", (2, 2), 0.2), (51, 51, 51)),
        (torch.full((1, 5, 5), 0.5, dtype=torch.bfloat16), (128, 128, 128)),
        (np.ones((5, 5), bool), (255, 255, 255)),
        (stored(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100), (255, 0, 0)),
        (stored(frames[0], "GIF", save_all=True, append_images=frames[1:]), (255, 0, 0)),
    ]
    assert [tuple(seen(value)[0, 0]) for value, _ in cases] == [colour for _, colour in cases]


def png_that_claims(width, height):
    data = stored(SAMPLE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


NOISE = Image.fromarray(np.random.RandomState(0).randint(256, size=(64, 64, 3)).astype(np.uint8))
BAD_FILES = {
    "is empty": b"",
    "a web page": b"<!DOCTYPE html><html><svg></svg>Not found",
    "an SVG drawing": b'<?xml version="1.0"?>\n<svg></svg>',
    "a HEIC file": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "a video": b"\0\0\0\x18ftypisom\0\0\0\0isomiso2",
    "a PDF": b"%PDF-1.4",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1",
    "no format that Covey reads": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
    "damaged": stored(NOISE)[:-200],
    "cut short": stored(NOISE, "JPEG")[:-200],
    "over the limit of 80,000,000 pixels": png_that_claims(9000, 9000),
    "over the limit of 80,000,000": png_that_claims(10**5, 10**5),
}


@pytest.mark.parametrize("read", [picture, checked])
@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_refused_with_its_row_and_path(fault, read, tmp_path):
    (tmp_path / "x.png").write_bytes(BAD_FILES[fault])
    with pytest.raises(UsageError, match=f"row 3 has the picture 'x.png', which .*{fault}"):
        read("x.png", "row 3", tmp_path)


def test_other_values_are_refused(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe.png")
    SAMPLE.save(tmp_path / "large.png")
    monkeypatch.setattr(images, "MAX_PICTURE_BYTES", 50)
    cases = {
        f"'gone.png', which does not exist. A path starts from {tmp_path}": "gone.png",
        "not a regular file": "pipe.png",
        "limit of 50 bytes": "large.png",
        "is a URL. Covey fetches none": "http://127.0.0.1:1/a.png",
        "not whole base64": "data:image/png;base64,iVBOR",
        "values from -1 to -1": -np.ones((5, 5, 3)),
        "values from nan": np.full((5, 5, 3), np.nan),
        r"shape \(5, 6, 7\)": np.zeros((5, 6, 7)),
        "has no pixels": Image.new("RGB", (0, 4)),
        "is 7. Give a Pillow image": 7,
    }
    for fault, value in cases.items():
        with pytest.raises(UsageError, match=f"^row 3 has .*{fault}"):
            picture(value, "row 3", tmp_path)


def test_a_missing_pillow_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(UsageError, match=r"covey\[images\]"):
        picture(b"x", "row 3")


def test_threads_share_a_lazily_opened_image():
    data = stored(NOISE.resize((600, 600)))
    with ThreadPoolExecutor(8) as threads:
        for _ in range(10):
            assert len(set(threads.map(checked, [Image.open(io.BytesIO(data))] * 8, "abcdefgh"))) == 1


def test_an_opened_image_is_its_own_pixels_or_is_refused_as_closed(tmp_path):
    SAMPLE.save(path := tmp_path / "a.png")
    with Image.open(path) as closed:
        pass
    for use in (checked, picture, lambda image, _: own_copies([image])):
        with pytest.raises(UsageError, match="closed before it was read"):
            use(closed, "row 3")
    with Image.open(path) as lazy:
        NOISE.save(tmp_path / "b.png")
        os.replace(tmp_path / "b.png", path)
        np.testing.assert_array_equal(seen(lazy), PIXELS)


@pytest.mark.parametrize("read", [picture, checked])
def test_the_check_refuses_the_values_that_a_draw_does(read):
    for value in (
        stored(Image.new("F", (2, 2), 1000), "TIFF"),
        Image.new("F", (2, 2), -1),
        Image.new("I", (2, 2), 2**16),
    ):
        with pytest.raises(UsageError, match="has values from"):
            read(value, "row 3")


def test_twelve_bits_in_sixteen_are_warned_of(said):
    images._warn_of_darkness.cache_clear()
    assert seen(np.full((5, 5), 4095, np.uint16)).max() == 15 and "nearly black" in said.text


def test_a_pictures_bytes_do_not_count_towards_a_rows_characters():
    check_limits({"image": {"bytes": stored(SAMPLE) + bytes(10**7)}}, "row 3")
    with pytest.raises(UsageError, match="characters"):
        check_limits({"image": {"bytes": bytes(10**7 + 1)}}, "row 3")


def test_copies_share_their_pixels_until_one_is_drawn_on():
    original = SAMPLE.copy()
    first, second = own_copies([original] * 2)
    assert first.im is second.im is original.im
    ImageDraw.Draw(first).rectangle((0, 0, 99, 99), "black")
    second.thumbnail((2, 2))
    assert not np.asarray(first).any() and second.width == 2 and original == SAMPLE
    (one,), (other,) = picture_copies([[PIXELS]] * 2)
    assert one is other and not np.shares_memory(one, PIXELS)
