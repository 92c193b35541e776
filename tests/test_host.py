"""The files are laid out as the kernel's cgroup-v1 and cgroup-v2 manuals describe them."""

import os

import psutil
import pytest

from kvtransfer import host

CORES, GIB = 64, 1 << 30
V2 = "30 25 0:26 / {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 {root} {at}/cpuset ro - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {root} {at}/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 {root} {at}/memory ro - cgroup cgroup rw,memory\n"
    "34 25 0:30 / {at}/unified ro - cgroup2 cgroup2 rw\n"
)
IN_V1 = "5:memory:/pods/a\n4:cpu,cpuacct:/pods/a\n3:cpuset:/\n0::/\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One of 64 cores with 2 GiB free."""
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(CORES))

    def describe(member, mounts, files, root="/"):
        texts = {f"fs/{name}": text for name, text in files.items()}
        texts["self/cgroup"] = member
        texts["self/mountinfo"] = mounts.format(at=tmp_path / "fs", root=root)
        texts["meminfo"] = f"MemFree:  1 kB\nMemAvailable:  {2 * GIB >> 10} kB\n"
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return host.cores(), host.free_memory()

    return describe


@pytest.mark.parametrize(
    ("quota", "cores"), [("max", CORES), (400_000, 4), (250_000, 2), (10_000, 1), (10**9, CORES)]
)
def test_a_quota_bounds_the_cores(machine, quota, cores):
    assert machine("0::/\n", V2, {"cpu.max": f"{quota} 100000\n"}) == (cores, 2 * GIB)


@pytest.mark.parametrize(("limit", "free"), [("max", 2 * GIB), (9000, 8500), (400, 0)])
def test_a_limit_bounds_the_memory_less_what_cannot_be_reclaimed(machine, limit, free):
    held = "anon 300\nfile 5000\nshmem 200\nanon_thp 100\n"
    assert machine("0::/\n", V2, {"memory.max": f"{limit}\n", "memory.stat": held})[1] == free


def test_the_tightest_ancestor_counts_and_no_sibling_does(machine):
    files = {
        "pod/cpu.max": "300000 100000",
        "pod/memory.max": "9000",
        "pod/memory.stat": "anon 4000\nshmem 0",
        "pod/ours/cpu.max": "800000 100000",
        "pod/ours/memory.max": "8000",
        "pod/ours/memory.stat": "anon 1000\nshmem 0",
        "pod/theirs/cpu.max": "100000 100000",
    }
    assert machine("0::/pod/ours\n", V2, files) == (3, 5000)


@pytest.mark.parametrize(("root", "below"), [("/", "pods/a/"), ("/pods/a", "")])
@pytest.mark.parametrize(
    ("quota", "limit", "expected"),
    [(150_000, 9000, (3, 8500)), (-1, 9223372036854771712, (CORES, 2 * GIB))],
)
def test_version_1_on_a_host_and_in_a_container(machine, root, below, quota, limit, expected):
    files = {
        f"cpu,cpuacct/{below}cpu.cfs_quota_us": f"{quota}\n",
        f"cpu,cpuacct/{below}cpu.cfs_period_us": "50000\n",
        f"memory/{below}memory.limit_in_bytes": f"{limit}\n",
        f"memory/{below}memory.stat": "rss 1\ntotal_rss 300\ntotal_rss_huge 99\ntotal_shmem 200\n",
    }
    assert machine(IN_V1, V1, files, root) == expected


def test_without_proc_it_is_the_whole_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_PROC", tmp_path)
    assert host.cores() == len(psutil.Process().cpu_affinity())
    assert host.free_memory() == psutil.virtual_memory().total


def test_this_process_is_found_in_the_real_hierarchy():
    members = (group / "cgroup.procs" for group in host._groups("memory"))
    assert any(str(os.getpid()) in path.read_text().split() for path in members)
