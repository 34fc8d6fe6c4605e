"""A stock language model continues a text, on a cache that stays with the server."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

import fheaccel as fa
from fheaccel.api.generation import Chooser
from fheaccel.graph import operations
from fheaccel.graph.matrix import HybridMatrix
from fheaccel.runtime.conversations import Conversations
from tests.helpers.gpu import on_a_gpu
from tests.helpers.launcher import run_ranks
from tests.helpers.service import Service
from tests.helpers.small_models import DEEP, greedy, small_decoder, small_encoder, text_batch

PROMPT = [7, 3, 41, 9]


def compiled(kind, tokens=8, ranks=1, **sizes):
    torch.manual_seed(0)
    model = small_decoder(kind, **({"layers": 1, "width": 16, "hidden": 24} | sizes))
    return model, fa.compile(model, text_batch(60, tokens), params=DEEP, ranks=ranks)


@pytest.fixture(scope="module")
def parties(device):
    model, program = compiled("GPT2")
    client = fa.Client(program.spec, insecure=True)
    return model, program, client, fa.Server(program, client.evaluation_keys(), device)


def assert_follows_pytorch(model, program, prompt, count):
    """Every step's logits, along PyTorch's own text."""
    ids, evaluate = prompt + greedy(model, prompt, count), program.simulator()
    exact = model(torch.tensor([ids])).logits[0].detach().numpy()
    found = [*evaluate(0, [prompt])[: len(prompt)]]
    found += [evaluate(1, [[ids[at]], [at]]) for at in range(len(prompt), len(ids))]
    assert np.abs(found - exact).max() < program.max_error


@pytest.mark.parametrize(
    ("kind", "tokens", "sizes"),
    [
        ("GPT2", 12, {"layers": 2, "width": 24}),
        ("GPT2", 64, {"width": 32, "heads": 2}),  # A head is wider than a row.
        ("Llama", 16, {"width": 64, "num_key_value_heads": 2}),
        ("Mistral", 8, {"sliding_window": 3, "num_key_value_heads": 4}),
        ("GPTNeoX", 8, {"width": 32}),
        ("Bloom", 8, {}),
    ],
)
def test_each_step_has_pytorchs_logits(kind, tokens, sizes):
    model, program = compiled(kind, tokens, **sizes)
    for prompt in PROMPT, [5]:
        assert_follows_pytorch(model, program, prompt, min(tokens - len(prompt), 8))


def test_an_encrypted_text_is_pytorchs(device):
    model, program = compiled("Llama", 16, width=64, hidden=96, num_key_value_heads=2)
    matrices = (getattr(x.node.operation, "matrix", None) for x in program.step.placement.steps)
    assert any(isinstance(each, HybridMatrix) for each in matrices)
    client, seen = fa.Client(program.spec, insecure=True), []
    server = fa.Server(fa.loads(fa.dumps(program)), client.evaluation_keys(), device)
    batch = {"input_ids": torch.tensor([[0, *PROMPT]]), "attention_mask": [[0, 1, 1, 1, 1]]}
    assert (
        client.generate(server, batch, 4, on_token=seen.append) == seen == greedy(model, PROMPT, 4)
    )


@pytest.mark.parametrize(("rows", "length", "columns"), [(16, 16, 64), (8, 32, 64), (32, 8, 128)])
def test_a_hybrid_matrix_has_the_diagonals_of_its_product(rows, length, columns):
    random = np.random.default_rng(0)
    matrix = HybridMatrix(random.normal(size=(rows - 1, length - 2)), rows, length, columns)
    copies = matrix.spreading.apply(x := random.normal(size=(1, length)))[0]
    pairs = zip(matrix.offsets, matrix.diagonals(), strict=True)
    found = sum(diagonal * np.roll(copies, -offset) for offset, diagonal in pairs)
    expected = np.append(matrix.weight @ x[0, :-2], 0)
    np.testing.assert_allclose(found.reshape(-1, rows).sum(axis=0), expected)
    np.testing.assert_allclose(matrix.apply(copies[None])[0], expected)


def test_huge_values_at_the_first_position_cost_the_others_nothing():
    torch.manual_seed(0)
    model = small_decoder("GPT2", width=16, hidden=24)
    model.transformer.wpe.weight.data[0, 0] = 5
    mlp = model.transformer.h[0].mlp
    mlp.c_fc.weight.data[:, 0], mlp.c_fc.bias.data[0] = 100 * torch.eye(16)[0], -340
    mlp.c_proj.weight.data[0] = 30 * torch.eye(16)[1]
    hidden = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[1][0].abs()
    assert hidden[0].max() > 200 * hidden[1:].max()
    program = fa.compile(model, text_batch(60, 8), params=DEEP)
    assert_follows_pytorch(model, program, PROMPT, 4)


def test_the_server_sees_no_length_and_the_client_applies_a_tied_head(parties):
    _, program, client, server = parties
    sent = []
    for prompt in [5], PROMPT:
        client.generate(lambda x: sent.append(x) or server(x), prompt, 2)
    assert [len(fa.dumps(x)) for x in sent[:2]] == [len(fa.dumps(x)) for x in sent[2:]]
    assert [x.cursor.step for x in sent] == [0, 1, 0, 1]
    assert program.step.spec.outputs[0].shape == (16,)


def test_a_step_out_of_turn_is_refused_and_changes_nothing(parties):
    model, _, client, server = parties
    sent = []

    def meddling(batch):
        cursor = batch.cursor
        ahead = replace(batch, cursor=replace(cursor, step=cursor.step + 1))
        strays = [(x, "has run already") for x in sent] + [(ahead, "out of order|not the step")]
        for stray, words in *strays, *[(replace(batch, cursor=None), "not the step")] * bool(sent):
            with pytest.raises(fa.FheError, match=words):
                server(stray)
        sent.append(batch)
        return server(batch)

    assert client.generate(meddling, PROMPT, 3) == greedy(model, PROMPT, 3)
    with pytest.raises(fa.FheError, match="no cache"):
        server(sent[-1])


def test_an_interrupted_generation_keeps_its_tokens_and_its_cache(parties):
    model, _, client, server = parties
    sent, expected = [], greedy(model, PROMPT, 3)

    def progress(done, _):
        if len(sent) == 3 and done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stopped:
        client.generate(lambda x: sent.append(x) or server(x, progress=progress), PROMPT, 4)
    assert stopped.value.tokens == expected[:2]
    assert client.generate(server, [5], 1) == greedy(model, [5], 1)
    assert client.decrypt(server(sent[-1])).argmax() == expected[2]


def test_a_failed_decryption_does_not_show_in_the_steps(parties):
    _, _, client, server = parties
    steps = []

    def spoiling(batch):
        steps.append(batch.cursor.step)
        results = server(batch)
        outputs, (witness,) = results.samples[0]
        return results.answered([[outputs, [replace(witness, data=witness.data[::-1])]]])

    with pytest.raises(fa.RangeError) as alarm:
        client.generate(spoiling, PROMPT, 3)
    assert steps == [0, 1, 2] and alarm.value.tokens == []


def test_a_step_has_witnesses(parties):
    _, program, _, _ = parties
    verdict, _ = program.judge([PROMPT])
    assert not program.step.judge([[5], [4]], state=verdict.state)[0].unsound.any()
    assert program.step.judge([[5], [4]], state=30 * verdict.state)[0].unsound.all()


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (PROMPT, {"max_new_tokens": 5}, "do not fit the compiled context of 8"),
        ([5] * 9, {"max_new_tokens": 0}, "do not fit"),
        ([], {}, "empty"),
        ([50], {}, "own tokenizer"),
        ([1.5], {}, "fractions"),
        ("a text", {}, "must be token ids"),
        ([[1], [2]], {}, "one text"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_k": 3}, "give a temperature"),
    ],
)
def test_bad_requests_are_refused_before_any_work(parties, prompt, options, words):
    with pytest.raises(fa.FheError, match=words):
        parties[2].generate(pytest.fail, prompt, **({"max_new_tokens": 2} | options))


def test_only_a_causal_model_generates(parties):
    program = fa.compile(small_encoder("Bert", "ForMaskedLM"), text_batch(40, 4), params=DEEP)
    with pytest.raises(fa.FheError, match="cannot generate"):
        program.generate([1], 1)
    with pytest.raises(fa.FheError, match="pad on the right"):
        parties[1].simulate({"input_ids": [[0, 5]], "attention_mask": [[0, 1]]})


def test_sampling_and_stopping(parties):
    model, program, _, _ = parties
    first = greedy(model, PROMPT, 1)
    assert program.generate(PROMPT, 4, stop=first) == first
    choose, logits = Chooser(2.0, 3, 0), np.array([0.0, 2, -1, 1])
    shares = np.bincount([choose(logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares[[0, 1, 3]], special.softmax([0, 1, 0.5]), atol=0.03)


def test_the_owner_with_the_most_caches_makes_room():
    kept = Conversations(3, lambda x: x)
    for owner, name in ("a", "1"), ("b", "1"), ("b", "2"), ("b", "3"):
        kept.keep(owner, name, 0, [owner + name])
    assert kept.recall("a", "1", 1) == ["a1"] and kept.recall("b", "3", 1) == ["b3"]
    for owner, name in ("b", "1"), ("a", "3"):
        with pytest.raises(fa.FheError, match="no cache"):
            kept.recall(owner, name, 1)


def test_two_clients_generate_in_turns_through_a_service(parties, tmp_path):
    model, program, _, _ = parties
    fa.save(program, tmp_path / "program")
    with Service(tmp_path / "program") as service:
        first, second = (fa.connect(service.url, insecure=True) for _ in range(2))

        def between(_):
            assert second.client.generate(second, [5], 2) == greedy(model, [5], 2)

        assert first.client.generate(first, PROMPT, 2, on_token=between) == greedy(model, PROMPT, 2)


def _on_ranks(group):
    if group.rank:
        server = fa.Server(None, None, "cpu", 1, group=group)
        return [server(None) for _ in range(3)] and True
    model, program = compiled("GPT2", 64, ranks=2)
    client = fa.Client(program.spec, insecure=True)
    server = fa.Server(program, client.evaluation_keys(), "cpu", 1, group=group)
    return client.generate(server, PROMPT, 3) == greedy(model, PROMPT, 3)


@pytest.mark.slow
def test_ranks_generate_together():
    assert all(run_ranks(2, _on_ranks))


@pytest.mark.gpu
@pytest.mark.slow
@on_a_gpu
def test_steps_replay_as_graphs_with_the_cpus_bits(monkeypatch):
    _, program = compiled("GPT2", 4, width=4, heads=1, hidden=4)
    client = fa.Client(program.spec, insecure=True)
    keys, steps = client.evaluation_keys(), []
    cpu, cuda = (fa.Server(program, keys, device, threads=1) for device in ("cpu", "cuda"))
    client.generate(lambda x: steps.append((x, cpu(x))) or steps[-1][1], [5], 3)
    monkeypatch.delattr(operations, "run")
    assert all(fa.dumps(cuda(x)) == fa.dumps(expected) for x, expected in steps)
