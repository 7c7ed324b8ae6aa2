"""Runs the predictive kernels: cuts runs of records into lanes, and carries each cluster's state between them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from fastresid.engine.device.runtime import Runtime, per_record
from fastresid.engine.execution.layout import ranks
from fastresid.kernels import predictive
from fastresid.kernels.predictive import Frame, Integrator, Record
from fastresid.memory import pooled

RUN = 32  # records in a lane
_CALLS_PER_WINDOW = 64
_FEWEST_LANES = 8  # of the Gaussian closed form, which vectorises across them


class Ranges(NamedTuple):
    """For each task, positions in a sorted series of records."""

    low: np.ndarray
    high: np.ndarray

    def positions(self) -> np.ndarray:
        return np.repeat(self.low, self.high - self.low) + ranks(self.high - self.low)


class _Stretches(NamedTuple):
    task: np.ndarray
    start: np.ndarray
    added: np.ndarray  # records that later stretches of the task are conditioned on
    predicted: np.ndarray


def _cut(given: list[Ranges], run: Ranges, leave_out: np.ndarray) -> _Stretches:
    low, high = (np.stack(ends, axis=1).ravel() for ends in zip(*given, run, strict=True))
    counts = -((low - high) // RUN)
    which = np.repeat(np.arange(len(low)), counts)
    start = low[which] + RUN * ranks(counts)
    length, (task, part) = np.minimum(high[which] - start, RUN), np.divmod(which, len(given) + 1)
    in_run = part == len(given)
    carried = ~in_run | (~leave_out[task] & (start + length < high[which]))
    return _Stretches(task, start, (length * carried).astype(np.int32), (length * in_run).astype(np.int32))


def _running_sums(states: np.ndarray, task: np.ndarray) -> None:
    """Cumulative sums within each task, in place. One global cumsum would let a task's rounding reach the next."""
    gap = 1
    while len(same := np.flatnonzero(task[gap:] == task[:-gap])):
        states[same + gap] += states[same]
        gap *= 2


def predict(
    runtime: Runtime,
    integrator: Integrator,
    wanted: tuple[str, ...],
    records: Record,
    frames: Frame,
    given: list[Ranges],
    run: Ranges,
    leave_out: np.ndarray,
    deliver: Callable[[np.ndarray, np.ndarray, dict[str, np.ndarray]], None],
) -> None:
    """Hands some records' tasks, positions and results to `deliver`, each conditioned on its task's `given` ranges.

    A record is also conditioned on its run's earlier records, unless `leave_out`: then it is taken out of the given.
    """
    q = len(records.z)
    size = integrator.nodes**q if integrator.nodes else q * (q + 1)
    stretches, subtracts, load = _cut(given, run, leave_out), leave_out.any(), max(8 * size, RUN)
    lanes = max(runtime.block_for(len(stretches.task) * load) // load, 1 if integrator.nodes else _FEWEST_LANES)

    def arguments(chosen: np.ndarray, lengths: np.ndarray) -> tuple[Frame, Record, np.ndarray]:
        full = np.resize(chosen, lanes)
        lengths = lengths[full] * (np.arange(lanes) < len(chosen))
        index = stretches.start[full] + np.minimum(np.arange(lengths.max())[:, None], np.maximum(lengths, 1) - 1)

        def arrange(values: np.ndarray) -> np.ndarray:
            out = pooled((RUN, lanes))  # rows past the longest lane are never read
            out[: len(index)] = values[index]
            return out

        return jax.tree.map(lambda x: x[stretches.task[full]], frames), per_record(arrange, records), lengths

    def in_calls(window: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        chosen = window[lengths[window] > 0]
        chosen = chosen[np.argsort(lengths[chosen].astype(np.uint8), kind="stable")]  # a call lasts as its longest lane
        return [chosen[k : k + lanes] for k in range(0, len(chosen), lanes)]

    carry = np.zeros(size)
    for first in range(0, len(stretches.task), lanes * _CALLS_PER_WINDOW):
        window = np.arange(first, min(first + lanes * _CALLS_PER_WINDOW, len(stretches.task)))
        task = stretches.task[window]
        # Row k + 1 takes stretch k's own sum, and so row k ends up with all that precedes stretch k in its task.
        states = np.zeros((len(window) + 1, size))
        states[0] = carry

        def condition(chosen: np.ndarray, states: np.ndarray = states, first: int = first) -> None:
            added = runtime.call(predictive.condition, (integrator,), *arguments(chosen, stretches.added))
            states[chosen - first + 1] = added[: len(chosen)]

        def walk(chosen: np.ndarray, states: np.ndarray = states, first: int = first) -> None:
            frame, block, lengths = arguments(chosen, stretches.predicted)
            full = np.resize(chosen, lanes)
            out = runtime.call(
                predictive.predict,
                (integrator, wanted),
                frame,
                block,
                lengths,
                leave_out[stretches.task[full]] if subtracts else None,
                states[full - first],
            )
            index = np.flatnonzero(np.arange(lengths.max())[:, None] < lengths)
            step, lane = np.divmod(index, lanes)
            stretch = full.take(lane)
            deliver(
                stretches.task.take(stretch),
                stretches.start.take(stretch) + step,
                {key: x.take(index) for key, x in out.items()},
            )

        runtime.map(condition, in_calls(window, stretches.added))
        _running_sums(states, np.append(task, task[-1]))  # a task's last stretch adds nothing, so nothing leaks
        carry = states[-1] * (window[-1] + 1 < len(stretches.task) and stretches.task[window[-1] + 1] == task[-1])
        runtime.map(walk, in_calls(window, stretches.predicted))
