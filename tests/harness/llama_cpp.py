"""GGUF files from llama.cpp's own converter and llama-quantize, with twins, and llama.cpp's own greedy text.

A twin is the original model with the `gguf` package's dequantised values. It owes nothing to our reading of the
converter: every matrix element of the original is distinct, so the converter's F32 file shows where each one went.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.harness import gguf_files, models, rig
from tests.harness.building import as_on_the_hub, edit_config, once, variant
from tests.harness.quantised import Made
from tests.harness.quantised_producers import ENVIRONMENTS, SCRIPTS

SOURCE, PROGRAMS = ENVIRONMENTS / "llama.cpp/source", ENVIRONMENTS / "llama.cpp/programs/bin"
LARGEST_WEIGHT = 0.1

# K-quants need rows of 256.
WIDE = models.BASE | {"vocab_size": len(gguf_files.TOKENS), "hidden_size": 256, "intermediate_size": 256}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
HYBRID = WIDE | {"size": 64, "linear_num_value_heads": 8, "num_attention_heads": 4, "mtp_num_hidden_layers": 1}
GEMMA = WIDE | {"tie_word_embeddings": True, "head_dim": 64, "sliding_window": 8}
GEMMA_MARKS = {"boi": "start", "eoi": "end"}
PIXELS = {"image_mean": [0.375, 0.5, 0.625], "image_std": [0.25, 0.5, 0.75]}
GEMMA4 = GEMMA | models.WINDOW | {"global_head_dim": 128, "vocab_size_per_layer_input": WIDE["vocab_size"]}


def _ministral3():
    rope = YARN | {"original_max_position_embeddings": 8, "factor": 64.0, "llama_4_scaling_beta": 0.1}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
    return as_on_the_hub(hf.Ministral3Config(**WIDE, head_dim=64, rope_parameters=rope))


def _granite():
    scales = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
    return as_on_the_hub(hf.GraniteConfig(**WIDE | scales, logits_scaling=2.0))


def _phi4_mini():
    factors = {"short_factor": [1 + pair / 8 for pair in range(24)], "long_factor": [4.0] * 24}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75} | factors
    return as_on_the_hub(hf.Phi3Config(**WIDE, original_max_position_embeddings=256, rope_parameters=rope))


def _gemma3_text():
    full = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
    rope = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    fields = GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 64}
    return hf.Gemma3TextConfig(**fields, rope_parameters=rope)


def _gemma3_with_images():
    """As in many published files, the image token lies just beyond the vocabulary."""
    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 56, "patch_size": 14, "vision_use_head": False}
    ids = {f"{role}_token_index": gguf_files.TOKENS.index(f"<{word}_of_image>") for role, word in GEMMA_MARKS.items()}
    ids |= {"image_token_index": len(gguf_files.TOKENS)}
    config = hf.Gemma3Config(text_config=_gemma3_text(), vision_config=tower, mm_tokens_per_image=4, **ids)
    return variant(as_on_the_hub(config, hf.AutoModelForImageTextToText), "as published", _as_published_gemma3)


def _as_published_gemma3(folder):
    """The converter knows only the published names. It always rounds the projection to float16."""
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
    projection = weights["multi_modal_projector.mm_input_projection_weight"]
    projection.copy_((0.2 * torch.randn(projection.shape, generator=torch.Generator().manual_seed(0))).half())
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _gemma3_processor():
    words = gguf_files.tokenizer()
    marks = {f"{role}_token": f"<{word}_of_image>" for role, word in GEMMA_MARKS.items()}
    marks |= {"image_token": "<image_soft_token>"}
    words = hf.PreTrainedTokenizerFast(tokenizer_object=words.backend_tokenizer, extra_special_tokens=marks)
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56}, **PIXELS)
    return hf.Gemma3Processor(images, words, image_seq_length=4)


def _qwen3_5_with_images():
    def set_ids(folder):
        words = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        edit_config(
            folder, **{f"{role}_token_id": gguf_files.TOKENS.index(f"<|{word}|>") for role, word in words.items()}
        )

    return variant(models.qwen3_5_with_images(**HYBRID | {"mtp_num_hidden_layers": 0}), "ids", set_ids)


def _qwen3_5_processor():
    images = hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 65536, "longest_edge": 16777216}, **PIXELS)
    return hf.Qwen3VLProcessor(images, gguf_files.tokenizer(), hf.Qwen3VLVideoProcessor())


def _gemma4():
    """The last two layers share the KV cache of the first two, and have wider MLPs."""
    layers = {"num_hidden_layers": 4, "layer_types": models.WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2}
    fields = {"hidden_size_per_layer_input": 64, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
    return as_on_the_hub(hf.Gemma4TextConfig(**GEMMA4 | layers | fields), edit=_gemma4_scales)


def _gemma4_moe():
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
    fields = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return as_on_the_hub(hf.Gemma4TextConfig(**GEMMA4 | experts | fields), edit=_gemma4_scales)


def _gemma4_scales(name, weight):
    """The scales start at 1. Gemma 4 does not scale its scores, so its trained key norms are small."""
    if name.endswith("k_norm.weight"):
        return weight / 8
    return weight + 0.2 * torch.randn_like(weight) if name.endswith(("scale", "scalar")) else weight


def _gpt_oss():
    """It is served only in bfloat16. Every token takes all the experts, so no rounding can change a route."""
    fields = WIDE | models.WINDOW | {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4}
    config = hf.GptOssConfig(**fields, rope_parameters=YARN | {"truncate": False})
    return as_on_the_hub(config, edit=_expert_biases, swiglu_limit=7.0)


def _expert_biases(name, weight):
    return 0.2 * torch.randn_like(weight) if name.endswith("proj_bias") else weight


def _qwen3_5_moe():
    return models.qwen3_5_with_draft(**HYBRID | EXPERTS, shared_expert_intermediate_size=256)


# For each model: its recipe, and more arguments for the converter.
MODELS = {
    "llama3": (lambda: models.llama(**WIDE, rope_parameters=dict(gguf_files.LLAMA3_ROPE)), []),
    "mistral": (lambda: as_on_the_hub(hf.MistralConfig(**WIDE, head_dim=128, sliding_window=None)), ["--fuse-qkv"]),
    "ministral3": (_ministral3, []),
    "granite": (_granite, []),
    "qwen2": (lambda: models.qwen2(**WIDE | {"tie_word_embeddings": True}, rope_parameters=dict(YARN)), []),
    "qwen3": (lambda: models.qwen3(**WIDE, head_dim=128), []),
    "qwen3_moe": (lambda: models.qwen3_moe(**WIDE | EXPERTS), []),
    "qwen3_5": (lambda: models.qwen3_5_with_draft(**HYBRID), ["--unmerged"]),
    "qwen3_5_merged": (lambda: models.qwen3_5_with_draft(**HYBRID), []),
    "qwen3_5_moe": (_qwen3_5_moe, ["--fuse-gate-up-exps"]),
    "gemma3": (lambda: as_on_the_hub(_gemma3_text()), []),
    "gemma4": (_gemma4, []),
    "gemma4_moe": (_gemma4_moe, []),
    "gpt_oss": (_gpt_oss, []),
    "phi4_mini": (_phi4_mini, []),
    "gemma3_with_images": (_gemma3_with_images, []),
    "qwen3_5_with_images": (_qwen3_5_with_images, ["--no-mtp", "--unmerged"]),
}
PROCESSORS = {"gemma3_with_images": _gemma3_processor, "qwen3_5_with_images": _qwen3_5_processor}

TOO_NEW_FOR_THE_PROGRAMS = ("qwen3_5_merged",)  # conda-forge's build can quantise these files, but not run them


def _require(path):
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. `make producers` installs it.")
    return path


def _run(*command):
    done = subprocess.run(command, env=rig.plain_environment(), stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def _matrices(weights):
    return [
        name
        for name in sorted(weights)
        if weights[name].ndim > 1 and not name.endswith(("bias", "conv1d.weight", "input_projection_weight"))
    ]


def original(name):
    """Returns the model's folder, with a tokenizer. No two elements of its matrices are equal."""

    def change(folder):
        weights = load_file(folder / "model.safetensors")
        sizes = {key: weights[key].numel() for key in _matrices(weights)}
        values = torch.linspace(-LARGEST_WEIGHT, LARGEST_WEIGHT, sum(sizes.values()), dtype=torch.float64).float()
        assert (values.diff() > 0).all()
        values = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
        for key, part in zip(sizes, values.split(list(sizes.values())), strict=True):
            weights[key] = part.view_as(weights[key]).clone()
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        if name in PROCESSORS:
            processor = PROCESSORS[name]()
            processor.image_processor.save_pretrained(folder)
            (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
        gguf_files.tokenizer().save_pretrained(folder)

    return variant(MODELS[name][0](), "distinct", change)


def converted(name):
    """Returns the converter's F32 file. The converter is slow to import, so one run converts every model.

    The names of a model's mmproj files add ".f32" and ".q8_0" to that file's. The file that holds only
    Qwen3.5's MTP layer adds ".mtp".
    """

    def write(folder):
        jobs = [
            [original(each), "--outtype", "f32", "--outfile", f"{folder}/{each}.gguf", *more]
            for each, (_, more) in MODELS.items()
        ]
        jobs += [
            [original(each), "--mmproj", "--outtype", kind, "--outfile", f"{folder}/{each}.gguf.{kind}"]
            for each in PROCESSORS
            for kind in ("f32", "q8_0")
        ]
        jobs += [[original("qwen3_5"), "--mtp", "--outtype", "f32", "--outfile", f"{folder}/qwen3_5.gguf.mtp"]]
        _run(sys.executable, SCRIPTS / "by_llama_cpp.py", _require(SOURCE), json.dumps(jobs))

    return f"{once('converted by llama.cpp', write)}/{name}.gguf"


def quantised(name, kind=None):
    """Returns the file that llama-quantize makes of a model, and its twin. The default is the usual published type."""
    kind = kind or ("MXFP4_MOE" if name == "gpt_oss" else "Q4_K_M")

    def change(folder):
        (folder / "file").mkdir()
        _run(_require(PROGRAMS / "llama-quantize"), converted(name), folder / "file/model.gguf", kind, "1")
        pairs = [(converted(name), folder / "file/model.gguf")]
        if name in PROCESSORS:
            shutil.copyfile(f"{converted(name)}.q8_0", folder / "file/mmproj-model.gguf")
            pairs.append((f"{converted(name)}.f32", folder / "file/mmproj-model.gguf"))
            PROCESSORS[name]().save_pretrained(folder)
        weights = load_file(folder / "model.safetensors")
        _take_values(weights, *zip(*pairs, strict=True))
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    folder = variant(original(name), kind, change)
    return Made(f"{folder}/file/model.gguf", folder)


def _take_values(weights, exact_files, rounded_files):
    """Replaces each of the original's values with what quantisation made of it."""
    names = _matrices(weights)
    before = {tensor.name: tensor for path in exact_files for tensor in gguf.GGUFReader(path).tensors}
    values = torch.cat([weights[name].flatten() for name in names])
    ascending, places = values.sort()
    for tensor in (tensor for path in rounded_files for tensor in gguf.GGUFReader(path).tensors):
        if tensor.tensor_type != before[tensor.name].tensor_type:
            wanted = torch.tensor(before[tensor.name].data).flatten()
            found = torch.searchsorted(ascending, wanted)
            assert torch.equal(ascending[found], wanted), tensor.name
            values[places[found]] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).flatten()
    for name, part in zip(names, values.split([weights[name].numel() for name in names]), strict=True):
        weights[name] = part.view_as(weights[name]).clone()


def greedy_letters(path, prompt, count):
    """Returns llama.cpp's greedy continuation of `prompt`, in which each letter from a to z may come once.

    Without that limit, a random model repeats one token, which a wrong model would do too. llama.cpp
    dequantises the file first. Otherwise it would round activations to 8 bits, which can flip a random router.
    """
    options = ["--temp", "0", "--grammar", "root ::= [a-z]+", "--ignore-eos", "-no-cnv", "--no-display-prompt"]
    options += ["--presence-penalty", "100"]
    sizes = ["-n", str(count), "-c", "128", "-t", "1", "--no-warmup"]
    program = _require(PROGRAMS / "llama-completion")
    _run(
        PROGRAMS / "llama-quantize",
        "--allow-requantize",
        path,
        floats := Path(path).parent.with_name("dequantised"),
        "F32",
        "1",
    )
    for _ in range(20):  # the program often exits before its logging thread has printed the end of the text
        if (text := _run(program, "-m", floats, "-p", prompt, *options, *sizes).decode()).endswith("\n"):
            return text.strip()
    raise AssertionError(f"llama-completion never finished its output: {text!r}")
