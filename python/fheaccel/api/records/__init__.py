"""The library's objects as JSON and tensors, for files and for other ranks.

docs/internals/files.md specifies the result. What a release has written, every later one must read.
"""

from fheaccel.api.records.reader import Source, decode
from fheaccel.api.records.schema import PICKLED, holds_secret, lasting_digest, params_of
from fheaccel.api.records.writer import Encoded, encode

__all__ = [
    "PICKLED",
    "Encoded",
    "Source",
    "decode",
    "encode",
    "holds_secret",
    "lasting_digest",
    "params_of",
]
