"""What a program would cost on an FHE accelerator. The names below are all that is public."""

from fheaccel.accel.projection import machine, project
from fheaccel.accel.report import Projection
from fheaccel.devices.machines import Machine

__all__ = ["Machine", "Projection", "machine", "project"]


def __dir__() -> list[str]:
    return __all__
