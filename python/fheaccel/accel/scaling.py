"""Scales a profile's work to a chip. It cannot be recompiled, so it keeps its ring and its digits:
the limbs grow or shrink with the word, and are spread evenly over the chips."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from fheaccel.accel import analytic, measuring, workloads
from fheaccel.accel.analytic import LINK
from fheaccel.accel.chip import Chip
from fheaccel.accel.report import Projection, outcome
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.runtime.profiles.tracks import KERNELS, Track
from fheaccel.support.errors import InputError


def scale(profile: Profile, chip: Chip) -> Projection:
    tracks = [track for track in profile.tracks if track.of_kind(*KERNELS).any()]
    if not tracks:
        raise InputError("the profile is empty: nothing was computed in it")
    busy, traffic = defaultdict[str, float](float), defaultdict[str, float](float)
    serial = waiting = 0.0
    for track in tracks:
        workloads.require_fit(chip, track.log_n)
        factor = _factor(track, chip)
        # All the scratchpads, as this track's limbs would fill them.
        room = (
            chip.core.scratchpad * chip.count / factor / (1 if track.measured_on else track.ranks)
        )
        own = analytic.bound([track], replace(chip, core=replace(chip.core, scratchpad=room)))
        # Every chip launches every kernel, whatever its share of the limbs.
        launches = chip.core.launch * analytic.is_run(track, chip).sum()
        serial += factor * (own.seconds - launches) / chip.count + launches / _copies(track)
        for name, seconds in own.busy.items():
            busy[name] += factor * seconds
        traffic["memory"] += factor * own.memory_bytes
        if chip.network and chip.count > 1:
            # Each source of a conversion reaches every other chip, as in `broadcast`.
            sources = track.kernels["limbs"][track.of_kind("inverse_ntt")].sum()
            rounds = track.of_kind("inverse_ntt").sum() / _copies(track)
            waiting += float(rounds) * chip.network.latency * chip.hops(chip.count)
            hops = factor * float(sources) * (chip.count - 1 + chip.has_switch)
            sent = hops * chip.word_bytes * (1 << track.log_n)
            traffic["links"] += sent
            links = chip.count if chip.has_switch else chip.links(chip.count)
            arriving = sent * (chip.count - 1) / (chip.count - 1 + chip.has_switch)
            busy[LINK] += arriving / chip.network.bandwidth * chip.count / links
    link = busy.get(LINK, 0.0) / chip.count
    bound = max(busy[name] for name in {*busy} - {LINK}) / chip.count if chip.is_static else serial
    seconds = max(bound, link) if chip.is_static else bound + link + waiting
    places = dict.fromkeys(track.measured_on for track in tracks if track.measured_on)
    origin = f"a profile whose work and times were measured on {' and '.join(places)}"
    ran = " and ".join(dict.fromkeys(track.parameters for track in tracks))
    other = "; a program would be recompiled for the chip's, and may differ severalfold"
    measured = [track for track in tracks if track.measured_on]
    return Projection(
        workload="the profile",
        parameters=f"the profile's own ({ran}), in words of {chip.core.word} bits"
        + other * bool(chip.parameters),
        method=f"the busiest resource in {origin if places else 'a trace'}, scaled but not "
        f"recompiled{', with the links of the broadcast dataflow' * (chip.count > 1)}. "
        f"{measuring.provenance(chip)}",
        bound_seconds=bound,
        traffic_bytes=dict(traffic),
        seconds_by_operation={},
        bootstraps=None,
        key_switches=None,
        rates=_rates(measured, chip),
        kernels=_kernels(measured, chip),
        **outcome(chip, seconds, dict(busy), busy),
    )


def _copies(track: Track) -> int:
    """The tracks that make the same calls side by side."""
    return 1 if track.measured_on else track.ranks


def _kernels(tracks: list[Track], chip: Chip) -> dict[str, dict[str, float]]:
    """Each kind alone, spread over all the chips. A static chip overlaps them."""
    found = {}
    for kind in KERNELS:
        here = sum(float(t.kernels["seconds"][t.of_kind(kind)].sum()) for t in tracks)
        there = sum(
            _factor(t, chip) * float(analytic.kernel_seconds(t, chip)[t.of_kind(kind)].sum())
            for t in tracks
        )
        if here:
            found[kind] = {"measured": here, "projected": there / chip.count}
            found[kind] |= {"speedup": here * chip.count / there} if there else {}
    return found


def _factor(track: Track, chip: Chip) -> float:
    """A real run's rank records only itself, and stands for them all."""
    words = track.limb_bits / chip.core.word if chip.parameters else 1.0
    return words * (track.ranks if track.measured_on else 1)


def _rates(tracks: list[Track], chip: Chip) -> dict[str, dict[str, float]]:
    """In limbs of the profile: over all the calls here, in the best of them, and on one chip."""
    rates = {}
    for kind in KERNELS:
        limbs, seconds, there = [], [], 0.0
        for track in tracks:
            mask = track.of_kind(kind) & (track.kernels["seconds"] > 0)
            chosen = track.kernels[mask]
            limbs += (chosen["limbs"] * 2.0 ** (chosen["log_size"] - track.log_n)).tolist()
            seconds += chosen["seconds"].tolist()
            units = [each[mask].sum() for each in analytic.unit_seconds(track, chip).values()]
            there += (
                _factor(track, chip) / track.ranks * (max(units) if chip.is_static else sum(units))
            )
        if sum(limbs):
            rates[kind] = {
                "achieved": sum(limbs) / sum(seconds),
                "peak": float(np.max(np.divide(limbs, seconds))),
            } | ({"chip": sum(limbs) / float(there)} if there else {})
    return rates
