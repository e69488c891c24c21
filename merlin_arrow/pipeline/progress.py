"""Where a loader is in its epochs, and that as the state which is saved."""

from __future__ import annotations

import json
import multiprocessing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from merlin_arrow.errors import StateError
from merlin_arrow.pipeline import shares
from merlin_arrow.pipeline.inputs.base import digest
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.shares import Deal, Phase

_VERSION = 1
_AFRESH = "To start an epoch afresh, call set_epoch."
_SHARED_BYTES = 1 << 18


class Position(NamedTuple):
    """An epoch, and the steps that have been taken in it under each deal."""

    epoch: int = 0
    phases: tuple[Phase, ...] = ()

    @classmethod
    def of(cls, listed: Any) -> Position:
        """From what it becomes in JSON."""
        return cls(listed[0], tuple(Phase(Deal(*deal), steps) for deal, steps in listed[1]))

    def under(self, deal: Deal) -> tuple[Phase, ...]:
        """The phases, of which the last has `deal`."""
        is_same = self.phases and self.phases[-1].deal == deal
        return self.phases if is_same else (*self.phases, Phase(deal, 0))

    def rows_dealt(self, plan: Plan) -> int:
        return shares.length(shares.remaining(plan.positions, self.under(plan.deal)[:-1]))

    def steps_left(self, plan: Plan) -> int:
        """On the ranks that take the most."""
        return shares.most_steps(self.rows_dealt(plan), plan.deal) - self.under(plan.deal)[-1].steps

    def after(self, steps: int, plan: Plan) -> Position:
        """The end of an epoch is the start of the next."""
        position = self
        while steps and (left := position.steps_left(plan)) <= steps:
            if left < steps and not (plan.is_endless and (left or position.phases)):
                raise StateError(
                    f"steps={steps:,} is more than the {left:,} that the iteration has"
                )
            position, steps = Position(position.epoch + 1), steps - left
        if not steps:
            return position
        *earlier, (deal, taken) = position.under(plan.deal)
        return Position(position.epoch, (*earlier, Phase(deal, taken + steps)))


def to_state(position: Position, plan: Plan) -> dict[str, Any]:
    phases = [{**deal._asdict(), "steps": steps} for deal, steps in position.phases]
    return {
        "version": _VERSION,
        "pipeline": plan.fingerprint(),
        "epoch": position.epoch,
        "phases": phases,
        "checksum": _checksum(position),
    }


def _checksum(position: Position) -> str:
    return digest(position.epoch, [[*map(int, deal), steps] for deal, steps in position.phases])


def _number(value: Any, least: int) -> int:
    """Checkpoint libraries give numbers back as floats, or as arrays of no dimension."""
    if isinstance(value, str | bytes) or int(value) != value or value < least:
        raise StateError(f"The state is damaged: it has {value!r:.40} for a count", _AFRESH)
    return int(value)


def _phase(stored: Mapping[str, Any]) -> Phase:
    world, size, steps = (_number(stored[x], 1) for x in ("world_size", "batch_size", "steps"))
    even, drop_last = (bool(_number(stored[x], 0)) for x in ("even", "drop_last"))
    return Phase(Deal(world, size, even, drop_last), steps)


def from_state(state: Mapping[str, Any], plan: Plan) -> Position:
    if not isinstance(state, Mapping):
        raise StateError(f"A loader's state is a dict, not {state!r:.40}", "Give a state_dict().")
    try:
        if _number(state["version"], 1) > _VERSION:
            raise StateError(
                f"The state has format version {state['version']}, "
                f"and this release reads up to {_VERSION}",
                "Run `pip install --upgrade merlin-arrow`.",
            )
        if state["pipeline"] != plan.fingerprint():
            raise StateError(
                "The state is from other data or another pipeline",
                "Only the batch size, the ranks and the loader's options may change. " + _AFRESH,
            )
        position = Position(_number(state["epoch"], 0), tuple(map(_phase, state["phases"])))
        if state["checksum"] != _checksum(position):
            raise StateError("The state is damaged: its checksum does not match", _AFRESH)
    except StateError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise StateError(f"This is not a loader's state: {error!r}") from error
    for number, (deal, steps) in enumerate(position.phases):
        rows = shares.length(shares.remaining(plan.positions, position.phases[:number]))
        if steps >= shares.most_steps(rows, deal):
            raise StateError("The state is damaged: it counts steps that its epoch does not have")
    if reason := shares.why_uneven(position.rows_dealt(plan), plan.deal):
        raise StateError(
            f"The remaining {reason}", "Pass drop_last=True to batch, or even=False to shard."
        )
    return position


class Progress:
    """`next` and `current` positions, which a DataLoader's workers can share with their parent."""

    def __init__(self, record: dict[str, Any] | None = None) -> None:
        self._record = record or {"next": Position(), "current": None}
        self._shared: Any = None

    def share(self) -> None:
        if self._shared is None:
            # Locks of this context can be given to forked and to spawned processes.
            shared: Any = multiprocessing.get_context("spawn").Array("c", _SHARED_BYTES)
            shared.value = json.dumps(self._record).encode()
            self._shared = shared

    def __getstate__(self) -> dict[str, Any]:
        is_for_a_worker = multiprocessing.context.get_spawning_popen() is not None
        with self.record() as record:
            return {"_record": dict(record), "_shared": self._shared if is_for_a_worker else None}

    @contextmanager
    def record(self) -> Iterator[dict[str, Any]]:
        """To read and edit."""
        if self._shared is None:
            yield self._record
            return
        with self._shared.get_lock():
            record = json.loads(self._shared.value)
            for key in ("next", "current", "running"):
                record[key] = record.get(key) and Position.of(record[key])
            yield record
            self._shared.value = json.dumps(record).encode()

    def begin(self, lane: int = 0, token: Any = None) -> Position:
        """The position of a new iteration. Lanes that give the same `token` are parts of one."""
        with self.record() as record:
            if token is None or token != record.get("token") or lane in record["lanes"]:
                following = Position(record["next"].epoch + 1)
                record.update(
                    current=record["next"],
                    running=record["next"],
                    next=following,
                    token=token,
                    lanes=[],
                    is_done=False,
                )
            record["lanes"].append(lane)
            position: Position = record["running"]
            return position

    def move_to(self, position: Position) -> None:
        with self.record() as record:
            record.update(next=position, current=None)

    def reach(self, epoch: int) -> None:
        """An endless iteration has got to `epoch`, so the next one comes after it."""
        with self.record() as record:
            if record["current"] and record["next"].epoch <= epoch:
                record["next"] = Position(epoch + 1)
