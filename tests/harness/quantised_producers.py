"""Checkpoints from auto-round, gptqmodel, llmcompressor and ModelOpt, with twins that hold the producer's own values.

Each runs a script in producers/, without the simulator. They are slow to import, so one run makes a whole batch. The
last three need other packages or versions, so `make test-full` gives them environments of their own.

None of them fits on the NVIDIA rig. `python -m tests.harness.quantised_producers` packs a few checkpoints for it.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from tests.harness import building, models, quantised, rig, tokenising
from tests.harness.quantised import Made, qwen3_moe

SCRIPTS = Path(__file__).parent / "producers"
ENVIRONMENTS = Path(os.environ.get("PRODUCERS") or Path(sys.prefix, "producers"))
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "GPTQMODEL_CPU_WORKERS": "2",  # it cannot start with the one that it picks on two cores
    "GPTQMODEL_DISABLE_PACK_EXT": "1",  # these two would each compile C++ for minutes
    "TORCH_COMPILE_DISABLE": "1",
}


def llama():
    return quantised.llama(intermediate_size=256)


def wide_moe():
    return qwen3_moe(moe_intermediate_size=128)


def qwen3_5_moe():
    return quantised.qwen3_5(moe=True)


BY_LAYER = {"v_proj": {"bits": 8}, "up_proj": {"group_size": 32}, "o_proj": {"bits": 16}, "lm_head": {"bits": 4}}
DYNAMIC = {"-:.*o_proj": {}, "+:.*(down|v)_proj": {"bits": 8, "group_size": 32}}
G64, ASYMMETRIC = {"group_size": 64}, {"group_size": 64, "sym": False}
BATCHES = [
    ("auto_round", {
        "auto-round": (llama, G64 | {"format": "auto_round"}),
        "auto-round, by layer": (llama, G64 | {"format": "auto_round", "layer_config": BY_LAYER}),
        "auto-round, 8 bits": (llama, G64 | {"format": "auto_round", "bits": 8}),
        "awq": (llama, ASYMMETRIC | {"format": "auto_awq"}),
        "gptq, asymmetric": (llama, ASYMMETRIC | {"format": "auto_gptq"}),
        "auto-round, asymmetric MoE": (qwen3_moe, ASYMMETRIC | {"format": "auto_round"}),
    }),
    ("auto_round", {
        "auto-round, Qwen3.5": (quantised.qwen3_5, G64 | {"format": "auto_round"}),
        "gptq, Qwen3.5 MoE": (qwen3_5_moe, G64 | {"format": "auto_gptq"}),
        "auto-round, true zeros": (llama, ASYMMETRIC | {"format": "auto_round:gptqmodel"}),
        "gptq, whole rows": (llama, {"format": "auto_gptq", "group_size": -1}),
        "gptq, a short last group": (quantised.llama, {"format": "auto_gptq", "group_size": 128}),
        "awq, symmetric": (llama, G64 | {"format": "auto_awq"}),
    }),
    ("gptqmodel", {
        "gptqmodel, act-order": (llama, ASYMMETRIC | {"bits": 4, "desc_act": True}),
        "gptqmodel, v2 and dynamic": (llama, ASYMMETRIC | {"bits": 4, "format": "gptq_v2", "dynamic": DYNAMIC}),
        "gptqmodel, 8 bits": (llama, ASYMMETRIC | {"bits": 8}),
        "gptqmodel, act-order MoE": (wide_moe, G64 | {"bits": 4, "desc_act": True}),
    }),
    ("llmcompressor", {
        "llmcompressor, W4A16_ASYM": (llama, {"scheme": "W4A16_ASYM", "calibrated": True}),
        "llmcompressor, W8A8": (llama, {"scheme": "W8A8"}),
        "llmcompressor, FP8_DYNAMIC": (llama, {"scheme": "FP8_DYNAMIC"}),
        "llmcompressor, W4A16 MoE": (wide_moe, {"scheme": "W4A16"}),
        "llmcompressor, FP8_BLOCK MoE": (wide_moe, {"scheme": "FP8_BLOCK"}),
        "llmcompressor, NVFP4A16": (llama, {"scheme": "NVFP4A16"}),
        "llmcompressor, NVFP4 MoE": (wide_moe, {"scheme": "NVFP4", "calibrated": True}),
    }),
    ("nvidia-modelopt", {
        "ModelOpt, NVFP4": (llama, {"recipe": "NVFP4_DEFAULT_CFG"}),
        "ModelOpt, NVFP4 MoE": (qwen3_moe, {"recipe": "NVFP4_DEFAULT_CFG"}),
        "ModelOpt, NVFP4 and fp8": (qwen3_moe, {"recipe": "NVFP4_DEFAULT_CFG", "in_fp8": "*self_attn*"}),
        "ModelOpt, fp8": (llama, {"recipe": "FP8_DEFAULT_CFG"}),
    }),
]  # fmt: skip
# It is served only in bfloat16, so it has a test of its own.
GPT_OSS = ("auto_round", {"auto-round, gpt-oss": (models.gpt_oss, {"group_size": 32, "format": "auto_round"})})
CARRIED = ["auto-round, asymmetric MoE", "auto-round, by layer", "auto-round, Qwen3.5", "gptq, Qwen3.5 MoE"]
ARCHIVE = Path(__file__).parents[2] / ".rig/produced.tar.xz"


def produced(name):
    if rig.ON_GPU:
        root = building.once(ARCHIVE, lambda root: shutil.unpack_archive(ARCHIVE, root))
        return Made(f"{root}/{CARRIED.index(name)}", f"{root}/{CARRIED.index(name)}.twin")
    producer, batch = next(each for each in (*BATCHES, GPT_OSS) if name in each[1])
    root = building.once(list(batch), lambda root: _run(producer, batch, Path(root)))
    return Made(f"{root}/{list(batch).index(name)}", f"{root}/{list(batch).index(name)}.twin")


def _run(producer, batch, root):
    python = sys.executable if producer == "auto_round" else ENVIRONMENTS / producer / "bin/python"
    if not os.path.exists(python):
        raise FileNotFoundError(f"There is no {python}. `make producers` installs it.")
    jobs = [
        {"model": _with_tokenizer(build()), "folder": str(root / str(number)), **options}
        for number, (build, options) in enumerate(batch.values())
    ]
    command, env = (
        [python, SCRIPTS / f"by_{producer.replace('-', '_')}.py", json.dumps(jobs)],
        rig.plain_environment() | SETTINGS,
    )
    done = subprocess.run(command, cwd=root, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout[-4000:]
    for job in jobs:
        stored, values = quantised.tensors(job["folder"]), load_file(f"{job['folder']}.values")
        packed = {name.rpartition(".")[0] for name in stored if name.endswith((".qweight", ".weight_scale"))}
        assert packed, f"{producer} quantised nothing"
        rest = {name: each for name, each in stored.items() if name.rpartition(".")[0] not in packed or "bias" in name}
        twin = rest | {f"{name}.weight": values[name] for name in packed}
        if "model.layers.0.self_attn.sinks" in twin:
            twin = quantised.restacked(job["model"], twin)
        quantised.save(job["model"], f"{job['folder']}.twin", twin)


def _with_tokenizer(model):
    return building.variant(model, "tokenizer", tokenising.qwen_tokenizer(["<|endoftext|>"]).save_pretrained)


def pack():
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        rig.SESSION_ENVIRONMENT["XDG_CACHE_HOME"] = scratch
        for number, name in enumerate(CARRIED):
            archive.add(produced(name).folder, str(number))
            archive.add(produced(name).twin, f"{number}.twin")


if __name__ == "__main__":
    pack()
