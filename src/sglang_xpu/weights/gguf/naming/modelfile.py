"""Reads what an Ollama Modelfile adds to a GGUF file: its parameters, system prompt, messages and template."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sglang_xpu import configuration

# These map Ollama's parameters to the fields of generation_config.json, and to those of a chat request.
SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
SAMPLING |= {"repeat_penalty": "repetition_penalty"}
REQUEST = {name: name for name in ("stop", "seed", "presence_penalty", "frequency_penalty")}
REQUEST |= {"num_predict": "max_completion_tokens"}
PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty")
INTEGERS = ("top_k", "seed", "num_predict")


class Modelfile(NamedTuple):
    """The parts of a Modelfile that generation_config.json cannot hold."""

    system: str
    messages: list[dict[str, str]]  # they come before those of each request
    request_defaults: dict[str, Any]  # fields of a chat request
    unused_parameters: list[str]
    has_template: bool  # whether it has a Go template that does more than repeat the prompt


def read(layers: Mapping[str, Path]) -> tuple[dict[str, Any], Modelfile]:
    """Returns the fields for generation_config.json, and the rest. `layers` maps each kind of layer to its file."""

    def text(kind: str) -> str:
        return layers[kind].read_bytes().decode(errors="replace") if kind in layers else ""

    parameters = _parameters(configuration.parsed(layers["params"]) if "params" in layers else {})
    sampling = {field: parameters[name] for name, field in SAMPLING.items() if name in parameters}
    defaults = {field: parameters[name] for name, field in REQUEST.items() if name in parameters}
    unused = sorted(parameters.keys() - SAMPLING.keys() - REQUEST.keys())
    stored = configuration.parsed(layers["messages"], list) if "messages" in layers else []
    messages = [{"role": message["role"], "content": message["content"]} for message in stored]
    has_template = not re.fullmatch(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*", text("template") or text("prompt"))
    sampling |= {"do_sample": True} if sampling else {}
    return sampling, Modelfile(text("system"), messages, defaults, unused, has_template)


def _parameters(stored: dict[str, Any]) -> dict[str, Any]:
    """Checks the types of the parameters, and rewrites the values with which Ollama turns one off."""
    for name in stored.keys() & (SAMPLING | REQUEST).keys():
        value = stored[name]
        if name == "stop":
            is_valid = isinstance(value, list) and all(isinstance(each, str) for each in value)
        else:
            is_valid = type(value) is int or (type(value) is float and name not in INTEGERS)
        if not is_valid:
            raise ValueError(f"its parameter {name} is {value!r:.60}.")
    parameters = dict(stored)
    if parameters.get("top_k", 1) <= 0:
        parameters["top_k"] = -1
    if parameters.get("seed") == -1:
        del parameters["seed"]
    if parameters.get("num_predict", 1) <= 0:
        del parameters["num_predict"]
    if parameters.get("repeat_last_n") == 0:
        parameters = {name: value for name, value in parameters.items() if name not in (*PENALTIES, "repeat_last_n")}
        parameters["repeat_penalty"] = 1.0
    return parameters
