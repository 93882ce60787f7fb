"""What llama.cpp's own programs make of a text: its token ids, and a model's perplexity on it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download

from sglang_xpu.weights.gguf import header
from tests.harness import rig
from tests.harness.building import once
from tests.harness.llama_cpp import PROGRAMS, SOURCE

SEPARATOR = "\n__ggml_vocab_test__\n"


def _run(*command):
    assert Path(command[0]).exists(), f"There is no {command[0]}. `make producers` installs it."
    command = list(map(str, command))
    done = subprocess.run(command, env=rig.plain_environment(), stdin=subprocess.DEVNULL, capture_output=True)
    log = done.stderr.decode(errors="replace")
    assert done.returncode == 0, log[-3000:]
    return done.stdout.decode(errors="replace"), log


def vocabulary(name):
    """Returns the path of one of the files in llama.cpp's source that hold a vocabulary and no weights."""
    return SOURCE / f"models/ggml-vocab-{name}.gguf"


def recorded_ids(name):
    """Maps each of llama.cpp's test texts to the ids, without BOS, that its own tests expect of a vocabulary."""
    texts, lines = (Path(f"{vocabulary(name)}.{suffix}").read_bytes().decode() for suffix in ("inp", "out"))
    pairs = zip(texts.removesuffix(SEPARATOR).split(SEPARATOR), lines.splitlines(), strict=True)
    return {text: [int(token) for token in line.split()] for text, line in pairs}


def changed_vocabulary(name, path, change):
    """Writes a copy of a vocabulary, with the keys that `change(metadata)` returns. None removes a key."""
    values = header.read_part(vocabulary(name)).metadata
    values |= change(values)
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in values.items():
        if key.startswith("tokenizer.") and value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def token_ids(path, text, scratch):
    """Returns llama-tokenize's ids for a text, with BOS and special tokens, and the ids at which it ends an answer."""
    (file := scratch / "text.txt").write_bytes(text.encode())
    printed, log = _run(PROGRAMS / "llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape")
    return json.loads(printed), {int(token) for token in re.findall(r"EOG token += (\d+)", log)}


def from_the_hub(model, kind):
    """Returns a published model's file of this type, as the converter and llama-quantize make it."""

    def write(folder):
        original = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
        wide = Path(folder, "wide.gguf")
        _run(sys.executable, SOURCE / "convert_hf_to_gguf.py", original, "--outtype", "bf16", "--outfile", wide)
        _run(PROGRAMS / "llama-quantize", wide, f"{folder}/model.gguf", kind, 2)
        wide.unlink()

    return f"{once((model, kind), write)}/model.gguf"


def perplexity(path, text_file, context, chunks):
    """llama-perplexity cuts the text's tokens into chunks of `context`, and scores the second half of each."""
    sizes = "-c", context, "-b", context, "--chunks", chunks, "-t", 2
    printed = "".join(_run(PROGRAMS / "llama-perplexity", "-m", path, "-f", text_file, "--no-escape", *sizes))
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])


def split(path, prefix):
    """Returns the parts that llama-gguf-split makes of a file."""
    _run(PROGRAMS / "llama-gguf-split", "--split-max-tensors", 8, path, prefix)
    return sorted(prefix.parent.glob(f"{prefix.name}-*.gguf"))
