"""Every error that the library raises on purpose. A message names the cause, then the cure."""

from typing import Any


class FheError(Exception):
    """The base of every error that the library raises on purpose. Its message names the cause, and
    then the cure."""


class ParameterError(FheError):
    """Parameters that are insecure, impossible or malformed."""


class InputError(FheError):
    """A value, an image or an argument that cannot be used."""


class IndexingError(InputError, IndexError):
    """An index or an axis that an array does not have."""


class RangeError(FheError):
    """A value outside its declared or calibrated range.

    Attributes:
        samples: The culprits' places in the batch, or None if they cannot be told.
        results: From `decrypt` and `simulate`: the sound samples' results, and NaN for the others.
    """

    def __init__(self, message: str, samples: list[int] | None = None, results: Any = None) -> None:
        super().__init__(message)
        self.samples, self.results = samples, results


class LevelError(FheError):
    """An operation on a ciphertext that has no multiplications left."""


class NoiseError(FheError):
    """Integers whose noise budget is exhausted."""


class MissingKeyError(FheError):
    """An operation whose evaluation key was not generated."""


class MismatchError(FheError):
    """Objects from different secrets, parameters, contexts or programs."""


class CompileError(FheError):
    """A model or function that cannot be compiled."""


class DeviceError(FheError):
    """A device that is absent, unsupported or too small."""


class ChipError(FheError):
    """A chip that is described wrongly, or that cannot run a workload."""


class FileError(FheError):
    """A file that cannot be read or written."""


class ServiceError(FheError):
    """A request that a service refused. `status` is HTTP's, or None if there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RankError(FheError):
    """Another rank that has died, failed or not arrived."""
