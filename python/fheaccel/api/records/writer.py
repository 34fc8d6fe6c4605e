"""To JSON: sequences are lists, and everything else but plain values has a "type"."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fheaccel._native import Poly
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.client import Client
from fheaccel.api.records import profiles, schema
from fheaccel.api.records.params_check import check_extent
from fheaccel.api.secret import SecretKey
from fheaccel.formats.container import Tensor
from fheaccel.graph.ops import Graph, Port
from fheaccel.graph.steps import Placement
from fheaccel.params.parameters import Params
from fheaccel.rlwe import encryption, keys
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.support import limits
from fheaccel.support.arrays import Array
from fheaccel.support.errors import InputError


class Encoded(NamedTuple):
    kind: str
    contents: dict[str, Any]
    tensors: dict[str, Tensor]


def encode(obj: Any, verb: str) -> Encoded:
    if not isinstance(obj, schema.KINDS):
        names = ", ".join(kind.__name__ for kind in schema.PUBLIC)
        raise InputError(f"cannot {verb} {type(obj).__name__}; {verb} takes one of {names}")
    if isinstance(obj, Profile):
        return Encoded(Profile.__name__, *profiles.encode(obj))
    writer = _Writer(params := schema.params_of(obj))
    check_extent(params.chain)
    stored = writer.record(params)
    contents = {
        "fingerprint": schema.fingerprint(stored),
        "params": stored,
        "object": writer.encode(obj),
    }
    kind = next(kind for kind in schema.KINDS if isinstance(obj, kind))
    return Encoded(kind.__name__, contents, writer.tensors)


class _Writer:
    def __init__(self, params: Params) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._degree = 1 << params.log_n
        self._arrays: dict[int, Any] = {}

    def encode(self, obj: Any) -> Any:
        match obj:
            case np.generic():
                return self.encode(obj.item())
            case None | str():
                return obj
            case int() | float():
                limits.check_number(obj)
                return obj
            case encryption.SeededPair():
                c0 = self._poly(tuple(obj[0].basis), lambda: obj[0], obj.stride)
                return {"type": "seeded", "seed": obj.seed.hex(), "c0": c0}
            case list() | tuple():
                return [self.encode(item) for item in obj]
            case dict():
                return {"type": "map", "items": {k: self.encode(v) for k, v in obj.items()}}
            case complex():
                return {"type": "complex", "parts": [obj.real, obj.imag]}
            case np.ndarray():
                return self._array(obj)
            case Poly():
                return self._poly(tuple(obj.basis), lambda: obj)
            case Params():
                return {"type": "params"}
            case keys.SwitchKey(shape, seed, body):
                bodies = [
                    self._poly(shape.basis, partial(body, d, shape.basis)) for d in shape.digits
                ]
                return {"type": "key", "shape": self.encode(shape), "seed": seed.hex(), "b": bodies}
            case SecretKey():
                coefficients = self.encode(obj.secret.coefficients)
                return {"type": "secret", "id": obj.secret_id, "coefficients": coefficients}
            case Client():
                spec, key = map(self.encode, (obj.spec, obj.key))
                return {"type": "client", "spec": spec, "key": key}
            case Ciphertext():
                return self.record(obj.whole())
            case Graph(nodes) | Placement(nodes):
                limits.NODES.check(len(nodes))
            case Port():
                limits.PORT_CIPHERTEXTS.check(len(obj.nodes))
        return self.record(obj)

    def record(self, obj: Any) -> Any:
        name = schema.NAMES[type(obj)]
        fields = {key: self.encode(getattr(obj, key)) for key in schema.fields_of(name)}
        return {"type": name, "fields": fields}

    def _array(self, array: Array) -> Any:
        # A program's steps share their weights with its graph.
        if id(array) not in self._arrays:
            if np.iscomplexobj(array):
                stored, kind = np.stack([array.real, array.imag]), "complex-array"
            else:
                stored, kind = array, "array"
            is_wide = stored.dtype.kind == "f" and stored.dtype != np.float32
            dtype = "float64" if is_wide else stored.dtype.name
            name = self._tensor(dtype, stored.shape, lambda: stored)
            self._arrays[id(array)] = array, {"type": kind, "tensor": name}
        return self._arrays[id(array)][1]

    def _poly(self, basis: tuple[int, ...], get: Callable[[], Poly], stride: int = 1) -> Any:
        shape = (len(basis), self._degree // stride)
        name = self._tensor("uint32", shape, lambda: get().residues()[:, ::stride])
        return {"type": "poly", "basis": basis, "tensor": name}

    def _tensor(self, dtype: str, shape: tuple[int, ...], make: Callable[[], Array]) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = Tensor(dtype, shape, make)
        return name
