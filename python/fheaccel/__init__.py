"""Fully homomorphic encryption on CPUs and GPUs. The names below are the whole public interface."""

from fheaccel import _interrupts, accel, distributed  # noqa: F401
from fheaccel.api.batch import EncryptedBatch
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.client import Client
from fheaccel.api.compiling import compile
from fheaccel.api.context import Context
from fheaccel.api.files import dumps, load, loads, save
from fheaccel.api.gsw import GswCiphertext
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.program import Program
from fheaccel.api.secret import PublicKey, SecretKey
from fheaccel.api.server import Server
from fheaccel.api.spec import Spec
from fheaccel.api.tracing import streams
from fheaccel.params.parameters import Params
from fheaccel.runtime.profiles.profiling import Profile, profile
from fheaccel.serve.remote import Remote, connect
from fheaccel.support.errors import FheError, RangeError

__all__ = [
    "Ciphertext",
    "Client",
    "Context",
    "EncryptedBatch",
    "EvaluationKeys",
    "FheError",
    "GswCiphertext",
    "Params",
    "Profile",
    "Program",
    "PublicKey",
    "RangeError",
    "Remote",
    "SecretKey",
    "Server",
    "Spec",
    "accel",
    "compile",
    "connect",
    "distributed",
    "dumps",
    "load",
    "loads",
    "profile",
    "save",
    "streams",
]


def __dir__() -> list[str]:
    """Without the private layers, which importing them makes attributes."""
    return __all__
