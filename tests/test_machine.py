import os

import psutil
import pytest

from sb3_dqnplus import machine

GIB = 2**30


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/", {"cpu.max": "200000 100000", "memory.max": GIB}, 2, GIB),
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/memory.max": GIB, "job/step/memory.max": "max"}, 2, GIB),
        (
            "4:memory:/\n3:cpu,cpuacct:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": GIB,
            },
            3,
            GIB,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, None),
        (None, {}, 64, None),
    ],
    ids=["unlimited", "docker", "slurm", "cgroups 1", "cgroups 1, unlimited", "not linux"],
)
def test_limits_come_from_the_processs_control_groups(memberships, files, cores, memory, tmp_path, monkeypatch):
    for name, text in (files | ({"memberships": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert (machine.usable_cores(), machine.usable_memory()) == (cores, memory or psutil.virtual_memory().total)
