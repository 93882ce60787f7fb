"""Chooses the weights files in a model's folder, and refuses a damaged one by name."""

import logging
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from sglang_xpu.weights.checkpoint import holes
from sglang_xpu.weights.refusal import Refusal, summarise_names

logger = logging.getLogger(__name__)

SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")
TRAINER_FILES = ("training_args", "optimizer", "scheduler", "scaler")
LFS_POINTER = b"version https://git-lfs"
DOWNLOAD_AGAIN = "Download or copy it again."


def choose_and_check(offered: Sequence[str]) -> list[str]:
    """Checks the files that the engine would read, and returns those that it should read.

    If a folder holds the model both sharded and in a single file, the single file wins, as it does in transformers.
    """
    paths = [Path(name) for name in offered if not Path(name).name.startswith("adapter_model.")]
    if not paths:
        raise Refusal(f"{offered[0]} is an adapter. Serve its base model, and pass this folder to --lora-paths.")
    folder, suffix = paths[0].parent, paths[0].suffix
    main = folder / ("model.safetensors" if suffix == ".safetensors" else "pytorch_model.bin")
    has_index = main.with_name(f"{main.name}.index.json").exists()
    if main.exists() and has_index and all(path.name.startswith(f"{main.stem}-") for path in paths):
        paths = [main]  # an index left by an earlier, sharded save hides this file from the engine
    names = {path: _check_and_list_tensors(path) for path in paths}
    if main in names and not has_index:
        # Other files may add tensors, such as a draft model's. A file that shares even one tensor name with the main
        # file is taken for another copy of the model, and is left out whole.
        names = {path: held for path, held in names.items() if path == main or names[main].isdisjoint(held)}
    _require_every_shard(names)
    _require_equal_copies(names)
    unread = sorted(path.name for path in folder.glob(f"*{suffix}") if path not in names)
    # Mistral publishes each model twice, and a trainer leaves its state beside the weights.
    other_copy = "model" if paths[0].name.startswith("consolidated") else "consolidated"
    if unread := [name for name in unread if not name.startswith((other_copy, *TRAINER_FILES))]:
        logger.warning(
            "sglang-xpu: these files are not part of the checkpoint, and are left out: %s.", summarise_names(unread)
        )
    return [str(path) for path in names]


def require_content(path: Path) -> None:
    """Refuses a model's file that cannot be opened, or that is only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise Refusal(f"{path} cannot be opened ({error.strerror}).") from None
    if start == LFS_POINTER:
        raise Refusal(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")


def _check_and_list_tensors(path: Path) -> set[str]:
    """Refuses a damaged weights file, and otherwise returns the names of its tensors."""
    require_content(path)
    try:
        if path.suffix != ".safetensors":
            return set(_load_pickle(path))
        with safetensors.safe_open(path, "pt") as file:  # this checks the header against the file's size
            names = set(file.keys())
    except Exception as error:  # unpickling a damaged file can raise anything
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise Refusal(f"{path} is cut short or damaged ({cause}). {DOWNLOAD_AGAIN}") from None
    if hole := holes.find(path):
        raise Refusal(
            f"{path} holds only zeros from byte {hole.start:,} to byte {hole.stop:,}, as an unfinished download does. "
            f"{DOWNLOAD_AGAIN}"
        )
    return names


def _load_pickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _require_every_shard(paths: Iterable[Path]) -> None:
    """Without an index, refuses a missing shard, going by the total in a shard's name. Shards start at 0 or 1."""
    path = next((path for path in paths if SHARD.fullmatch(path.name)), None)
    if not path or any(path.parent.glob(f"*{path.suffix}.index.json")):
        return
    stem, number, count, suffix = SHARD.findall(path.name)[0]

    def shard(index: int) -> Path:
        return path.with_name(f"{stem}-{index:0{len(number)}}-of-{count}{suffix}")

    for index in range(1, int(count) + (0 if shard(0).exists() else 1)):
        if not shard(index).exists():
            raise Refusal(f"{shard(index)} is missing. {DOWNLOAD_AGAIN}")


def _require_equal_copies(names: dict[Path, set[str]]) -> None:
    """Refuses a tensor that two files hold with different values, as the result would depend on the read order."""
    first_paths: dict[str, Path] = {}
    for path, tensor_names in names.items():
        for name in sorted(tensor_names):
            first_path = first_paths.setdefault(name, path)
            if first_path != path and not torch.equal(_bytes(first_path, name), _bytes(path, name)):
                raise Refusal(
                    f"{name} is in both {first_path} and {path.name}, with different values. Remove the file that "
                    "does not belong to this model."
                )


def _bytes(path: Path, name: str) -> Tensor:
    if path.suffix != ".safetensors":
        return _load_pickle(path)[name].flatten().view(torch.uint8)
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(name).flatten().view(torch.uint8)
