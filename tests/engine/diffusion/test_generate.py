"""The whole of `sglang generate`, as a user types it, from text to video and audio."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.engine.diffusion.test_dit import KERNELS
from tests.harness.child import ROOT, Child

pytestmark = [
    pytest.mark.full,
    pytest.mark.simulator,
    pytest.mark.skipif(not (shutil.which("ffmpeg") and shutil.which("ffprobe")), reason="needs ffmpeg and ffprobe"),
]


@pytest.fixture
def model(runtime, tmp_path):
    def write(root):
        from tests.engine.diffusion import checkpoint

        checkpoint.write(root)

    runtime(write, tmp_path / "MiniMax-H3")
    yield tmp_path / "MiniMax-H3"
    shutil.rmtree(tmp_path / "MiniMax-H3")


def generate(model, folder, provider):
    plugin = folder / "witness-0.dist-info"
    plugin.mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: witness\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[sglang.multimodal_gen.plugins]\nwitness = tests.engine.diffusion.witness:register"
    )
    options = {
        "model-path": model,
        "component-paths.conditioning_projection": model / "projection",
        "prompt": "a cat",
        "task": "t2va",
        "target": json.dumps({"short_edge": 64, "aspect_ratio": "16:9", "duration_seconds": 4}),
        "num-inference-steps": 2,
        "warmup-mode": "off",
        "disable-autocast": "true",  # the simulator's tensors are the CPU's, which the XPU's autocast does not reach
        "output-path": folder,
    }
    command = [Path(sys.executable).with_name("sglang"), "generate", "--save-output"]
    command += [word for name, value in options.items() for word in (f"--{name}", str(value))]
    path = os.pathsep.join([os.environ["PYTHONPATH"], ROOT, str(folder)])
    env = {"PYTHONPATH": path, "SGLANG_XPU_PROVIDER": provider, "WITNESS_FILE": str(folder / "seen")}
    with Child(env, fresh=True) as child:
        child.call(subprocess.check_call, command)
    return torch.load(folder / "seen")


def test_it_writes_a_video_whose_latents_match_torch_s(model, tmp_path):
    ours, theirs = generate(model, tmp_path / "ours", ""), generate(model, tmp_path / "torch", "torch")
    assert set(ours["ran"]) == KERNELS and not theirs["ran"]
    assert {"dit", "text_encoder", "vae"} <= set(ours["offloaded"])
    for kind in "video", "audio":
        error = (ours[kind] - theirs[kind]).norm() / theirs[kind].norm()
        print(f"{kind}: relative L2 {error:.4f}")
        assert error < 0.01

    [video] = (tmp_path / "ours").glob("*.mp4")
    probe = subprocess.check_output(["ffprobe", "-show_streams", "-of", "json", video])
    seconds = {stream["codec_type"]: float(stream["duration"]) for stream in json.loads(probe)["streams"]}
    assert seconds.keys() == {"video", "audio"} and min(seconds.values()) >= 4
