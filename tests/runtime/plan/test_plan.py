"""Scenario L6, and the memory budget."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from playhead import Settings, SettingsError
from playhead.backends.cpu import _native
from playhead.engine.loading import load
from playhead.runtime.plan.host import Host, read_host
from tests.support.checkpoints import edit_json
from tests.support.engines import open_engine
from tests.support.servers import launched, playhead

GIB = 1 << 30

CGROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/cpu.max": "200000 100000",
        "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/container/memory.max": str(3 * GIB),
        "sys/fs/cgroup/pod/container/memory.stat": f"anon {GIB}\nfile {GIB}",
    },
    "version 1, with the group mounted as the root": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(3 * GIB),
        "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}\ntotal_cache {GIB}",
    },
    "version 1, with shared memory and a limit from a hidden parent": {
        "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
        "sys/fs/cgroup/memory/memory.stat": (
            f"rss {GIB}\nshmem {GIB}\nhierarchical_memory_limit {4 * GIB}\n"
            f"total_rss {GIB}\ntotal_shmem {GIB}"
        ),
    },
    "version 2, with shared memory and a parent that siblings fill": {
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/cpu.max": "200000 100000",
        "sys/fs/cgroup/pod/memory.high": str(8 * GIB),
        "sys/fs/cgroup/pod/memory.stat": f"anon {5 * GIB}\nfile {2 * GIB}\nshmem {GIB}",
        "sys/fs/cgroup/pod/container/memory.max": "max",
    },
}


@pytest.fixture
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(96)), raising=False)

    def with_files(files):
        for name, text in {"proc/meminfo": f"MemAvailable: {500 << 20} kB", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return read_host(tmp_path)

    return with_files


@pytest.mark.parametrize("layout", CGROUPS)
def test_a_container_on_a_large_host_keeps_to_its_own_limits(tiny, large_host, layout):
    host = large_host(CGROUPS[layout])
    assert host == Host(cores=2, free_memory=2 * GIB)
    loaded = load(str(tiny), Settings(), host, show_progress=False)
    assert loaded.summary["Backend"].endswith("kernels, 2 threads")
    assert GIB / 2 < loaded.plan.memory.cache < loaded.plan.memory.total < 2 * GIB


def test_without_limits_each_physical_core_gets_a_thread(large_host):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 48},{cpu % 48 + 48}" for cpu in range(96)}
    assert large_host(files) == Host(cores=48, free_memory=500 * GIB)


def test_a_host_that_is_full_or_does_not_overcommit_is_taken_at_its_word(large_host):
    assert large_host({"proc/meminfo": "MemAvailable: 0 kB"}).free_memory == 0
    meminfo = (
        f"MemAvailable: {500 << 20} kB\nCommitLimit: {40 << 20} kB\nCommitted_AS: {8 << 20} kB"
    )
    strict = large_host({"proc/meminfo": meminfo, "proc/sys/vm/overcommit_memory": "2"})
    assert 30 * GIB < strict.free_memory < 32 * GIB


def under_ulimit(flag, size):
    return ["sh", "-c", f'ulimit {flag} {size >> 10}; exec "$@"', "sh", *playhead("serve")]


@pytest.mark.parametrize("flag", ["-v", pytest.param("-d", marks=pytest.mark.slow)])
def test_under_a_ulimit_the_cache_fits_and_the_server_answers(tiny, flag):
    many_threads = {"RAYON_NUM_THREADS": "32", "OPENBLAS_NUM_THREADS": "1"}
    with launched(tiny, program=under_ulimit(flag, 4 * GIB), env=many_threads) as server:
        assert re.search(r"up to 1\.\d GiB of b?float16 cache", server.log)
        reply = server.post("/v1/completions", prompt="the fox", max_tokens=3, ignore_eos=True)
        assert reply.json()["usage"]["completion_tokens"] == 3


def test_a_cache_that_a_ulimit_has_no_room_for_is_refused_in_one_line(tiny):
    command = [*under_ulimit("-v", 4 * GIB), tiny, "--port=0", "--max-total-tokens=15000000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"playhead: not enough memory: .*\n", done.stderr)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_kernels_follow_the_cpus_own_flags(engine):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512_bf16": {"avx512bw", "avx512dq", "avx512vl", "avx512_vnni", "avx512_bf16"},
        "avx512_vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
        "avx2_vnni": {"avx2", "fma", "f16c", "avx_vnni"},
        "avx2": {"avx2", "fma", "f16c"},
        "neon_dotprod": {"asimddp"},
        "neon": {"asimd"},
        "baseline": set(),
    }
    expected = [name for name, needed in needs.items() if needed <= flags]
    assert _native.runnable_kernels() == expected
    assert f"{expected[0]} kernels" in engine.summary["Backend"]


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize(("cpu", "kernels"), [("Haswell", "avx2"), ("IvyBridge", "baseline")])
@pytest.mark.slow
def test_an_older_cpu_gets_kernels_that_it_can_run(tiny, cpu, kernels):
    command = ["qemu-x86_64", "-cpu", cpu, *playhead("chat", tiny, "--max-tokens", 3)]
    done = subprocess.run(command, input="hello\n", capture_output=True, text=True, check=True)
    assert f"{kernels} kernels" in done.stderr
    assert "3 tokens" in done.stderr


def test_a_context_that_does_not_fit_leaves_memory_for_the_rest(folder):
    edit_json(folder / "config.json", max_position_embeddings=10**7)
    plan = load(str(folder), Settings(max_running_requests=1), Host(2, GIB), False).plan
    assert plan.longest_request == plan.cache_tokens < 10**7
    assert plan.memory.total < 0.9 * GIB


def test_a_budget_that_is_too_small_is_refused_with_the_sum(tiny):
    with pytest.raises(SettingsError, match=r"weights \+ .* cache \+ .* step .* only 1.0 GiB"):
        load(str(tiny), Settings(max_total_tokens=10**7), Host(2, GIB), show_progress=False)


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"context_length": 1025}, "--context-length"),
        ({"threads": 0}, "--threads"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype"),
        ({"cpu_kernels": "mmx"}, "--cpu-kernels"),
    ],
)
def test_a_bad_setting_is_refused_by_its_flag(tiny, settings, flag):
    with pytest.raises(SettingsError, match=flag):
        open_engine(tiny, **settings)


@pytest.mark.parametrize("modules", ["q_proj", ["q_proj", None], iter(["q_proj"])], ids=type)
def test_target_modules_that_are_not_a_list_of_names_are_refused(modules):
    with pytest.raises(SettingsError, match=r"--lora-target-modules .*: must be a list of names"):
        Settings(lora_target_modules=modules)
