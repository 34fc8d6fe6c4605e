"""Array types that every layer shares."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Reals: TypeAlias = NDArray[np.float64]

# A cleartext operand: one number for all slots, or a vector whose length is a power of two and
# which repeats over the slots.
Plain: TypeAlias = float | complex | Array


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
