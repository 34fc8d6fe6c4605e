"""Several processes, started by torchrun, as one device."""

from fheaccel.api.group import Group, init

__all__ = ["Group", "init"]
