"""The files that the two parties' commands read and write."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from fheaccel import Client, EncryptedBatch, EvaluationKeys, Program, Spec
from fheaccel.api import files
from fheaccel.cli.output import show, show_json
from fheaccel.formats import container
from fheaccel.support.errors import FileError
from fheaccel.support.paths import SECRET_KINDS, stored_kind
from fheaccel.support.text import format_bytes

_T = TypeVar("_T")
_WORDS = {
    Program.__name__: "a program, as `fheaccel compile` writes to NAME.program",
    Spec.__name__: "a spec, as `fheaccel compile` writes to NAME.spec",
    Client.__name__: "a client's secret, as `fheaccel keygen` writes to NAME.secret",
    EvaluationKeys.__name__: "evaluation keys, as `fheaccel keygen` writes to NAME.keys",
    EncryptedBatch.__name__: "ciphertexts, as `fheaccel encrypt` and `eval` write",
}

ForceOption = Annotated[
    bool, typer.Option("--force", help="Replace a file of another kind, even a secret key.")
]


def load_as(kind: type[_T], path: Path) -> _T:
    """A file of another kind is not even read, since it may be a secret."""
    file = container.Reader(path)
    if file.kind != kind.__name__:
        wanted = _WORDS.get(kind.__name__, f"a {kind.__name__}")
        raise FileError(f"{path} holds {_held(file.kind)}; give {wanted}")
    loaded: _T = files.read(file)
    return loaded


def _held(kind: str) -> str:
    return _WORDS.get(kind, f"a {kind}").partition(",")[0]


def named(stem: Path, suffix: str) -> Path:
    """With the suffix in place of any of ours."""
    is_ours = stem.suffix in (".program", ".spec", ".secret", ".keys", ".input", ".result")
    return Path(f"{stem.with_suffix('') if is_ours else stem}.{suffix}")


def destination(out: str | None, default: Path) -> Path:
    """A folder stands for the default's name within it. `out` is as typed: Path drops a last /."""
    if not out:
        return default
    return Path(out, default.name) if out.endswith(os.sep) or os.path.isdir(out) else Path(out)


def check_output(path: Path, kind: str | None, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Before any long work. Unasked, a file replaces only one of its kind, and never a secret."""
    if not os.path.isdir(path.parent):
        raise FileError(f"cannot write {path}: there is no folder {path.parent}; make it first")
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only; name another")
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise FileError(f"cannot write {path}: it is not a regular file; name another")
    if any(os.path.exists(each) and os.path.samefile(path, each) for each in inputs):
        raise FileError(f"cannot write {path}: it is one of the inputs; name another")
    if not force and ((held := stored_kind(path)) in SECRET_KINDS or held != kind):
        loss = "a file of another kind" + (f" ({_held(held)})" if held else "")
        if held in SECRET_KINDS:
            loss = "a secret key, and all that was encrypted with it"
        raise FileError(
            f"cannot write {path}: it would replace {loss}; name another, or pass --force"
        )


def store(obj: Any, path: Path, force: bool = False) -> None:
    """Checked again, since the path may have been taken during the work."""
    check_output(path, type(obj).__name__, force)
    files.save(obj, path, overwrite=force)


def report(written: Mapping[str, tuple[Path, str]], as_json: bool, **figures: Any) -> None:
    """Each file has its key in the JSON, and words on what to do with it."""
    sizes = {key: path.stat().st_size for key, (path, _) in written.items()}
    if as_json:
        listed = {key: {"path": str(written[key][0]), "bytes": sizes[key]} for key in written}
        show_json(listed | figures)
        return
    for key, (path, advice) in written.items():
        show(f"Wrote {path} ({format_bytes(sizes[key])}): {advice}")
