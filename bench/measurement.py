"""What a benchmark reports, and how it times."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True)
class Measurement:
    name: str
    library: str
    threads: int | None  # None on a GPU.
    seconds: float
    levels: int | None = None
    log_pq: float | None = None
    secret: str | None = None
    max_error: float | None = None
    peak_bytes: int | None = None


def best_of(repeats: int, run: Callable[[], _T], wait: Callable[[], None]) -> tuple[float, _T]:
    """The shortest time and the last result, after one run that fills caches and pools."""
    result, times = run(), []
    wait()
    for _ in range(repeats):
        start = time.perf_counter()
        result = run()
        wait()
        times.append(time.perf_counter() - start)
    return min(times), result
