"""The process that starts workers, reports how they ended, and leaves none behind.

With the "forkserver" start method it has the project loaded, and forks; with "spawn" it stays bare. So it
imports Django, `project` and the workers only when it needs them.

`multiprocessing` cannot do this job: it imports `__main__` again, and refuses to work in a daemon process.
"""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from django_sched.executors import wire

_PATH = "DJANGO_SCHED_PATH"
_PR_SET_CHILD_SUBREAPER = 36


def command(entry: str, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The command line and environment that call a function of this module in a fresh interpreter."""
    code = (
        f"import os, sys; sys.path[:] = os.environ.pop('{_PATH}').split(os.pathsep); "
        f"from {__name__} import {entry}; {entry}{arguments!r}"
    )
    # Unbuffered, so that a job that is killed has lost none of its output.
    return [sys.executable, "-u", "-c", code], {**os.environ, _PATH: os.pathsep.join(map(str, sys.path))}


def forked(control: int, lifeline: int) -> None:
    """Be the launcher, in a fork of a process that has the project loaded."""
    with _until_exit(2):
        os.setsid()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        wire.tie_to_pool(lifeline)
        _serve(control, lifeline, _preloaded_worker())


def launch(control: int, lifeline: int, settings: int, preload: bool) -> None:
    """Be the launcher, in a fresh interpreter."""
    wire.tie_to_pool(lifeline)
    if not preload:
        _serve(control, lifeline, lambda ends: _exec("spawned", [settings, *ends]))
        return
    os.set_inheritable(control, False)
    try:
        from django_sched.executors import project

        _load(settings)
        if not project.can_fork():
            _exec("launch", [control, lifeline, settings], False)  # become a bare launcher
        os.close(settings)
        work = _preloaded_worker()
    except BaseException:
        # The error goes to the first worker that is asked for. The pool's next try gets a new launcher.
        if ends := _next_request(wire.inherit(control)):
            _report_error(ends.output)
    else:
        _serve(control, lifeline, work)
    os._exit(0)


def spawned(settings: int, *descriptors: int) -> None:
    """Be a worker, in a fresh interpreter."""
    ends = wire.Ends(*descriptors)
    with _until_exit(ends.output):
        wire.tie_to_pool(ends.lifeline)
        _load(settings)
        os.close(settings)
        _preloaded_worker()(ends)


def _adopt_orphans() -> None:
    """Become the parent of what descendants leave behind. A container's first process may not reap them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def _load(settings: int) -> None:
    from django_sched.executors import project

    project.load(settings)
    project.preload()
    gc.collect()
    gc.freeze()  # or each worker's collector would copy every shared page


def _preloaded_worker() -> Callable[[wire.Ends], None]:
    """What a new worker does first: it becomes the kind that the pool's first message asks for."""
    from django_sched.executors import isolation, project
    from django_sched.executors.messages import SharedLimits
    from django_sched.executors.process_worker import ProcessWorker
    from django_sched.executors.shared_worker import SharedWorker

    directory = os.getcwd()

    def work(ends: wire.Ends) -> None:
        wire.tie_to_pool(ends.lifeline)
        os.chdir(directory)  # no worker starts while it is deleted
        project.after_fork()
        isolation.install()
        channel = wire.Channel(wire.inherit(ends.channel))
        with suppress(EOFError):
            if shared := channel.receive():
                SharedWorker(ends, channel, SharedLimits(*shared)).serve()
            else:
                ProcessWorker(directory, ends, channel).serve()

    return work


def _exec(entry: str, descriptors: list[int], *arguments: object) -> None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.execve(sys.executable, *command(entry, *descriptors, *arguments))


@contextmanager
def _until_exit(errors: int) -> Iterator[None]:
    """Exit at the end of the block, so that a fork never returns into its parent's code."""
    try:
        yield
        os._exit(0)
    except BaseException:
        _report_error(errors)
    finally:
        os._exit(1)


def _report_error(descriptor: int) -> None:
    with suppress(OSError):
        os.write(descriptor, traceback.format_exc()[-30_000:].encode(errors="replace"))


def _next_request(control: socket.socket) -> wire.Ends | None:
    """The descriptors for a new worker, or None when the pools have gone."""
    with suppress(ConnectionError):
        data, descriptors, *_ = socket.recv_fds(control, 1, len(wire.Ends._fields))
        return wire.Ends(*descriptors) if data else None
    return None


def _serve(control_descriptor: int, lifeline: int, work: Callable[[wire.Ends], None]) -> None:
    """Call `work` in a new fork for each request."""
    _adopt_orphans()
    wire.ignore_shutdown_signals()  # again: the project's imports may have set handlers
    control = wire.inherit(control_descriptor)
    lifelines: dict[int, int] = {}
    woken, wake = (wire.private(end) for end in socket.socketpair())
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poll = select.poll()
    poll.register(control, select.POLLIN)
    poll.register(woken, select.POLLIN)
    while True:
        if woken.fileno() in dict(poll.poll()):
            woken.recv(4096)
            _reap(lifelines)
            continue
        if not (ends := _next_request(control)):
            break
        try:
            pid = os.fork()
        except OSError:
            _report_error(ends.output)
            os.close(ends.lifeline)
        else:
            if not pid:
                with _until_exit(ends.output):
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    os.setsid()
                    for descriptor in (lifeline, *lifelines.values()):
                        os.close(descriptor)
                    work(ends)
            lifelines[pid] = ends.lifeline
        for descriptor in (ends.channel, ends.output, ends.status):
            os.close(descriptor)
    for pid in lifelines:
        os.kill(pid, signal.SIGKILL)  # it may not have its own group yet
        wire.kill_group(pid)
    for pid in lifelines:
        os.waitpid(pid, 0)


def _reap(lifelines: dict[int, int]) -> None:
    """Kill what each ended worker left behind, and send its exit code to its pool."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if (lifeline := lifelines.pop(pid, None)) is not None:
                wire.kill_group(pid)
                with suppress(OSError):
                    os.write(lifeline, b"%d" % os.waitstatus_to_exitcode(status))
                os.close(lifeline)
