"""A GGUF model is served under the name that the user typed, and a model of Ollama's follows its Modelfile."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_xpu.check import files
from tests.harness import TOLERANCE, TORCH, gguf_files, gguf_stores, in_child, llama_cpp_text, models, serve, tokenising
from tests.harness.server import serve_http

pytestmark = pytest.mark.simulator

NAME, GO_TEMPLATE = "tiny:1b", "{{ .System }} USER: {{ .Prompt }} ASSISTANT:"
HELLO = {"role": "user", "content": "Hi"}


def ollama_store(store, made, **layers):
    """Returns the environment in which `made` is Ollama's model NAME."""
    data = Path(made.folder).read_bytes()
    gguf_stores.ollama_model(store, "registry.ollama.ai/library/tiny/1b", model=data, template=GO_TEMPLATE, **layers)
    return TORCH | {"OLLAMA_MODELS": str(store)}


def post(server, route, **fields):
    return server.http.post(route, json={"model": NAME} | fields).raise_for_status().json()


def prompt_of(server, *messages):
    ids = post(server, "/v1/tokenize", messages=list(messages))["tokens"]
    return gguf_files.tokenizer().decode(ids).replace("<|im_start|>", "").replace("<|im_end|>", "").split("\n")[:-2]


def test_a_model_of_ollama_s_follows_its_modelfile(tmp_path):
    made = gguf_files.llama()
    parameters = {"top_k": 1, "stop": ["z"], "num_predict": 3, "presence_penalty": 2, "num_ctx": 64}
    earlier = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    env = ollama_store(tmp_path, made, params=parameters, system="Be brief.", messages=earlier)
    with serve_http(NAME, env=env, lora_paths=[f"a={models.adapter(made.twin)}"]) as server:

        def choice(**more):
            return post(server, "/v1/chat/completions", messages=[HELLO], **more)["choices"][0]

        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == [NAME, "a"]
        rest = ["user", "Q", "assistant", "A", "user", "Hi"]
        assert prompt_of(server, HELLO) == ["system", "Be brief.", *rest]
        assert prompt_of(server, {"role": "system", "content": "Mine."}, HELLO) == ["system", "Mine.", *rest]

        only_z = {"logit_bias": {ord("z"): 100}}
        assert choice(**only_z)["matched_stop"] == "z"
        assert choice(**only_z, stop="y")["message"]["content"] == "zzz"
        assert choice(**only_z, stop="y", max_tokens=2)["message"]["content"] == "zz"
        assert choice() == choice(temperature=0)
        assert choice(logprobs=True, model=f"{NAME}:a") == choice(logprobs=True, model="a") != choice(logprobs=True)

        reply = post(server, "/api/chat", messages=[HELLO], stream=False)
        assert (reply["model"], reply["message"]["content"]) == (NAME, choice()["message"]["content"])
        assert "Modelfile: num_ctx." in server.log and "uses the GGUF file's own chat template" in server.log


@pytest.mark.full
def test_a_model_with_only_ollama_s_template_needs_a_chat_template(tmp_path):
    made = gguf_files.llama(metadata={"tokenizer.chat_template": " "})
    path = gguf_files.copy_of(made, tmp_path, lambda data: data.replace(b"tokenizer.chat_t", b"tokenizer.some_t"))
    env = ollama_store(tmp_path, made._replace(folder=path), system="Be brief.")
    with serve_http(NAME, env=env) as server:
        for route in "/v1/chat/completions", "/api/chat":
            refused = server.http.post(route, json={"model": NAME, "messages": [HELLO], "stream": False})
            assert refused.status_code == 400 and "--chat-template" in refused.text
        assert post(server, "/v1/completions", prompt="Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
        assert "launch with --chat-template" in server.log
    (template := tmp_path / "chatml.jinja").write_text(tokenising.CHATML)
    with serve_http(NAME, env=env, chat_template=template) as server:
        assert prompt_of(server, HELLO) == ["system", "Be brief.", "user", "Hi"]
        assert "cannot follow" not in server.log


@pytest.mark.full
def test_an_engine_serves_a_split_model_from_the_hub_and_then_offline(tmp_path):
    made, name = gguf_files.llama(), "maker/tiny-GGUF:Q8_0"
    parts = {path.name: path.read_bytes() for path in llama_cpp_text.split(made.folder, tmp_path / "tiny-Q8_0")}
    with gguf_stores.hub({"maker/tiny-GGUF": parts | {"tiny-Q4_0.gguf": b"GGUF"}}) as (url, fetched):
        for offline in "0", "1":
            env = TORCH | {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": offline}
            with serve(name, env=env, fresh=True, download_dir=str(tmp_path / "downloads")) as engine:
                assert engine.compare([None], model=made.twin).error < TOLERANCE
            assert fetched == list(parts) and len(parts) > 1


def test_check_ignores_a_config_that_lies_beside_a_gguf_file(tmp_path):
    gguf_files.copy_of(gguf_files.llama(), tmp_path)
    (tmp_path / "config.json").write_text("{}")
    assert files._fetch(str(tmp_path), None) == files.gguf_folder(str(tmp_path), None) / "config.json"


def _specs_to_measure(model):
    from sglang_xpu.cli import _measuring

    _measuring.add_model_arguments(parser := argparse.ArgumentParser())
    return _measuring.specs(parser.parse_args(["--model", model]))


@pytest.mark.full
def test_check_tune_and_bench_take_ollama_s_name(tmp_path):
    made = gguf_files.llama()
    env = ollama_store(tmp_path, made)
    assert in_child(_specs_to_measure, NAME, env=env) == in_child(_specs_to_measure, made.folder, env=env)
    command = [sys.executable, "-m", "sglang_xpu", "check", NAME]
    checked = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert checked.returncode == 0 and "q5_1" in checked.stdout, checked.stdout + checked.stderr
