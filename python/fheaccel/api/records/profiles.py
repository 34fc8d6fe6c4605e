"""A profile as JSON and tensors, and back."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.lib import recfunctions

from fheaccel import _native as native
from fheaccel.api.records.rules import require
from fheaccel.formats import v2
from fheaccel.formats.container import Tensor
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.runtime.profiles.tracks import KINDS, Track
from fheaccel.schemes.evaluation.traced import ONCE
from fheaccel.support import limits

if TYPE_CHECKING:
    from fheaccel.api.records.reader import Source

_FACTS = "steps", "rank", "ranks", "log_n", "limb_bits", "measured_on", "parameters"
_LOG_N = range(10, 21)


def encode(profile: Profile) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tracks, tensors = [], {}
    for name, track in enumerate(profile.tracks):
        columns = track.kernels.dtype.names or ()
        table = partial(recfunctions.structured_to_unstructured, track.kernels, np.float64)
        tensors[str(name)] = Tensor("float64", (len(track.kernels), len(columns)), table)
        tracks.append(v2.Track(str(name), columns, *(getattr(track, each) for each in _FACTS)))
    return msgspec.to_builtins(v2.Profile(tuple(tracks), profile.seconds)), tensors


def decode(source: Source) -> Profile:
    stored = msgspec.convert(source.contents, v2.Profile)
    require(len({each.kernels for each in stored.tracks}) == len(stored.tracks), "tracks repeat")
    require(stored.seconds is None or 0 <= stored.seconds < 1e12, "its time is impossible")
    return Profile([_track(source, each) for each in stored.tracks], stored.seconds)


def _track(source: Source, stored: v2.Track) -> Track:
    table = source.tensor(stored.kernels)
    limits.RANKS.check(stored.ranks)
    is_sized = stored.log_n in _LOG_N and 1 <= stored.limb_bits <= 1024
    require(is_sized and 0 <= stored.rank < stored.ranks, "a track is impossible")
    kernels = np.zeros(len(table), native.Record(native.trace_ring(10, [12289])).kernels().dtype)
    for name, column in zip(stored.columns, table.T, strict=True):
        ends = {"kind": len(KINDS), "step": len(stored.steps), "log_size": stored.log_n + 1}
        end = ends.get(name, 2.0 ** (6 * kernels.dtype[name].itemsize + 7))
        is_within = (column >= ONCE * (name == "step")) & (column < end)
        require(is_within.all(), f"a kernel has an impossible {name}")
        kernels[name] = column
    return Track(kernels, *(getattr(stored, each) for each in _FACTS))
