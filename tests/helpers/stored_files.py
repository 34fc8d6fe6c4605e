"""A small file of each kind, from each format version, which every later release must open.

`python -m tests.helpers.stored_files` writes a new version's, and never replaces any.
"""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import fheaccel as fa
from fheaccel.api.legend import Legend, Pictures, Texts
from fheaccel.devices import machines
from fheaccel.formats.container import FORMAT_VERSION
from fheaccel.frontend.lower import blocks
from fheaccel.passes import planning, transit
from tests.helpers.small_models import DEEP, greedy, lean, small_decoder

ROOT = Path(__file__).parents[1] / "stored"
SMALL = {"log_n": 10, "insecure": True}
VALUES = np.array([3, 1, 2, 0])
TABLE = np.linspace(-1, 1, 600).reshape(200, 3)
SCHEMES = {
    "ckks": lambda: fa.Params.ckks(1, **SMALL),
    "bgv": lambda: fa.Params.bgv(1, digits=1, **SMALL),
    "bfv": lambda: fa.Params.bfv(1, digits=1, **SMALL),
    "bfv-split": lambda: fa.Params.bfv(1, base_bits=30, headroom=0, **SMALL),
}
PROGRAMS = ("function", "photos", "text")


def load_case(folder):
    files = {path.stem: path for path in folder.iterdir()}
    return {n: dict(np.load(p)) if p.suffix == ".npz" else fa.load(p) for n, p in files.items()}


def compute_with_keys(stored, device="cpu"):
    """Pairs of a result and what it should be."""
    secret, context = stored["secret"], fa.Context(stored["keys"], device, threads=1)
    x, fresh = (
        stored["seeded"].to(context),
        stored["public"].encrypt(VALUES, 4, insecure=True).to(context),
    )
    newcomer = fa.SecretKey(stored["params"], insecure=True)
    new_keys = fa.Context(newcomer.evaluation_keys(), device, threads=1)
    assert new_keys.device == context.device
    yield secret.decrypt(stored["square"]), VALUES**2
    yield secret.decrypt((x * fresh).rotate(1)), np.roll(VALUES**2, -1)
    yield (
        secret.decrypt(secret.encrypt(VALUES, slots=4).to(context) + stored["square"]),
        (VALUES + VALUES**2),
    )
    if "gsw" in stored:
        yield secret.decrypt(stored["gsw"].select(x, stored["square"])), VALUES


def compute_with_a_bootstrap(stored):
    secret, x = stored["secret"], stored["refreshed"]
    yield secret.decrypt(x), VALUES / 4
    yield len(x.witnesses), 1
    yield secret.decrypt(secret.encrypt(VALUES, slots=4)), VALUES


def compute_with_an_array(stored):
    secret, x = stored["secret"], stored["table"]
    yield secret.decrypt(x), np.tanh(TABLE.T)
    yield secret.decrypt(x.reshape(-1)), np.tanh(TABLE.T).ravel()
    yield len(x.witnesses), 2  # One for each of its ciphertexts.


def compute_with_a_decoder(stored):
    program, client, tokens = stored["program"], stored["client"], stored["cleartext"]["tokens"]
    server = fa.Server(program, client.evaluation_keys(), "cpu", threads=1)
    yield program.generate([3], 2), tokens
    yield client.decrypt(server(stored["prompt"]))[0].argmax(), tokens[0]
    yield client.decrypt(server(stored["step"])).argmax(), tokens[1]


def compute_with_program(stored, serve=True, device="cpu"):
    program, client, cleartext = stored["program"], stored["client"], dict(stored["cleartext"])
    expected = cleartext.pop("expected")
    inputs = cleartext if "input_ids" in cleartext else cleartext["x"]
    yield client.decrypt(stored["result"]), expected
    yield program.simulate(inputs), expected
    newcomer = fa.Client(stored["spec"], insecure=True)
    batch = newcomer.encrypt(inputs)
    if serve:
        keys = stored.get("keys") or client.evaluation_keys()
        server = fa.Server(program, keys, device, threads=1)
        yield client.decrypt(server(stored["input"])), expected
    if serve and "snapshot" in stored:
        answer = server.resume(stored["input"], lambda *_: None, stored["snapshot"], lambda _: None)
        yield client.decrypt(answer), expected
        server = fa.Server(program, newcomer.evaluation_keys(), device, threads=1)
        yield newcomer.decrypt(server(batch)), expected


SPECIAL = {
    "bootstrap": compute_with_a_bootstrap,
    "array": compute_with_an_array,
    "decoder": compute_with_a_decoder,
}


def _keys_case(params):
    secret = fa.SecretKey(params)
    keys, x = secret.evaluation_keys([1]), secret.encrypt(VALUES, slots=4)
    square = (x.to(fa.Context(keys)) ** 2).cpu()
    case = {"params": params, "secret": secret, "public": secret.public_key(), "keys": keys}
    return case | {"seeded": x, "square": square} | ({} if params.plain_modulus else _gsw(secret))


def _bootstrap_case():
    secret = fa.SecretKey(fa.Params.ckks(0, bootstrap=True, **SMALL))
    x = secret.encrypt(VALUES / 4, slots=4).to(fa.Context(secret.evaluation_keys()))
    return {"secret": secret, "refreshed": x.bootstrap().bootstrap().cpu()}


def _array_case():
    secret = fa.SecretKey(fa.Params.ckks(7, **SMALL))
    x = secret.encrypt(TABLE).to(fa.Context(secret.evaluation_keys(rotations="any")))
    return {"secret": secret, "table": x.T.apply(np.tanh, (-1, 1)).cpu()}


def _decoder_case():
    import torch

    torch.manual_seed(0)
    model = small_decoder("GPT2", layers=1, vocabulary=8, width=4, heads=1, hidden=4)
    with mock.patch.object(blocks, "_LEAST_SAVED_DIAGONALS", -8):
        program = fa.compile(model, torch.randint(8, (8, 4)), params=DEEP)
    client, sent = fa.Client(program.spec, insecure=True), []
    server = fa.Server(program, client.evaluation_keys())
    tokens = client.generate(lambda x: sent.append(x) or server(x), [3], 2)
    assert tokens == greedy(model, [3], 2)
    case = {"program": program, "client": client, "prompt": sent[0], "step": sent[1]}
    return case | {"cleartext": {"tokens": tokens}}


def _gsw(secret):
    return {"gsw": secret.encrypt_gsw(1)}


def _program_case(program, inputs, expected, whole=False):
    client = fa.Client(program.spec, insecure=True)
    keys, batch, snapshots = client.evaluation_keys(), client.encrypt(inputs), []
    result = fa.Server(program, keys).resume(batch, lambda *_: None, None, snapshots.append)
    arrays = inputs if isinstance(inputs, dict) else {"x": inputs}
    case = {"program": program, "spec": program.spec, "client": client, "input": batch}
    case |= {"result": result, "cleartext": arrays | {"expected": np.asarray(expected)}}
    return case | ({"keys": keys, "snapshot": snapshots[1]} if whole else {})


def _function_case():
    import pandas

    weights = np.array([0.5, -0.25j, 1, 2])

    def function(x):
        left, right = fa.streams(lambda i: x * weights if i else x * x, 2)
        return (left.rotate(1) + right.rotate(2) + 1j).conjugate() + x.rotate(1) * 1j

    x = np.array([[0.5, -1, 0.25, 1]])
    rotated = lambda y, steps: np.roll(np.pad(y, [(0, 0), (0, 4)]), -steps, 1)[:, :4]  # noqa: E731
    expected = np.conj(rotated(x * x, 1) + rotated(x * weights, 2) + 1j) + rotated(x, 1) * 1j
    with mock.patch.object(transit, "_SMALL_INPUT_BYTES", 10_000):
        frame = pandas.DataFrame(x, columns=[*"abcd"])
        program = fa.compile(function, frame, params=fa.Params.ckks(2, **SMALL))
    planned = replace(program, machine=machines.CPUS)
    return _program_case(planned, x, expected, whole=True) | {"profile": program.trace()}


def _photos_case():
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    x, params = torch.rand(2, 3, 4, 4), lean(35)
    with mock.patch.object(planning, "_key_bytes", return_value=0):  # So that samples share.
        program = fa.compile(model, x, params=params, batch=2, max_error=0)
    legend = Legend(Pictures(4, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)), ("a", "b", "c"))
    return _program_case(replace(program, legend=legend), x.numpy(), model(x).detach())


def _text_case():
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=6, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    batch = {"input_ids": np.array([[1, 4, 5, 2]]), "attention_mask": np.ones((1, 4), np.int64)}
    params = fa.Params.ckks(14, bootstrap=True, max_value=4096, **SMALL)
    with mock.patch.object(transit, "_SMALL_INPUT_BYTES", 10_000):
        program = fa.compile(model, batch, params=params)
    words = tokenizers.models.WordLevel(dict(zip("?abcde", range(6), strict=True)), "?")
    texts = Texts(np.frombuffer(tokenizers.Tokenizer(words).to_str().encode(), np.uint8))
    expected = model(torch.tensor(batch["input_ids"])).logits.detach()
    return _program_case(replace(program, legend=Legend(texts, ("no", "yes"))), batch, expected)


def _tables_case():
    """The client looks up, counts and checks before it encrypts."""
    import torch
    from torch import nn

    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(5, 2), nn.Linear(2, 2)

        def forward(self, input_ids, mask):
            x = self.words(input_ids) / (mask.sum(1) + 1)[:, None, None]
            return self.head(x).masked_fill(mask[..., None] == 0, -torch.inf).amax(1)

    torch.manual_seed(0)
    batch = {"input_ids": np.array([[1, 4]]), "mask": np.array([[1, 1]])}
    program = fa.compile(
        model := Pooling(), batch, params=fa.Params.ckks(14, bootstrap=True, **SMALL)
    )
    return _program_case(program, batch, model(*map(torch.tensor, batch.values())).detach())


def _columns_case():
    """The client scales the columns, and takes the softmax."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(2, 2), nn.Softmax(1)),
        torch.rand(8, 2) + torch.tensor([0, 500]),
    )
    model[0].weight.data[:, 1] = 1.0
    program = fa.compile(model, x, params=fa.Params.ckks(2, max_value=1024, **SMALL))
    return _program_case(program, x[:1].numpy(), model(x[:1]).detach())


if __name__ == "__main__":
    cases = {name: _keys_case(make()) for name, make in SCHEMES.items()}
    cases |= {"function": _function_case(), "photos": _photos_case(), "text": _text_case()}
    cases |= {"bootstrap": _bootstrap_case(), "tables": _tables_case(), "columns": _columns_case()}
    cases |= {"array": _array_case(), "decoder": _decoder_case()}
    (version := ROOT / str(FORMAT_VERSION)).mkdir(parents=True)
    for name, case in cases.items():
        (version / name).mkdir()
        for part, obj in case.items():
            if isinstance(obj, dict):
                np.savez(version / name / part, **obj)
            else:
                fa.save(obj, version / name / part)
