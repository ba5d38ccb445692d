"""Interleaved timing, and formatting the times as table rows."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

Row = tuple[str, str, str, str]  # workload, baseline time, reglab's time, ratio
Timer = Callable[[], float]
Reducer = Callable[[Iterable[float]], float]  # such as min or median


@dataclass(frozen=True)
class Benchmark:
    """The settings that all parts of the benchmark share."""

    data: Path  # Fashion-MNIST, for the baselines
    rounds: int

    def time_interleaved(
        self, *timers: Timer, repeats: int = 1, reduce: Reducer = statistics.median
    ) -> list[float]:
        """Return each timer's reduced time. Interleaving spreads a host's slowdowns evenly."""
        times = [[timer() for timer in timers] for _ in range(self.rounds * repeats)]
        return [reduce(column) for column in zip(*times, strict=True)]


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Return the wall time of `function(*arguments)`."""
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def format_speedup(label: str, baseline: float, candidate: float) -> Row:
    """Return a row with the ratio `baseline / candidate`."""
    return (
        label,
        _format_duration(baseline),
        _format_duration(candidate),
        f"{baseline / candidate:.2f}× faster",
    )


def format_slowdown(label: str, reference: float, candidate: float) -> Row:
    """Return a row with the ratio `candidate / reference`."""
    return (
        label,
        _format_duration(reference),
        _format_duration(candidate),
        f"{candidate / reference:.2f}× the time",
    )


def format_single(label: str, candidate: float) -> Row:
    """Return a row for a time that has no baseline."""
    return label, "", _format_duration(candidate), ""


def _format_duration(duration: float) -> str:
    if duration >= 1:
        return f"{duration:.3g} s"
    return f"{duration * 1e3:.3g} ms" if duration >= 1e-3 else f"{duration * 1e6:.3g} µs"
