"""The library's class for each record of the format."""

from __future__ import annotations

import dataclasses
import hashlib
import typing
from typing import Any

from fheaccel.api.batch import Cursor, EncryptedBatch
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.client import Client
from fheaccel.api.gsw import GswCiphertext
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.legend import Columns, Legend, Pictures, Texts
from fheaccel.api.operators import Arrangement
from fheaccel.api.program import Program
from fheaccel.api.secret import PublicKey, SecretKey
from fheaccel.api.spec import Spec
from fheaccel.api.witness import Witness
from fheaccel.circuits.linear.correlation import Skew
from fheaccel.circuits.linear.interleaving import Interleaved
from fheaccel.devices.machines import Machine
from fheaccel.formats import versions
from fheaccel.formats.container import compact_json
from fheaccel.graph import matrix, ops, preparation
from fheaccel.graph.steps import Guard, Placement, Step
from fheaccel.params.chain import Chain, LeanChain, Level, PrefixChain, SplitChain
from fheaccel.params.parameters import Params
from fheaccel.passes.deviations import Noise
from fheaccel.rlwe import keys
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.runtime.snapshot import Snapshot
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support.digest import digest

PUBLIC = (
    *(Params, SecretKey, PublicKey, EvaluationKeys, Ciphertext, GswCiphertext),
    *(Program, Spec, Client, EncryptedBatch, Profile),
)
KINDS = (*PUBLIC, Snapshot)
# Parameters are plain values, and those from a file would need consent again.
PICKLED: tuple[type, ...] = tuple(x for x in PUBLIC if x not in (Params, SecretKey, Client))
# By the record's name. A class that is renamed gets a line of its own here.
CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *filter(dataclasses.is_dataclass, KINDS),
        *(Chain, LeanChain, PrefixChain, SplitChain, Level, Value, Noise, Witness, keys.KeyShape),
        *(
            matrix.Factor,
            matrix.FactoredMatrix,
            matrix.RowMatrix,
            matrix.HybridMatrix,
            Interleaved,
            Skew,
        ),
        *(
            ops.Graph,
            ops.Node,
            ops.Port,
            ops.Scaling,
            ops.LayerFacts,
            Guard,
            *typing.get_args(ops.Operation),
        ),
        *(Arrangement, Cursor, Machine, Placement, Step, Legend, Pictures, Texts, Columns),
        *(preparation.Preparation, *typing.get_args(preparation.Step)),
    )
}
NAMES = {kind: name for name, kind in CLASSES.items()}


def holds_secret(obj: Any) -> bool:
    return isinstance(obj, SecretKey | Client)


def params_of(obj: Any) -> Params:
    holder = obj.spec if isinstance(obj, Client) else obj
    params: Params = obj if isinstance(obj, Params) else holder.params
    return params


def fingerprint(stored_params: Any) -> str:
    return hashlib.sha256(compact_json(stored_params).encode()).hexdigest()[:32]


def fields_of(name: str) -> tuple[str, ...]:
    """Of a record. Its class has attributes of the same names."""
    return versions.RECORDS[name].__struct_fields__


def lasting_digest(batch: EncryptedBatch) -> str:
    """Of what each record's first version stores, and so the same in every release."""

    def parts(obj: Any) -> tuple[str, list[Any]]:
        fields = versions.first(name := NAMES[type(obj)]).__struct_fields__
        return name, [getattr(obj, field) for field in fields]

    return digest(batch, parts)
