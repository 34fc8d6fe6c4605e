"""What earlier releases wrote still works, and no damage or forgery does harm."""

import json
import re
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import fheaccel as fa
from fheaccel.api.records import schema
from fheaccel.cli.inspection import describe
from fheaccel.formats import container, versions
from fheaccel.support import limits
from fheaccel.support.errors import FileError, MismatchError
from tests.helpers import ROOT, fuzz_files, stored_files
from tests.helpers.fuzz_files import FILES, FOLDER, forge, with_header

MANUAL = ROOT / "docs/internals/files.md"
ONE_OF_EACH = {container.Reader(path).kind: path for path in FILES}
each_kind = pytest.mark.parametrize("source", ONE_OF_EACH.values(), ids=ONE_OF_EACH)


@pytest.mark.parametrize(
    "folder", sorted(stored_files.ROOT.glob("*/*")), ids=lambda path: "-".join(path.parts[-2:])
)
def test_stored_files_still_compute(folder, device):
    stored = stored_files.load_case(folder)
    if folder.name in stored_files.SCHEMES:
        pairs = list(stored_files.compute_with_keys(stored, device))
    elif folder.name in stored_files.SPECIAL:
        pairs = list(stored_files.SPECIAL[folder.name](stored))
    else:
        pairs = list(stored_files.compute_with_program(stored, device=device))
    assert len(pairs) >= 3
    for result, expected in pairs:
        np.testing.assert_allclose(result, expected, atol=2e-3)


@pytest.mark.parametrize("name", stored_files.PROGRAMS)
def test_an_old_program_needs_only_the_keys_that_its_spec_asked_for(name):
    """Baby steps and a bootstrap's matrices are worked out at each load, so they may not change."""
    program, spec = (fa.load(stored_files.ROOT / "1" / name / part) for part in ("program", "spec"))
    assert all(spec.keys[name].covers(shape) for name, shape in program.spec.keys.items())


def test_an_old_file_may_not_have_a_later_versions_fields(tmp_path):
    data = (FOLDER / "ckks/square").read_bytes().replace(b'"2"', b'"1"', 1)
    assert "unknown field `noise`" in refusal(tmp_path / "file", data)


def test_every_kind_and_record_is_stored():
    assert set(ONE_OF_EACH) == {kind.__name__ for kind in schema.KINDS}
    text = "".join(json.dumps(container.Reader(path).contents) for path in FILES)
    plain = {"map", "complex", "array", "complex-array", "poly", "seeded", "key", "params"}
    assert set(re.findall(r'"type": "(.*?)"', text)) == {
        *versions.RECORDS,
        *plain,
        "secret",
        "client",
    }


def test_the_manual_has_every_field_and_limit():
    rows = MANUAL.read_text().splitlines()
    for name in versions.RECORDS:
        (row,) = (row for row in rows if row.startswith("|") and f"`{name}`" in row.split("|")[1])
        assert all(f"`{field}`" in row for field in schema.fields_of(name)), name
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            assert any(limit.what in row.lower() and f"| {limit.most:,} |" in row for row in rows)


@each_kind
def test_saving_again_gives_the_same_safetensors(source, tmp_path):
    fa.save(fa.load(source), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == source.read_bytes()
    assert safetensors.numpy.load_file(source).keys() == container.Reader(source)._entries.keys()


def refusal(path, data=None):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(FileError) as caught:
        describe(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


@each_kind
def test_damage_is_named(source, tmp_path):
    data, path = source.read_bytes(), tmp_path / "file"
    assert "empty" in refusal(path, b"")
    for length in 5, 100, len(data) // 2, len(data) - 1:
        assert "cut short" in refusal(path, data[:length])
    assert "after its last tensor" in refusal(path, data + b"\0")
    assert "newer format version 3" in refusal(path, data.replace(b'"2"', b'"3"', 1))
    endless = with_header(data, lambda header: header["__metadata__"].update(version=np.inf))
    assert "header is malformed" in refusal(path, endless)
    assert "not an fheaccel file" in refusal(path, safetensors.numpy.save({"w": np.ones(3)}))
    assert "not an fheaccel file" in refusal(path, b"\x89PNG\r\n\x1a\n" + data)


@each_kind
def test_no_flipped_bit_goes_unnoticed(source, tmp_path):
    data, random = source.read_bytes(), np.random.default_rng(0)
    header_end = 8 + struct.unpack("<Q", data[:8])[0]
    table = range(max(data.find(b'"}, "', 0, header_end), 0), header_end)
    places = [*range(140), *random.choice(table, 60), *random.integers(len(data), size=20)]
    for at in places:
        flipped = bytes([data[at] ^ 1 << random.integers(8)])
        refusal(tmp_path / "file", data[:at] + flipped + data[at + 1 :])


def test_a_damaged_key_is_named_when_it_is_first_used(tmp_path):
    data = bytearray((FOLDER / "ckks" / "keys").read_bytes())
    header_end = 8 + struct.unpack("<Q", data[:8])[0]
    data[header_end::1000] = bytes(byte ^ 1 for byte in data[header_end::1000])
    (tmp_path / "bad.keys").write_bytes(data)
    x = fa.load(FOLDER / "ckks" / "seeded").to(fa.Context(fa.load(tmp_path / "bad.keys")))
    with pytest.raises(FileError, match=r"bad\.keys is damaged: tensor \d+ fails its checksum"):
        x * x


def test_another_kind_or_key_is_named_by_its_file(tmp_path):
    ckks, function = (stored_files.load_case(FOLDER / name) for name in ("ckks", "function"))
    stranger = fa.Client(function["spec"], insecure=True)
    server = fa.Server(function["program"], stranger.evaluation_keys())
    for use, culprit, cause in [
        (lambda: fa.Context(ckks["public"]), "ckks/public", "must be EvaluationKeys"),
        (lambda: fa.Context(function["keys"]), "function/keys", "serve only the program"),
        (lambda: fa.Client(function["program"]), "function/program", "must be Spec"),
        (
            lambda: fa.SecretKey(ckks["params"], insecure=True).decrypt(ckks["square"]),
            "ckks/square",
            "secret",
        ),
        (lambda: ckks["secret"].decrypt(fa.load(FOLDER / "bgv/square")), "bgv/square", "schemes"),
        (lambda: server(function["input"]), "function/input", "different secret keys"),
        (lambda: server(fa.load(FOLDER / "text/input")), "text/input", "another program"),
        (lambda: stranger.decrypt(function["result"]), "function/result", "different secret"),
        (lambda: function["client"].decrypt(function["input"]), "function/input", "inputs"),
        (lambda: fa.Server(fa.load(FOLDER / "text/program"), ckks["keys"]), "ckks/keys", "param"),
    ]:
        with pytest.raises(fa.FheError, match=f"{culprit}.*{cause}|{cause}.*{culprit}"):
            use()


def at(contents, path):
    """The container and the key of a dotted path, in which records' fields are implied."""
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in steps:
        contents = contents[step]
        if isinstance(contents, dict):
            contents = contents.get("fields", contents.get("items", contents))
    return contents, last


def forged(tmp_path, source, path, value):
    def change(contents, _):
        node, key = at(contents, path)
        node[key] = value(node[key]) if callable(value) else value

    return forge(FOLDER / source, tmp_path / f"{len([*tmp_path.iterdir()])}", change)


def test_huge_claims_are_refused_in_little_memory(tmp_path):
    def raw(data, size=0):
        with open(path := tmp_path / f"{len([*tmp_path.iterdir()])}", "wb") as file:
            file.write(data)
            file.truncate(size or len(data))  # The rest takes no room on disk.
        return path

    def widened(header):
        header["0"].update(shape=[1, 1 << 33], data_offsets=[0, 1 << 35])

    square, lists = (FOLDER / "ckks/square").read_bytes(), b'{"":[' + b"[]," * 10**7 + b"[]]}"
    claims = {
        "ring degree": forged(tmp_path, "ckks/params", "params.chain.log_n", 1 << 40),
        "primes": forged(tmp_path, "ckks/square", "params.chain.main", lambda x: x * 10**5),
        "one graph": forged(tmp_path, "function/program", "object.graph.nodes", [0] * 10**6),
        "one matrix": forged(tmp_path, "photos/program", _first_factor("columns"), 1 << 60),
        "input or output": forged(tmp_path, "photos/spec", "object.inputs.0.nodes", [0] * 10**5),
        "ranks": forged(tmp_path, "function/spec", "object.ranks", 1 << 40),
        "one tensor": raw(with_header(square, widened), 1 << 36),
        "bytes of header": raw(struct.pack("<Q", 1 << 35) + b"{", 1 << 36),
        "values in its header": raw(struct.pack("<Q", len(lists)) + lists),
    }
    script = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        import fheaccel as fa
        for path in sys.argv[1:]:
            try:
                fa.load(path)
            except fa.FheError as error:
                print(error)
    """
    command = [sys.executable, "-c", script, *claims.values()]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    for (cause, path), line in zip(claims.items(), lines.splitlines(), strict=True):
        assert f"{path} is damaged" in line and f"{cause}, and a file's limit is" in line


def _first_factor(field):
    return f"object.graph.nodes.1.operation.matrix.factors.0.{field}"


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    program = fa.load(FOLDER / "function/program")
    with pytest.raises(FileError, match=r"cannot write.*a number that is too large"):
        fa.save(
            fa.SecretKey(program.params, insecure=True).evaluation_keys([1 << 63]),
            tmp_path / "keys",
        )
    monkeypatch.setattr(limits, "NODES", limits.Limit("nodes", 3))
    with pytest.raises(fa.FheError, match=r"cannot broadcast.*nodes"):
        fa.distributed.init().broadcast(program)
    with pytest.raises(FileError, match=r"cannot write.*nodes, and a file's limit is 3"):
        fa.save(program, tmp_path / "program")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("source", "path", "value", "cause"),
    [
        # A server must not be able to talk a client out of its secret.
        ("photos/spec", "object.keys.to-ephemeral.basis", [*range(20)], "weaken the secret"),
        ("function/spec", "object.keys.relinearise.basis", [0, 99], "primes that it cannot have"),
        ("bfv/public", "object.pair.0.basis", lambda x: [*x[:-1], 7], "primes that it cannot"),
        ("ckks/params", "params.chain.main", lambda x: [2049 * 2049 * 5, *x[1:]], "not distinct"),
        ("ckks/params", "params.depth", 9, "do not make up its levels"),
        ("bgv/params", "params.plain_modulus", 4097, "modulus is impossible"),
        ("ckks/square", "object", {"type": "Path", "fields": {}}, "malformed"),
        ("ckks/square", "object", {"type": "params"}, "does not hold what it says"),
        ("ckks/square", "object.length", "4", "Expected `int`, got `str` - at `$.length`"),
        ("ckks/square", "object.length", 5, "longer than its slots"),
        ("ckks/square", "object.limit", float("nan"), "not finite"),
        ("ckks/square", "object.value.level.scale", 2.0**41, "level does not exist"),
        ("ckks/square", "object.value.data.1.tensor", "0", "does not fit its polynomial"),
        ("photos/program", _first_factor("columns"), 2, "matrix is malformed"),
        ("function/program", "object.placement.steps.1.node.inputs", [1], "not before it"),
        ("function/program", "object.placement.steps.0.level", 0, "impossible level"),
        ("photos/spec", "object.inputs.0.shape", [3, 4, 1 << 40], "does not fit its slots"),
        ("photos/spec", "object.legend.labels", ["a"], "labels do not fit"),
    ],
)
def test_a_forgery_is_refused(tmp_path, source, path, value, cause):
    assert cause in refusal(forged(tmp_path, source, path, value))


def test_a_batch_must_have_its_programs_ciphertexts(tmp_path):
    stored = stored_files.load_case(FOLDER / "function")
    server = fa.Server(stored["program"], stored["keys"])
    for part, use in ("input", server), ("result", stored["client"].decrypt):
        for path, value in ("count", 1 << 40), ("samples.0.0.0.slots", 1), ("samples.0.0", []):
            batch = fa.load(forged(tmp_path, f"function/{part}", f"object.{path}", value))
            with pytest.raises(MismatchError, match="does not have its program's ciphertexts"):
                use(batch)


@pytest.mark.parametrize(
    ("source", "path", "value", "cause"),
    [
        ("ckks/keys", "object.keys", {"type": "map", "items": {}}, "lack 'relinearise'"),
        ("bgv/keys", "object.keys.galois-5.shape.digits", [1], "lack 'galois-5'"),
        ("function/snapshot", "object.live", [], "of other inputs"),
        ("function/program", "object.placement.steps.0.node.bound", 1e300, "not finite"),
    ],
)
def test_what_the_fuzzer_found_is_refused(tmp_path, source, path, value, cause):
    forgery = forged(tmp_path, source, path, value)
    with pytest.raises(fa.FheError, match=cause):
        fuzz_files.use(FOLDER / source, fa.load(forgery))


def test_a_little_fuzzing(tmp_path):
    stages = [fuzz_files.trial(seed, tmp_path) for seed in range(200)]
    assert {*stages} == {"refused", "refused in use", "used"}
