"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import sglang_xpu

ROOT = Path(sglang_xpu.__file__).parent
BASE = {"__version__", "settings", "device", "discovery"}
MAY_IMPORT = {
    "ops": BASE,
    "simulator": BASE,
    "adapters": BASE | {"ops"},
    "providers": BASE | {"ops"},
    "host": BASE | {"ops", "adapters", "providers", "SGLang"},
    "bench": BASE | {"ops", "providers", "host"},
    "cli": BASE | {"ops", "adapters", "providers", "host", "bench", "simulator"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, rest = (prefix + alias.name).partition(".")
                if package == "sglang":
                    yield "SGLang"
                elif package == "sglang_xpu" and rest:
                    yield rest.partition(".")[0]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    found = {(path.relative_to(ROOT), name) for path in (ROOT / layer).rglob("*.py") for name in imported(path)}
    assert (ROOT / layer).is_dir()
    assert {(str(path), name) for path, name in found if name not in MAY_IMPORT[layer] | {layer}} == set()
