"""The manual's code runs, its commands exist, and its reference is the source's."""

import os
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import typer

import fheaccel as fa
from fheaccel import cli
from fheaccel.accel import chip_file
from tests.helpers import ROOT
from tests.helpers.launcher import free_port
from tests.helpers.small_models import DEEP, small_decoder, small_encoder
from tools import reference

PAGES = [*sorted((ROOT / "docs").rglob("*.md")), ROOT / "README.md", ROOT / "CONTRIBUTING.md"]


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def each_page(*languages):
    pages = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: "/".join(page.parts[-2:]))


def use_small_text_models(monkeypatch):
    """The real ones take a quarter of an hour."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film", "dull", "long"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    for auto, stand_in in {
        transformers.AutoTokenizer: tokenizer,
        transformers.AutoModelForSequenceClassification: small_encoder("DistilBert"),
        transformers.AutoModelForCausalLM: small_decoder("GPT2", 1, 10, width=16, hidden=16),
    }.items():
        monkeypatch.setattr(auto, "from_pretrained", lambda *_, x=stand_in, **__: x)
    monkeypatch.setattr(fa, "compile", partial(fa.compile, params=DEEP))
    monkeypatch.setattr(fa, "Client", partial(fa.Client, insecure=True))


@each_page("python", "sh", "toml")
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    """`console` marks what takes minutes, or needs a network, a GPU or the reader's files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    torch.manual_seed(0)
    if page.name == "text.md":
        use_small_text_models(monkeypatch)
    names, servers, port = {}, [], str(free_port())
    try:
        for language, written in blocks(page, "python", "sh", "toml"):
            code = written.replace("8642", port)
            if language == "python":
                exec(code, names)
            elif language == "toml":
                Path("chip.toml").write_text(code)
                chip_file.load(Path("chip.toml"))
            elif code.endswith("&\n"):
                servers.append(subprocess.Popen(shlex.split(code)[:-1], stdout=subprocess.PIPE))
                assert servers[-1].stdout.readline()
            else:
                subprocess.run(["bash", "-ec", code], check=True)
    finally:
        for server in servers:
            server.terminate()
            server.communicate()


@each_page("console")
def test_the_commands_that_are_not_run_have_real_options(page):
    lines = (line for _, code in blocks(page, "console") for line in code.splitlines())
    for found in filter(None, (re.search(r"\bfheaccel (.*)", line) for line in lines)):
        command, words = typer.main.get_command(cli.app), shlex.split(found[1], comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_current(name):
    written = (ROOT / "docs/reference" / name).read_text()
    assert written == reference.PAGES[name](), "run `python -m tools.reference`"


def test_a_name_without_its_arguments_is_refused(monkeypatch):
    monkeypatch.setattr(fa.compile, "__doc__", "Compiles.\n\nReturns:\n    A program.")
    with pytest.raises(reference.Undocumented, match="calibration"):
        reference.python_page()


def test_start_and_guides_stay_short():
    pages = (page for page in PAGES if page.parent.name in ("start", "guides"))
    assert sum(len(page.read_text().split()) for page in pages) < 8000


def test_the_code_cites_pages_that_exist():
    for folder in "python", "csrc", "bench", "tests", "tools", "models":
        for path in (x for x in (ROOT / folder).rglob("*") if x.suffix in (".py", ".h", ".cpp")):
            for cited in re.findall(r"docs/[\w/-]+\.md", path.read_text()):
                assert (ROOT / cited).exists(), path
