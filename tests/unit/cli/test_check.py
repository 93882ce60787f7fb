"""What `check` says of a model's files before it imports SGLang, and how it shrinks a configuration."""

import json

import pytest
import transformers

from sglang_xpu import cli, configuration
from sglang_xpu.check import miniature, shrinking

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no config.json"),
        (b"", "cannot be read as JSON"),
        (b'{"architectures": ["A"],}', "cannot be read as JSON"),
        (json.dumps(LLAMA).encode("utf-8-sig"), "BOM"),
        (json.dumps(LLAMA).encode("utf-16"), "in UTF-8"),
        (b"[" * 100_000, "cannot be read as JSON"),
        (b" " * (17 << 20), "larger than 16 MiB"),
        (b"[]", "not a JSON object"),
        (b'{"model_type": "llama"}', '"architectures"'),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**9}).encode(), "num_hidden_layers = 1000000000"),
        (json.dumps(LLAMA | {"text_config": {"num_experts": 10**6}}).encode(), "num_experts = 1000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_configuration_that_cannot_be_read_is_named(content, cause, tmp_path, capsys):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    assert cli.main(["check", str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err


def test_what_is_not_a_model_s_folder_is_named(tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "model.gguf").touch()
    for path, cause in ("", "holds an adapter"), ("model.gguf", "not a GGUF file"), ("absent", "There is no folder"):
        assert cli.main(["check", str(tmp_path / path), "--json"]) == 1
        assert cause in capsys.readouterr().err


def test_an_override_of_rope_keeps_its_theta_and_sets_its_type_under_either_name():
    saved = json.loads(transformers.Qwen3Config(rope_parameters={"rope_theta": 1e6}).to_json_string())
    for name in "type", "rope_type":
        changed = configuration.overridden(saved, {"rope_scaling": {name: "yarn", "factor": 4.0}})
        rope = configuration.read(changed).rope_parameters
        assert (rope["rope_type"], rope["rope_theta"]) == ("yarn", 1e6)


@pytest.mark.parametrize(("tp_size", "heads"), [(1, (7, 1)), (2, (14, 2))])
def test_a_miniature_keeps_its_heads_sizes_and_one_layer_of_each_kind(tp_size, heads, tmp_path):
    sizes = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4, "num_hidden_layers": 28}
    real = transformers.Qwen2Config(**sizes, use_sliding_window=True, sliding_window=4096, max_window_layers=2)
    fields = json.loads(real.to_json_string()) | {"architectures": ["Qwen2ForCausalLM"]}
    small = miniature.write(shrinking.shrunk(fields, miniature.lengths(real, 32768), tp_size, None), tmp_path).config
    assert (small.num_attention_heads, small.num_key_value_heads) == heads and small.hidden_size == 128 * heads[0]
    assert small.layer_types == ["full_attention", "full_attention", "sliding_attention"]
    assert small.sliding_window == 256 and miniature.lengths(real, 4096) == {}
