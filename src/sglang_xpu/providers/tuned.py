"""What `sglang-xpu tune` found: a file for each GPU and model, and one for each GPU that serves any other model."""

import dataclasses
import json
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_xpu import device, ops, providers, settings
from sglang_xpu.ops import tiles
from sglang_xpu.ops.models import Model
from sglang_xpu.providers.files import write_json

logger = logging.getLogger(__name__)

FORMAT = 1
RETIRED = ("gdn.buffered:flush",)  # the tables of kernels that are gone. A file keeps them, and nothing reads them.


@dataclass
class Tuning:
    tiles: dict[str, dict[str, Any]] = field(default_factory=dict)  # by table: what beat the built-in values
    providers: dict[str, str] = field(default_factory=dict)  # by op: the fastest
    tried: list[str] = field(default_factory=list)  # so that a second run goes on where the first ended


def path(model: Model | None) -> Path:
    gpu = re.sub(r"\W+", "-", device.current().name).strip("-")
    sizes = (
        (model.hidden, model.heads, model.kv_heads, model.head_size, model.vocab, model.dtype) if model else ("any",)
    )
    return settings.cache_dir() / "tuning" / f"{gpu}.{'-'.join(map(str, sizes)).replace('torch.', '')}.json"


def save(file: Path, tuning: Tuning) -> None:
    write_json(file, {"format": FORMAT} | dataclasses.asdict(tuning))


def read(file: Path) -> Tuning:
    """Raises ValueError, naming the file, if it is not one of ours."""
    try:
        content = json.loads(file.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']}, and this release reads {FORMAT}")
        tuning = Tuning(dict(content["tiles"]), dict(content["providers"]), list(content["tried"]))
        ops.declared()  # which fills the tables
        for table in tuning.tiles.keys() - RETIRED:
            for name, value in tuning.tiles[table].items():
                if not any(value == ok and type(value) is type(ok) for ok in tiles.TABLES[table].space[name]):
                    raise ValueError(f"{table} cannot have {name} = {value!r}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} cannot be used ({error!r}). Delete it, and run `sglang-xpu tune` again.") from None
    return tuning


def apply(model: Model) -> None:
    """Serves with the tuning for this model, or else with the one for any, if there is one."""
    file = next((file for file in (path(model), path(None)) if file.is_file()), None)
    if file is None:
        return
    try:
        tuning = read(file)
    except ValueError as error:
        logger.warning("sglang-xpu: serving with the built-in tiles. %s", error)
        return
    tiles.adopt(tuning.tiles)
    for op, provider in tuning.providers.items():
        providers.prefer(op, provider)
    logger.info("sglang-xpu: tuned by %s", file)
