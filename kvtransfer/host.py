"""The cores, memory and files that this process may use. In a container, its cgroup limits them.

Linux shows a container the whole host's, so threads sized from them would spend their quota
waiting for each other, and a pool sized from them would get the process killed.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")


def cores() -> int:
    """Return the usable cores, rounded down, since threads that spin are throttled together."""
    affinity = getattr(os, "sched_getaffinity", None)
    usable = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(min([usable, *_bounds("cpu", _quota_v1, _quota_v2)]), 1)


def free_memory() -> int:
    """Return the bytes still free. Cached files count as free, and shared pools do not."""
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        bounds.append(_total(_PROC / "meminfo", "MemAvailable:") << 10)
    return max(min([*bounds, *_bounds("memory", _room_v1, _room_v2)]), 0)


def spare_descriptors(most: int) -> int:
    """Count how many more files this process may open, up to `most`."""
    opened: list[int] = []
    with suppress(OSError):
        while len(opened) < most:
            opened.append(os.open(os.devnull, os.O_RDONLY))
    for fd in opened:
        os.close(fd)
    return len(opened)


def _bounds(controller: str, *readers: Callable[[Path], int]) -> Iterator[int]:
    for group in _groups(controller):
        for read in readers:
            with suppress(OSError, ValueError):  # It is the other version's, or says "max".
                yield read(group)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of our cgroup and of its ancestors, whose limits bind us too."""
    try:
        memberships, mounts = ((_PROC / "self" / n).read_text() for n in ("cgroup", "mountinfo"))
    except (OSError, ValueError):
        return
    listed = re.findall(r"^\d+:([^:]*):(.*)$", memberships, re.MULTILINE)
    paths = {name: Path(path) for names, path in listed for name in names.split(",")}
    mounted = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, point, kind, options in re.findall(mounted, mounts, re.MULTILINE):
        name = "" if kind == "cgroup2" else controller
        if name in paths and name in ("", *options.split(",")) and paths[name].is_relative_to(root):
            below = paths[name].relative_to(root)
            yield from (point / each for each in (below, *below.parents))


def _quota_v1(group: Path) -> int:
    quota, period = (int((group / f"cpu.cfs_{n}_us").read_text()) for n in ("quota", "period"))
    if quota < 0:
        raise ValueError("it has no quota")
    return quota // period


def _quota_v2(group: Path) -> int:
    quota, period = map(int, (group / "cpu.max").read_text().split())
    return quota // period


def _room_v1(group: Path) -> int:
    limit = int((group / "memory.limit_in_bytes").read_text())
    return limit - _total(group / "memory.stat", "total_rss", "total_shmem")


def _room_v2(group: Path) -> int:
    return int((group / "memory.max").read_text()) - _total(group / "memory.stat", "anon", "shmem")


def _total(path: Path, *names: str) -> int:
    values = re.findall(rf"^(?:{'|'.join(names)}) +(\d+)", path.read_text(), re.MULTILINE)
    if not values:
        raise ValueError(f"{path} lists no {names[0]}")
    return sum(map(int, values))
