"""Which of how many processes this is."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

# Not SLURM_NTASKS, which a batch script has even when it starts a single process.
_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1
    even: bool = True
    is_detected: bool = False


def detected() -> tuple[int, int]:
    """From torch.distributed, JAX, or a launcher's environment; else the only one."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    for rank, size in _VARIABLES:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError(
            "WORLD_SIZE is set but RANK is not. "
            "Call .shard() once the process group has started, or give it the rank."
        )
    return 0, 1


def check_unchanged(shard: Shard) -> None:
    """A shard that was chosen before the process group began would have every rank read all."""
    now = detected() if shard.is_detected else shard[:2]
    if now != shard[:2] and now[1] > 1:
        raise ValueError(
            f".shard() found rank {shard.rank} of {shard.world_size}, but this is now rank "
            f"{now[0]} of {now[1]}. Call it once the process group has started."
        )
