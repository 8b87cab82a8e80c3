"""From image files to tiles and prompt tokens, as transformers' Idefics3 processor does with Pillow."""

import base64
import hashlib
import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from plaingrpo import Json, Tensors, UserError
from plaingrpo.chat.source import Source
from plaingrpo.console import excerpt

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 50_000_000
MAX_BYTES = 200_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # none of which runs another program
_SUPPORTED = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": 1}  # 1 is Lanczos
_FAKE = "<fake_token_around_image>"
# transformers leaves its defaults out of a saved config.
TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
_DEFAULT_SCALE = 2


def tower_config(config: Json) -> Json:
    """The vision tower's settings in this config.json, with the number of tokens that a tile becomes."""
    tower: Json = TOWER_DEFAULTS | config.get("vision_config", {})
    scale = config.get("scale_factor", _DEFAULT_SCALE)
    patches = (tower["image_size"] // tower["patch_size"]) ** 2
    return tower | {"scale_factor": scale, "tokens_per_tile": patches // scale**2}


@dataclass(frozen=True)
class Picture:
    origin: Path | bytes
    name: str  # from its content
    size: tuple[int, int]  # width and height, upright

    def content(self) -> bytes:
        content = _content(self.origin)
        if not self.name.startswith(_digest(content)):
            raise UserError(f"the image {self.origin!s} changed during the run")
        return content


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _content(origin: Path | bytes) -> bytes:
    try:
        size = len(origin) if isinstance(origin, bytes) else origin.stat().st_size
        if size > MAX_BYTES:
            raise UserError(f"the image is too large: the limit is {MAX_BYTES:,} bytes")
        return origin if isinstance(origin, bytes) else origin.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the image {origin!s}: {error.strerror}") from error


def _open_image(content: bytes, label: str) -> tuple["Image", str]:
    """The image, upright and in RGB over white, and its format."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise UserError("images need Pillow: pip install pillow") from error
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(content), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # a plain conversion would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode != "RGB":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB"), str(opened.format).lower()
    except Image.DecompressionBombError as error:
        raise UserError(f"the image {label} is too large: the limit is {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"the image {label} is corrupt, or not one of {', '.join(_FORMATS)}") from error


def _origin(value: Any, folder: Path) -> Path | bytes:
    if hasattr(value, "getexif"):  # Pillow's own
        file = io.BytesIO()
        value.save(file, "TIFF" if value.mode == "CMYK" else "PNG", exif=value.getexif())
        return file.getvalue()
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if isinstance(value, str) and value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except ValueError as error:
            raise UserError("the image's data URL is not valid base64") from error
    if not isinstance(value, str) or "://" in value:
        raise UserError(f"an image must be a path or bytes, and URLs are not fetched: {excerpt(repr(value))}")
    if "\\" in value and not (folder / value).exists():  # saved on Windows
        value = value.replace("\\", "/")
    return Path(folder, value.strip())


def check_picture(value: Any, folder: Path) -> Picture:
    """Read an image in full, given as a path, bytes, a data URL, a dict of those, or Pillow's own."""
    origin = _origin(value, folder)
    content = _content(origin)
    image, kind = _open_image(content, "in this row" if isinstance(origin, bytes) else str(origin))
    return Picture(origin, f"{_digest(content)}.{kind}", image.size)


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """With the same shape, and this longest side."""
    aspect = size[0] / size[1]
    if aspect >= 1:
        return longest, int(longest / aspect)
    return int(longest * aspect), longest


def _even(length: int) -> int:
    return max(1, length + length % 2)


class Processor:
    """An image is one square tile. With `splitting`, it is a grid of tiles, and then one for the whole."""

    def __init__(self, source: Source, splitting: bool) -> None:
        nested = source.json("processor_config.json").get("image_processor", {})
        config = source.json("preprocessor_config.json") or nested
        for key, supported in _SUPPORTED.items():
            if config.get(key, supported) != supported:
                raise UserError(
                    f"{source.name}: not supported: an image processor with {key} = {config[key]}"
                )
        self.splitting = splitting
        tower = tower_config(source.config)
        self.side: int = tower["image_size"]
        self.tokens_per_tile: int = tower["tokens_per_tile"]
        self.longest = config.get("size", {}).get("longest_edge", 4 * self.side)
        self.mean = torch.tensor(config.get("image_mean", [0.5] * 3))[:, None, None]
        self.std = torch.tensor(config.get("image_std", [0.5] * 3))[:, None, None]

    def _sizes(self, picture: Picture) -> list[tuple[int, int]]:
        """The two sizes that the image goes through. The second is a whole number of tiles."""
        width, height = _scaled(picture.size, self.longest)
        first = (width, _even(height)) if width >= height else (_even(width), height)
        if not self.splitting:
            return [first, (self.side, self.side)]
        width, height = _scaled(first, self._whole_tiles(max(first)))
        return [first, (self._whole_tiles(width), self._whole_tiles(height))]

    def _whole_tiles(self, length: int) -> int:
        return max(1, math.ceil(length / self.side)) * self.side

    def _grid(self, picture: Picture) -> tuple[int, int]:
        width, height = self._sizes(picture)[-1]
        return height // self.side, width // self.side

    def placeholder(self, picture: Picture) -> str:
        """The text that stands for an image in a prompt."""
        rows, columns = self._grid(picture)
        slots = "<image>" * self.tokens_per_tile
        text = ""
        if rows * columns > 1:
            for row in range(1, rows + 1):
                text += "".join(f"{_FAKE}<row_{row}_col_{n}>{slots}" for n in range(1, columns + 1)) + "\n"
            text += "\n"
        return f"{text}{_FAKE}<global-img>{slots}{_FAKE}"

    def _tiles(self, picture: Picture) -> list["Image"]:
        from PIL.Image import Resampling

        side = self.side
        image, _ = _open_image(picture.content(), picture.name)
        for size in self._sizes(picture):
            image = image.resize(size, Resampling.LANCZOS)
        tiles = []
        for top in range(0, image.height, side):
            for left in range(0, image.width, side):
                tiles.append(image.crop((left, top, left + side, top + side)))
        if len(tiles) > 1:
            tiles.append(image.resize((side, side), Resampling.LANCZOS))
        return tiles

    def tensors(self, pictures: list[Picture]) -> Tensors:
        """One row's `pixel_values` [tiles, 3, side, side] and `image_grid_thw` [images, 3], in tiles."""
        tiles = [np.asarray(tile) for picture in pictures for tile in self._tiles(picture)]
        pixels = torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2)
        pixels = (pixels.double() / 255).float()  # rounded as in transformers
        pixels = (pixels - self.mean) / self.std
        grid = torch.tensor([[1, *self._grid(picture)] for picture in pictures])
        return {"pixel_values": pixels.contiguous(), "image_grid_thw": grid}
