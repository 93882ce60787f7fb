"""A GGUF file is served as transformers serves its dequantised values."""

import functools
import io
import shutil
import string
from pathlib import Path

import pytest
import torch
import transformers

from sglang_xpu import configuration, integration
from sglang_xpu.check import process
from sglang_xpu.check.examination import Examination
from sglang_xpu.ops.core.spec import of_kind
from sglang_xpu.ops.matmul.spec import QuantMatmul
from sglang_xpu.weights.gguf import blocks, folder
from sglang_xpu.weights.refusal import Refusal
from tests.harness import (
    TOLERANCE,
    TORCH,
    EngineError,
    gguf_files,
    images,
    llama_cpp,
    models,
    quantised,
    reference,
    serve,
)
from tests.harness.child import Child
from tests.harness.quantised_loading import load, weights_of
from tests.harness.server import serve_http

pytestmark = pytest.mark.simulator

PROMPTS = [reference.prompt(40), reference.prompt(7, seed=1)]
ALL_BUT_ATTENTION = {"SGLANG_XPU_PROVIDER": "paged_attention=torch"}  # which is slow to interpret
LETTERS = list(string.ascii_lowercase.encode())
NEAR_TIE = 0.15  # llama.cpp's KV cache has 16 bits, and gpt-oss is served in bfloat16
SPECULATION = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 1, "speculative_eagle_topk": 1}
SPECULATION |= {"speculative_num_draft_tokens": 2}


@pytest.fixture(scope="module")
def child():
    with Child() as child:
        yield child


@pytest.fixture
def loads(child):
    return functools.partial(child.call, load)


def assert_same_weights(loads, made, tp_size=1, dtype="float32"):
    """Returns what the last GPU loaded."""
    for rank in range(tp_size):
        ours, twin = (loads(path, rank, tp_size=tp_size, dtype=dtype) for path in made)
        rounded = {name: values.to(twin.weights[name].dtype) for name, values in ours.weights.items()}
        # A norm to which the converter added 1 has lost its last bits.
        torch.testing.assert_close(rounded, twin.weights, rtol=1e-6, atol=2e-7)
    return ours


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_a_file_of_floats_is_an_unquantised_model(loads, kind):
    made = gguf_files.llama({"": kind})
    assert not assert_same_weights(loads, made).formats
    assert loads(made.folder, quantization="int4").formats


def test_each_gpu_loads_its_shard_of_mixed_types(loads):
    found = assert_same_weights(loads, gguf_files.llama(), tp_size=2)
    assert found.formats["model.layers.0.self_attn.qkv_proj.weight"].count(",") == 2


def test_sglang_s_flags_for_gguf_are_accepted_and_other_load_formats_are_not(loads):
    path = gguf_files.llama().folder
    assert loads(path, quantization="gguf", load_format="gguf").formats == loads(path, load_format="dummy").formats
    with pytest.raises(EngineError, match="--load-format pt cannot read a GGUF file"):
        loads(path, load_format="pt")


def test_loading_takes_little_more_memory_than_the_file(loads):
    made = gguf_files.llama({"": "Q4_0"}, hidden_size=256, intermediate_size=512, num_hidden_layers=8)
    found, plain = loads(made.folder, dtype="float16"), loads(made.twin, dtype="float16")
    assert found.peak <= 1.15 * found.final + plain.final / 8 < plain.peak / 2


def _as_tune_and_bench_see_it(path):
    integration.activate()
    from sglang_xpu.integration.core import unloaded
    from sglang_xpu.integration.preview import traffic

    formats = {spec.format.name for spec in of_kind(QuantMatmul, unloaded.specs(path, lora_rank=8))}
    return formats, traffic.of(path).bytes(1, 1)


def test_tune_and_bench_see_the_file_s_types(child):
    made = gguf_files.llama({"": "Q5_1"}, hidden_size=256, intermediate_size=256)
    (formats, step_bytes), (_, plain_bytes) = (child.call(_as_tune_and_bench_see_it, path) for path in made)
    assert formats == {blocks.codec("Q5_1").name}
    assert step_bytes / plain_bytes == pytest.approx(6 / 16, rel=0.05)  # the bits of a weight


def test_adapters_graphs_and_the_fused_step():
    made = gguf_files.llama({"attn_q": "Q4_0", "attn_k": "Q4_0", "attn_v": "Q4_0", "": "Q8_0"})
    with serve(
        made.folder,
        adapters={"a": models.adapter(made.twin)},
        graphs=True,
        env=ALL_BUT_ATTENTION,
    ) as engine:
        result = engine.compare(["a", None], PROMPTS, model=made.twin)
        ran = engine.since_launch()
    assert result.error < TOLERANCE < result.effect
    assert ran.replays and {"fused.qkv", "fused.swiglu"} <= set(ran.ops)


def test_the_file_alone_gives_chat_tools_and_sampling_defaults(tmp_path):
    """The file has no suffix, as in Ollama's store. Its template says that calls are written as Hermes writes them."""
    template = (
        "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    made = gguf_files.llama(metadata={"tokenizer.chat_template": template, "general.sampling.top_k": 1})
    path = gguf_files.copy_of(made, tmp_path, name="sha256-0")
    chat = {"model": str(path), "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    tool = {"name": "wave", "strict": True, "parameters": {"type": "object", "properties": {}}}
    with serve_http(path, env=TORCH) as server:

        def answer(**more):
            return server.http.post("/v1/chat/completions", json=chat | more).raise_for_status().json()

        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == [str(path)]
        greedy = answer(temperature=0)
        assert answer()["choices"] == greedy["choices"]
        assert greedy["usage"]["prompt_tokens"] == 3 + len("user\nHi\nassistant\n")
        ended = answer(logit_bias={gguf_files.TOKENS.index("<|endoftext|>"): 100})
        assert ended["choices"][0]["finish_reason"] == "stop"
        # The grammar allows any amount of white space and arguments, in which a random model would get lost.
        terse = {
            "logit_bias": dict.fromkeys(b" \t\n\r", -100) | dict.fromkeys(b"<}", 50),
            "max_tokens": 200,
            "parallel_tool_calls": False,
        }
        called = answer(tools=[{"type": "function", "function": tool}], tool_choice="required", **terse)
        assert called["choices"][0]["finish_reason"] == "tool_calls", called
        assert called["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "wave"


@pytest.mark.full
def test_check_reads_the_header(tmp_path):
    process.preload()
    findings = Examination(gguf_files.llama().folder, [], tmp_path, print).run(False)
    found = {(each.subject, each.status) for each in findings}
    assert {("memory", "right"), ("files", "right"), ("text", "right")} <= found
    assert {status for _, status in found} <= {"right", "unchecked"}


def dtype_for(name):
    return "bfloat16" if name == "gpt_oss" else "float32"  # on an XPU, SGLang serves gpt-oss in no other


def margins_below_the_best(engine, prompt, text):
    """Returns how far each letter of `text` is, in logprob, below the unused letter that the engine prefers there."""
    ids = list((prompt + text).encode())
    options = {"return_logprob": True, "logprob_start_len": len(prompt) - 1, "token_ids_logprob": LETTERS}
    output = engine.generate(input_ids=ids, sampling_params={"max_new_tokens": 1}, **options)["meta_info"]
    rows = zip(output["input_token_ids_logprobs"][1:], output["input_token_logprobs"][1:], strict=True)
    return [
        max(logprob for logprob, token, _ in letters if chr(token) not in text[:position]) - chosen
        for position, (letters, (chosen, *_)) in enumerate(rows)
    ]


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in llama_cpp.MODELS if name not in llama_cpp.PROCESSORS])
def test_each_architecture_matches_transformers_and_llama_cpp(name):
    made, prompt = llama_cpp.quantised(name), "THE QUICK BROWN FOX"
    with serve(made.folder, env=TORCH, dtype=dtype_for(name)) as engine:
        assert engine.compare([None, None], PROMPTS, model=made.twin).error < reference.bound(
            made.twin, dtype_for(name)
        )
        if name not in llama_cpp.TOO_NEW_FOR_THE_PROGRAMS:
            margins = margins_below_the_best(engine, prompt, llama_cpp.greedy_letters(made.folder, prompt, 20))
            assert len(margins) == 20 and max(margins) < NEAR_TIE and margins.count(0) >= 15


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in llama_cpp.MODELS if name != "gemma4"])
def test_each_architecture_s_weights_on_two_gpus(loads, name):
    """The dense Gemma 4 is left out: its layers that share a KV cache have a k and a v that nothing fills."""
    found = assert_same_weights(loads, llama_cpp.quantised(name), tp_size=2, dtype=dtype_for(name))
    assert found.formats and "take 16 bits" not in found.log


@pytest.mark.full
def test_gpt_oss_s_configuration_is_exact():
    """bfloat16 would hide a small fault, so transformers runs the same weights under both configurations."""
    made, inputs = llama_cpp.quantised("gpt_oss"), reference.text(PROMPTS[0])
    fields = configuration.parsed(folder.for_model(made.folder) / "config.json")
    del fields["quantization_config"]
    ours = transformers.GptOssForCausalLM.from_pretrained(made.twin, config=configuration.read(fields), dtype="float32")
    right = reference.scores(reference.load_network(made.twin), inputs)
    assert (reference.scores(ours, inputs) - right).abs().max() < TOLERANCE


def draft_weights(scheduler):
    """The draft borrows the main model's embedding and head, so only its own weights are returned."""
    weights, _ = weights_of(scheduler.draft_worker.draft_worker.draft_runner.model)
    return {name: values for name, values in weights.items() if not ("embed_tokens" in name or "lm_head" in name)}


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_mtp_layer_is_a_draft_model(name):
    made, drafted = llama_cpp.quantised(name), []
    for path in made:
        with serve(path, env=TORCH, **SPECULATION) as engine:
            assert engine.compare([None], PROMPTS[:1], new_tokens=8, model=made.twin).error < TOLERANCE
            drafted.append(engine.in_workers(draft_weights)[0])
    torch.testing.assert_close(*drafted, rtol=1e-6, atol=2e-7)


@pytest.mark.full
def test_an_mtp_layer_in_a_file_of_its_own():
    made, draft = llama_cpp.quantised("qwen3_5"), f"{llama_cpp.converted('qwen3_5')}.mtp"
    with serve(made.folder, env=TORCH, speculative_draft_model_path=draft, **SPECULATION) as engine:
        assert engine.compare([None], PROMPTS[:1], new_tokens=8, model=made.twin).error < TOLERANCE
        fc = engine.in_workers(draft_weights)[0]["fc.weight"]
    assert torch.equal(fc, quantised.tensors(llama_cpp.original("qwen3_5"))["mtp.fc.weight"])


@pytest.mark.full
def test_k_quants_in_qwen3_5_s_fused_step_with_an_adapter():
    """The columns of out_proj are reordered within their super-blocks, and the kernels read the result."""
    made = llama_cpp.quantised("qwen3_5")
    adapters, env = {"a": models.adapter(made.twin, target_modules="all-linear")}, ALL_BUT_ATTENTION
    with serve(made.folder, adapters=adapters, env=env) as engine:
        result = engine.compare(["a"], [reference.prompt(3)], new_tokens=2, model=made.twin)
        ran = engine.since_launch()
    assert result.error < TOLERANCE < result.effect
    assert {"fused.qkv", "fused.gdn", "fused.swiglu"} <= set(ran.ops)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "prompt", "size"),
    [("qwen3_5_with_images", images.PROMPT, (288, 256)), ("gemma3_with_images", "See<start_of_image>What?", (56, 56))],
)
def test_the_mmproj_file_beside_a_model_gives_it_sight(name, prompt, size):
    """The images have sizes that the processors keep."""
    made, pictures = llama_cpp.quantised(name), [images.noise(seed, 96).resize(size) for seed in (0, 1)]
    pictures[0].save(file := io.BytesIO(), "PNG")
    with serve(made.folder, env=TORCH, skip_tokenizer_init=False, enable_multimodal=True) as engine:
        options = {"image_data": file.getvalue(), "return_logprob": True, "token_ids_logprob": LETTERS}
        output = engine.generate(prompt, {"max_new_tokens": 1}, **options)["meta_info"]
    served = torch.tensor([logprob for logprob, *_ in output["output_token_ids_logprobs"][0]])
    processor, network = transformers.AutoProcessor.from_pretrained(made.twin), reference.load_network(made.twin)
    inputs = (processor(text=[prompt], images=[picture], return_tensors="pt") for picture in pictures)
    right, other = ((reference.forward(network, each)[-1, LETTERS] - served).abs().max() for each in inputs)
    assert right < TOLERANCE < other / 10


@pytest.mark.full
def test_an_mmproj_file_is_left_out_if_it_is_another_model_s_and_refused_if_it_is_damaged(tmp_path, caplog):
    made = llama_cpp.quantised("qwen3_5_with_images")
    path, own = gguf_files.copy_of(made, tmp_path), Path(made.folder).with_name("mmproj-model.gguf")
    shutil.copy(Path(llama_cpp.quantised("gemma3_with_images").folder).with_name(own.name), tmp_path)
    assert "vision_config" not in configuration.parsed(folder.for_model(str(path)) / "config.json")
    assert "only text is served" in caplog.text
    (tmp_path / own.name).write_bytes(own.read_bytes().replace(b"mm.2.bias", b"mm.3.bias"))
    with pytest.raises(Refusal, match=r"mmproj-model.gguf, the tensor mm.2.bias is missing"):
        folder.for_model(str(path))
