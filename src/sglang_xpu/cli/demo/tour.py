"""Runs the demo's steps: download, train, serve and compare."""

import contextlib
import itertools
import os
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub
import openai
import torch

from sglang_xpu import device, simulator
from sglang_xpu.cli import Stop
from sglang_xpu.cli.demo.rounding import round_weights
from sglang_xpu.cli.demo.server import Server
from sglang_xpu.cli.demo.training import QUESTIONS, RANKS, Trainer, messages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "smollm"
ASKED = list(itertools.product(QUESTIONS, [None, *RANKS]))  # (question, adapter), where None is the base model
TOLERANCE = {"float32": 1e-4, "float16": 0.1}  # an adapter that is lost or misapplied moves logprobs by more than 1

_began = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - _began:3.0f} s] {text}", flush=True)


def run(on_gpu: bool) -> int:
    dtype = "float16" if on_gpu else "float32"
    options = ["--served-model-name", NAME, "--dtype", dtype, "--max-total-tokens", "2048"]
    environment = dict(os.environ)
    if on_gpu:
        say(f"Serving on {device.current().name}.")
    else:
        say(simulator.NOTICE)
        say("Triton's interpreter is too slow for a real model, so here torch serves our ops and attention.")
        environment = {"SGLANG_XPU_PROVIDER": "torch", **simulator.environment(environment)}
        options += ["--attention-backend", "torch_native"]

    model = _fetch()
    trainer = Trainer(model)
    with tempfile.TemporaryDirectory(prefix="sglang-xpu-demo-") as scratch:
        adapters = [f"{name}={_train(trainer, name, Path(scratch))}" for name in RANKS]
        options, log = ["--model-path", model, "--lora-paths", *adapters, *options], Path(scratch, "log")
        choices, unquantised = _serve(options, environment, log)
        _compare(trainer, choices, TOLERANCE[dtype])

        say("Now the same adapters, on a base that is rounded to int4 as it loads. The reference is rounded alike.")
        say("Four bits are few for so small a model, so expect some answers to change.")
        choices, rounded = _serve([*options, "--quantization", "int4"], environment, log)
        round_weights(trainer.net, "int4", getattr(torch, dtype))
        _compare(trainer, choices, TOLERANCE[dtype])
    say(f"The server's weights took {unquantised:.2f} GiB in {dtype} and {rounded:.2f} GiB in int4.")
    say(f"That saves {1 - rounded / unquantised:.0%}. The embeddings, a fifth of this small model, take 8 bits.")
    return 0


def _serve(options: list[str], environment: dict[str, str], log: Path) -> tuple[list[Any], float]:
    """Starts a server and asks the questions. Returns the answers, and the GiB that the weights took."""
    with contextlib.closing(Server(options, environment, log)) as server:
        say(f"Starting the server: python {shlex.join(server.command)}")
        for line in server.starting():
            if "] sglang-xpu" in line or "Load weight" in line:
                say(f"  {line.partition('] ')[2].strip()}")
        say(f"Asking {len(ASKED)} questions at once at {server.url}/v1, through the OpenAI client.")
        try:
            return _ask(server), server.weight_memory()
        except (openai.APIError, httpx.HTTPError) as error:
            raise server.failure(f"A request failed: {error}") from None


def _fetch() -> str:
    say(f"Fetching {MODEL}.")
    try:
        return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    except Exception as error:  # its HTTP library has changed from release to release, and its errors with it
        raise Stop(f"Cannot download {MODEL}: {error}") from None


def _train(trainer: Trainer, name: str, scratch: Path) -> Path:
    say(f"Training the adapter {name}, of rank {RANKS[name]}, with peft on the CPU.")
    for step, loss in enumerate(trainer.train(name)):
        if step % 2 == 0:
            say(f"  step {step}: loss {loss:.2f}")
    return trainer.save(name, scratch)


def _model_name(adapter: str | None) -> str:
    return f"{NAME}:{adapter}" if adapter else NAME


def _ask(server: Server) -> list[Any]:
    def ask(question: str, adapter: str | None) -> Any:
        return server.client.chat.completions.create(
            model=_model_name(adapter),
            messages=messages(question),
            temperature=0,
            max_tokens=20,
            logprobs=True,
            extra_body={"return_token_ids": True},
        ).choices[0]

    pool = ThreadPoolExecutor(len(ASKED))  # not `with`, which would make Ctrl-C wait for the answers
    return list(pool.map(ask, *zip(*ASKED, strict=True)))


def _compare(trainer: Trainer, choices: list[Any], tolerance: float) -> None:
    say("Comparing with transformers and peft. A distance is the largest difference in a token's logprob.")
    distances = []
    for (question, adapter), choice in zip(ASKED, choices, strict=True):
        served = torch.tensor([token.logprob for token in choice.logprobs.content])
        right, base = (trainer.score(name, question, choice.response_token_ids) for name in (adapter, None))
        distances.append((served - right).abs().max())
        note = f"distance {distances[-1]:.1e}"
        if adapter:
            note += f", from the base model {(served - base).abs().max():.1f}"
        else:
            print(f"\n{question}")
        print(f"  {_model_name(adapter):<14} {choice.message.content!r}\n  {'':<14} {note}", flush=True)
    print()
    worst = float(torch.stack(distances).max())
    if not worst <= tolerance:
        raise Stop(
            f"The largest distance is {worst:.1e}, above {tolerance}. Please report it, with `sglang-xpu verify`."
        )
    say(f"Every answer matches: the largest distance is {worst:.1e}, and the limit is {tolerance}.")
