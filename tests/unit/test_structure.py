"""No package imports one above it, by any means, and every op family has the same files."""

import functools
from pathlib import Path

import pytest

import sglang_xpu
from sglang_xpu import discovery, ops
from tests.unit.imports import imported

ROOT = Path(sglang_xpu.__file__).parent

# What each layer may import, besides itself. "base" is the modules at the top level, and "integration" is the
# modules directly in that package: the entry points, which start everything in it, and `doctor`'s diagnosis.
BELOW_INTEGRATION = {"base", "ops", "adapters", "weights", "providers"}
CORE = BELOW_INTEGRATION | {"SGLang", "integration", "integration.core"}
FEATURES = CORE | {"integration.features"}
INTEGRATION = {
    "integration.core": CORE,
    "integration.features": CORE,
    "integration.fixes": FEATURES,
    "integration.models": FEATURES,
    "integration.peers": FEATURES,
    "integration.preview": FEATURES,
    "integration.diffusion": FEATURES | {"integration.fixes"},
}
MAY_IMPORT = {
    "base": set(),
    "weights": {"base"},
    "ops": {"base", "weights"},
    "simulator": {"base"},
    "adapters": {"base", "ops"},
    "providers": {"base", "weights", "ops"},
    **INTEGRATION,
    "integration": CORE | INTEGRATION.keys(),
    "bench": {"base", "weights", "ops", "providers", "integration", *INTEGRATION},
    "check": {"base", "weights", "integration.preview"},
    "cli": {*BELOW_INTEGRATION, "integration", *INTEGRATION, "bench", "check", "simulator"},
}
# Strings that spell a module's name, but that bring no code into the process.
NOT_IMPORTS = {
    ("check/findings.py", "sglang_xpu.simulator"),  # compared with the frames of a traceback
    ("cli/doctor/traps.py", "sglang.srt.platforms"),  # a group of entry points
    ("cli/demo/server.py", "sglang.launch_server"),  # the command that a user would type
}


def layer_of(name):
    """Returns the layer that holds a dotted name, or None for another project's."""
    package, *path = name.split(".")
    if package != "sglang_xpu":
        return "SGLang" if package == "sglang" else None
    if path == ["__main__"]:
        return "cli"
    return next((layer for layer in (".".join(path[:2]), ".".join(path[:1])) if layer in MAY_IMPORT), "base")


def imports_of(file, source):
    """Returns the layer of a file under src/sglang_xpu, and the names that it imports."""
    *folders, stem = "sglang_xpu", *Path(file).with_suffix("").parts
    package = ".".join(folders)
    module = package if stem == "__init__" else f"{package}.{stem}"
    return layer_of(module), {name for name in imported(source, module, package) if (file, name) not in NOT_IMPORTS}


def forbidden(layer, names):
    return {name for name in names if layer_of(name) not in {None, layer, *MAY_IMPORT[layer]}}


@functools.cache
def every_file():
    files = {str(path.relative_to(ROOT)): path.read_text() for path in ROOT.rglob("*.py")}
    return {file: imports_of(file, source) for file, source in files.items()}


def test_a_layer_imports_only_those_below_it():
    assert {(file, name) for file, found in every_file().items() for name in forbidden(*found)} == set()


def test_every_package_is_a_layer():
    folders = [path.parent for pattern in ("*/__init__.py", "integration/*/__init__.py") for path in ROOT.glob(pattern)]
    assert {".".join(folder.relative_to(ROOT).parts) for folder in folders} == MAY_IMPORT.keys() - {"base"}


def test_shipped_code_uses_no_mock():
    assert [file for file, (_, names) in every_file().items() if any("unittest" in name for name in names)] == []


@pytest.mark.parametrize(
    "planted",
    [
        "from sglang_xpu import cli",
        "def late():\n    import sglang_xpu.bench.tuner",
        "from ..features import lora",
        "from .. import diffusion",
        "importlib.import_module('sglang_xpu.integration.models.qwen3_5')",
        "importlib.import_module('..fixes', package=__package__)",
        "pkgutil.resolve_name('sglang_xpu.check.process:survey')",
        "TARGET = 'sglang_xpu.integration.preview.preload'",
        "ROOT = 'sglang_xpu.integration'\nload(f'{ROOT}.preview.{name}')",
        "ROOT = __name__.rsplit('.', 2)[0]\nload(ROOT + '.features')",
        "from sglang_xpu import integration\nload(f'{integration.__name__}.diffusion')",
        "run([sys.executable, '-m', 'sglang_xpu', 'doctor'])",
        "run([sys.executable, '-c', f'import sglang_xpu.simulator; print({value})'])",
    ],
)
def test_a_planted_import_of_a_higher_layer_is_found(planted):
    assert forbidden(*imports_of("integration/core/planted.py", planted))


@pytest.mark.parametrize("planted", ["__import__('sglang')", "load('sglang.srt.server_args')"])
def test_a_planted_import_of_sglang_outside_integration_is_found(planted):
    assert forbidden(*imports_of("ops/planted.py", planted))
    assert not forbidden(*imports_of("integration/core/planted.py", planted))


@pytest.mark.parametrize("family", sorted({path.parent.name for path in ROOT.glob("ops/*/__init__.py")} - {"core"}))
def test_a_family_has_the_usual_files(family):
    found = {name.rpartition(".")[2] for name in discovery.submodules(f"{ops.__name__}.{family}")}
    assert found - {"layout"} == {"spec", "reference", "fallback", "kernels", "cases"}
