"""Stores the results of `sglang-xpu tune`: one file per GPU and model, and one per GPU for all other models."""

import dataclasses
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_xpu import device, ops, providers, settings
from sglang_xpu.ops.core import tiles
from sglang_xpu.ops.core.spec import Spec, Specs, of_kind
from sglang_xpu.providers import onednn, store

logger = logging.getLogger(__name__)

FORMAT = 1
REMEDY = "Delete it, and run `sglang-xpu tune` again."


@dataclass(frozen=True)
class ModelSizes(Spec):
    """A model's overall sizes on one rank, which name its tuning file. No op reads this spec."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    quantisation: str = ""  # such as "awq-4"; empty for weights that are not quantised


@dataclass
class Tuning:
    tiles: dict[str, dict[str, Any]] = field(default_factory=dict)  # by tile table: the values that beat its defaults
    providers: dict[str, str] = field(default_factory=dict)  # by op: the fastest
    tried: list[str] = field(default_factory=list)  # each `Step.key` already tried, which a second run skips


def _file_name(words: str) -> str:
    return re.sub(r"\W+", "-", words).strip("-")


def path(model: ModelSizes | None) -> Path:
    """Returns the tuning file of a model on this GPU. With None, returns the file for any model."""
    name = "any"
    if model:
        sizes = model.hidden, model.heads, model.kv_heads, model.head_size, model.vocab
        name = " ".join([*map(str, sizes), str(model.dtype).removeprefix("torch."), model.quantisation])
    return settings.cache_dir() / "tuning" / f"{_file_name(device.current().name)}.{_file_name(name)}.json"


def save(file: Path, tuning: Tuning) -> None:
    store.write(file, FORMAT, dataclasses.asdict(tuning))


def read(file: Path) -> Tuning:
    """Returns a file's tuning, which is empty if there is no such file. Raises ValueError if it cannot be used."""
    try:
        return store.read(file, FORMAT, _parse) or Tuning()
    except store.Unreadable as error:
        raise ValueError(f"{error} {REMEDY}") from None


def _parse(content: dict[str, Any]) -> Tuning:
    tuning = Tuning(dict(content["tiles"]), dict(content["providers"]), list(content["tried"]))
    ops.declared()  # importing the ops fills `tiles.TABLES`
    # A table whose kernel does not exist stays in the file, unused.
    for table in tuning.tiles.keys() & tiles.TABLES.keys():
        for name, value in tuning.tiles[table].items():
            if not any(value == ok and type(value) is type(ok) for ok in tiles.TABLES[table].space[name]):
                raise ValueError(f"{table} cannot have {name} = {value!r}")
    return tuning


def apply(specs: Specs) -> None:
    """Applies the first tuning that exists: this model's, the same model's unquantised, or the one for any model."""
    models = of_kind(ModelSizes, specs)
    unquantised = [dataclasses.replace(model, quantisation="") for model in models]
    for file in map(path, [*models, *unquantised, None]):
        try:
            tuning = store.read(file, FORMAT, _parse)
        except store.Unreadable as error:
            logger.warning("sglang-xpu: serving with the built-in tiles. %s %s", error, REMEDY)
            return
        if tuning:
            tiles.adopt(tuning.tiles)
            for op, provider in tuning.providers.items():
                if op != onednn.OP:  # `by_rows` decides that one
                    providers.prefer(op, provider)
            logger.info("sglang-xpu: tuned by %s", file)
            return
