import pytest

from tests.support.fake_machine import fake_machine
from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB, MIB
from tonnage.planner.hardware.detect import detect_hardware
from tonnage.planner.memory.budgets import host_budget_bytes


@pytest.fixture
def machine(tmp_path):
    return fake_machine(tmp_path, {"ram/file": ""}, mounts=[("/", "ram", "tmpfs", "rw")])


def available(root, files):
    machine = fake_machine(root, files, cgroup="0::/", mounts=[("/", "cgroup", "cgroup2", "rw")])
    return detect_hardware(Options(), machine).available_bytes


def test_the_budget_is_a_little_under_what_the_host_or_the_cgroup_has_left(tmp_path):
    assert 7.5 * GIB < available(tmp_path, {}) < 7.8 * GIB
    assert 0.93 * GIB < available(tmp_path, {"cgroup/memory.max": GIB, "cgroup/memory.current": 40 * MIB}) < 0.97 * GIB
    assert available(tmp_path, {"cgroup/memory.max": GIB, "cgroup/memory.current": 2 * GIB}) == 8 * MIB


def test_a_share_of_ram_is_a_share_of_the_cgroups_limit(tmp_path):
    mounts = [("/", "cgroup", "cgroup2", "rw")]
    machine = fake_machine(tmp_path, {"cgroup/memory.max": 4 * GIB}, cgroup="0::/", mounts=mounts)
    options = Options(gpu_memory_utilization=0.25, device="cpu")
    assert host_budget_bytes(detect_hardware(options, machine), options) == GIB


def test_a_small_drift_leaves_the_budget_as_it_was(tmp_path):
    budgets = {available(tmp_path, {"cgroup/memory.max": size * MIB}) for size in range(4110, 4140)}
    assert len(budgets) == 1


@pytest.mark.parametrize(
    ("folder", "problem"),
    [("ram/new", "is on tmpfs, which is RAM"), ("link/new", "is on tmpfs"), ("proc/meminfo/new", "is not a folder")],
)
def test_a_spill_folder_that_cannot_serve_is_refused(tmp_path, machine, folder, problem):
    (tmp_path / "link").symlink_to("ram")
    with pytest.raises(InputError, match=f"--kv-disk-dir .* {problem}"):
        detect_hardware(Options(kv_disk_dir=str(tmp_path / folder)), machine)


def test_the_default_folder_is_only_looked_at(tmp_path, machine, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    disk = detect_hardware(Options(), machine).disk
    assert (disk.folder, disk.problem, disk.folder.exists()) == (tmp_path / "cache/tonnage", None, False)
    assert disk.free_bytes > 0


def test_a_default_folder_in_ram_has_no_room(tmp_path, machine, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ram"))
    disk = detect_hardware(Options(), machine).disk
    assert disk.free_bytes == 0 and "tmpfs" in disk.problem


def test_the_environment_sets_the_threads(machine, monkeypatch):
    monkeypatch.setenv("TONNAGE_NUM_THREADS", " 12 ")
    assert detect_hardware(Options(), machine).threads == 12
    for wrong in ("0", "-1", "two", "2.5", "5000"):
        monkeypatch.setenv("TONNAGE_NUM_THREADS", wrong)
        with pytest.raises(InputError, match="TONNAGE_NUM_THREADS"):
            detect_hardware(Options(), machine)
