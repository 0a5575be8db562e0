import pytest

from lightning_gradwatch.runtime.free_memory import free_host_memory

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"
SYSTEMS = {
    "no cgroups": ({}, 102_400),
    "a job whose parent has the limit": (
        {
            "proc/self/cgroup": "0::/job/step",
            f"{V2}/job/step/memory.max": "max",
            f"{V2}/job/step/memory.stat": "anon 10",
            f"{V2}/job/memory.max": "32000",
            f"{V2}/job/memory.stat": "anon 27000\nfile 4000\nshmem 1000",
        },
        4000,
    ),
    "a container under cgroups 1": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            f"{V1}/memory.limit_in_bytes": "9000",
            f"{V1}/memory.stat": "total_cache 5000\ntotal_rss 2000",
        },
        7000,
    ),
}


@pytest.mark.parametrize(("files", "free"), SYSTEMS.values(), ids=SYSTEMS)
def test_free_memory_is_what_is_left_of_the_tightest_limit(files, free, tmp_path):
    for name, text in ({"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 100 kB"} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_host_memory(tmp_path) == free
