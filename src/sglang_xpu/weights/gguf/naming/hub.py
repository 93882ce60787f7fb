"""Finds a GGUF model on the Hugging Face Hub, and downloads only its own files. Offline, it reads the Hub's cache."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import httpx
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import CacheNotFound, HfHubHTTPError

from sglang_xpu import configuration
from sglang_xpu.errors import brief
from sglang_xpu.weights.gguf.naming import listing
from sglang_xpu.weights.gguf.naming.source import Source
from sglang_xpu.weights.refusal import Refusal

LISTING_TIMEOUT_SECONDS = 10
# The Hub's client raises these if it is offline, cannot connect, is refused, or finds a name invalid.
_HUB_ERRORS = (OSError, ValueError, httpx.HTTPError, HfHubHTTPError)
_NAME = re.compile(
    r"(?P<host>(https://)?(hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/[\w.-]+)"
    r"(:(?P<tag>[\w.-]+)|/((blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>[^?]+\.gguf)(\?.*)?)?",
    re.I,
)


class Name(NamedTuple):
    repo: str
    tag: str
    file: str
    revision: str | None  # from a file's URL
    is_gguf: bool  # if False, the name may equally be that of an ordinary model


def parse(model: str) -> Name | None:
    """Reads "owner/repo", "owner/repo:Q4_K_M" or "owner/repo/file.gguf", alone or after the Hub's address."""
    if not (found := _NAME.fullmatch(model)):
        return None
    host, repo, tag, file, revision = (found[key] or "" for key in ("host", "repo", "tag", "file", "revision"))
    if not (tag or file) and repo.lower().endswith(".gguf"):  # a relative path
        return None
    return Name(repo, "" if tag == "latest" else tag, unquote(file), revision or None, bool(host or tag or file))


def is_cached_ordinary_model(model: str, revision: str | None, cache: str | None) -> bool:
    """Returns whether the cache shows that this is not GGUF. Some GGUF repositories have a config.json too."""
    if not configuration.is_hub_name(model) or "gguf" in model.lower():
        return False
    try:
        return isinstance(huggingface_hub.try_to_load_from_cache(model, "config.json", cache, revision), str)
    except ValueError:  # the Hub allows no such name
        return False


def find(name: Name, revision: str | None, cache: str | None) -> Source | None:
    """Returns the model's files in the cache, or None if the name is that of an ordinary model."""
    revision, cached, failure = name.revision or revision, {}, ""
    try:
        info = huggingface_hub.model_info(name.repo, revision=revision, timeout=LISTING_TIMEOUT_SECONDS)
        files = {file.rfilename for file in info.siblings or ()}
    except _HUB_ERRORS as error:
        cached = _cached_files(name.repo, revision or "main", cache)
        files, failure = set(cached), f"The Hub did not list {name.repo}: {brief(error)}"
    names = {file for file in files if file.lower().endswith(".gguf")}
    if not name.is_gguf and (not names or any(file.endswith(listing.OTHER_WEIGHTS) for file in files)):
        return None
    if failure and not names:
        raise Refusal(f"{name.repo} is not on this machine, in the Hub's cache or in Ollama's store. {failure}")
    try:
        model = name.file or listing.choose(names, name.tag, name.repo)
        parts = listing.parts(model, names, name.repo)
    except Refusal as refusal:
        if not failure:
            raise
        raise Refusal(f"{refusal.args[0]}\nOnly the files in the cache were seen. {failure}") from None

    def fetch(file: str) -> Path:
        return cached.get(file) or _download(name.repo, file, revision, cache)

    mmproj = listing.mmproj(model, names)
    return Source(tuple(map(fetch, parts)), fetch(mmproj) if mmproj else None)


def _download(repo: str, file: str, revision: str | None, cache: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repo, file, revision=revision, cache_dir=cache)).absolute()
    except _HUB_ERRORS as error:
        raise Refusal(f"{repo}/{file} cannot be downloaded: {brief(error)}") from None


def _cached_files(repo: str, revision: str, cache: str | None) -> dict[str, Path]:
    """Maps the name of each file of this revision that has been downloaded to its path."""
    try:
        repos = huggingface_hub.scan_cache_dir(cache or constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return {}
    return {
        file.file_path.relative_to(snapshot.snapshot_path).as_posix(): file.file_path
        for each in repos
        if (each.repo_type, each.repo_id) == ("model", repo)
        for snapshot in each.revisions
        if revision in (snapshot.commit_hash, *snapshot.refs)
        for file in snapshot.files
    }
