import io
import struct
import zlib
from unicodedata import normalize

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, TiffImagePlugin

from tests.data.samples import ROWS, make_image_bytes, write_image, write_standard_dataset
from trident.data.images import (
    convert_to_srgb,
    decode_image,
    find_images,
    get_decoder_version,
    read_image,
)
from trident.data.load import load_dataset
from trident.data.readers.standard_layout import write_layout
from trident.errors import InputError


def make_palette_image(**info):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    image.info |= info
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("bits.png", Image.new("1", (8, 8), 1), (255, 255, 255)),
        ("print.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), (255, 0, 0)),
        ("palette.gif", make_palette_image(), (10, 200, 30)),
        ("keyed.png", make_palette_image(transparency=1), (255, 255, 255)),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.webp", Image.new("RGBA", (8, 8), (0, 0, 0, 128)), (127, 127, 127)),
        ("grey-clear.png", Image.new("LA", (8, 8), (0, 0)), (255, 255, 255)),
        ("deep.png", Image.new("I;16", (8, 8), 16384), (64, 64, 64)),
        ("deep.tiff", Image.new("I;16B", (8, 8), 16384), (64, 64, 64)),
        ("deep.pgm", Image.new("I;16", (8, 8), 16384), (64, 64, 64)),
        ("float.tiff", Image.new("F", (8, 8), 0.25), (64, 64, 64)),
    ],
)
def test_each_mode_decodes_to_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    decoded = read_image(tmp_path / name)
    assert decoded.mode == "RGB"
    assert decoded.getpixel((4, 4)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    Image.frombytes("RGB", (3, 2), bytes(range(0, 252, 14))).save(path, exif=exif)
    with Image.open(path) as opened:
        expected = np.asarray(ImageOps.exif_transpose(opened))
    assert expected.shape[:2] == ((3, 2) if orientation > 4 else (2, 3))
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(convert_to_srgb(read_image(path)), expected)


@pytest.mark.parametrize("min_side", [None, 1])
def test_truncated_jpeg_is_rejected(tmp_path, min_side):
    path = tmp_path / "a.jpg"
    Image.effect_noise((128, 128), 60).save(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"a\.jpg: it is corrupt"):
        read_image(path, min_side=min_side)


def test_reduced_jpeg_keeps_minimum_side(tmp_path):
    Image.new("RGB", (900, 500)).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", min_side=112).size == (225, 125)


def test_oversized_image_is_rejected_from_header(tmp_path):
    png = make_image_bytes("any")
    header = b"IHDR" + struct.pack(">II", 16_000, 16_000) + png[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(png[:12] + header + checksum + png[33:])
    with pytest.raises(InputError, match="limit of 250,000,000 pixels"):
        read_image(tmp_path / "a.png")


def test_find_images_follows_links_and_skips_loops_and_hidden_files(tmp_path):
    for name in ("in/b.JPG", "in/deep/a.png", "in/._b.JPG", "in/notes.txt", "out/c.png"):
        write_image(tmp_path / name)
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    (tmp_path / "in/deep/loop").symlink_to(tmp_path / "in")
    names = [str(path.relative_to(tmp_path / "in")) for path in find_images(tmp_path / "in")]
    assert names == ["b.JPG", "deep/a.png", "link/c.png"]


@pytest.mark.parametrize(("disk_form", "table_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_image_is_found_in_either_unicode_form(disk_form, table_form, tmp_path):
    def normalize_rows(form):
        return [(normalize(form, f"é/écru-{image[-5:]}"), *rest) for image, *rest in ROWS]

    write_standard_dataset(tmp_path, normalize_rows(disk_form))
    write_layout(tmp_path, normalize_rows(table_form))
    lines = (f"{image},{a},{o},{name}\n" for image, (a, o), name in normalize_rows(table_form))
    (tmp_path / "labels.csv").write_text("image,attribute,object,set\n" + "".join(lines))
    for source in (tmp_path, tmp_path / "labels.csv"):
        assert [image.exists() for image in load_dataset(str(source)).train.images] == [True] * 2


PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encode_image(pixels, image_format="PNG", **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def assert_decodes_to(content, expected, decoder_version):
    decoded = np.asarray(decode_image(content, "image"), int)
    assert np.abs(decoded - expected).max() <= 2
    assert get_decoder_version(content, "image") == decoder_version


def encode_16_bit_png(samples):
    """Pillow cannot write 16-bit colour."""
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND")
    )


def encode_16_bit_tiff(samples, deflate=False):
    height, width, channel_count = samples.shape
    data = samples.astype("<u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: min(channel_count, 2)}
    tags |= {273: 8 + 2 + 9 * 12 + 4, 277: channel_count, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "encode", [encode_16_bit_png, encode_16_bit_tiff, lambda data: encode_16_bit_tiff(data, True)]
)
def test_16_bit_file_is_scaled_from_bit_depth_of_data(encode, channel_count, bit_depth):
    expected = PIXELS[..., :channel_count]
    assert_decodes_to(encode((expected / 255 * (2**bit_depth - 1)).round()), expected, 2)


def test_12_bit_colour_with_16_bit_alpha_is_opaque():
    samples = np.dstack([PIXELS.astype(int) * 16, np.full((16, 16), 65535)])
    assert_decodes_to(encode_16_bit_png(samples), PIXELS, 2)


def test_dark_image_widened_to_16_bits_stays_dark():
    assert_decodes_to(encode_16_bit_png(PIXELS.astype(int) // 20 * 257), PIXELS // 20, 2)


@pytest.mark.parametrize(("title", "decoder_version"), [("sRGB", 2), ("sBGR", 1)])
def test_colour_profile_is_applied_whatever_its_title(title, decoder_version):
    profile = SRGB_PROFILE.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ")
    profile = profile.replace(b"....", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), title.encode("utf-16-be"))
    content = encode_image(PIXELS, icc_profile=profile)
    assert_decodes_to(content, PIXELS[..., ::-1], decoder_version)


@pytest.mark.parametrize("profile", [None, SRGB_PROFILE, b"junk"], ids=["none", "sRGB", "corrupt"])
def test_srgb_or_corrupt_profile_changes_nothing(profile):
    assert_decodes_to(encode_image(PIXELS, icc_profile=profile), PIXELS, 1)


def test_linear_greyscale_profile_is_applied():
    header = SRGB_PROFILE[4:16] + b"GRAY" + SRGB_PROFILE[20:128]
    body = header + struct.pack(">I4sII", 1, b"kTRC", 144, 12) + b"curv" + bytes(8)
    profile = struct.pack(">I", len(body) + 4) + body
    assert_decodes_to(encode_image(np.full((4, 4), 55, np.uint8), icc_profile=profile), 128, 2)


@pytest.mark.parametrize(("gamma", "expected", "version"), [(100_000, 128, 2), (45_455, 55, 1)])
def test_png_gamma_is_applied(gamma, expected, version):
    (info := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", gamma))
    assert_decodes_to(encode_image(np.full((4, 4), 55, np.uint8), pnginfo=info), expected, version)


def test_png_with_large_metadata_is_decoded():
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert_decodes_to(encode_image(PIXELS, pnginfo=info), PIXELS, 1)


@pytest.mark.parametrize("name", ["a.heic", "a.jpg"])
def test_heic_is_decoded_upright_whatever_its_suffix(tmp_path, name):
    (exif := Image.Exif())[274] = 6
    heif_file = pillow_heif.from_pillow(Image.new("RGB", (96, 64), (200, 40, 40)))
    heif_file.save(tmp_path / name, exif=exif.tobytes())
    decoded = read_image(tmp_path / name, min_side=8)
    assert decoded.size == (64, 96)
    assert decoded.getpixel((9, 9)) == pytest.approx((200, 40, 40), abs=6)


def encode_planar_tiff(samples, deflate):
    planes = [plane.astype("<u2").tobytes() for plane in samples.transpose(2, 0, 1)]
    planes = [zlib.compress(plane) if deflate else plane for plane in planes]
    sizes = list(map(len, planes))
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 16, 257: 16, 258: (16,) * 3, 259: 8 if deflate else 1, 262: 2, 277: 3})
    tags.update({273: (0, sizes[0], sum(sizes[:2])), 278: 16, 279: tuple(sizes), 284: 2})
    tags.save(file := io.BytesIO())
    return file.getvalue() + b"".join(planes)


@pytest.mark.parametrize(("scale", "deflate"), [(16, False), (16, True), (257, False)])
def test_planar_tiff_that_pillow_misreads_is_rejected(scale, deflate):
    with pytest.raises(InputError, match=r"a\.tif: a TIFF with planar configuration 2"):
        decode_image(encode_planar_tiff(PIXELS.astype(int) * scale, deflate), "a.tif")


def test_compressed_16_bit_planar_tiff_is_decoded():
    content = encode_planar_tiff(PIXELS.astype(int) * 257, True)
    assert np.array_equal(decode_image(content, "a.tif"), PIXELS)
