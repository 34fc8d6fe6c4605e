"""The classes that a file can name. Their names, fields and annotations are the format."""

from __future__ import annotations

import dataclasses
import hashlib
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from fheaccel.api.batch import EncryptedBatch
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.client import Client
from fheaccel.api.gsw import GswCiphertext
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.legend import Legend, Pictures, Texts
from fheaccel.api.program import Program
from fheaccel.api.secret import PublicKey, SecretKey
from fheaccel.api.snapshot import Snapshot
from fheaccel.api.spec import Spec
from fheaccel.circuits.correlation import Skew
from fheaccel.compiler import graph, matrix, placement
from fheaccel.compiler.token_input import TokenInput
from fheaccel.core import keys
from fheaccel.core.chain import Chain, Level, PrefixChain, SplitChain
from fheaccel.core.container import compact_json
from fheaccel.core.params import Params
from fheaccel.schemes.evaluation.evaluator import Value

PUBLIC = (
    *(Params, SecretKey, PublicKey, EvaluationKeys, Ciphertext, GswCiphertext),
    *(Program, Spec, Client, EncryptedBatch),
)
KINDS = (*PUBLIC, Snapshot)
RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *filter(dataclasses.is_dataclass, KINDS),
        *(Chain, PrefixChain, SplitChain, Level, Value, keys.KeyShape),
        *(matrix.Factor, matrix.FactoredMatrix, matrix.RowMatrix, matrix.Interleaved, Skew),
        *(graph.Graph, graph.Node, graph.Port, *typing.get_args(graph.Operation)),
        *(placement.Placement, placement.Step, TokenInput, Legend, Pictures, Texts),
    )
}

_Test = Callable[[Any], bool]


def holds_secret(obj: Any) -> bool:
    return isinstance(obj, SecretKey | Client)


def params_of(obj: Any) -> Params:
    holder = obj.spec if isinstance(obj, Client) else obj
    params: Params = obj if isinstance(obj, Params) else holder.params
    return params


def fingerprint(stored_params: Any) -> str:
    return hashlib.sha256(compact_json(stored_params).encode()).hexdigest()[:32]


@cache
def fields_of(record: Any) -> Mapping[str, tuple[str, _Test]]:
    """By its name in a file: each field's attribute, and a test of a value's type."""
    hints = typing.get_type_hints(record)
    stored = (f.name for f in dataclasses.fields(record) if f.metadata.get("stored", True))
    return {name.lstrip("_"): (name, _test_of(hints[name])) for name in stored}


def _test_of(hint: Any) -> _Test:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return lambda _: True
    if origin in (typing.Union, types.UnionType):
        options = [*map(_test_of, arguments)]
        return lambda x: any(test(x) for test in options)
    if origin is dict:
        item = _test_of(arguments[1])
        return lambda x: isinstance(x, dict) and all(map(item, x.values()))
    if origin in (list, Sequence) or (origin is tuple and arguments[-1] is ...):
        item = _test_of(arguments[0])
        return lambda x: isinstance(x, tuple) and all(map(item, x))
    if origin is tuple:
        tests = [*map(_test_of, arguments)]
        return lambda x: (
            isinstance(x, tuple)
            and len(x) == len(tests)
            and all(test(each) for test, each in zip(tests, x, strict=True))
        )
    if origin in (int, float):
        return lambda x: type(x) in (int, origin)
    return lambda x: isinstance(x, origin)
