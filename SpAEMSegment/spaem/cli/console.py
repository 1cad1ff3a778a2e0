"""Reports on standard output, and progress on standard error."""

import argparse
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from spaem.core.errors import InputError
from spaem.core.execution import ProgressCallback, ignore_progress

_BAR_WIDTH = 24
_TERMINAL_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 0.1, 3


def add_console_arguments(parser: argparse.ArgumentParser) -> None:
    # Without defaults, these options may precede or follow a nested sub-command.
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the report as JSON")
    parser.add_argument("-q", "--quiet", action="store_true", default=argparse.SUPPRESS, help="show no progress")


def print_report(arguments: argparse.Namespace, data: Mapping[str, object], text: str) -> None:
    """Print `data` as JSON if `--json` was given, and otherwise `text`."""
    try:
        print(json.dumps(_to_json_value(data), indent=2) if arguments.json else text, flush=True)
    except OSError as error:
        raise InputError(f"standard output: the report cannot be written: {error.strerror or error}") from error


@contextmanager
def show_progress(
    arguments: argparse.Namespace, log_delay_seconds: float = _LOG_INTERVAL_SECONDS
) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on a terminal, or logs a line every few seconds after `log_delay_seconds`."""
    if arguments.quiet or sys.stderr is None:
        yield ignore_progress
        return
    is_terminal = sys.stderr.isatty()
    line_width = shutil.get_terminal_size().columns - 1
    next_update_time = time.monotonic() + (0 if is_terminal else log_delay_seconds)

    def write_line(line: str) -> None:
        with suppress(OSError):  # A full log must not cost the result.
            sys.stderr.write(f"\r{line[:line_width]:<{line_width}}\r" if is_terminal else f"{line}\n")
            sys.stderr.flush()

    def draw_bar(fraction: float, step_name: str) -> None:
        nonlocal next_update_time
        if time.monotonic() >= next_update_time:
            next_update_time = time.monotonic() + (_TERMINAL_INTERVAL_SECONDS if is_terminal else _LOG_INTERVAL_SECONDS)
            write_line(f"[{'#' * int(fraction * _BAR_WIDTH):<{_BAR_WIDTH}}] {fraction:4.0%} {step_name}")

    try:
        yield draw_bar
    finally:
        if is_terminal:
            write_line("")


@contextmanager
def suppress_native_output() -> Iterator[None]:
    """Let only Python write to standard output and error: ITK's libraries print their own lines about a bad file."""
    with ExitStack() as stack:
        for stream_name, descriptor in (("stdout", 1), ("stderr", 2)):
            stream = getattr(sys, stream_name)
            if stream is not None and stream is getattr(sys, f"__{stream_name}__"):
                stack.enter_context(_redirect_descriptor(stream_name, descriptor))
        yield


@contextmanager
def _redirect_descriptor(stream_name: str, descriptor: int) -> Iterator[None]:
    """Point `descriptor` at the null device, and the stream `sys.<stream_name>` at a duplicate of the original."""
    original_stream = getattr(sys, stream_name)
    original_stream.flush()
    # Windows gives a pipe or a file its legacy code page, which has no α or σ.
    encoding = original_stream.encoding if original_stream.isatty() else "utf-8"
    duplicate = os.fdopen(os.dup(descriptor), "w", buffering=1, encoding=encoding, errors="backslashreplace")
    with open(os.devnull, "wb") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), descriptor)
    setattr(sys, stream_name, duplicate)
    try:
        yield
    finally:
        setattr(sys, stream_name, original_stream)
        os.dup2(duplicate.fileno(), descriptor)
        with suppress(OSError):  # Closing retries a write whose failure has already been reported.
            duplicate.close()


def _to_json_value(value: object) -> object:
    """Return `value` in JSON's types. NaN and infinity become null."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist())
    return os.fspath(value) if isinstance(value, os.PathLike) else value
