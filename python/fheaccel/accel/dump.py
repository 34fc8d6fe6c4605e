"""Writes a workload's instruction streams to one file (docs/internals/projection.md)."""

from __future__ import annotations

import json
from typing import BinaryIO

from fheaccel import _native as native
from fheaccel.accel import scheduling
from fheaccel.accel.chip import Chip
from fheaccel.accel.workloads import Workload
from fheaccel.runtime.profiles.blocks import Block


class Dump:
    def __init__(self, file: BinaryIO, workload: Workload, chip: Chip) -> None:
        self._file, self._chip = file, chip
        distinct = dict.fromkeys(call.block for call in workload.calls)
        self._numbers = {block: number for number, block in enumerate(distinct)}
        self._write(f"workload {json.dumps(workload.name)} on {json.dumps(chip.name)}\n")
        for call in workload.calls:
            chips = ",".join(map(str, call.chips))
            self._write(f"call {self._numbers[call.block]} on {chips} {json.dumps(call.name)}\n")

    def add(self, block: Block, schedule: native.Schedule) -> None:
        members = block.policy.ranks
        for index, stream in enumerate(scheduling.streams(schedule, self._chip, members)):
            role = "switch" if index == members else "chip"
            self._write(f"\nblock {self._numbers[block]} {role} {index}\n{stream}")

    def _write(self, text: str) -> None:
        self._file.write(text.encode())
