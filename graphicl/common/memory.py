"""Queries how much memory this process can still allocate."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def get_available_bytes() -> int:
    """Return the minimum of the system's available memory and the headroom under the cgroup and `ulimit -v` limits."""
    process = psutil.Process()
    usage = process.memory_info()
    available_bytes = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # The file does not exist, or contains "max".
            available_bytes.append(int(path.read_text(encoding="ascii")) - usage.rss)
    if hasattr(process, "rlimit"):
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit != psutil.RLIM_INFINITY:
            available_bytes.append(address_space_limit - usage.vms)
    return max(0, int(min(available_bytes)))
