"""The package's layers depend one way."""

import ast
from pathlib import Path

import pytest

import fheaccel

ORDER = [
    "_native",
    "core",
    "schemes",
    "circuits",
    "compiler",
    "nn",
    "accel",
    "api",
    "models",
    "cli",
]


@pytest.mark.parametrize("layer", ORDER[1:])
def test_a_layer_imports_only_those_below(layer):
    imported = set()
    for path in (Path(fheaccel.__file__).parent / layer).glob("**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("fheaccel."):
                imported.add(node.module.split(".")[1])
    assert imported and imported <= set(ORDER[: ORDER.index(layer) + 1])
