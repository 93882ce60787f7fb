"""Reports how much of the host's main memory this process can still take."""

from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")  # inside a container, this is the container's own group


def available_memory() -> int:
    """Returns the available bytes, within a cgroup v2 limit. The page cache counts as available."""
    available = int(psutil.virtual_memory().available)
    limit = CGROUP / "memory.max"
    if not limit.exists() or (most := limit.read_text().strip()) == "max":
        return available
    used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
    return min(available, max(int(most) - int(used["anon"]) - int(used["shmem"]), 0))
