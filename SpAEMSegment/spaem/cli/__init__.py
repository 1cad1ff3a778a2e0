"""The `spaem` command. Each sub-command is a module with `add_arguments` and `run`, imported only when selected."""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, override

from spaem import __version__
from spaem.cli.console import add_console_arguments, suppress_native_output
from spaem.core.errors import InputError
from spaem.core.execution import SINGLE_THREADED_BLAS_ENVIRONMENT

COMMANDS = {
    "demo": "try both methods on phantoms; needs no data",
    "segment": "outline the prostate, or another organ with its prior, and measure it",
    "tissue": "split brain MRI into CSF, grey matter and white matter",
    "prior": "build a prior from outlined cases",
    "validate": "score priors on cases that were left out of them",
    "compare": "score a result against a reference",
    "batch": "run segment or tissue on a whole cohort",
    "experiments": "repeat the experiments of the SpAEM paper",
}
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
_GC_THRESHOLD = 20_000


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # A script that abbreviates breaks when an option is added.

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    command_line = list(sys.argv[1:] if argv is None else argv)
    if "numpy" not in sys.modules:  # This process was started for the command.
        os.environ.update(SINGLE_THREADED_BLAS_ENVIRONMENT)
        # Nearly all its objects belong to modules, so garbage collection would only cost time.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)
    with suppress_native_output():
        try:
            arguments = _build_parser(command_line[:1]).parse_args(command_line or ["--help"])
            return int(arguments.run(arguments))
        except InputError as error:
            message, status = str(error), EXIT_BAD_INPUT
        except OSError as error:
            message, status = f"{error.filename or 'output'}: {error.strerror or error}", EXIT_BAD_INPUT
        except MemoryError:
            message, status = "the input is too large for the memory that is free", EXIT_BAD_INPUT
        except KeyboardInterrupt:
            message, status = "interrupted", EXIT_INTERRUPTED
        with suppress(OSError):  # Standard error may be full too.
            print("spaem:", " ".join(message.splitlines()), file=sys.stderr)
        return status


def _build_parser(selected_commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="spaem", epilog="Research software, not a medical device.")
    parser.add_argument("--version", action="version", version=f"spaem {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in selected_commands:
            module = importlib.import_module(f"spaem.cli.{name}")
            module.add_arguments(subparser)
            add_console_arguments(subparser)
            subparser.set_defaults(run=module.run, json=False, quiet=False)
    return parser
