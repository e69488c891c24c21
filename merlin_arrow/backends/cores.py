"""How many threads a process should work on."""

from __future__ import annotations

import math
import os
import re
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_QUOTAS = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]
_LOCAL_RANKS = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
]


def usable_cores() -> int:
    """The cores that this process may use, less the shares of the other ranks on its machine."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = _local_ranks()
    if allowed * ranks <= machine and _is_bound_by_launcher():
        return int(min(allowed, max(1, _quota() // ranks)))
    return int(max(1, min(allowed, _quota()) // ranks))


def _local_ranks() -> int:
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    return next((int(count[0]) for count in counts if count), 1)


def _is_bound_by_launcher() -> bool:
    """Slurm and MPI give each rank cores of its own. torchrun's ranks share theirs."""
    return _LOCAL_RANKS[0] not in os.environ


@cache
def _quota() -> int:
    """The cores' worth of time that a container is given."""
    for names in _QUOTAS:
        if all((_CGROUPS / name).exists() for name in names):
            time, period = " ".join((_CGROUPS / name).read_text() for name in names).split()
            if time.isdigit():
                return math.ceil(int(time) / int(period))
    return os.cpu_count() or 1
