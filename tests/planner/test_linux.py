import os

import pytest

from tests.support.fake_machine import fake_machine
from tonnage.core.process import resident_bytes, status_bytes
from tonnage.core.sizes import GIB
from tonnage.planner.hardware.linux import Machine

V2 = {"cgroup": "0::/pod/app:1", "mounts": [("/", "c g", "cgroup2", "rw,nsdelegate")]}
V1 = {
    "cgroup": "5:cpuset:/other\n4:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n1:name=systemd:/\n0::/",
    "mounts": [
        ("/", "unified", "cgroup2", "rw"),
        ("/", "cpuset", "cgroup", "rw,cpuset"),
        ("/", "memory", "cgroup", "rw,memory"),
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
    ],
}
V1_CONTAINER = {"cgroup": "4:memory:/docker/abc/job", "mounts": [("/docker/abc", "memory", "cgroup", "rw,memory")]}
V1_UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("layout", "files", "room"),
    [
        ({}, {}, None),
        (V2, {"c g/pod/app:1/memory.max": "max", "c g/pod/app:1/memory.current": GIB}, None),
        (V2, {"c g/pod/app:1/memory.max": 4 * GIB, "c g/pod/app:1/memory.current": GIB}, 3 * GIB),
        (V2, {"c g/pod/app:1/memory.max": 4 * GIB, "c g/pod/app:1/memory.high": 2 * GIB}, 2 * GIB),
        (
            V2,
            {"c g/pod/app:1/memory.max": 4 * GIB, "c g/pod/memory.max": 6 * GIB, "c g/pod/memory.current": 5 * GIB},
            GIB,
        ),
        (V2, {"c g/memory.max": GIB, "c g/other/memory.max": 1}, GIB),
        (
            V2,
            {
                "c g/pod/memory.max": 8 * GIB,
                "c g/pod/memory.current": 7 * GIB,
                "c g/pod/memory.stat": f"file {5 * GIB}\nshmem {2 * GIB}\ninactive_file {GIB}\nactive_file {2 * GIB}",
            },
            4 * GIB,
        ),
        (
            V2,
            {"c g/memory.max": 4 * GIB, "c g/memory.current": 3 * GIB, "c g/memory.stat": f"slab_reclaimable {GIB}"},
            2 * GIB,
        ),
        (V1, {"memory/pod/app/memory.limit_in_bytes": V1_UNLIMITED}, None),
        (
            V1,
            {
                "memory/pod/app/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/pod/memory.limit_in_bytes": 4 * GIB,
                "memory/pod/memory.usage_in_bytes": 3 * GIB,
                "memory/pod/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            2 * GIB,
        ),
        (V1_CONTAINER, {"memory/memory.limit_in_bytes": 2 * GIB, "memory/job/memory.limit_in_bytes": GIB}, GIB),
        (
            V1_CONTAINER,
            {"memory/memory.limit_in_bytes": V1_UNLIMITED, "memory/memory.stat": f"hierarchical_memory_limit {GIB}"},
            GIB,
        ),
    ],
)
def test_the_tightest_enclosing_cgroup_sets_the_room(tmp_path, layout, files, room):
    cgroup = fake_machine(tmp_path, files, **layout).cgroup_memory()
    assert (cgroup and cgroup.free_bytes) == room


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        (V2, {"c g/pod/app:1/cpu.max": "max 100000"}, 8),
        (V2, {"c g/pod/app:1/cpu.max": "600000 100000", "c g/pod/cpu.max": "150000 50000"}, 3),
        (V2, {"c g/cpu.max": "10000 100000"}, 1),
        (V2, {"c g/cpu.max": "6400000 100000"}, 8),
        (V1, {"cpu/pod/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/pod/cpu.cfs_quota_us": 220000, "cpu/pod/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_a_cpu_quota_caps_the_cores(tmp_path, monkeypatch, layout, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert fake_machine(tmp_path, files, **layout).usable_cores() == cores


@pytest.mark.parametrize(("mask", "cores"), [(range(8), 4), ({0, 4}, 1), ({0, 1, 6}, 3)])
def test_threads_of_one_core_count_once(tmp_path, monkeypatch, mask, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    files = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    assert fake_machine(tmp_path, files).usable_cores() == cores


def test_a_path_is_on_the_innermost_mount_that_covers_it(tmp_path):
    mounts = [("a b", "tmpfs"), ("a b/disk", "xfs"), ("twice", "tmpfs"), ("twice", "btrfs")]
    machine = fake_machine(tmp_path, mounts=[("/", point, kind, "rw") for point, kind in mounts])
    found = [machine.filesystem_of(tmp_path / path) for path in ("a b/x", "a b/disk/x", "a bc", "twice")]
    assert found == ["tmpfs", "xfs", "ext4", "btrfs"]


def test_this_machine_can_be_read():
    machine = Machine()
    assert 0 < status_bytes("RssAnon")[0] <= resident_bytes().peak < machine.memory_bytes("MemTotal")
    assert 1 <= machine.usable_cores() <= len(os.sched_getaffinity(0))
