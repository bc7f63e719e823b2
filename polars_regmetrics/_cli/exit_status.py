"""Map errors and signals to exit statuses, so that 1 only ever means a failed check."""

import atexit
import gc
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, override

import click
import polars as pl

from polars_regmetrics._cli.formats import escape_control_characters
from polars_regmetrics._core.errors import InputError, get_first_line

CHECK_FAILED = 1
BAD_INPUT = 2
INTERNAL_ERROR = 70
INTERRUPTED = 130
BROKEN_PIPE = 141
TERMINATED = 143


def print_message(message: str) -> None:
    """Print `message` on standard error, with control characters escaped."""
    click.echo(escape_control_characters(message), err=True)


class _MessageHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


@contextmanager
def _print_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("polars_regmetrics"), _MessageHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _convert_sigterm(was_terminated: threading.Event) -> Iterator[None]:
    """Turn SIGTERM into KeyboardInterrupt, so that temporary files are deleted.

    Python defers a handler until a Polars query returns, and Polars cancels a query only on
    SIGINT. A thread therefore receives the signal through the wakeup descriptor.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()

    def wait_for_sigterm() -> None:
        with reader:
            while signal_numbers := reader.recv(16):
                if signal.SIGTERM in signal_numbers:
                    was_terminated.set()
                    os.kill(os.getpid(), signal.SIGINT)

    def handle_sigterm(*_: object) -> None:
        was_terminated.set()
        # A background job of a shell script ignores SIGINT.
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            raise KeyboardInterrupt

    with writer:
        writer.setblocking(False)
        threading.Thread(target=wait_for_sigterm, daemon=True).start()
        previous_descriptor = signal.set_wakeup_fd(writer.fileno())
        previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
            signal.set_wakeup_fd(previous_descriptor)


@contextmanager
def _handle_errors() -> Iterator[None]:
    was_terminated = threading.Event()
    try:
        with _convert_sigterm(was_terminated), _print_warnings():
            yield
    except click.ClickException, click.exceptions.Exit:
        raise
    except KeyboardInterrupt:
        sys.exit(TERMINATED if was_terminated.is_set() else INTERRUPTED)
    except BrokenPipeError:
        # Python flushes both streams at exit, which would fail again.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(BROKEN_PIPE)
    except (InputError, pl.exceptions.PolarsError, OSError) as error:
        with suppress(OSError):
            print_message(f"Error: {get_first_line(error)}")
        sys.exit(BAD_INPUT)
    except Exception, pl.exceptions.PanicException:
        with suppress(OSError):
            for line in traceback.format_exc().split("\n")[:-1]:
                print_message(line)
        sys.exit(INTERNAL_ERROR)


class CommandGroup(click.Group):
    """A group that handles errors itself, because Click exits with 1 for most of them."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A command is short, and mostly imports modules, whose objects are never garbage.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
        with _handle_errors():
            return super().parse_args(ctx, args)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        with _handle_errors():
            return super().invoke(ctx)
