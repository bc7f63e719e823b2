"""Runs tasks in step, so that one pass over the rows answers the next request of each."""

import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
lazy from concurrent.futures import CancelledError, Future

_STOP_TIMEOUT_SECONDS = 1.0
_POLL_SECONDS = 0.25


class Scheduler:
    """Runs tasks one after the other, so each request is a pass of its own."""

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return `function` of each of `items`. The first error, in their order, is raised."""
        return list(map(function, items))

    def run_tasks(self, *tasks: Callable[[], Any]) -> list[Any]:
        """Return the result of each of `tasks`, as `map_tasks` does."""
        return self.map_tasks(lambda task: task(), tasks)

    def hold_lock(self, key: Hashable) -> AbstractContextManager[None]:
        """Return a context that only one task at a time can enter with `key`."""
        return nullcontext()


class PassScheduler[Job](Scheduler):
    """Switches to another task when one submits a job. Once all wait, it runs their jobs together.

    A task is a thread, so an analysis needs no special syntax. Only one thread runs at a time, in
    a fixed order, so tasks can share any object. `run_pass` takes the jobs with their futures, and
    a function that raises once the tasks are cancelled.
    """

    def __init__(
        self, run_pass: Callable[[Sequence[tuple[Job, Future[Any]]], Callable[[], None]], None]
    ) -> None:
        self._run_pass = run_pass
        self._jobs: list[tuple[Job, Future[Any]]] = []
        self._waiting: list[tuple[Callable[[], bool], threading.Semaphore]] = []
        self._held_keys: set[Hashable] = set()
        self._threads: list[threading.Thread] = []
        self._is_cancelled = False

    def submit_job(self, job: Job) -> Any:
        """Return the result of `job`, from the next pass."""
        self._jobs.append((job, future := Future[Any]()))
        self._wait_until(future.done)
        return future.result()

    def map_tasks[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        if len(items := list(items)) < 2:
            return list(map(function, items))
        futures = [self._start_task(partial(function, item)) for item in items]
        self._wait_until(lambda: all(future.done() for future in futures))
        return [future.result() for future in futures]

    @contextmanager
    def hold_lock(self, key: Hashable) -> Iterator[None]:
        self._wait_until(lambda: key not in self._held_keys)
        self._held_keys.add(key)
        try:
            yield
        finally:
            self._held_keys.remove(key)

    def close(self) -> None:
        """Stop the tasks that remain after an interruption."""
        self._is_cancelled = True
        for _, turn in list(self._waiting):
            turn.release()
        for thread in list(self._threads):
            thread.join(_STOP_TIMEOUT_SECONDS)

    def _check_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _start_task[R](self, task: Callable[[], R]) -> Future[R]:
        future, turn = Future[R](), threading.Semaphore(0)

        def run_task() -> None:
            turn.acquire()
            try:
                self._check_cancelled()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
            self._resume_next()

        self._waiting.append((lambda: True, turn))
        thread = threading.Thread(target=run_task, daemon=True, context=contextvars.copy_context())
        self._threads.append(thread)
        thread.start()
        return future

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        if is_ready():
            return
        self._waiting.append((is_ready, turn := threading.Semaphore(0)))
        try:
            self._resume_next()
            # A wait without a timeout misses a Ctrl-C that another thread receives.
            while not turn.acquire(timeout=_POLL_SECONDS):
                self._check_cancelled()
        except KeyboardInterrupt:
            self.close()
            raise
        self._check_cancelled()

    def _resume_next(self) -> None:
        """Give the turn to the first task that is ready, after a pass if none is."""
        while not self._is_cancelled:
            for index, (is_ready, turn) in enumerate(self._waiting):
                if is_ready():
                    del self._waiting[index]
                    turn.release()
                    return
            jobs, self._jobs = self._jobs, []
            assert jobs, "The tasks wait for each other."
            self._run_pass(jobs, self._check_cancelled)
