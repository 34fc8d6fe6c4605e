"""From JSON and tensors that the other party wrote, and so with nothing taken on trust."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from fheaccel._native import Poly, Ring
from fheaccel.api.client import Client
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.records import profiles, schema
from fheaccel.api.records.key_checks import check_key_record
from fheaccel.api.records.params_check import check_params
from fheaccel.api.records.program_checks import check_program_record
from fheaccel.api.records.rules import Malformed, require
from fheaccel.api.secret import SecretKey
from fheaccel.devices import backends
from fheaccel.formats import container, v1, versions
from fheaccel.params.chain import Basis
from fheaccel.params.parameters import Params
from fheaccel.rlwe import encryption, keys
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.support import limits
from fheaccel.support.arrays import Array
from fheaccel.support.caching import cached_property
from fheaccel.support.errors import FheError


class Source(Protocol):
    kind: str
    version: int
    contents: Any

    def layout(self, name: str) -> tuple[str, tuple[int, ...]]: ...
    def tensor(self, name: str, rows: Sequence[int] | None = None) -> Array: ...
    def damaged(self, cause: str) -> FheError: ...


def decode(source: Source) -> Any:
    try:
        is_profile = source.kind == Profile.__name__
        decoded = profiles.decode(source) if is_profile else _Reader(source).read("object")
        is_named = isinstance(decoded, schema.KINDS) and type(decoded).__name__ == source.kind
        require(is_named, "it does not hold what it says")
    except (Malformed, limits.Exceeded) as error:
        raise source.damaged(str(error)) from None
    except msgspec.ValidationError as error:
        raise source.damaged(f"its contents are malformed ({error})") from None
    # Their messages might quote a secret's file.
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise source.damaged("its contents are malformed") from None
    return decoded


# A server's every input has its program's parameters, and checking them outlasts a GPU's bootstrap.
_checked: WeakValueDictionary[str, Params] = WeakValueDictionary()


class _Reader:
    def __init__(self, file: Source) -> None:
        self._file = file
        self._arrays: dict[tuple[bool, str], Array] = {}
        self._polys: set[str] = set()
        stored = file.contents["params"]
        is_intact = schema.fingerprint(stored) == file.contents["fingerprint"]
        require(is_intact, "its parameters do not match their fingerprint")
        self._is_started = False
        if (params := _checked.get(text := repr(stored))) is None:
            params = replace(self.read("params"), is_foreign=True)
            check_params(params)
        self._params = _checked[text] = params
        self._is_started = True

    @cached_property
    def _ring(self) -> Ring:
        return backends.host_ring(self._params.chain)

    def read(self, part: str) -> Any:
        return self._built(versions.read(self._file.contents, part, self._file.version))

    def _built(self, node: Any) -> Any:
        match node:
            case tuple():
                return tuple(map(self._built, node))
            case v1.Record():
                return self._record(node)
            case v1.Keys(items) | v1.KeyShapes(items):
                return {name: self._built(item) for name, item in items.items()}
            case v1.Complex(parts):
                return complex(*parts)
            case v1.Array(tensor) | v1.ComplexArray(tensor):
                return self._array(isinstance(node, v1.ComplexArray), tensor)
            case v1.Poly():
                return self._poly(node, self._claim(node, 1))
            case v1.Seeded():
                return self._seeded(node)
            case v1.TheParams():
                return self._params
            case v1.Key():
                return self._key(node)
            case v1.Secret():
                return self._secret(node)
            case v1.Client(spec, key):
                return Client.restore(self._built(spec), self._built(key))
        return node

    def _record(self, node: v1.Record) -> Any:
        fields = schema.fields_of(name := type(node).__name__)
        record = schema.CLASSES[name](**{key: self._built(getattr(node, key)) for key in fields})
        if self._is_started:
            check_key_record(record, self._params)
            check_program_record(record, self._params)
        return record

    def _array(self, is_complex: bool, name: str) -> Array:
        if (is_complex, name) not in self._arrays:
            require(self._file.layout(name)[0] != "uint32", f"tensor {name} is a polynomial")
            array = self._file.tensor(name)
            is_finite = (
                array.dtype.kind != "f" or float(np.abs(array).max(initial=0)) < limits.REAL_BOUND
            )
            require(is_finite, f"tensor {name} is not finite")
            if is_complex:
                require(array.ndim > 1 and len(array) == 2, f"tensor {name} is not complex")
                array = array[0] + 1j * array[1]
            self._arrays[is_complex, name] = array
        return self._arrays[is_complex, name]

    def _claim(self, node: v1.Poly, stride: int) -> Basis:
        """Checks a polynomial without reading it. Each has a tensor of its own, or a small file
        could fill any memory."""
        name, basis = node.tensor, node.basis
        check_key_record(keys.KeyShape(basis, (0,)), self._params)
        shape = len(basis), (1 << self._params.log_n) // stride
        fits = self._file.layout(name) == ("uint32", shape) and name not in self._polys
        require(fits, f"tensor {name} does not fit its polynomial")
        self._polys.add(name)
        return tuple(basis)

    def _poly(self, node: v1.Poly, basis: Basis, stride: int = 1) -> Poly:
        words = self._file.tensor(node.tensor, [node.basis.index(prime) for prime in basis])
        try:
            return Poly(self._ring, basis, words.repeat(stride, axis=1) if stride > 1 else words)
        except ValueError as error:
            raise self._file.damaged(f"in tensor {node.tensor}, {error}") from None

    def _seeded(self, node: v1.Seeded) -> encryption.SeededPair:
        stride = (1 << self._params.log_n) // max(self._file.layout(node.c0.tensor)[1][1], 1)
        require(stride in encryption.STRIDES, "a ciphertext has the wrong length")
        c0 = self._poly(node.c0, self._claim(node.c0, stride), stride)
        return encryption.SeededPair.of(c0, _seed(node), stride)

    def _key(self, node: v1.Key) -> keys.SwitchKey:
        shape = self._built(node.shape)
        bodies = dict(zip(shape.digits, node.b, strict=True))
        for body in bodies.values():
            require(self._claim(body, 1) == shape.basis, "a key does not have its shape")
        is_on_disk = isinstance(self._file, container.Reader) and self._file.path is not None
        key = keys.SwitchKey(
            shape, _seed(node), lambda digit, basis: self._poly(bodies[digit], basis), is_on_disk
        )
        # What is read later holds its file open, and GSW ciphertexts come by the thousand.
        return key if self._file.kind == EvaluationKeys.__name__ else key.detached()

    def _secret(self, node: v1.Secret) -> SecretKey:
        coefficients = self._built(node.coefficients)
        is_ternary = coefficients.min() >= -1 and coefficients.max() <= 1
        fits = (coefficients.dtype, coefficients.shape) == (np.int8, (1 << self._params.log_n,))
        require(fits and is_ternary, "its secret does not fit its parameters")
        return SecretKey.restore(self._params, node.id, coefficients)


def _seed(node: v1.Seeded | v1.Key) -> bytes:
    seed = bytes.fromhex(node.seed)
    require(len(seed) == encryption.SEED_BYTES, "a seed has the wrong length")
    return seed
