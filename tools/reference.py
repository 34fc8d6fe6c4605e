"""Writes the manual's reference to Python's names and to the command, from their own help."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import typer

import fheaccel as fa
from fheaccel import cli
from fheaccel.api.report import Layer, Report
from fheaccel.devices.machines import Machine
from fheaccel.models import images, resnet
from fheaccel.runtime.profiles.profiling import Kernel

ROOT = Path(__file__).parents[1]
_MODULES = fa, fa.accel, fa.distributed, images, resnet
_RETURNED = Report, Layer, Kernel, Machine  # Their objects are public, and their names are not.
_CONSTRUCTED = fa.SecretKey, fa.Context, fa.Client, fa.Server
_NOTE = "<!-- Written by `python -m tools.reference`. Edit the source's own help instead. -->"
_TITLES = {"parameters": "Takes", "attributes": "Has", "returns": "Returns", "raises": "Raises"}


class Undocumented(Exception):
    pass


def python_page() -> str:
    lines = [f"# Python\n\n{_NOTE}", "All of this is [public](public.md). `fa` is `fheaccel`."]
    for module in _MODULES:
        lines.append(f"## {module.__name__}")
        values = [getattr(module, name) for name in module.__all__]
        for function in filter(inspect.isfunction, values):
            lines += _entry("###", function.__name__, function)
        for kind in [*filter(inspect.isclass, values), *_RETURNED * (module is fa)]:
            lines += _class(kind)
    return "\n\n".join(lines) + "\n"


def _class(kind: type) -> Iterator[str]:
    yield from _entry("###", kind.__name__, kind)
    promised = (ROOT / "tests/public.txt").read_text()
    for name in re.findall(rf"^{kind.__name__}\.([a-zA-Z]\w*|__call__)", promised, re.MULTILINE):
        member = getattr(kind, name, None)
        if callable(member):
            yield from _entry("####", f"{kind.__name__}.{name}", member)
        elif f"\n    {name}: " not in (inspect.getdoc(kind) or ""):
            if not (hasattr(member, "__get__") and (text := inspect.getdoc(member))):
                raise Undocumented(f"{kind.__name__}.{name}")
            yield f"**`{kind.__name__}.{name}`**: {_flat(text)}"


def _entry(heading: str, name: str, value: Any) -> Iterator[str]:
    if not (text := inspect.getdoc(value)):
        raise Undocumented(name)
    yield f"{heading} `{name}`"
    sections = griffe.Docstring(text).parse("google", warnings=False, returns_multiple_items=False)
    if not inspect.isclass(value) or value in _CONSTRUCTED:
        signature = inspect.signature(value)
        taken = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        taken = [p for p in taken if p.name not in ("self", "cls")]
        lacking = [
            p.name for p in taken if not re.search(rf"^    \**{p.name}: ", text, re.MULTILINE)
        ]
        returns = not inspect.isclass(value) and signature.return_annotation not in ("None", None)
        if lacking or (returns and "Returns:" not in text):
            raise Undocumented(f"{name}: {lacking or 'its result'}")
        yield f"```text\n{name}{inspect.Signature(taken)}\n```"
    for section in sections:
        title = _TITLES.get(section.kind.value)
        if title is None:
            yield str(section.value)
        elif title == "Returns":
            yield f"**Returns:** {_flat(text.partition('Returns:')[2].partition('Raises:')[0])}"
        else:
            items = (
                f"- `{getattr(item, 'name', item.annotation)}`: {_flat(item.description)}"
                for item in section.value
            )
            yield f"**{title}:**\n\n" + "\n".join(items)


def commands_page() -> str:
    opening = (
        "`fheaccel COMMAND --help` prints the same. Results go to standard output, and messages to "
        "standard error."
    )
    commands = dict(_commands(typer.main.get_command(cli.app), "fheaccel"))
    rows = {name: list(map(_option, command.params)) for name, command in commands.items()}
    every = [row for each in rows.values() for row in each if row.startswith("| `--")]
    shared = [row for row in dict.fromkeys(every) if every.count(row) > 3]
    lines = [f"# Commands\n\n{_NOTE}", opening]
    for name, command in commands.items():
        lines += [f"## {name}", inspect.cleandoc(command.help)]
        if own := [row for row in rows[name] if row not in shared]:
            lines.append(_table(own))
        if also := [row.split("|")[1].strip() for row in rows[name] if row in shared]:
            lines.append(f"It takes the [shared options](#shared-options) {', '.join(also)}.")
    return "\n\n".join([*lines, "## Shared options", _table(shared)]) + "\n"


def _commands(command: Any, words: str) -> Iterator[tuple[str, Any]]:
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{words} {name}")
    if not hasattr(command, "commands"):
        yield words, command


def _option(option: Any) -> str:
    if option.param_type_name == "argument":
        name = option.name.upper() + " ..." * (option.nargs < 0)
    else:
        name = " / ".join(option.opts + option.secondary_opts)
    default = option.show_default if isinstance(option.show_default, str) else option.default
    shown = "" if default is None or default is False else default
    return f"| `{name}` | {_flat(option.help or '')} | {shown} |"


def _table(rows: list[str]) -> str:
    return "\n".join(["| Argument | Meaning | Default |", "| --- | --- | --- |", *rows])


def _flat(text: str) -> str:
    return " ".join(text.split())


PAGES = {"python.md": python_page, "commands.md": commands_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (ROOT / "docs/reference" / page).write_text(write())
