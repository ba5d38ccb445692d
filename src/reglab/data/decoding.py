"""Decoding one image file to 8-bit pixels, as an image viewer would display it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from reglab.data.limits import MAX_PIXELS, require_memory
from reglab.errors import Refusal

# Pillow detects the format from the content. Some of its other formats run external programs.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")


def decode_image(path: Path, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """Return the image as (channels, height, width), scaled and centre-cropped.

    Args:
        size: (height, width).
        channels: 3 for RGB, 1 for greyscale.
    """
    height, width = size
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as original:
            if (pixel_count := original.width * original.height) > MAX_PIXELS:
                raise Image.DecompressionBombError  # as Pillow does, at a slightly higher limit
            if pixel_count > 1_000_000:  # for a small image, the check takes as long as decoding
                require_memory(16 * pixel_count, f"decoding {path}")
            # A large JPEG decodes far faster at a reduced scale; 4× leaves enough to average over.
            original.draft(None, (4 * max(size), 4 * max(size)))
            ImageOps.exif_transpose(original, in_place=True)
            image = _flatten_alpha(_to_8_bit(original)).convert("RGB" if channels == 3 else "L")
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    except Refusal:
        raise
    except Image.DecompressionBombError as error:
        raise Refusal(f"{path} has more than {MAX_PIXELS:,} pixels: downscale it") from error
    except UnidentifiedImageError as error:
        message = f"{path} is corrupt or in an unknown format: save it as PNG or JPEG, or remove it"
        raise Refusal(message) from error
    except Exception as error:  # Pillow's decoders raise many exception types
        raise Refusal(f"cannot decode the image {path} ({error}): remove it") from error
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale 16-bit and 32-bit greyscale, which Pillow's conversion would clip at 255.

    Only 16-bit images define their white level. Floats and 32-bit TIFF may use any common range,
    so their white level is the smallest one that no pixel exceeds.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    is_ambiguous = image.mode == "F" or (image.mode == "I" and image.format == "TIFF")
    white_levels = (1, 255, 65535, 2**31) if is_ambiguous else (65535,)
    white = next((level for level in white_levels if values.max() <= level), white_levels[-1])
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _flatten_alpha(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
