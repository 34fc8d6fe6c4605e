"""What a program would cost on an FHE accelerator. The names below are all that is public."""

from fheaccel.accel.projection import project
from fheaccel.accel.report import Projection

__all__ = ["Projection", "project"]


def __dir__() -> list[str]:
    return __all__
