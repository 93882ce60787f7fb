"""Runs `check`'s steps: build the model without weights, serve a miniature of it, then serve the real weights."""

import contextlib
import functools
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from sglang_xpu import configuration, device, host
from sglang_xpu.check import comparing, files, miniature, process, shrinking
from sglang_xpu.check.findings import OUR_FAULT, Finding, Unchecked, failure, is_ours
from sglang_xpu.check.trial import Checkpoint, Launch, Trial
from sglang_xpu.configuration import Fields
from sglang_xpu.errors import brief

IMAGE_TOKENS = 640  # the context that is added for the request with an image
LONGEST_REAL = 1024  # in tokens. With the real weights, a longer sliding window or other threshold is not tried.
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "down", "gate_up", "q_a", "q_b")]
# Fields of SGLang's ServerArgs, or prefixes of their names. A trial's engine is small whatever the user's will be.
FIXED_FIELDS = {"max_running_requests": 4, "max_total_tokens": 8192, "log_level": "info"}
DEFAULT_FIELDS = {"max_lora_rank": 16}
# A trial resets the fields below to SGLang's defaults, except that the real weights keep REAL_MODEL_FIELDS.
REAL_MODEL_FIELDS = ("revision", "json_model_override_args")
RESET_FIELDS = ("model_loader", "tokenizer", "load_format", "lora_paths", "max_lora_rank", "mem_fraction")
MULTI_NODE_FIELDS = ("node_rank", "dist_init")
UNTRIED = {
    "speculative": "Speculation is not tried, but its memory is counted.",
    "kv_cache_dtype": "The cache is tried in the model's own type.",
    "nnodes": "It is tried on one machine.",
    "disaggregation": "Disaggregation is not tried.",
}


class Examination:
    def __init__(self, model: str, flags: Sequence[str], scratch: Path, say: Callable[[str], None]) -> None:
        """`flags` are the server's, as they were typed. Only SGLang's parser reads them."""
        self.model, self.argv, self.scratch, self.say = model, [*flags, "--model-path", model], scratch, say
        # `survey` fills these: the flags that were given, the fields of config.json, and `Survey.facts`.
        self.given: dict[str, Any] = {}
        self.fields: Fields = {}
        self.facts: dict[str, Any] = {}

    def run(self, weights: bool) -> Iterator[Finding]:
        yield from self.survey()
        if not self.facts:
            return
        for prefix, why in UNTRIED.items():
            if any(field.startswith(prefix) for field in self.given):
                yield Finding("flags", "unchecked", why)
        try:
            checkpoint, notes = self.miniature()
        except Unchecked as why:
            yield Finding("text", "unchecked", f"No miniature can be made: {why}.")
        except Exception as error:
            yield failure("text", error)
        else:
            yield from notes
            yield from self.trials(checkpoint)
        yield from self.real() if weights else [Finding("weights", "unchecked", "--weights compares the real ones.")]

    def survey(self) -> Iterator[Finding]:
        """Builds the model without weights, and reports on its memory, format, files and adapters."""
        self.say("Building the model's layers without weights")
        with process.SglangProcess(self.scratch / "survey.log", process.survey, self.argv) as survey:
            survey.ask("inputs", functools.partial(files.config, self.model))
            survey.ask("facts")
            try:
                self.given, self.fields = survey.receive()
                self.facts = facts = survey.receive()
            except process.Stopped as cause:
                yield Finding("launch", cause.status, str(cause))
                return
        memory = facts["memory"]
        if why := memory["shortfall"]:
            yield Finding("memory", "refused", why[0].upper() + why[1:])
        else:
            held = f"The weights take {memory['weights_gib']:.1f} of {memory['free_gib']:.1f} GiB"
            cache = f"the cache holds {memory['cache_tokens']:,} tokens. The model's context is {facts['context']:,}."
            yield Finding("memory", "right", f"{held}{' on each card' if facts['cards'] > 1 else ''}, and {cache}")
        yield Finding("format", "right", f"It serves {'; '.join(facts['formats']) or 'in ' + facts['dtype']}.")
        if facts["files"]:
            yield Finding("files", "right", "The weights files are whole, and fill each parameter once.")
        else:
            yield Finding("files", "unchecked", "The server checks the weights files once it has them.")
        if facts["adapters"]:
            yield Finding("adapters", "right", f"These load: {', '.join(facts['adapters'])}.")

    def _text_config(self, fields: Fields) -> Any:
        if not (config := configuration.read(fields)) or not hasattr(transformers, fields["architectures"][0]):
            raise Unchecked(f"transformers does not define {fields['architectures'][0]}, so there is no reference")
        if getattr(config, "prefix_lm", False):
            raise Unchecked("its prompt is read both ways, which the reference does not follow")
        return config.get_text_config(decoder=True)

    def _checkpoint(self, path: str, network: Any, lengths: list[int]) -> Checkpoint:
        prompts = comparing.prompts(lengths, self.facts["context"])
        pooling = None if self.facts["generates"] else configuration.pooling(path)
        if pooling and pooling.others:
            raise Unchecked(f"there is no reference for its {pooling.others[0]} module")
        return Checkpoint(path, network, prompts, self.facts["generates"], pooling)

    def miniature(self) -> tuple[Checkpoint, list[Finding]]:
        """Writes the model's miniature. Returns it, with a finding for each thing that it cannot cover."""
        self.say("Making a miniature with transformers")
        try:
            return self._miniature(self.scratch / "miniature")
        except Unchecked:
            raise
        except Exception as error:
            if is_ours(error):
                raise
            raise Unchecked(f"transformers raised {brief(error)}") from error

    def _miniature(self, folder: Path) -> tuple[Checkpoint, list[Finding]]:
        facts, lengths = self.facts, miniature.lengths(self._text_config(self.fields), self.facts["context"])
        folder.mkdir()
        if facts["multimodal"] or not facts["generates"]:
            files.copy_companions(self.model, self.given.get("revision"), folder)
            (folder / "config.json").write_text(json.dumps({k: v for k, v in self.fields.items() if k != "auto_map"}))
        processor = facts["multimodal"] and transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        vocabulary = len(getattr(processor, "tokenizer", processor)) if processor else None
        fields = shrinking.shrunk(self.fields, lengths, facts["tp_size"], vocabulary)
        for part in fields, shrinking.text_of(fields):  # the real dtype may depend on the dropped quantisation
            part.pop("torch_dtype", None)
            part["dtype"] = facts["dtype"]
        network = miniature.write(fields, folder)
        tried = miniature.lengths(self._text_config(fields), facts["context"])
        checkpoint = self._checkpoint(str(folder), network, list(tried.values()))
        notes = [
            Finding("lengths", "unchecked", f"{name} is {length:,}, and is tried at {tried[name]}.")
            for name, length in lengths.items()
            if tried.get(name, length) != length
        ]
        if facts["images"] and facts["generates"] and getattr(processor, "chat_template", None):
            checkpoint.processor = processor
        elif "vision_config" in self.fields:
            notes.append(Finding("images", "unchecked", "They are off, or the processor has no chat template."))
        if facts["lora"] and facts["generates"]:
            checkpoint.adapter = self.scratch / "adapter"
            checkpoint.network = miniature.adapt(network, facts["adapted"] or PROJECTIONS, checkpoint.adapter)
        return checkpoint, notes

    def trial(self, checkpoint: Checkpoint, dtype: str, quantization: str | None = None, graphs: bool = True) -> Trial:
        """Prepares a small engine for the checkpoint, with as many of the user's flags as apply."""
        self.say(f"Serving {'the real weights' if checkpoint.path == self.model else 'it'} in {quantization or dtype}")
        spare_tokens = IMAGE_TOKENS if checkpoint.processor else 2 * comparing.CHUNK
        longest = max(map(len, checkpoint.batches[-1])) + spare_tokens
        fixed: dict[str, Any] = FIXED_FIELDS | {"quantization": quantization}
        # Name the dtype only to change it: SGLang may refuse an explicit dtype that it would choose by itself.
        fixed |= {} if dtype == self.facts["dtype"] else {"dtype": dtype}
        fixed |= {"context_length": min(longest, self.facts["context"])}  # torch's attention reads the whole context
        fixed |= {"enable_lora": True, "lora_target_modules": ["all"]} if checkpoint.adapter else {}
        fixed |= {} if self.facts["multimodal"] else {"skip_tokenizer_init": True}
        dropped = (
            *RESET_FIELDS,
            *MULTI_NODE_FIELDS,
            *UNTRIED,
            *(() if checkpoint.path == self.model else REAL_MODEL_FIELDS),
        )
        # The default page size depends on flags that a trial drops or fixes, and a chunk must hold whole pages.
        fixed |= {"page_size": self.facts["page_size"]}
        usual = DEFAULT_FIELDS | {"chunked_prefill_size": math.lcm(comparing.CHUNK, self.facts["page_size"])}
        scratch = Path(tempfile.mkdtemp(prefix=dtype, dir=self.scratch))
        return Trial(checkpoint, Launch(self.argv, dropped, usual, fixed), dtype, graphs, scratch)

    def trials(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        """Serves the miniature twice: float32 reveals small errors, and the served dtype reveals faults of its own."""
        if self.facts["cards"] > (present := device.module().device_count()):
            yield Finding(
                "text", "unchecked", f"These flags need {self.facts['cards']} cards, and there are {present}."
            )
            return
        qtypes = self.facts["codes"]
        rounding = ("fp8" if qtypes == ["fp8"] else "int4") if self.facts["formats"] else None
        # A checkpoint may keep its quantization_config in a file of its own.
        if rounding and ("quantization_config" in self.fields or self.given.get("quantization") != rounding):
            yield Finding("format", "unchecked", f"The miniature is rounded to {rounding}, in place of that format.")
        exact = self.trial(checkpoint, "float32", graphs=False) if self.facts["dtype"] != "float32" else None
        served = self.trial(checkpoint, self.facts["dtype"], rounding)
        # On the simulator the two engines run at once, a core each. On a GPU they take turns, as one takes all memory.
        with served.started() if device.interpreted() else contextlib.nullcontext(served.run) as finish:
            found = exact.run() if exact else []
            stopped = any(each.status == "fails" or each.subject == "launch" for each in found)
            if stopped and not any(OUR_FAULT in each.detail for each in found):
                # SGLang has no float32 for this model, which harms nobody who serves it in 16 bits.
                found = [Finding("float32", "unchecked", f"Only a large fault can show. {found[-1].detail}")]
            yield from found
            yield from finish()

    def real(self) -> Iterator[Finding]:
        """Compares the engine with transformers on the model's real weights."""
        memory = self.facts["memory"]
        float32_gib = memory["weights_gib"] * (1 if self.facts["dtype"] == "float32" else 2)  # for each card
        # Main memory holds the reference, its copy in another dtype and, on the simulator, the engine's weights.
        needed = float32_gib * self.facts["cards"] * (3 if device.interpreted() else 2)
        free = host.available_memory()
        try:
            if self.facts["formats"]:
                raise Unchecked("transformers is a reference only for weights that are not quantised")
            if files.gguf_folder(self.model, self.given.get("revision")):
                raise Unchecked("transformers is no reference for a GGUF file")
            if memory["shortfall"] or needed > free / 2**30:
                raise Unchecked(f"they must fit the card, and need {needed:.0f} GiB of main memory")
            self.say("Loading the real weights with transformers")
            text, model_class = self._text_config(self.fields), getattr(transformers, self.fields["architectures"][0])
            options = {"dtype": torch.float32, "attn_implementation": "eager", "revision": self.given.get("revision")}
            network = model_class.from_pretrained(self.model, config=configuration.read(self.fields), **options)
            lengths = [n for n in miniature.lengths(text, self.facts["context"]).values() if n <= LONGEST_REAL]
            checkpoint = self._checkpoint(self.model, network.eval(), lengths)
        except Unchecked as why:
            yield Finding("weights", "unchecked", f"They are not compared: {why}.")
        except OSError as error:
            yield Finding("weights", "fails", f"They cannot be read: {brief(error)}")
        else:
            dtype = "float32" if float32_gib < memory["free_gib"] / 2 else self.facts["dtype"]
            yield self.trial(checkpoint, dtype, graphs=False).run()[0]._replace(subject="weights")
