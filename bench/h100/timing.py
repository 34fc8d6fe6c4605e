"""The time of one launch: its warps queue for the pipes and the memory, and await their loads."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.h100 import flow, machine_code
from bench.h100.machine_code import Instruction, Kernel

# An H100 SXM. docs/internals/projection.md says where each figure is from.
CLOCK = 1.75e9
LAUNCH_SECONDS = 2e-6
MEMORY_BANDWIDTH = 0.9 * 3.35e12
_L2_BANDWIDTH = 5.5e12
_MULTIPROCESSORS, _SCHEDULERS = 132, 4
_PORT_BYTES = 64  # A cycle, between one multiprocessor and the L2 cache.
_MOST_WARPS, _MOST_BLOCKS, _REGISTERS, _SHARED_BYTES = 64, 32, 65536, 228 << 10
_LOAD_CYCLES = 41, 263, 479  # From L1, L2 and memory.
_OTHER_CYCLES = 29  # Shared memory's, and taken for all else that holds a scoreboard.
_SECTOR_BYTES = 32

# A pipe, and the cycles for which a warp's instruction holds it. The first prefix counts.
_PIPES = (
    (("IMAD.WIDE", "IMAD.HI"), "multiplier", 4),
    (("IMAD",), "multiplier", 2),
    (("IMMA",), "tensor", 4),
    (("DADD", "DMUL", "DFMA", "DSETP"), "fp64", 2),
    (("BREV", "POPC", "FLO", "MUFU", "F2", "I2F", "FRND"), "special", 8),
    (("SHFL",), "l1", 4),
    (("U", "LD", "ST", "BRA", "BS", "BAR", "EXIT", "NOP", "S2", "R2UR", "WARPSYNC"), "other", 0),
    (("HFMA2", "FFMA", "FADD", "FMUL"), "fp32", 1),
    (("",), "alu", 2),
)
_PATH_LENGTH = 4000


@dataclass(frozen=True)
class Timing:
    seconds: float
    seconds_in_cache: float  # If the memory were infinitely fast.
    instructions: float  # Of machine code, once for each warp.
    bound: str  # The busiest resource.
    spilled_bytes: int


def time_launch(launch: Mapping[str, Any]) -> Timing:
    """From a line of the virtual GPU's --launches."""
    kernel = machine_code.kernel(Path(launch["ptx"]), launch["symbol"])
    block_warps = math.ceil(launch["threads"] / 32)
    warps = launch["blocks"] * block_warps
    executions = {
        first + line: count / warps
        for first, lines, count in launch["basic_blocks"]
        for line in range(lines)
    }
    branches = flow.solve(kernel, executions)
    demands = _pipe_cycles(kernel, branches)
    alone = demands["issue"] * _cycles_an_instruction(kernel, branches, launch["loads"])

    # In cycles of one scheduler, which has its share of what the active ones have in common.
    counts, active = launch["counts"], min(launch["blocks"], _MULTIPROCESSORS)
    l2_rate = min(_L2_BANDWIDTH / CLOCK / active, _PORT_BYTES) / _SCHEDULERS
    memory_rate = MEMORY_BANDWIDTH / CLOCK / active / _SCHEDULERS
    demands["l1"] += counts["wavefronts"] / warps * _SCHEDULERS
    demands["l2"] = counts["l2_sectors"] * _SECTOR_BYTES / warps / l2_rate
    demands["memory"] = counts["missed_sectors"] * _SECTOR_BYTES / warps / memory_rate

    resident = _resident_blocks(kernel, block_warps, launch["shared_bytes"])
    waves, rest = divmod(math.ceil(launch["blocks"] / _MULTIPROCESSORS), resident)

    def seconds(loads: Mapping[str, float]) -> float:
        full, last = (_wave(alone, loads, n * block_warps / _SCHEDULERS) for n in (resident, rest))
        return float(LAUNCH_SECONDS + (waves * full + last) / CLOCK)

    return Timing(
        seconds(demands),
        seconds({**demands, "memory": 0}),
        demands["issue"] * warps,
        max(demands, key=demands.__getitem__),
        kernel.spilled_bytes,
    )


def _pipe_cycles(kernel: Kernel, branches: flow.Flow) -> dict[str, float]:
    """For the average warp."""
    cycles = dict.fromkeys(("issue", *(pipe for _, pipe, _ in _PIPES)), 0.0)
    for block, amounts in zip(kernel.blocks, branches, strict=True):
        for opcode, count in Counter(each.opcode for each in block.instructions).items():
            _, pipe, held = next(row for row in _PIPES if opcode.startswith(row[0]))
            cycles["issue"] += count * sum(amounts)
            cycles[pipe] += count * sum(amounts) * held
    return cycles


def _cycles_an_instruction(kernel: Kernel, branches: flow.Flow, loads: list[list[int]]) -> float:
    """Of a warp that has the GPU to itself. Loads that depend on each other take their turns."""
    latencies = {
        line: sum(n * cycles for n, cycles in zip(levels, _LOAD_CYCLES, strict=True)) / sum(levels)
        for line, *levels in loads
    }

    def latency(instruction: Instruction) -> float:
        if instruction.opcode.startswith("LDG"):
            return latencies.get(instruction.line or 0, _LOAD_CYCLES[0])
        return _OTHER_CYCLES

    now, length, free_at = 0.0, 0, [0.0] * 6
    for instruction in flow.typical_path(kernel, branches):
        if instruction is None:
            if length >= _PATH_LENGTH:
                break
            continue
        now = max([now, *(free_at[board] for board in instruction.waits)])
        for board, wait in (instruction.writes, latency(instruction)), (instruction.reads, 0):
            if board is not None:
                free_at[board] = max(free_at[board], now + wait)
        now += max(instruction.stall, 1) + _OTHER_CYCLES * instruction.opcode.startswith("BAR")
        length += 1
    return now / length


def _resident_blocks(kernel: Kernel, block_warps: int, shared_bytes: int) -> int:
    warp_registers = 32 * 8 * math.ceil(kernel.registers / 8)
    warps = min(_REGISTERS // _SCHEDULERS // warp_registers * _SCHEDULERS, _MOST_WARPS)
    # The system takes a KiB of shared memory for each block.
    return min(warps // block_warps, _SHARED_BYTES // (shared_bytes + 1024), _MOST_BLOCKS)


def _wave(alone: float, demands: Mapping[str, float], warps: float) -> float:
    """The cycles that so many warps on one scheduler take, by mean value analysis."""
    alone = max(alone, *demands.values())
    queues, cycles = dict.fromkeys(demands, 0.0), 0.0
    for count in range(1, math.ceil(warps) + 1):
        cycles = alone + sum(demands[name] * queue for name, queue in queues.items())
        queues = {name: count / cycles * demands[name] * (1 + q) for name, q in queues.items()}
    return cycles
