"""Locating image files, decoding them to upright 8-bit sRGB, and resizing them for a backbone.

An ONNX export's predict.py includes this module, so it may need only numpy and pillow.
"""

import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, product
from pathlib import Path
from typing import Literal, Protocol
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin, UnidentifiedImageError

from trident.data.diagnostics import MAX_PIXELS
from trident.errors import InputError

# Raster formats only: Pillow delegates some others, such as EPS, to external programs.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".bmp", ".gif", ".ppm", ".pgm", ".heic", ".heif", ".hif"}

_HIDDEN_NAMES = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}
_UNICODE_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
_MAX_NORMALIZED_FLOAT = 8  # Floats in [0, 1] overshoot in highlights and after resampling.
_SRGB_GAMMA = 2.2
_SRGB_TOLERANCE = 3  # in 8-bit levels
_MIN_REDUCED_JPEG_SIDE = 672  # a large JPEG decodes several times faster at a reduced scale
# Without these limits, padding a panorama or upscaling a thin strip would allocate gigabytes.
_MAX_SIDE = 4096
_MAX_ASPECT_RATIO = 16

# ImageOps.exif_transpose also rewrites the EXIF tags, and raises on malformed ones.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns at MAX_IMAGE_PIXELS, and rejects an image of twice that size from its header.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# The XMP edit history in a PNG can be far larger than Pillow's default limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 256 * 2**20


class ResizeSettings(Protocol):
    """The fields of a `Backbone` that determine its input pixels."""

    @property
    def image_size(self) -> int: ...
    @property
    def resize(self) -> str: ...
    @property
    def crop_ratio(self) -> float: ...
    @property
    def resample(self) -> int: ...
    @property
    def mean(self) -> tuple[float, ...]: ...
    @property
    def library(self) -> str: ...


def find_existing_path(*candidates: tuple[Path, str]) -> Path:
    """Return the first (directory, name) candidate that exists, or else the first candidate.

    Names are also tried in both Unicode normal forms, because macOS and Linux differ.
    """
    literal_paths = [directory / name for directory, name in candidates]
    normalized_paths = (
        directory / normalize(form, name)
        for directory, name in candidates
        for form in _UNICODE_FORMS
    )
    return next(filter(os.path.exists, chain(literal_paths, normalized_paths)), literal_paths[0])


def find_images(directory: Path) -> list[Path]:
    """Return the sorted paths under `directory` that have an image suffix."""
    return list(iter_images(directory))


def iter_images(directory: Path) -> Iterator[Path]:
    """Yield the paths of `find_images`, holding only the names in the open directories."""
    return filter(is_image, _iter_files(directory, set()))


def find_files(directory: Path) -> list[Path]:
    """Return the sorted non-hidden files under `directory`, following symbolic links."""
    return list(_iter_files(directory, set()))


def list_directory_images(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    if not (paths := find_images(directory)):
        raise InputError(f"{directory} contains no images.")
    return paths


def filter_readable(paths: Iterable[Path]) -> list[Path]:
    """Return the `paths` that decode, and report the others on standard error."""
    readable = []
    for path in paths:
        try:
            read_image(path, min_side=1)
            readable.append(path)
        except InputError as error:
            print(f"skipped: {error}", file=sys.stderr)
    return readable


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _HIDDEN_NAMES


def _iter_files(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
    if (resolved := directory.resolve()) in ancestors:
        return
    try:
        with os.scandir(directory) as entries:
            is_directory = {e.name: e.is_dir() for e in entries if not is_hidden(e.name)}
    except OSError as error:
        raise InputError(f"Cannot read the directory {error.filename}: {error.strerror}.") from None
    for name in sorted(is_directory):
        if is_directory[name]:
            yield from _iter_files(directory / name, ancestors | {resolved})
        else:
            yield directory / name


def read_image_bytes(path: Path) -> bytes:
    """Return the content of the file at `path`. Raise InputError if it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}.") from None


def read_image(path: Path, *, min_side: int | None = None) -> Image.Image:
    """Decode the file at `path`. See `decode_image` for `min_side`."""
    return decode_image(read_image_bytes(path), path, min_side=min_side)


def decode_image(content: bytes, name: object, *, min_side: int | None = None) -> Image.Image:
    """Decode a file's `content` to upright 8-bit sRGB. `name` identifies it in an InputError.

    With `min_side`, a large JPEG is decoded at a reduced scale that leaves at least that many
    pixels on each side, which is several times faster.
    """
    with _open_image(content, name) as image:
        if min_side and image.format != "HEIF":  # A HEIF draft is an embedded preview.
            image.draft(None, (min_side, min_side))
        return convert_to_srgb(_rescale_16_bit_colour(image, content))


def decode_pixels(content: bytes, name: object, settings: ResizeSettings) -> NDArray[np.uint8]:
    """Decode a file's `content` to a backbone's input: (image_size, image_size, 3)."""
    min_side = max(2 * settings.image_size, _MIN_REDUCED_JPEG_SIDE)
    return resize_to_square(decode_image(content, name, min_side=min_side), settings)


def resize_to_square(image: Image.Image, settings: ResizeSettings) -> NDArray[np.uint8]:
    """Apply `settings.resize` to an RGB image: uint8, (image_size, image_size, 3)."""
    max_side = _MAX_ASPECT_RATIO * min(image.size)
    if settings.resize == "crop" and max(image.size) > max_side:
        image = _crop_center(image, min(image.width, max_side), min(image.height, max_side))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    if settings.resize == "pad":  # with the mean colour, as LLaVA does
        side = max(image.size)
        padded = Image.new("RGB", (side, side), tuple(int(mean * 255) for mean in settings.mean))
        padded.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        image = padded
    width = height = shorter_side = round(settings.image_size * settings.crop_ratio)
    if settings.resize == "crop":
        width, height = (int(shorter_side * side / min(image.size)) for side in image.size)
    image = image.resize((width, height), settings.resample)
    # timm and open_clip crop with torchvision, which rounds an odd margin to the even offset.
    round_offset = math.floor if settings.library == "transformers" else round
    return np.asarray(_crop_center(image, settings.image_size, settings.image_size, round_offset))


def _crop_center(
    image: Image.Image, width: int, height: int, round_offset: Callable[[float], int] = math.floor
) -> Image.Image:
    left, top = round_offset((image.width - width) / 2), round_offset((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def decode_thumbnail(content: bytes, name: object, side: int) -> tuple[Image.Image, int]:
    """Return the decoded image resized to `side` × `side`, and its original shorter side."""
    size, resample, min_side = (side, side), Image.Resampling.BILINEAR, max(4 * side, 128)
    with _open_image(content, name) as image:
        shorter_side = min(image.size)
        if image.format != "HEIF" and (draft := image.draft(None, (min_side, min_side))):
            # A reduced JPEG ends in a partial pixel. The draft's box excludes the padding.
            return convert_to_srgb(image.resize(size, resample, box=draft[1])), shorter_side
        decoded = convert_to_srgb(_rescale_16_bit_colour(image, content))
        return decoded.resize(size, resample), shorter_side


def get_decoder_version(content: bytes, name: object) -> int:
    """Return the version of the decoding rules for this kind of image, from its header.

    Version 1 images decode as in releases 0.1 and 0.2. Features that those releases cached for a
    version 2 image are stale.
    """
    with _open_image(content, name) as image:
        if _has_wide_samples(image) or _has_16_bit_colour(image) or _get_gamma_exponent(image):
            return 2
        profile = image.info.get("icc_profile")
        if not profile or not (transform := _build_srgb_transform(profile)):
            return 1
        # Version 1 ignored greyscale profiles, and any profile whose title starts with "sRGB".
        title = ImageCms.getProfileDescription(io.BytesIO(profile))
        return 2 if transform.input_mode == "L" or title.startswith("sRGB") else 1


@contextmanager
def _open_image(content: bytes, name: object) -> Iterator[ImageFile.ImageFile]:
    """Open `content` by its magic bytes, and convert any decoder error to an InputError."""
    formats: tuple[str, ...] = PILLOW_FORMATS
    unidentified_cause = "it is corrupt, or of an unknown format. Save it as JPEG or PNG"
    if content[4:8] == b"ftyp":  # HEIF, or AVIF, which Pillow reads itself
        try:
            import pillow_heif  # Imported on demand, because some hosts do not have it.
        except ImportError:
            unidentified_cause = "HEIC files need the package pillow-heif. Install it"
        else:
            pillow_heif.register_heif_opener()
            formats += ("HEIF",)
    try:
        with Image.open(io.BytesIO(content), formats=formats) as image:
            yield image
        return
    except Image.DecompressionBombError:
        cause = f"it is over the limit of {MAX_PIXELS:,} pixels. Scale it down"
    except UnidentifiedImageError:
        cause = unidentified_cause
    except NotImplementedError as error:
        cause = f"{error}. Save it as PNG"
    except Exception as error:  # Pillow's decoders raise many exception types.
        cause = f"it is corrupt ({str(error).strip()}). Replace it"
    raise InputError(f"Cannot read the image {name}: {cause}.")


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Return a copy of `image` that is upright, in 8-bit sRGB and composited on white."""
    image.load()  # Loading a TIFF applies its orientation and removes the tag.
    profile, gamma_exponent = image.info.get("icc_profile"), _get_gamma_exponent(image)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    if _has_wide_samples(image):  # Image.convert would clip the samples at 255.
        image = Image.fromarray(_scale_to_8_bits(np.asarray(image)))
    is_greyscale, alpha = image.mode in ("L", "LA"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image.convert("CMYK" if image.mode == "CMYK" else "RGB")
    if transform := profile and _build_srgb_transform(profile):
        if transform.input_mode == image.mode or (transform.input_mode == "L" and is_greyscale):
            image = transform.apply(image.convert(transform.input_mode))
    elif gamma_exponent:
        image = image.point(lambda level: round(255 * (level / 255) ** gamma_exponent))
    if image.mode == "CMYK":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}  # The metadata has been applied, and a second call must not reapply it.
    return image


@lru_cache(maxsize=32)
def _build_srgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from ICC `profile` to sRGB, or None if it is a no-op or corrupt."""
    mode = {b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20], "RGB")
    try:
        # NOCACHE disables the one-pixel cache, which makes the transform thread-safe.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except ImageCms.PyCMSError:
        return None
    colour_grid = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(colour_grid).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > _SRGB_TOLERANCE else None


def _get_gamma_exponent(image: Image.Image) -> float | None:
    """Return the exponent that maps a PNG's gAMA encoding to sRGB, or None if none is needed."""
    gamma = image.info.get("gamma")
    if not gamma or "srgb" in image.info or "icc_profile" in image.info:
        return None
    exponent: float = 1 / (gamma * _SRGB_GAMMA)
    return exponent if abs(exponent - 1) > 0.05 else None


def _has_wide_samples(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _scale_to_8_bits(samples: NDArray[np.generic]) -> NDArray[np.uint8]:
    """Scale `samples` from the smallest usual bit depth that holds their maximum.

    Cameras store 10-bit to 14-bit samples in 16-bit files, usually with no tag that says so.
    """
    values = np.nan_to_num(samples.astype(np.float32), posinf=0)
    maximum = float(values.max())
    if samples.dtype.kind == "f" and maximum < _MAX_NORMALIZED_FLOAT:
        white_level = 1
    elif maximum < 2**16 and not ((values % 257).any() and (values % 256).any()):
        white_level = 2**16 - 1  # 8-bit samples that were widened to 16 bits, however dark
    else:
        white_level = 2 ** next((bits for bits in _BIT_DEPTHS if maximum < 2**bits), 32) - 1
    return (values * (255 / white_level)).round().clip(0, 255).astype(np.uint8)


def _has_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    return image.mode in ("RGB", "RGBA") and any(
        _get_raw_mode(tile.args).startswith(("RGB;16", "RGBA;16", "RGBX;16"))
        for tile in image.tile[:1]
    )


def _is_below_16_bits(high_bytes: NDArray[np.uint8]) -> bool:
    """Return whether the colour samples with these `high_bytes` fit in 14 bits."""
    return bool(high_bytes[..., :3].max() < 2 ** (14 - 8))


def _get_raw_mode(decoder_arguments: object) -> str:
    return str(decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments)


def _check_planar_tiff(image: ImageFile.ImageFile) -> None:
    """Raise NotImplementedError for a planar TIFF with 16-bit samples that Pillow would misread.

    Pillow reads uncompressed planes as 8-bit samples, and only the high bytes of compressed ones.
    """
    tags = getattr(image, "tag_v2", {})
    if (
        tags.get(ExifTags.Base.PlanarConfiguration) == 2
        and len(image.getbands()) > 1
        and max(tags[ExifTags.Base.BitsPerSample]) > 8
        and (image.info["compression"] == "raw" or _is_below_16_bits(np.asarray(image)))
    ):
        raise NotImplementedError(
            "a TIFF with planar configuration 2 and over 8 bits per sample is not supported"
        )


def _rescale_16_bit_colour(image: ImageFile.ImageFile, content: bytes) -> Image.Image:
    """Apply `_scale_to_8_bits` to a 16-bit colour image, of which Pillow reads the high bytes."""
    _check_planar_tiff(image)
    if not _has_16_bit_colour(image):
        return image
    raw_mode = _get_raw_mode(image.tile[0].args)
    high_bytes = np.asarray(image)
    if not _is_below_16_bits(high_bytes):
        return image
    # Decoding again with the opposite byte order yields the low bytes.
    is_big_endian = raw_mode[-1] == "B" or (raw_mode[-1] == "N" and sys.byteorder == "big")
    swapped_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    with Image.open(io.BytesIO(content), formats=PILLOW_FORMATS) as swapped:
        swapped.tile = [
            tile._replace(
                args=(swapped_mode, *tile.args[1:])
                if isinstance(tile.args, tuple)
                else swapped_mode
            )
            for tile in swapped.tile
        ]
        samples = high_bytes.astype(np.uint16) << 8 | np.asarray(swapped)
    channel_groups = [samples[..., :3], samples[..., 3:]]  # Alpha may have another bit depth.
    rescaled = Image.fromarray(np.dstack([_scale_to_8_bits(c) for c in channel_groups if c.size]))
    rescaled.info = image.info
    return rescaled
