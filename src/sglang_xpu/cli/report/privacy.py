"""Takes out of a report what would tell strangers who wrote it, or let them in anywhere."""

import contextlib
import os
import pwd
import re
import socket
from typing import Any

SECRET = "<secret>"

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8  # a shorter value is a setting, as in MAX_TOKENS=4096

# What is private whoever it belongs to, and what takes its place.
_SHAPES = {
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{20,}|(?:github_pat_|sk-)[\w-]{20,})": SECRET,
    r"(?<=[Bb]earer )[^\s'\"]+": SECRET,
    r"(?<=://)[^\s/]+(?=@)": SECRET,
    r"(?:/home|/Users)/[^\s/'\":]+": "~",
}


def scrubbed(report: dict[str, Any]) -> dict[str, Any]:
    """A copy whose values are safe to publish. The keys are ours, and stay."""
    patterns = _of_this_user() | _SHAPES
    replacements = list(patterns.values())
    private = re.compile("|".join(f"({pattern})" for pattern in patterns))

    def scrub(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: scrub(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [scrub(inner) for inner in value]
        if isinstance(value, str):
            return private.sub(lambda found: replacements[(found.lastindex or 0) - 1], value)
        return value

    return scrub(report)


def _of_this_user() -> dict[str, str]:
    users, homes = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")], [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):  # a container's user may have no account
        account = pwd.getpwuid(os.getuid())
        users.append(account.pw_name)
        homes.append(account.pw_dir)
    homes += [os.path.realpath(home) for home in homes if home]

    words = dict.fromkeys((home.rstrip("/") for home in homes), "~")
    words |= dict.fromkeys((socket.gethostname(), socket.gethostname().partition(".")[0]), "<host>")
    words |= dict.fromkeys(users, "<user>")
    # Env files hand over quotes and carriage returns as part of the value.
    secrets = [value.strip().strip("\"'") for name, value in os.environ.items() if _SECRET_NAME.search(name)]

    # The longest first, as one may start with another. An underscore ends a word, as in /tmp/torchinductor_NAME.
    patterns = {re.escape(text): SECRET for text in sorted(secrets, key=len)[::-1] if len(text) >= _SHORTEST_SECRET}
    for word in sorted(filter(None, words), key=len, reverse=True):
        patterns[rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"] = words[word]
    return patterns
