import gc
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import fheaccel as fa
from fheaccel.core import container
from fheaccel.core.errors import FileError, InputError

VALUES = np.array([0.5, -0.25j, 1.0])


@pytest.fixture(scope="module")
def secret():
    return fa.SecretKey(fa.Params.ckks(2, log_n=10, bootstrap=True, insecure=True))


@pytest.fixture
def stored(tmp_path):
    def round_trip(obj):
        path = tmp_path / "object"
        fa.save(obj, path)
        loaded = fa.load(str(path))
        assert type(loaded) is type(obj) and repr(loaded) == repr(obj)
        return loaded

    return round_trip


def test_keys_and_ciphertexts_work_after_loading(secret, stored):
    assert stored(secret.params) == secret.params
    context = fa.Context(stored(secret.evaluation_keys([1])))
    x = stored(stored(secret.public_key()).encrypt(VALUES, slots=4)).to(context)
    y = stored((x * x).rotate(1).bootstrap().cpu())
    np.testing.assert_allclose(stored(secret).decrypt(y), [-0.0625, 1, 0], atol=1e-5)


@pytest.mark.parametrize("kind", ["model", "function"])
def test_both_parties_work_from_files(stored, kind):
    torch.manual_seed(0)
    x = torch.rand(2, 1, 4, 4) if kind == "model" else torch.rand(2, 3)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))

    def function(x):
        return (x * VALUES + 1j).conjugate() * 0.5j

    params = fa.Params.ckks(14, log_n=10, bootstrap=True, insecure=True)
    program = fa.compile(model if kind == "model" else function, x, params=params)
    expected = model(x).detach() if kind == "model" else function(x.numpy())
    client = fa.Client(stored(program.spec), insecure=True)
    server = fa.Server(stored(program), stored(client.evaluation_keys()))
    results = stored(server(stored(client.encrypt(x))))
    np.testing.assert_allclose(stored(client).decrypt(results), expected, atol=1e-3)
    assert np.array_equal(stored(program).simulate(x), program.simulate(x))


def test_another_process_computes_without_the_secret_or_torch(secret, tmp_path):
    fa.save(secret.evaluation_keys(), tmp_path / "keys")
    fa.save(secret.encrypt(VALUES), tmp_path / "x")
    script = (
        "import sys, fheaccel as fa; x = fa.load('x').to(fa.Context(fa.load('keys')));"
        "fa.save(x * x, 'y'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(secret.decrypt(fa.load(tmp_path / "y")), VALUES**2, atol=1e-6)


def test_a_file_is_safetensors_of_plain_residues(secret, tmp_path):
    x = secret.encrypt(VALUES)
    fa.save(x, tmp_path / "x")
    tensors = safetensors.numpy.load_file(tmp_path / "x")
    assert np.array_equal([tensors["0"], tensors["1"]], [half.residues() for half in x._value.data])


def test_a_spec_holds_no_weights(tmp_path):
    fa.save(fa.compile(nn.Linear(8, 8), torch.ones(1, 8)).spec, tmp_path / "spec")
    assert all(t.dtype.kind == "i" for t in safetensors.numpy.load_file(tmp_path / "spec").values())


def test_only_its_owner_reads_a_secret(secret, tmp_path):
    (tmp_path / "key").write_text("readable")
    fa.save(secret, tmp_path / "key")
    assert stat.S_IMODE(os.stat(tmp_path / "key").st_mode) == 0o600


def test_loaded_keys_can_replace_their_own_file(secret, tmp_path):
    fa.save(secret.evaluation_keys(), tmp_path / "keys")
    before = (tmp_path / "keys").read_bytes()
    fa.save(fa.load(tmp_path / "keys"), tmp_path / "keys")
    gc.collect()
    assert (tmp_path / "keys").read_bytes() == before


def test_a_key_file_that_shrinks_after_loading_is_an_error(secret, tmp_path):
    fa.save(secret.evaluation_keys(), tmp_path / "keys")
    x = secret.encrypt(VALUES).to(fa.Context(fa.load(tmp_path / "keys")))
    (tmp_path / "keys").write_bytes(b"gone")
    with pytest.raises(FileError, match="damaged"):
        x * x


def test_a_failed_save_leaves_the_old_file(secret, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    fa.save(secret.params, tmp_path / "file")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FileError, match="No space left"):
        fa.save(secret.encrypt(VALUES), tmp_path / "file")
    assert fa.load(tmp_path / "file") == secret.params
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:], "fails its checksum"),
        (lambda data: data.replace(b'length\\": 3', b'length\\": 2'), "fails its checksum"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.replace(b'"version": "1"', b'"version": "2"'), "upgrade fheaccel"),
        (lambda data: safetensors.numpy.save({"w": np.ones(3)}), "not an fheaccel file"),
    ],
)
def test_damage_is_noticed(secret, tmp_path, damage, message):
    path = tmp_path / "x"
    fa.save(secret.encrypt(VALUES), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FileError, match=message):
        fa.load(path)


def test_a_file_can_name_only_the_formats_classes(secret, tmp_path):
    fa.save(secret.params, tmp_path / "file")
    contents = container.Reader(tmp_path / "file").contents
    contents["object"] = {"type": "Path", "fields": {}}
    container.write(tmp_path / "file", contents, {}, private=False)
    with pytest.raises(FileError, match="malformed"):
        fa.load(tmp_path / "file")


def test_bad_paths_and_objects(secret, tmp_path):
    with pytest.raises(FileError, match="no such file"):
        fa.load(tmp_path / "absent")
    for path in (tmp_path, tmp_path / "absent" / "file"):
        with pytest.raises(FileError, match="cannot write"):
            fa.save(secret, path)
    with pytest.raises(InputError, match="cannot save Context"):
        fa.save(fa.Context(secret.evaluation_keys()), tmp_path / "file")
