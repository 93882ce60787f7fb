"""The README, the manual, the Dockerfile, the Makefile and the commands' advice describe one install."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from sglang_xpu import simulator
from sglang_xpu.cli import _packages, _torch
from sglang_xpu.cli.doctor import tested

pytestmark = pytest.mark.simulator  # the NVIDIA rig is sent no docs

ROOT = Path(__file__).parents[2]
TORCH = " ".join(_torch.REQUIREMENTS)
XPU_INDEX = f"--index-url {_packages.PYTORCH_INDEX}/xpu"


def read(name):
    return (ROOT / name).read_text().replace("\\\n", " ")


def test_every_page_installs_the_same_torch():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    found = {
        (page.name, line) for page in pages for line in re.findall(r"pip install (torch[^`\n]*)", page.read_text())
    }
    on_intel = f"{TORCH} {XPU_INDEX}"
    assert found >= {("README.md", on_intel), ("install.md", on_intel), ("install.md", TORCH)}
    assert {line for _, line in found} == {on_intel, TORCH}
    assert _packages.xpu_torch_command().endswith(on_intel)


def test_the_makefile_and_the_dockerfile_take_it_from_the_package():
    make = ["make", "--dry-run", "--always-make", f"PYTHON={shlex.quote(sys.executable)}", "lint"]
    assert f"pip install --no-warn-conflicts {TORCH} " in subprocess.check_output(make, cwd=ROOT, text=True)
    script = Path(_torch.__file__).name
    assert f"COPY src/sglang_xpu/cli/{script} /tmp/\n" in read("Dockerfile")
    assert f"pip install $(python /tmp/{script}) {XPU_INDEX}\n" in read("Dockerfile")


def test_the_image_is_sent_all_that_builds_the_package():
    project = tomllib.loads(read("pyproject.toml"))["project"]
    assert {"pyproject.toml", "src", project["readme"]} <= set(re.findall("^!(.*)", read(".dockerignore"), re.M))


def test_the_manual_and_the_image_have_every_system_package_that_a_command_asks_for():
    listed = re.search(r"sudo apt install (.*)", read("docs/install.md"))[1].split()
    in_image = re.findall(r"--no-install-recommends ([^&]*)", read("Dockerfile"))[-1].split()
    sources = "".join(path.read_text() for path in (ROOT / "src/sglang_xpu/cli").rglob("*.py"))
    sources = sources.replace("python{sysconfig.get_python_version()}", "python3")
    asked = {name for names in re.findall(r"apt install ([\w+ -]+)", sources) for name in names.split()}
    assert listed == in_image and {"intel-ocloc", "python3-dev"} <= asked <= set(listed)


def test_doctor_knows_the_versions_and_cards_of_the_table():
    section = read("docs/install.md").partition("## What ran where")[2].partition("\n## ")[0]
    versions, cards = (
        [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[2:]]
        for table in re.findall(r"(?:^\|.*\n)+", section, re.M)
    )
    kinds = {"Simulator": "xpu", "NVIDIA GPU": "cuda"}
    assert {(kinds[where], torch, triton) for torch, triton, _, where, *_ in versions} == {
        (kind, *pair) for kind, pairs in tested.VERSIONS.items() for pair in pairs.items()
    }
    assert f"torch=={versions[0][0]}" in _torch.REQUIREMENTS
    for names in [row[0] for row in cards], [card.name for card in simulator.CARDS.values()]:
        assert sorted(word for name in names for word in tested.CARDS if word in name) == sorted(tested.CARDS)
        assert len(names) == len(tested.CARDS)


def test_they_name_the_same_pythons():
    allowed = SpecifierSet(tomllib.loads(read("pyproject.toml"))["project"]["requires-python"])
    first, *_, last = allowed.filter(f"3.{minor}" for minor in range(30))
    for name in "README.md", "CONTRIBUTING.md", "docs/install.md", "Makefile":
        assert f"Python {first} to {last}" in read(name), name
