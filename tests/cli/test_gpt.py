"""`fheaccel run gpt2`, and `compile` and `project` for a language model."""

import json
from functools import partial

import pytest
import torch
import transformers
from typer.testing import CliRunner

import fheaccel as fa
from fheaccel import cli
from fheaccel.cli import gpt
from fheaccel.models import gpt as decoders
from tests.helpers.small_models import DEEP, small_decoder


@pytest.fixture
def model(folders, tmp_path, monkeypatch):
    torch.manual_seed(0)
    small_decoder("GPT2", layers=1, width=16, hidden=24).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folders / "Model").save_pretrained(tmp_path)
    monkeypatch.setattr(gpt, "compile", partial(fa.compile, params=DEEP))
    monkeypatch.setattr(gpt, "Client", partial(fa.Client, insecure=True))
    monkeypatch.setattr(decoders, "_WRITTEN_TOKENS", 256)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(cli.app, [*map(str, arguments)], catch_exceptions=False).stdout


def test_a_text_goes_on_as_in_pytorch(model):
    options = "--model", model, "--context", 8, "--new-tokens", 3, "--json"
    report = json.loads(run("run", "gpt2", "a b", *options))
    assert report["tokens"] == report["pytorch_tokens"] and len(report["tokens"]) == 3
    assert report["text"] and report["seconds_per_token"] > 0


def test_a_prompt_and_a_token_are_priced(model):
    run("compile", model, "--tokens", 64, "--out", model / "small")
    report = json.loads(run("project", model / "small.program", "--chip", "h100", "--json"))
    assert 0 < report["token"]["seconds"] < report["seconds"]


def test_what_cannot_run_is_refused_before_compiling(model, folders, monkeypatch):
    monkeypatch.delattr(gpt, "compile")
    with pytest.raises(fa.FheError, match="come to 12, and the context is 8"):
        run("run", "gpt2", "a b", "--model", model, "--context", 8)
    with pytest.raises(fa.FheError, match="not a causal language model"):
        run("run", "gpt2", "a b", "--model", folders / "Model")
