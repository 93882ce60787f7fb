"""Picks a model's files from the list of a folder or a repository, by their names alone."""

import logging
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from sglang_xpu.weights.refusal import Refusal

logger = logging.getLogger(__name__)

OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
MMPROJ_TYPES = ("F16", "BF16", "F32")  # in order of preference, which is before any quantised type
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=(\.[^/]*)?$)")
_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]{1,3})*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z0-9])", re.I)


def is_type(text: str) -> bool:
    """Returns whether this names a quantisation type, such as "Q4_K_M" or "UD-IQ2_XXS"."""
    return bool(_TYPE.fullmatch(text))


def _type(name: str) -> str:
    return ["", *(found[0] for found in _TYPE.finditer(name))][-1].upper()


def _model_name(name: str) -> str:
    """Returns what the names of all of one model's files have in common, such as "qwen38b"."""
    rest = _TYPE.sub("", _PART.sub("", PurePosixPath(name).name)).lower()
    return re.sub(r"mmproj|\.gguf$|[\W_]", "", rest)


def _is_mmproj(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def _is_model(name: str) -> bool:
    """Returns False for a vision tower, a draft model or an importance matrix, which are GGUF files too."""
    own = PurePosixPath(name).name.lower()
    is_draft = own.startswith(("mtp-", "dflash-", "dspark-", "eagle3-"))
    return not (_is_mmproj(name) or is_draft or ("imatrix" in own and not _type(own)))


def _part(name: str, number: int) -> str:
    return _PART.sub(lambda found: f"-{number:05}-of-{found[2]}", name)


def models(names: Collection[str]) -> list[str]:
    """Returns one name for each model among these GGUF files. For a split model, it is that of the first part."""
    return sorted({_part(name, 1) for name in names if _is_model(name)})


def choose(names: Collection[str], tag: str, place: str) -> str:
    """Returns the one model that `tag` selects, or the only model if it is empty. `place` holds the files."""
    found = everything = models(names)
    if tag:
        # A whole type comes first, so that Q4_K_M selects one file even beside UD-Q4_K_M.
        word = re.compile(rf"(^|[-_./]){re.escape(tag)}([-./]|$)", re.I)
        found = [name for name in everything if _type(name) == tag.upper()] or list(filter(word.search, everything))
    if len(found) == 1:
        return found[0]
    if not everything:
        raise Refusal(f"{place} has no GGUF model{', only ' + ', '.join(sorted(names)) if names else ''}.")
    matching = f" that match {tag}" if tag else ""
    fault = f"has {len(found)} models{matching}" if found else f"has no model of the type {tag}"
    choices = "".join(f"\n  {place}/{name}" for name in found or everything)
    raise Refusal(f"{place} {fault}. Name one of these:{choices}")


def parts(model: str, names: Collection[str], place: str) -> list[str]:
    """Returns the names of all the parts of a model, given any one of them."""
    count = int(found[2]) if (found := _PART.search(model)) else 0
    wanted = [_part(model, number) for number in range(1, count + 1)] or [model]
    if missing := [name for name in wanted if name not in names]:
        more = f", and {len(missing) - 1} more of the model's {count} parts are too" if missing[1:] else ""
        raise Refusal(f"{place}/{missing[0]} is missing{more}.")
    return wanted


def mmproj(model: str, names: Collection[str]) -> str | None:
    """Returns the vision tower that lies beside a model, or else in a folder above it.

    Another model's tower could fit and give nonsense. So a tower must bear the model's name, or have no rival.
    """
    for folder in PurePosixPath(model).parents:
        if towers := [name for name in names if _is_mmproj(name) and PurePosixPath(name).parent == folder]:
            break
    else:
        return None
    own = [name for name in towers if _model_name(name) == _model_name(model)]
    neighbours = [name for name in models(names) if PurePosixPath(name).is_relative_to(folder)]
    if not own and len(set(map(_model_name, neighbours))) == len(set(map(_model_name, towers))) == 1:
        own = towers
    if not own:
        logger.warning(
            "sglang-xpu cannot tell whether %s belongs to %s, and serves text only. For images, put the model and "
            "its mmproj file in a folder of their own.",
            " or ".join(sorted(towers)),
            model,
        )
        return None
    ranks = {kind: rank for rank, kind in enumerate(MMPROJ_TYPES)}
    return min(own, key=lambda name: (ranks.get(_type(name), len(ranks)), name))
