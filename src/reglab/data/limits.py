"""Size limits for data. Each check runs before the memory is allocated."""

from reglab.errors import Refusal
from reglab.machine import get_available_memory

MAX_SAMPLES = 50_000_000
MAX_BYTES = 128 * 10**9
MAX_PIXELS = 150_000_000  # per image file, before resizing
MAX_ROWS, MAX_COLUMNS = 20_000_000, 5_000  # per table
MAX_CATEGORIES = 1_000  # per column; rarer categories are merged into one
MAX_INPUTS = 20_000  # network inputs of a table, after one-hot encoding
EVAL_BATCH_SIZE = 1024


def require_memory(byte_count: int, operation: str) -> None:
    """Raise `Refusal` unless `byte_count` bytes are free for `operation`, such as "loading it"."""
    if byte_count > (free_bytes := get_available_memory()):
        raise Refusal(
            f"{operation} needs {_format_bytes(byte_count)} of memory, and "
            f"{_format_bytes(free_bytes)} is free: make it smaller, or free some memory"
        )


def require_capacity(sample_count: int, byte_count: int, operation: str) -> None:
    """Raise `Refusal` if a data set exceeds `MAX_SAMPLES`, `MAX_BYTES` or the free memory."""
    if sample_count > MAX_SAMPLES or byte_count > MAX_BYTES:
        raise Refusal(
            f"{operation} needs {_format_bytes(byte_count)} for {sample_count:,} samples, and the "
            f"limits are {_format_bytes(MAX_BYTES)} and {MAX_SAMPLES:,} samples: make it smaller"
        )
    require_memory(byte_count, operation)


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
