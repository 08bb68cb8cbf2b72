# SPDX-License-Identifier: Apache-2.0
"""The iterator of torchdata's `StatefulDataLoader`, running on a `WorkerPool`.

Torchdata's code still takes, merges and restores the states, so their format is its own. This
module is imported only once a program uses that loader, and `compat`'s names for it fit.
"""

from collections.abc import Iterator
from typing import Any

from tensorlease._torch import compat
from tensorlease.torch._loader.iterator import PoolIterator
from tensorlease.torch._loader.sampling import IndexIterator
from tensorlease.torch._loader.worker_errors import WorkerError

# This takes the place of a worker's change of state that was in a result which could not be sent.
_LOST = object()


class StatefulIterator(PoolIterator, compat.StatefulIterator):  # type: ignore[misc]
    """Its workers are never retired, since their datasets are meant to keep state."""

    def __init__(self, loader: Any, state: dict[str, Any] | None) -> None:
        super().__init__(loader, 0, state)
        for worker in self._pool.workers:
            # The last argument is the loaded state, which is stale when another process starts.
            worker.args = (*worker.args[:-1], None)

    @property
    def _sampler_iter(self) -> Iterator[Any]:
        """Torchdata saves and restores the sampler's own iterator, and tests its type."""
        return self._own_sampler_iter

    @_sampler_iter.setter
    def _sampler_iter(self, iterator: Iterator[Any]) -> None:
        self._own_sampler_iter = iterator
        self._index_iterator = IndexIterator(self._recorder, self._index_sampler, iterator)

    def _next_index(self) -> Any:
        index = self._index_iterator.__next__()
        self._sampler_iter_yielded += 1
        return index

    def _get_main_state(self) -> Any:
        """This is recorded, because the sampler has moved on when a `next` is repeated."""
        return self._recorder.once(compat.StatefulIterator._get_main_state, self)

    def _save_state(self) -> tuple[Any, ...]:
        # The workers' states need no saving, as applying the same changes again does no harm.
        reported = self._snapshot, self._num_yielded, self._finished
        counters = self._sampler_iter_yielded, self._last_yielded_worker_id
        return super()._save_state(), reported, counters, self._main_snapshots.copy()

    def _restore_state(self, state: tuple[Any, ...]) -> None:
        super()._restore_state(state[0])
        self._snapshot, self._num_yielded, self._finished = state[1]
        self._sampler_iter_yielded, self._last_yielded_worker_id = state[2]
        self._main_snapshots = state[3].copy()

    def state_dict(self) -> dict[str, Any]:
        """Inside a `next`, or after an interrupted one, the state is the one before that call."""
        state: dict[str, Any] = super().state_dict()
        if (saved := self._saved_state) is not None:
            snapshot, count, is_finished = saved[1]
            state[self._SNAPSHOT], state[compat.finished_key] = snapshot, is_finished
            state[self._STEPS_SINCE_SNAPSHOT] = count - snapshot[self._SNAPSHOT_STEP]
        return state

    def _get_data(self) -> tuple[Any, Any]:
        """Gives the error in sending a result the shape of the result that it stands for."""
        number, data = super()._get_data()
        if type(data) is WorkerError:
            if type(number) is not int:
                data.reraise()
            data = data, self._task_info[number][0], _LOST
        return number, data

    def _process_data(self, data: Any, worker_id: int, state: Any) -> Any:
        if state is _LOST:
            self._fail(f"this epoch ended when worker {worker_id} could not send its state")
            data.reraise()
        return super()._process_data(data, worker_id, state)
