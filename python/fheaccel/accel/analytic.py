"""The time that recorded work takes of each of a chip's resources, from its rates alone.

On a statically scheduled chip the resources overlap, and the busiest gives a bound that no schedule
beats. A processor runs one kernel after another, each as slow as its arithmetic or its memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fheaccel.accel.chip import EMBEDDED_SLOTS, Chip
from fheaccel.runtime.profiles.tracks import COLLECTIVES, Track
from fheaccel.schemes.evaluation.traced import ONCE
from fheaccel.support.arrays import Array

MEMORY, LINK = "memory", "link"


@dataclass(frozen=True)
class Bound:
    seconds: float
    busy: dict[str, float]  # Seconds of each resource, summed over the chips.
    memory_bytes: float
    link_bytes: float


def bound(tracks: Sequence[Track], chip: Chip, is_warm: bool = False) -> Bound:
    """From a track for each of some neighbouring chips."""
    busy: dict[str, float] = defaultdict(float)
    link, link_bytes = _link_seconds(tracks, chip)
    seconds = link if chip.is_static else 0.0
    for track in tracks:
        units = unit_seconds(track, chip)
        own = {name: float(each.sum()) for name, each in units.items()}
        if chip.is_static:
            own[MEMORY] = stored_bytes(track, chip, is_warm) / chip.memory.bandwidth
            seconds = max(seconds, *own.values())
        else:
            own[MEMORY] = float(streamed_bytes(track, chip).sum()) / chip.memory.bandwidth
            serial = kernel_seconds(track, chip).sum() + waits(track, chip, len(tracks))
            seconds = max(seconds, float(serial) + link)
        for name, each in own.items():
            busy[name] += each
    if len(tracks) > 1:
        busy[LINK] = link * len(tracks)
    return Bound(seconds, dict(busy), busy[MEMORY] * chip.memory.bandwidth, link_bytes)


def kernel_seconds(track: Track, chip: Chip) -> Array:
    """Of each kernel alone: a static chip's busiest unit, or all that a processor spends."""
    units = [*unit_seconds(track, chip).values()]
    if chip.is_static:
        return np.asarray(np.max(units, axis=0))
    memory = streamed_bytes(track, chip) / chip.memory.bandwidth
    host = chip.core.launch + chip.core.embedding * embedded_slots(track) / EMBEDDED_SLOTS
    return np.asarray(np.maximum(sum(units), memory) + host * is_run(track, chip))


def embedded_slots(track: Track) -> Array:
    return np.asarray(track.kernels["encoded"] * 2.0 ** (track.kernels["log_size"] - 1))


def waits(track: Track, chip: Chip, members: int) -> float:
    """A processor's, for the first words of each transfer. A ring's are between neighbours."""
    if chip.network is None or members == 1:
        return 0.0
    hops = np.where(track.of_kind("ring"), 1, chip.hops(members))
    return chip.network.latency * float(hops[track.of_kind(*COLLECTIVES)].sum())


def unit_seconds(track: Track, chip: Chip) -> dict[str, Array]:
    """For each kind of unit, and each kernel."""
    units, kernels = chip.units.present, track.kernels
    count = {name: kernels[name] * is_run(track, chip) for name in kernels.dtype.names or ()}
    converts = track.of_kind("convert")
    transforms = count["limbs"] * track.of_kind("ntt", "inverse_ntt", "convert", "encode")
    # A conversion from one limb is only a reduction, on the way into the NTT.
    terms = (count["terms"] - count["limbs"] + count["converted"]) * converts
    multiplications, additions = count["multiplications"], count["additions"]
    limbs: dict[str, Array] = defaultdict(lambda: np.zeros(len(kernels)), ntt=transforms)
    if "matrix" in units:
        limbs["matrix"] = count["matrix_terms"]
        multiplications, additions = (
            np.where(count["matrix_terms"], 0, each) for each in (multiplications, additions)
        )
    if (converter := chip.units.convert) and converter.count:
        reads = np.maximum(count["converted"], terms / converter.inputs)
        writes = count["sources"]
        limbs["convert"] = reads + writes * (converter.buffers == 1)
    else:
        multiplications = multiplications + terms
        additions = additions + terms - count["converted"]
    if chip.units.multiply.accumulates:
        additions = np.maximum(additions - multiplications, 0)
    for name, work in (
        ("multiply", multiplications),
        ("add", additions),
        ("automorphism", count["automorphisms"]),
    ):
        limbs[name if name in units else "multiply"] += work
    if "generate" in units:
        limbs["generate"] = count["key_limbs"] / 2 + count["limbs"] * track.of_kind("sample")
    if "transpose" in units:
        permuter = chip.units.automorphism if "automorphism" in units else None
        limbs["transpose"] = transforms * chip.units.ntt.transposes
        limbs["transpose"] += count["automorphisms"] * (permuter.transposes if permuter else 0)

    def seconds(name: str) -> Array:
        cycles = np.array([units[name].cycles(log) for log in range(track.log_n + 1)])
        return np.asarray(
            limbs[name] * cycles[kernels["log_size"]] / units[name].count / chip.core.clock
        )

    return {name: seconds(name) for name in units}


def is_run(track: Track, chip: Chip) -> Array:
    """A static chip's plaintexts are encoded beforehand, and so are any chip's for a bootstrap."""
    skipped = (*COLLECTIVES, "encode") if chip.is_static else COLLECTIVES
    return np.asarray(~track.of_kind(*skipped) & (track.kernels["step"] != ONCE))


def keeps_weights(tracks: Sequence[Track], chip: Chip) -> bool:
    """Whether a processor has room for all that these tracks encode, beside its keys."""
    words = sum(t.words_written[t.of_kind("encode") & is_run(t, chip)].sum() for t in tracks)
    return bool(0 < words * chip.word_bytes <= chip.memory.capacity / 2)


def stored_bytes(track: Track, chip: Chip, is_warm: bool) -> float:
    """The least that must be loaded of keys and plaintexts: each once, and in each step what the
    scratchpad cannot have kept from before it."""
    kernels, share = track.kernels, 0.5 if "generate" in chip.units.present else 1.0
    whole, plaintext = _limb_bytes(track, chip)
    first, fresh = (
        share * whole * kernels[f"{age}_key_limbs"] + plaintext * kernels[f"{age}_plaintext_limbs"]
        for age in ("new", "fresh")
    )
    by_step = np.bincount(kernels["step"] - ONCE, fresh)
    again = np.maximum(by_step - chip.core.scratchpad, 0).sum()
    return float(max(first.sum() - is_warm * chip.core.scratchpad, again))


def streamed_bytes(track: Track, chip: Chip) -> Array:
    """For each kernel: its keys and plaintexts, or all that the cache cannot hold if more."""
    kernels = track.kernels
    whole, plaintext = _limb_bytes(track, chip)
    stored = whole * kernels["key_limbs"] + plaintext * kernels["plaintext_limbs"]
    touched = (kernels["words_read"] + track.words_written) * chip.word_bytes
    beyond = np.maximum(stored, touched - chip.core.scratchpad)
    return np.asarray(beyond * is_run(track, chip))


def _limb_bytes(track: Track, chip: Chip) -> tuple[float, Array]:
    """Of a whole limb, and for each kernel of a plaintext's."""
    kernels, whole = track.kernels, chip.word_bytes * (1 << track.log_n)
    short = chip.word_bytes * kernels["plaintext_words"] / np.maximum(kernels["plaintext_limbs"], 1)
    return whole, np.where(chip.memory.short_plaintexts, short, whole)


def _link_seconds(tracks: Sequence[Track], chip: Chip) -> tuple[float, float]:
    """And the bytes that cross a link. On a ring, whatever arrives has crossed at least one."""
    if chip.network is None or len(tracks) == 1:
        return 0.0, 0.0
    limb_bytes = chip.word_bytes * (1 << tracks[0].log_n)
    if chip.has_switch:
        # The switch copies a broadcast, and adds up an aggregation.
        ports = [
            float(
                (t.kernels[way] / np.where(t.of_kind(kind), t.kernels["peers"], 1))[
                    t.of_kind(*COLLECTIVES)
                ].sum()
            )
            for t in tracks
            for way, kind in (("limbs", "broadcast"), ("received", "aggregate"))
        ]
        busiest, total = max(ports), sum(ports)
    else:
        total = float(sum(track.kernels["received"].sum() for track in tracks))
        busiest = total / chip.links(len(tracks))
    return busiest * limb_bytes / chip.network.bandwidth, total * limb_bytes
