"""How the launcher and the workers treat signals, and how they end. Nothing here imports Django."""

import atexit
import faulthandler
import gc
import io
import os
import signal
import sys
import threading
from contextlib import suppress

if sys.platform != "win32":
    import resource

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if sys.platform != "win32" else ()


def begin(lifeline: int) -> None:
    """Tie this process's group to its pool: Linux kills the group when the lifeline's other end closes.

    No code of ours needs to run for that, so it works whoever else is killed and whoever holds the GIL.
    Elsewhere, the launcher does the killing.
    """
    ignore_shutdown_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def ignore_shutdown_signals() -> None:
    """Leave it to the scheduler when jobs stop. A handler, unlike SIG_IGN, is not passed on to programs."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)


def set_up_signals(status: int) -> None:
    """Call this once a worker has its handler for SIGUSR1."""
    _restore_signals_in_forks()
    # These show where a job was even if it never gets back to Python.
    faulthandler.enable(status)
    faulthandler.register(signal.SIGUSR1, status, chain=True)
    signal.siginterrupt(signal.SIGUSR1, True)


def _restore_signals_in_forks() -> None:
    """Give a job's forked children the usual signals, and lose none that is sent just after the fork."""
    ours = {number: signal.getsignal(number) for number in _HANDLED}
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(
                    number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                )
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def finalize() -> None:
    """Do what Python does at exit: wait for threads, call the `atexit` handlers and flush open files.

    A fork cannot exit in the usual way, which would unwind through its parent's code. Python has no public
    name for the first two steps; `multiprocessing` uses these.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for item in gc.get_objects():  # only those made since `gc.freeze`
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
