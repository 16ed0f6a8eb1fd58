import io
import os
import struct
import sys
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin
from support.containers import encode, outlines, picture, write

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.sample import ImageRef
from vlmpack.sources import ReadOptions, decode_image, file_stamp, probe_image
from vlmpack.sources.media import images

OPTIONS = ReadOptions()
IS_RECENT = tuple(map(int, Image.__version__.split(".")[:2])) >= (11, 3)


def ref(data):
    return ImageRef(name="test.jpg", data=data)


def cause(function, image, options=OPTIONS):
    with pytest.raises(BadRecordError) as caught:
        function(image, options)
    return caught.value.cause


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def assert_as_pillow_shows_it(data):
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
    for image in (ref(data), ImageRef(name="pil", pil=Image.open(io.BytesIO(data)))):
        assert probe_image(image, OPTIONS).size == expected.shape[1::-1]
        pixels = decode_image(image, OPTIONS)
        assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
        np.testing.assert_array_equal(pixels, expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", *["AVIF"] * IS_RECENT])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_applies_to_the_size_and_the_pixels(kind, orientation):
    assert_as_pillow_shows_it(picture(21, 13, kind, exif=oriented(orientation)))


@pytest.mark.parametrize("kind", [b"gAMA", b"sBIT", b"bKGD"])
def test_colour_hints_in_a_png_change_no_pixel(kind):
    data = picture(21, 13)
    body = {b"gAMA": struct.pack(">I", 20000), b"sBIT": b"\4\4\4", b"bKGD": bytes(6)}[kind]
    assert_as_pillow_shows_it(data[:33] + png_chunk(kind, body) + data[33:])


def test_rotation_is_found_after_the_pixels_of_a_png_and_in_xmp():
    data = picture(21, 13)
    late = data[:-12] + png_chunk(b"eXIf", oriented(6).tobytes()[6:]) + data[-12:]
    xmp = picture(21, 13, "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    for image in (late, *[xmp] * IS_RECENT):
        assert probe_image(ref(image), OPTIONS).size == (13, 21)
        assert_as_pillow_shows_it(image)


@pytest.mark.parametrize(
    ("mode", "kind", "settings"),
    [
        *(("RGB", "JPEG", {"subsampling": s, "progressive": p}) for s in (0, 1, 2) for p in (0, 1)),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0broken\x01\x12"}),
        *((mode, "JPEG", {}) for mode in ("L", "CMYK")),
        *((mode, "PNG", {}) for mode in ("1", "L", "P", "RGB", "RGBA", "LA")),
        ("P", "GIF", {}),
        ("RGB", "BMP", {}),
    ],
)
def test_pixels_equal_pillows_whatever_the_file_is_named(mode, kind, settings):
    image = Image.open(io.BytesIO(picture(37, 23))).convert(mode)
    data = encode(image, kind, **settings)
    expected = np.array(Image.open(io.BytesIO(data)).convert("RGB"))
    np.testing.assert_array_equal(decode_image(ref(data), OPTIONS), expected)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encode(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (encode(Image.new("RGBA", (2, 2), (255, 0, 0, 128))), (255, 127, 127)),
        (encode(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (encode(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (encode(Image.new("L", (2, 2), 9), transparency=9), (255, 255, 255)),
        (encode(Image.new("P", (2, 2), 0), "GIF", transparency=0), (255, 255, 255)),
        (encode(Image.new("I;16", (2, 2), 128 * 257)), (128, 128, 128)),
        (encode(Image.new("I;16", (2, 2), 5), transparency=5), (255, 255, 255)),
        (encode(Image.new("F", (2, 2), 0.2), "TIFF"), (51, 51, 51)),
        (
            encode(
                Image.new("RGB", (2, 2), "red"),
                "GIF",
                save_all=True,
                append_images=[Image.new("RGB", (2, 2), "blue")],
            ),
            (255, 0, 0),
        ),
    ],
    ids=[
        "alpha",
        "half alpha",
        "grey alpha",
        "tRNS",
        "grey tRNS",
        "GIF",
        "16-bit",
        "16-bit tRNS",
        "float",
        "animation",
    ],
)
def test_images_become_the_rgb_that_a_person_sees(data, colour):
    assert tuple(decode_image(ref(data), OPTIONS)[0, 0]) == colour


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF"])
def test_probing_decodes_no_pixels(kind, monkeypatch):
    data = picture(21, 13, kind)
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    assert probe_image(ref(data), OPTIONS).size == (21, 13)
    assert not decoded


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize(("kind", "ending"), [("JPEG", b""), ("JPEG", b"\xff\xd9"), ("PNG", b"")])
def test_a_truncated_file_has_a_size_and_fails_to_decode(kind, ending, lenient_pillow, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = picture(64, 64, kind)
    cut = ref(data[: len(data) // 2] + ending)
    assert probe_image(cut, OPTIONS).size == (64, 64)
    assert cause(decode_image, cut) == "truncated image"


@pytest.mark.parametrize("function", [probe_image, decode_image])
def test_what_is_not_an_image_is_refused(function, tmp_path):
    for data in (
        b"",
        b"<html>404</html>",
        b"\xff\xd8\xff",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
    ):
        assert cause(function, ref(data)) == "unreadable image"
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        assert cause(function, ImageRef(name="x", path=str(path))) == "unreadable image"
    assert cause(function, ImageRef(name="x", path=str(tmp_path / "gone"))) == "missing image"


@pytest.mark.parametrize("function", [probe_image, decode_image])
def test_an_image_over_a_limit_is_refused_from_its_header(function, tmp_path):
    data = picture()
    huge = data[:8] + png_chunk(b"IHDR", struct.pack(">II", 10**5, 10**5) + data[24:29]) + data[33:]
    assert cause(function, ref(huge)) == "image too large"
    assert (
        cause(function, ref(picture(kind="GIF")), ReadOptions(max_image_pixels=47))
        == "image too large"
    )
    on_disk = ImageRef(name="x", path=str(write(tmp_path / "a.png", data)))
    assert cause(function, on_disk, ReadOptions(max_record_bytes=50)) == "image too large"


def test_the_hash_follows_the_content_not_the_name(tmp_path):
    on_disk = ImageRef(name="x", path=str(write(tmp_path / "a.png", picture())))
    same, embedded, other = (
        probe_image(r, OPTIONS).hash for r in (on_disk, ref(picture()), ref(picture(seed=1)))
    )
    assert same == embedded != other


def test_the_stamp_changes_when_a_file_appears_is_replaced_or_vanishes(tmp_path):
    path = tmp_path / "a.png"
    absent = file_stamp(str(path))
    first = file_stamp(str(write(path, b"one")))
    times = path.stat()
    write(tmp_path / "b.png", b"two").replace(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert len({absent, first, file_stamp(str(path))}) == 3
    path.unlink()
    assert file_stamp(str(path)) == absent


def test_paths_may_have_backslashes_and_either_form_of_accent(tmp_path):
    write(tmp_path / "root" / "in" / unicodedata.normalize("NFD", "café.png"), picture())
    data = write(tmp_path / "a.csv", "image,text\nin\\café.png,C\n")
    assert outlines(data, image_root=tmp_path / "root") == [[("user", 8), ("assistant", "C")]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_max_image_pixels_not_pillow_s_ceiling_limits_jpeg_and_png(kind, monkeypatch):
    data = picture(21, 13, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert probe_image(ref(data), OPTIONS).size == (21, 13)
    assert decode_image(ref(data), OPTIONS).shape == (13, 21, 3)


@pytest.mark.filterwarnings("error")
def test_metadata_that_pillow_refuses_or_warns_of_does_not_matter():
    png, jpeg = picture(21, 13), picture(21, 13, "JPEG")
    large = b"name\0\0" + zlib.compress(bytes(2 << 20))
    cut_exif = b"\xff\xe1\0\x12Exif\0\0II*\0\x08\0\0\0\x05\0"
    for data, clean in (
        (png[:33] + png_chunk(b"iCCP", large) + png[33:], png),
        (png[:33] + png_chunk(b"zTXt", large) + png[33:], png),
        (jpeg[:2] + cut_exif + jpeg[2:], jpeg),
        (jpeg[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + jpeg[2:], jpeg),
        (jpeg[:2] + b"\xff\xe2\0\x0aMPF\0junk" + jpeg[2:], jpeg),
    ):
        assert probe_image(ref(data), OPTIONS).size == (21, 13)
        np.testing.assert_array_equal(
            decode_image(ref(data), OPTIONS), decode_image(ref(clean), OPTIONS)
        )


def test_a_pil_image_keeps_the_hash_that_splits_and_saved_states_depend_on():
    images = [ImageRef(name="pil", pil=Image.new(mode, (3, 2), "red")) for mode in ("RGB", "P")]
    hashes = [probe_image(image, OPTIONS).hash for image in images]
    assert hashes == [12305175583525852716, 3248456978656153716]  # as release 0.1.0 gave them


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_heic_photo_is_read_upright_or_names_its_extra(orientation, monkeypatch):
    import pillow_heif

    stored = Image.new("RGB", (64, 32), "blue")
    stored.paste("red", (0, 0, 32, 32))
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save(file, exif=exif.tobytes())
    ref = ImageRef(name="photo.heic", data=file.getvalue())
    pixels = decode_image(ref, ReadOptions())
    assert pixels.shape[1::-1] == probe_image(ref, ReadOptions()).size
    assert pixels.shape[:2] == ((32, 64) if orientation == 1 else (64, 32))
    assert (pixels[0, 0].argmax(), pixels[-1, -1].argmax()) == (0, 2)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(SettingsError, match="extra heic, run: pip install"):
        probe_image(ref, ReadOptions())


def test_avif_is_refused_by_name_where_pillow_lacks_it(monkeypatch):
    monkeypatch.setattr(images, "_FORMATS", ["JPEG", "PNG"])
    with pytest.raises(SettingsError, match=r"AVIF images needs Pillow 11\.3"):
        probe_image(ref(b"\0\0\0\x20ftypavif" + bytes(40)), OPTIONS)


def pages(*subfile_types):
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for number, kind in enumerate(subfile_types):
            Image.new("L", (8 - number, 8)).save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
    return file.getvalue()


def test_a_tiff_with_more_pages_is_a_bad_record_and_one_with_a_thumbnail_is_not():
    for data in (pages(0, 0), pages(2, 1, 2)):
        for image in (ref(data), ImageRef(name="pil", pil=Image.open(io.BytesIO(data)))):
            assert cause(probe_image, image) == "image with several pages"
            assert probe_image(image, ReadOptions(ignore_fields=["first_frame"])).size == (8, 8)
    assert images.inspect_image(ref(pages(0, 1, 1)), OPTIONS)[1] == []
    (chosen := Image.open(io.BytesIO(pages(0, 0)))).seek(1)
    assert probe_image(ImageRef(name="pil", pil=chosen), OPTIONS).size == (7, 8)


def deep_png(values):
    height, width, channels = values.shape
    header = struct.pack(">IIBBxxx", width, height, 16, {1: 0, 3: 2, 4: 6}[channels])
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(lines)), (b"IEND", b"")
    return ref(picture()[:8] + b"".join(png_chunk(*chunk) for chunk in chunks))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_twelve_bits_stored_in_sixteen_are_asked_about_and_then_scaled(channels):
    def with_peak(peak):
        values = np.linspace(0, peak, 256).round()[None, :, None].repeat(channels, axis=2)
        values[..., 3:] = 65535
        return deep_png(values)

    (question,) = images.inspect_image(with_peak(4095), OPTIONS)[1]
    options = ReadOptions(**question.answers[0].options)
    assert images.inspect_image(with_peak(4095), options)[1] == []
    assert images.inspect_image(with_peak(65535), OPTIONS)[1] == []
    for peak in (4095, 65535):
        ramp = decode_image(with_peak(peak), options)[0]
        np.testing.assert_array_equal(ramp, np.arange(256)[:, None].repeat(3, axis=1))
    widened_from_8_bits = deep_png(np.full((1, 1, channels), 20 * 257))
    assert images.inspect_image(widened_from_8_bits, OPTIONS)[1] == []


@pytest.mark.parametrize("size", [(1, 50_000_000), (300_000, 2)])
def test_a_sliver_is_refused_from_its_header(size):
    data = picture()
    sliver = data[:8] + png_chunk(b"IHDR", struct.pack(">II", *size) + data[24:29]) + data[33:]
    assert cause(probe_image, ref(sliver)) == cause(decode_image, ref(sliver)) == "image too large"
