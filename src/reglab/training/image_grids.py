"""Small images tiled into one PNG, for `features.png` and TensorBoard's Images tab."""

import io
import math

import torch
from PIL import Image
from torch import Tensor, nn

TILE_COUNT, GRID_COLUMNS = 28, 7


def downsample_tiles(tiles: Tensor, max_size: int) -> Tensor:
    """Average (n, channels, height, width) `tiles` down to at most `max_size` pixels a side."""
    factor = math.ceil(max(tiles.shape[2:]) / max_size)
    return nn.functional.avg_pool2d(tiles, factor, ceil_mode=True) if factor > 1 else tiles


def encode_grid(tiles: Tensor) -> bytes:
    """Return a PNG of (n, 1 or 3, height, width) `tiles` in [0, 1], with transparent gaps."""
    tiles = (255 * torch.cat([tiles, torch.ones_like(tiles[:, :1])], 1)).round().byte()
    tiles = nn.functional.pad(tiles, (0, 1, 0, 1, 0, 0, 0, -len(tiles) % GRID_COLUMNS))
    grid = tiles.unflatten(0, (-1, GRID_COLUMNS)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    buffer = io.BytesIO()
    Image.fromarray(grid.numpy()).save(buffer, "png", compress_level=1)
    return buffer.getvalue()
