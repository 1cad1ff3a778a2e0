"""Worker processes for long calls. They do not share the GIL, and a crash in one fails only its current call.

Each worker is a new interpreter and never a fork, which is safe from any thread of any application.
"""

import ctypes
import os
import pickle
import queue
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import IO, cast

from spaem.core.errors import CancelledError, InputError
from spaem.core.execution import SINGLE_THREADED_BLAS_ENVIRONMENT, ProgressCallback, get_cpu_count, ignore_progress

_READY_LINE = b"SpAEM worker ready\n"
_MEMORY_PER_WORKER_BYTES = 2**30
_PROGRESS_INTERVAL_SECONDS = 0.05


class _MessageType(Enum):
    PROGRESS = auto()
    RESULT = auto()
    ERROR = auto()


class WorkerDiedError(InputError):
    """The operating system terminated the worker during a call, or a library crashed in it."""


class WorkerStartError(InputError):
    """The Python interpreter for a worker could not be started, or could not import this package."""


class Worker[Result]:
    """Calls `function(*arguments, progress)` in a child process with `thread_count` threads, one call at a time.

    The process starts at the first call, and again after it has died. The function, its arguments and its result must
    be picklable.
    """

    def __init__(self, function: Callable[..., Result], thread_count: int) -> None:
        self._function, self._thread_count = function, thread_count
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        self._lock = threading.Lock()

    def run(self, *arguments: object, progress: ProgressCallback = ignore_progress) -> Result:
        """Return the function's result or raise its exception. `progress` is called on the calling thread."""
        process = self._process or self._start_process()
        self.check_cancelled()
        try:
            _send_request(process, arguments)
            while (message := pickle.load(_get_pipe(process.stdout)))[0] is _MessageType.PROGRESS:
                self.check_cancelled()
                progress(*message[1])
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            self.close()
            self.check_cancelled()
            raise WorkerDiedError("A worker process died; there may be too little memory") from error
        message_type, content = message
        if message_type is _MessageType.ERROR:
            raise content
        return content

    def stop(self) -> None:
        """Cancel the current call and all later ones. Any thread may call this."""
        with self._lock:
            self._is_stopped = True
            self._terminate_process()

    def close(self) -> None:
        """Terminate the process, if there is one, and wait for it to exit."""
        with self._lock:
            self._terminate_process()
            process, self._process = self._process, None
        if process:
            process.wait()
            _get_pipe(process.stdout).close()

    def check_cancelled(self) -> None:
        """Raise `CancelledError` if `stop` has been called."""
        if self._is_stopped:
            raise CancelledError

    def _terminate_process(self) -> None:
        # Slicer's Python runs under a launcher, and `kill` reaches only that. The worker exits when its stdin closes.
        if self._process:
            self._process.kill()
            with suppress(OSError):
                _get_pipe(self._process.stdin).close()

    def _start_process(self) -> subprocess.Popen[bytes]:
        executable = find_python_executable()
        # The package's directory is an argument, because Slicer's launcher sets PYTHONPATH itself.
        script = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import serve_requests; serve_requests()"
        environment = os.environ | SINGLE_THREADED_BLAS_ENVIRONMENT
        environment |= {"SPAEM_THREADS": str(self._thread_count)}
        try:
            with self._lock:
                self.check_cancelled()
                process = self._process = subprocess.Popen(
                    [executable, "-P", "-c", script, str(Path(__file__).parents[2])],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                    start_new_session=True,  # Ctrl-C goes to the caller only, so that it is not reported as a crash.
                )
            if any(line.endswith(_READY_LINE) for line in _get_pipe(process.stdout)):
                _send_request(process, self._function)
                return process
            cause = "it exited before it had imported spaem"
        except (OSError, ValueError) as error:
            cause = str(error)
        self.close()
        self.check_cancelled()
        raise WorkerStartError(f"Cannot start {executable} as a worker process: {cause}")


def _get_pipe(stream: IO[bytes] | None) -> IO[bytes]:
    """Narrow the type of a stream that was opened with `subprocess.PIPE`."""
    return cast(IO[bytes], stream)


def _send_request(process: subprocess.Popen[bytes], request: object) -> None:
    pickle.dump(request, _get_pipe(process.stdin), pickle.HIGHEST_PROTOCOL)  # This protocol does not copy arrays.
    _get_pipe(process.stdin).flush()


def map_in_workers[Result](
    function: Callable[..., Result], calls: Sequence[tuple], progress: ProgressCallback
) -> Iterator[Result]:
    """Yield `function(*arguments, progress)` for each tuple in `calls`, in order, computed by one worker per core.

    `progress` is called only on this thread, with the mean fraction of all calls. Closing the iterator stops them.
    """
    core_count = get_worker_count()
    worker_count, fractions, latest_step = min(core_count, len(calls)), [0.0] * len(calls), "Starting"
    workers = [Worker(function, core_count // worker_count) for _ in range(worker_count)]
    idle_workers: queue.SimpleQueue[Worker[Result]] = queue.SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_call(index: int) -> Result:
        def record_progress(fraction: float, step: str) -> None:
            nonlocal latest_step
            fractions[index], latest_step = fraction, step

        worker = idle_workers.get()
        try:
            return worker.run(*calls[index], progress=record_progress)
        finally:
            fractions[index] = 1
            idle_workers.put(worker)

    pool = ThreadPoolExecutor(worker_count)
    try:
        for future in [pool.submit(run_call, index) for index in range(len(calls))]:
            while wait([future], _PROGRESS_INTERVAL_SECONDS).not_done:
                progress(sum(fractions) / len(calls), latest_step)
            yield future.result()
    finally:
        for worker in workers:
            worker.stop()
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()


def get_worker_count() -> int:
    """Return `SPAEM_THREADS` if it is set, and otherwise the number of cores, up to one per GiB of memory."""
    default_count = min(get_cpu_count(), _get_physical_memory_bytes() // _MEMORY_PER_WORKER_BYTES)
    return max(1, int(os.environ.get("SPAEM_THREADS", default_count)))


def _get_physical_memory_bytes() -> int:
    if sys.platform == "win32":
        # MEMORYSTATUSEX has its length and the memory load in the first eight bytes, and then the physical memory.
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def find_python_executable() -> str:
    """Return the interpreter for workers. Inside Slicer, `sys.executable` may be the application itself."""
    executable = Path(sys.executable or "")
    if executable.name.lower().startswith("python"):
        return str(executable)
    return shutil.which("PythonSlicer", path=executable.parent) or shutil.which("PythonSlicer") or "PythonSlicer"


def serve_requests() -> None:
    """The main loop of a worker process: read the function from stdin, then call it for each tuple of arguments."""
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    null_device = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):  # ITK's libraries print to stdout, which would corrupt the responses.
        os.dup2(null_device, descriptor)
    responses.write(_READY_LINE)
    responses.flush()
    function, write_lock, last_progress_time = pickle.load(requests), threading.Lock(), 0.0
    pending_calls: queue.SimpleQueue[tuple] = queue.SimpleQueue()

    def read_requests() -> None:
        try:
            while True:
                pending_calls.put(pickle.load(requests))
        finally:
            os._exit(0)  # The parent has finished, cancelled or been killed, so no further output may be written.

    def send_response(message_type: _MessageType, content: object) -> None:
        with write_lock:
            responses.write(pickle.dumps((message_type, content)))
            responses.flush()

    def send_progress(fraction: float, step: str) -> None:
        nonlocal last_progress_time
        if time.monotonic() > last_progress_time + _PROGRESS_INTERVAL_SECONDS:
            last_progress_time = time.monotonic()
            send_response(_MessageType.PROGRESS, (fraction, step))

    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        try:
            send_response(_MessageType.RESULT, function(*pending_calls.get(), send_progress))
        except Exception as error:
            send_response(_MessageType.ERROR, error)
