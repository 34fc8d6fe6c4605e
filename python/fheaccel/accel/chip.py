"""What a chip file describes. The fields are its keys (docs/reference/chips.md)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeAlias

from fheaccel.accel.quantities import (
    Amount,
    Area,
    Bandwidth,
    Bits,
    Bytes,
    Density,
    Frequency,
    Power,
    Price,
    Time,
    Within,
)
from fheaccel.devices import algorithms, dataflows, machines

EMBEDDED_SLOTS = 1024

Count = Annotated[int, Within(0, 4096)]
Levels = Annotated[int, Within(1, 256)]
LogN = Annotated[int, Within(10, 20)]
Rate = Annotated[float, Within(1e-3, 1e9)]
Transposes = Annotated[int, Within(0, 8)]


@dataclass(frozen=True, kw_only=True)
class Table:
    source: str = ""  # Of the table's numbers.


@dataclass(frozen=True, kw_only=True)
class Core(Table):
    clock: Frequency
    word: Annotated[Bits, Within(24, 768)]
    scratchpad: Bytes
    largest_log_n: LogN = 20
    # "kernels" runs one kernel after another, on units that share one datapath.
    execution: Literal["static", "kernels"] = "static"
    launch: Time = 0.0
    # A processor's host spends this on EMBEDDED_SLOTS of a plaintext, before they are encoded.
    embedding: Time = 0.0


@dataclass(frozen=True, kw_only=True)
class Memory(Table):
    bandwidth: Bandwidth
    latency: Time = 0.0
    # Whether a plaintext that repeats is loaded once a period, as our own kernels do.
    short_plaintexts: bool = False
    # A processor keeps a program's weights encoded if they fit half of this.
    capacity: Bytes = 0


@dataclass(frozen=True, kw_only=True)
class Network(Table):
    chips: Annotated[int, Within(1, 64)]
    topology: Literal["ring", "switch"]
    bandwidth: Bandwidth
    latency: Time = 0.0


@dataclass(frozen=True, kw_only=True)
class Unit(Table):
    count: Count = 1
    lanes: Rate
    latency: Annotated[int, Within(1, 10**6)] = 1

    def cycles(self, log_size: int) -> float:
        """For one limb."""
        return (1 << log_size) / self.lanes


@dataclass(frozen=True, kw_only=True)
class Ntt(Unit):
    # A lane is a word through all the stages, or one butterfly, in each cycle.
    lane: Literal["word", "butterfly"] = "word"
    transposes: Transposes = 0

    def cycles(self, log_size: int) -> float:
        return super().cycles(log_size) * (log_size / 2 if self.lane == "butterfly" else 1)


@dataclass(frozen=True, kw_only=True)
class Automorphism(Unit):
    transposes: Transposes = 0


@dataclass(frozen=True, kw_only=True)
class Multiplier(Unit):
    accumulates: bool = False


@dataclass(frozen=True, kw_only=True)
class Converter(Unit):
    inputs: Levels
    buffers: Annotated[int, Within(1, 16)] = 1


@dataclass(frozen=True, kw_only=True)
class Units:
    ntt: Ntt
    automorphism: Automorphism | None = None
    transpose: Unit | None = None
    multiply: Multiplier
    add: Unit | None = None
    generate: Unit | None = None
    convert: Converter | None = None
    matrix: Unit | None = None  # A processor's, for dense matrix products.

    @property
    def present(self) -> dict[str, Unit]:
        return {name: unit for name, unit in vars(self).items() if unit and unit.count}


@dataclass(frozen=True, kw_only=True)
class Engines(Table):
    """How the units are divided for networks that run a layer at a time."""

    count: Annotated[int, Within(1, 1 << 16)]
    lanes: Annotated[int, Within(1, 1 << 16)]
    digits: Annotated[int, Within(1, 64)]  # Those that a lane transforms side by side.


@dataclass(frozen=True, kw_only=True)
class Parameters(Table):
    log_n: LogN
    level: Annotated[Bits, Within(20, 120)]
    levels: Levels  # Of a single operation's ciphertexts.
    digit_limbs: Levels
    digits: Literal["fixed", "fewest"] = "fixed"
    bgv_keys: Literal["special", "plain"] = "special"
    lowest_levels: Levels = 1
    bootstrap_levels: Annotated[int, Within(15, 256)]
    levels_left: Levels


@dataclass(frozen=True, kw_only=True)
class Dataflow(Table):
    keyswitch: Literal["auto", "broadcast", "input-broadcast", "output-aggregation", "ring"] = (
        "auto"
    )
    batching: bool = True
    streams: bool = True


@dataclass(frozen=True, kw_only=True)
class Algorithms(Table):
    hoisting: Literal["auto", "none", "single", "double"] = "auto"
    bootstrap: Literal["slots-first", "raise-first"] = "slots-first"
    minimum_keys: bool = False
    limb_extension: bool = False
    # "marked" keeps the program's streams, and chooses dataflows by Cinnamon's rule.
    plan: Literal["cost", "marked"] = "cost"


Resource: TypeAlias = Literal[
    "ntt", "automorphism", "transpose", "multiply", "add", "generate", "convert", "memory", "link"
]


@dataclass(frozen=True, kw_only=True)
class Part(Table):
    count: Annotated[float, Within(0, 1e9)] = 1
    area: Area = 0.0
    power: Power = 0.0
    # The resource whose use scales the power. Without one it is always drawn.
    follows: Resource | None = None
    # The resource that it is, and the amount of that for which its figures hold.
    scales: Literal[Resource, "buffers", "scratchpad", "area", "nothing"] | None = None
    at: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Process(Table):
    defect_density: Density
    clustering: Annotated[float, Within(1e-3, 1e6)]
    price: Price | None = None


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str
    core: Core
    memory: Memory
    network: Network | None = None
    units: Units
    engines: Engines | None = None
    parameters: Parameters | None = None
    dataflow: Dataflow = Dataflow()
    algorithms: Algorithms = Algorithms()
    paper: Algorithms | None = None  # Those that its authors ran.
    parts: Mapping[str, Part] = field(default_factory=dict)
    process: Process | None = None
    remark: str = field(default="", metadata={"is_key": False})  # On its parts.

    @property
    def count(self) -> int:
        return self.network.chips if self.network else 1

    @property
    def is_static(self) -> bool:
        return self.core.execution == "static"

    @property
    def has_switch(self) -> bool:
        return self.network is not None and self.network.topology == "switch"

    @property
    def policy(self) -> dataflows.Policy:
        flow, chosen = self.dataflow, self.algorithms
        hoisting = None if chosen.hoisting == "auto" else chosen.hoisting
        return dataflows.Policy(
            *(self.count, flow.keyswitch, flow.batching, flow.streams),
            self.machine if chosen.plan == "cost" else None,
            algorithms.Algorithms(hoisting, chosen.minimum_keys, chosen.limb_extension),
        )

    @property
    def machine(self) -> machines.Machine:
        ntt, network, words = self.units.ntt, self.network, 1 << machines.LOG_N
        limb = latency = 0.0
        if network:
            limb, latency = self.word_bytes * words / network.bandwidth, network.latency
            latency *= self.hops(self.count)
        return machines.Machine(
            ntt.cycles(machines.LOG_N) / ntt.count / self.core.clock,
            *(limb, latency, self.core.launch),
            self.core.embedding * words / 2 / EMBEDDED_SLOTS,
        )

    def hops(self, members: int) -> int:
        """Links between the farthest of so many neighbouring chips. A switch counts as one."""
        return 1 if self.has_switch else members // 2 if members == self.count else members - 1

    @property
    def word_bytes(self) -> float:
        return self.core.word / 8

    def registers(self, log_n: int) -> int:
        """The limbs that the scratchpad holds."""
        return math.floor(self.core.scratchpad / (self.word_bytes * (1 << log_n)))

    def links(self, members: int) -> int:
        """Those between so many neighbouring chips. To a switch, each has one out and one in."""
        if members == 1 or self.has_switch:
            return 2 * members * (members > 1)
        return members if members == self.count > 2 else members - 1
