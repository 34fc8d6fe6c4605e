"""Format version 2, by what it adds to version 1."""

from __future__ import annotations

from typing import Any, TypeAlias

import msgspec

from fheaccel.formats import v1
from fheaccel.formats.v1 import Indices, Number, Record
from fheaccel.formats.v2_tokens import with_preparation

RETIRED = (v1.TokenInput,)


class LeanChain(v1.Chain):
    pass


class Params(v1.Params):
    chain: v1.Chain | v1.PrefixChain | v1.SplitChain | LeanChain


class Noise(Record):
    deviation: Number
    largest_step: Number
    source: int


class Witness(Record):
    value: v1.Value
    bootstraps: tuple[str, ...]
    generation: int
    is_complex: bool
    bound: Number
    deviation: Number
    ceiling: Number


class Arrangement(Record):
    shape: Indices
    positions: v1.Array


class Ciphertext(v1.Ciphertext):
    noise: Noise
    witnesses: tuple[Witness, ...]
    is_clean: bool
    arrangement: Arrangement | None
    others: tuple[v1.Value, ...]


class Columns(Record):
    names: tuple[tuple[str, ...], ...]


class Legend(v1.Legend):
    inputs: v1.Pictures | v1.Texts | Columns | None  # type: ignore[assignment]


class Argument(Record):
    name: str
    shape: Indices
    kind: str
    default: Number | None
    filler: Number | None


class Constant(Record):
    values: Number | v1.Array


class Gather(Record):
    inputs: tuple[int]
    source: v1.Array | Indices
    width: int


class Lookup(Record):
    inputs: tuple[int]
    table: v1.Array
    name: str


class Elementwise(Record):
    inputs: Indices
    function: str


class Reduce(Record):
    inputs: tuple[int]
    function: str
    width: int


class FillPadding(Record):
    inputs: tuple[int, int]


class Refuse(Record):
    inputs: tuple[int]
    message: str


class Preparation(Record):
    steps: tuple[
        Argument | Constant | Gather | Lookup | Elementwise | Reduce | FillPadding | Refuse, ...
    ]
    outputs: Indices
    tables: tuple[str, ...]
    absent: tuple[str, ...]


class HybridMatrix(Record):
    weight: v1.Array
    rows: int
    length: int
    columns: int


class Keep(Record):
    index: int
    level: int


class Recall(Record):
    index: int
    level: int


class Linear(v1.Linear):
    matrix: v1.FactoredMatrix | v1.RowMatrix | HybridMatrix | v1.Skew | v1.Interleaved  # type: ignore[assignment]
    fold: int
    span: int


class Correlate(v1.Correlate):
    is_folded: bool


class Watch(Record):
    levels: int
    quiet: Number
    limit: Number
    gain: Number


class Probe(Record):
    gain: Number
    seed: int
    is_complex: bool


class Pack(Record):
    width: int


class Node(v1.Node):
    operation: (
        v1.Input
        | Keep
        | Recall
        | v1.Expand
        | v1.Add
        | v1.Scale
        | v1.Multiply
        | v1.Rotate
        | v1.Conjugate
        | v1.SumRotations
        | Linear
        | Correlate
        | v1.Polynomial
        | v1.Bootstrap
        | Watch
        | Probe
        | Pack
    )  # type: ignore[assignment]


class Scaling(Record):
    centres: v1.Array
    spreads: v1.Array


class Port(v1.Port):
    batch_axis: int
    scaling: Scaling | None
    finish: str | None
    finish_axis: int
    table: v1.Array | None


class LayerFacts(Record):
    name: str
    low: Number
    high: Number
    error: Number | None


class Graph(Record):
    nodes: tuple[Node, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    preparation: Preparation | None
    scale_bits: int
    layers: tuple[LayerFacts, ...]


class Guard(Record):
    threshold: Number
    groups: tuple[str, ...]
    approximates: bool


class Step(v1.Step):
    node: Node


class Placement(v1.Placement):
    steps: tuple[Step, ...]
    guard: Guard | None


class Machine(Record):
    ntt: Number
    limb: Number
    latency: Number
    launch: Number
    embedding: Number


class Program(v1.Program):
    graph: Graph  # type: ignore[assignment]
    placement: Placement
    legend: Legend
    max_error: Number | None
    is_guarded: bool
    machine: Machine | None
    step: Program | None


class Spec(Record):
    params: v1.TheParams
    program_id: str
    inputs: tuple[Port, ...]
    input_levels: tuple[Indices, ...]
    input_strides: tuple[Indices, ...]
    outputs: tuple[Port, ...]
    keys: v1.KeyShapes
    preparation: Preparation | None
    ranks: int
    peak_bytes: int
    width: int
    copies: int
    legend: Legend
    deviations: tuple[Number, ...]
    guard: Guard | None
    step: Spec | None


class Cursor(Record):
    conversation: str
    step: int
    is_last: bool


class EncryptedBatch(v1.EncryptedBatch):
    cursor: Cursor | None


class Client(v1.Client, tag="client"):
    spec: Spec  # type: ignore[assignment]


class Track(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kernels: str  # A tensor, with a row for each kernel.
    columns: tuple[str, ...]
    steps: tuple[str, ...]
    rank: int
    ranks: int
    log_n: int
    limb_bits: float
    measured_on: str | None
    parameters: str


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file's whole contents, since it has no parameters of its own."""

    tracks: tuple[Track, ...]
    seconds: float | None


Object: TypeAlias = (
    v1.TheParams
    | v1.Secret
    | v1.PublicKey
    | v1.EvaluationKeys
    | v1.GswCiphertext
    | EncryptedBatch
    | v1.Snapshot
    | Ciphertext
    | Program
    | Spec
    | Client
)


def upgraded(node: dict[str, Any]) -> dict[str, Any]:
    """A record of version 1, as one of this. Where the noise is not known, decryption takes the
    least that the level can have."""
    match node.get("type"):
        case "Ciphertext":
            noise = {"type": "Noise", "deviation": 0.0, "largest_step": 0.0, "source": 0}
            vector: dict[str, Any] = {"is_clean": False, "arrangement": None, "others": []}
            return node | {"noise": noise, "witnesses": []} | vector
        case "Spec":
            deviations = [0.0] * len(node["outputs"])
            return with_preparation(node) | {"deviations": deviations, "guard": None, "step": None}
        case "EncryptedBatch":
            return node | {"cursor": None}
        case "Graph":
            return with_preparation(node) | {"layers": []}
        case "Linear":
            return node | {"fold": 0, "span": 0}
        case "Correlate":
            return node | {"is_folded": False}
        case "Placement":
            return node | {"guard": None}
        case "Program":
            return node | {"max_error": None, "is_guarded": False, "machine": None, "step": None}
        case "Port":
            absent = dict.fromkeys(("scaling", "finish", "table"))
            return node | {"batch_axis": 0, "finish_axis": 0} | absent
    return node
