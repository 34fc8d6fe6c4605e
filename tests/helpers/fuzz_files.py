"""Feeds the loader damaged and forged files, and then uses what it accepts.

    python -m tests.helpers.fuzz_files MINUTES [FIRST_SEED]

Only an FheError may come out. Forgeries have valid checksums, so they reach what lies behind those.
"""

import copy
import json
import random
import resource
import struct
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np

import fheaccel as fa
from fheaccel.api.records.schema import fingerprint
from fheaccel.cli.inspection import describe
from fheaccel.formats import container
from fheaccel.formats.versions import RECORDS
from tests.helpers import stored_files

FOLDER = stored_files.ROOT / str(container.FORMAT_VERSION)
FILES = sorted(path for path in FOLDER.glob("*/*") if not path.suffix)
ODD_VALUES = (
    *(0, 1, -1, 2, 3, 5, 8, 17, 30, 64, 1 << 10, 1 << 16, 1 << 20, 1 << 31, 1 << 40, 1 << 62),
    *(-(1 << 31), 1 << 200, 0.0, 0.5, -1.0, 1e-300, 1e300, float("inf"), float("nan")),
    *(None, True, False, "", "0", "1", "\ud800", [], [0], [[]], {}, {"type": "params"}),
)


def forge(source, target, change):
    """`change` edits the contents and the arrays in place. The checksums then match again."""
    file = container.Reader(source)
    arrays = {name: file.tensor(name) for name in file._entries}
    change(file.contents, arrays)
    if "params" in file.contents:
        file.contents["fingerprint"] = fingerprint(file.contents["params"])
    tensors = {n: container.Tensor(x.dtype.name, x.shape, x.copy) for n, x in arrays.items()}
    container.write(target, file.kind, file.contents, tensors, over_secret=True)
    return target


def with_header(data, change):
    (length,) = struct.unpack("<Q", data[:8])
    change(header := json.loads(data[8 : 8 + length]))
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[8 + length :]


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def _change_json(rng, root):
    places = list(_places(root))
    # By a field's name first, or a long list of primes would take nearly every draw.
    names = sorted({key for _, key in places if isinstance(key, str)})
    name = rng.choice([*names, *[None] * (len(names) // 4)])
    node, key = rng.choice([place for place in places if name in (None, place[1])])
    while isinstance(node[key], list) and node[key] and rng.random() < 0.6:
        node, key = node[key], rng.randrange(len(node[key]))
    old, roll = node[key], rng.random()
    if roll < 0.05:
        del node[key]
    elif roll < 0.25:
        others = [n[k] for n, k in places if k == key or type(n[k]) is type(old)]
        node[key] = copy.deepcopy(rng.choice(others))
    elif roll > 0.6 and isinstance(old, bool):
        node[key] = not old
    elif roll > 0.6 and isinstance(old, int | float):
        node[key] = rng.choice([old + 1, old - 1, old + 5, old - 30, old * 2, old // 2, -old])
    elif roll > 0.6 and isinstance(old, list):
        node[key] = copy.deepcopy(
            rng.choice([old[1:], old[:-1], old[::-1], old + old[-1:], old * 9])
        )
    elif roll > 0.6 and key == "type":
        node[key] = rng.choice(sorted(RECORDS))
    elif roll > 0.6 and isinstance(old, dict) and old:
        old[rng.choice(["galois-4", "galois-3@2", "to-ephemeral", "x"])] = old.popitem()[1]
    else:
        node[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def _change_array(rng, arrays):
    name = rng.choice(sorted(arrays))
    x = np.atleast_1d(arrays[name])
    if rng.random() < 0.5 and x.size:
        limits = (np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype)
        odd = [np.nan, 1e12] if x.dtype.kind == "f" else [2]
        x.flat[rng.randrange(x.size)] = rng.choice([limits.min, limits.max, 0, *odd])
    else:
        dtype = rng.choice(["int8", "uint8", "int64", "uint32", "float32"])
        x = rng.choice([x[1:], x[..., 1:], x[..., ::2], x[None], x.T, x.ravel(), x.astype(dtype)])
    arrays[name] = x if x.size or x.dtype != np.uint32 else x.astype(np.int8)


def _damage(rng, data):
    header_end = 8 + struct.unpack("<Q", data[:8])[0]
    at, roll = rng.randrange(rng.choice([9, 200, header_end, len(data)])), rng.random()
    if roll < 0.3:
        return with_header(data, lambda header: _change_json(rng, header))
    if roll < 0.8:
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    return data[:at] + rng.randbytes(rng.randrange(9)) + data[at + rng.choice([0, 8, 1 << 30]) :]


def mutate(seed, target):
    """The file that it started from."""
    rng = random.Random(seed)
    source = rng.choice(FILES)

    def change(contents, arrays):
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            if arrays and rng.random() < 0.2:
                _change_array(rng, arrays)
            else:
                part = "params" if rng.random() < 0.15 else "object"
                _change_json(rng, wrapped := {part: contents.get(part)})
                contents[part] = wrapped.get(part)

    if rng.random() < 0.15:
        target.write_bytes(_damage(rng, source.read_bytes()))
    else:
        with np.errstate(all="ignore"):
            forge(source, target, change)
    return source


def use(source, loaded):
    """In place of that stored file, beside the others of its folder."""
    stored = _case(source.parent) | {source.name: loaded}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        if source.parent.name in stored_files.SCHEMES:
            list(stored_files.compute_with_keys(stored))
        elif source.parent.name in stored_files.SPECIAL:
            list(stored_files.SPECIAL[source.parent.name](stored))
        else:
            list(stored_files.compute_with_program(stored, serve="keys" in stored))


def trial(seed, folder):
    """Says how far the file got."""
    source, stage = mutate(seed, target := folder / "file"), "refused"
    try:
        loaded = fa.load(target)
        stage = "refused in use"
        json.dumps(describe(target)), repr(loaded)
        fa.save(loaded, folder / "again", overwrite=True)
        use(source, loaded)
    except fa.FheError as error:
        assert stage != "refused" or str(target) in str(error), f"{error} names no file"
        return stage
    return "used"


_case = cache(stored_files.load_case)


def main(minutes, seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    counts, end = Counter(), time.monotonic() + 60 * float(minutes)
    seed, seen = int(seed), set()
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            start = time.process_time()
            try:
                counts[trial(seed, Path(folder))] += 1
            except Exception as error:
                counts["faults"] += 1
                if (place := tuple(traceback.extract_tb(error.__traceback__)[-1])[:2]) not in seen:
                    seen.add(place)
                    print(f"seed {seed}:", *traceback.format_exception(error)[-4:], flush=True)
            if (seconds := time.process_time() - start) > 5:
                print(f"seed {seed} takes {seconds:.0f} s", flush=True)
            seed += 1
    print(f"up to seed {seed}: {dict(counts)}")
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
