"""Bootstrapping; core.bootstrap_levels gives the order of its steps and their levels."""

from fheaccel.circuits.bootstrap.circuit import bootstrap
from fheaccel.circuits.bootstrap.model import simulate

__all__ = ["bootstrap", "simulate"]
