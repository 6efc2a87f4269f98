"""Caches follow the free memory, which follows the limits of a container and of `ulimit`."""

import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT, run_python

from cst_d2.config.caches import cache_sizes, with_fitted_caches, working_megabytes
from cst_d2.config.files import load_config
from cst_d2.utils import memory
from cst_d2.utils.errors import UserError

MEGABYTE = 10**6
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives a function that describes this process's control groups, on a machine with 20 GB free."""
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_room_under_ulimits", list)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=20_000 * MEGABYTE))

    def describe(own_groups, files):
        for name, content in {"cgroup": own_groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return describe


def test_without_a_limit_the_machines_free_memory_is_shared_out(machine):
    assert memory.free_bytes() == 4 * memory.free_bytes(processes=4) == 20_000 * MEGABYTE


def test_the_limit_of_a_parent_group_counts_but_cached_files_do_not(machine):
    job = {"job/memory.max": 3000, "job/memory.current": 2900, "job/memory.stat": "anon 900\ninactive_file 2000"}
    machine("0::/job/step", job | {"job/step/memory.max": "max", "job/step/memory.current": 2900})
    assert memory.free_bytes() == 2100


def test_a_container_with_cgroup_v1_sees_its_own_group_as_the_root(machine):
    files = {"memory/memory.limit_in_bytes": 3000, "memory/memory.usage_in_bytes": 1000}
    machine("5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/", files)
    assert memory.free_bytes() == 2000


@only_linux
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_what_is_free_under_a_ulimit_can_be_allocated_and_no_more(limit):
    script = f"""
import mmap, resource
from cst_d2.utils.memory import free_bytes
resource.setrlimit(resource.{limit}, (400_000_000, 400_000_000))
held = mmap.mmap(-1, free_bytes() - 10_000_000, mmap.MAP_PRIVATE)
print("allocated", flush=True)
mmap.mmap(-1, 20_000_000, mmap.MAP_PRIVATE)
"""
    done = run_python("-c", script, cwd=ROOT)
    assert done.stdout == "allocated\n" and "Cannot allocate memory" in done.stderr


@only_linux
def test_gaps_in_the_heap_count_as_free_under_a_ulimit():
    """Timing the network leaves such gaps, just before the run fits its caches."""
    script = """
import resource
from cst_d2.utils.hardware import keep_freed_memory
from cst_d2.utils.memory import free_bytes
keep_freed_memory()
resource.setrlimit(resource.RLIMIT_DATA, (400_000_000, 400_000_000))
before = free_bytes()
gap = bytes(200_000_000)
above_the_gap = bytes(5_000_000)
del gap
after = free_bytes()
bytes(190_000_000), bytes(after - 210_000_000)
print(before - after)
"""
    done = run_python("-c", script, cwd=ROOT)
    assert 4_000_000 < int(done.stdout) < 7_000_000, done.stderr


@only_linux
def test_a_ulimit_under_which_pytorch_cannot_load_is_one_message(tmp_path):
    script = """
import resource
from cst_d2.commands.app import main
import psutil
limit = psutil.Process().memory_info().vms + 50_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
main()
"""
    done = run_python("-c", script, "demo", "--out", tmp_path, cwd=ROOT)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "ulimit" in done.stderr


def preset_with_room(monkeypatch, megabytes, file="custom/vit_small.yaml", processes=1):
    cfg = load_config(ROOT / "configs" / file)
    free = (working_megabytes(cfg, processes) + megabytes) * MEGABYTE
    monkeypatch.setattr("cst_d2.config.caches.free_bytes", lambda *_: free)
    return cfg


@pytest.mark.parametrize(("room", "sizes"), [(9000, (2600, 1200)), (3050, (2600, 400)), (1290, (1200, 0))])
def test_the_cache_of_validation_images_gives_way_first(room, sizes, monkeypatch, caplog):
    fitted = with_fitted_caches(preset_with_room(monkeypatch, room))
    assert sizes == (fitted.INPUT.CACHE.MEGABYTES, fitted.TEST.CACHE_MEGABYTES)
    assert ("To fit the free memory" in caplog.text) == (room < 3800)


def test_each_gpu_holds_its_share_of_the_cache(monkeypatch):
    cfg = preset_with_room(monkeypatch, 5050, "coco/cst_plus_1pct.yaml", processes=8)
    assert cache_sizes(cfg, 8, 8) == (8 * 5000, 0)


def test_a_run_without_room_for_a_small_cache_is_refused(monkeypatch):
    with pytest.raises(UserError, match=r"needs at least [\d.]+ GB of free memory, but only [\d.]+ GB"):
        with_fitted_caches(preset_with_room(monkeypatch, 150))
