"""Installs the package outside the checkout, runs `setup`, and serves an adapter over HTTP from there.

The new environment borrows the large packages through a .pth file, whose targets no installer will change.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import in_child, models, plain_environment, reference, tokenising
from tests.harness.requirements import closure
from tests.harness.server import free_port, wait_until_serving

pytestmark = pytest.mark.simulator

ROOT = Path(__file__).parents[2]
MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}

# SGLang's server with forked workers, which saves two imports of it.
FORKING = """
import multiprocessing, runpy
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda *args, **kwargs: None
runpy.run_module("sglang.launch_server", run_name="__main__")
"""


class Environment:
    def __init__(self, root, maker, borrowed):
        self.root, self.bin = root, root / "venv/bin"
        self.variables = plain_environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        del self.variables["PYTHONPATH"]
        self.run(sys.executable, "-m", maker, *(["venv", "--python", sys.executable] if maker == "uv" else []), "venv")
        (self.site,) = root.glob("venv/lib/*/site-packages")
        (root / "borrowed").mkdir()
        for wheel in map(importlib.metadata.distribution, borrowed):
            for top in {file.parts[0] for file in wheel.files} - {"..", "__pycache__"}:
                if not (root / "borrowed" / top).exists():
                    (root / "borrowed" / top).symlink_to(wheel.locate_file(top))
        (self.site / "borrowed.pth").write_text(str(root / "borrowed"))

    def run(self, *command):
        result = subprocess.run(command, cwd=self.root, env=self.variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def set_up_twice(self):
        self.run(self.bin / "sglang-xpu", "setup")
        first = {path.name: path.stat().st_mtime_ns for path in self.site.glob("*.dist-info")}
        self.run(self.bin / "sglang-xpu", "setup")
        assert first == {path.name: path.stat().st_mtime_ns for path in self.site.glob("*.dist-info")}
        assert not [name for name in first if re.match("torch-|triton|nvidia|cuda", name)]
        assert not (self.site / "sgl_kernel").exists()


@pytest.fixture(scope="module")
def chat_model():
    """A tiny Llama with a tokenizer of single bytes and a chat template."""
    base = models.llama(vocab_size=272, eos_token_id=256)
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}>"
    return tokenising.with_tokenizer(base, template, ("</s>",)), models.adapter(base)


def _serve_and_ask(environment, program, model, adapter):
    import httpx

    port = free_port()
    command = [environment.bin / "sglang-xpu", "simulate", environment.bin / "python", *program]
    command += ["--model-path", model, "--served-model-name", "tiny", "--lora-paths", f"a={adapter}"]
    command += ["--dtype", "float32", "--max-total-tokens", "512", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--skip-server-warmup", "--constrained-json-disable-any-whitespace"]
    log = environment.root / "log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=environment.root, env=environment.variables, stdout=output, stderr=output
        )
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300)
    wait_until_serving(http, server, log)

    def ask(**request):
        reply = http.post("/v1/chat/completions", json={"messages": MESSAGES, "temperature": 0} | request)
        assert reply.is_success, reply.text
        return reply.json()["choices"][0]

    adapted = ask(model="tiny:a", max_tokens=3, logprobs=True, return_token_ids=True)
    served = [token["logprob"] for token in adapted["logprobs"]["content"]]
    ids = adapted["prompt_token_ids"] + adapted["response_token_ids"]
    error, effect = (
        max(abs(ours - right) for ours, right in zip(served, reference.logprobs(model, folder, ids)[-3:], strict=True))
        for folder in (adapter, None)
    )
    assert error < 1e-4 and effect > 0.05 and len(adapted["prompt_token_ids"]) == len("user: Hi\n>")
    assert re.fullmatch("[0-9]x", ask(model="tiny", regex="[0-9]x")["message"]["content"])
    shaped = ask(model="tiny", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}})
    assert json.loads(shaped["message"]["content"]) in ({"a": True}, {"a": False})
    assert "LoRA backend xpu" in log.read_text() and "lora.linear=triton" in log.read_text()


def _build_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("sglang_xpu-*-py3-none-any.whl")
    return wheel


def test_from_a_wheel_with_pip(tmp_path, chat_model):
    everything = {wheel.name for wheel in importlib.metadata.distributions()} - {"sglang-xpu", "pip"}
    environment = Environment(tmp_path, "venv", everything)
    environment.run(environment.bin / "pip", "install", _build_wheel(tmp_path))
    environment.set_up_twice()
    assert (environment.site / "sglang_xpu/integration").is_dir()
    in_child(_serve_and_ask, environment, ["-c", FORKING], *chat_model)


@pytest.mark.full
def test_from_a_git_url_with_uv_and_nothing_but_torch(tmp_path, chat_model):
    environment = Environment(tmp_path, "uv", closure(["torch", "torchvision", "pluggy", "psutil"]))
    # uv does not see borrowed packages, and would fetch torch again.
    environment.run("uv", "pip", "install", "--python", environment.bin / "python", "--no-deps", f"git+{ROOT.as_uri()}")
    environment.set_up_twice()
    assert (environment.site / "sglang/srt").is_dir() and not (environment.site / "pip").exists()
    in_child(_serve_and_ask, environment, ["-m", "sglang.launch_server"], *chat_model)
