"""Jobs for the queue: most snooze until they are woken."""

import time

from django_sched import api


def wait():
    if not (woken := api.current_run().woken):
        raise api.Snooze("1d", "Waiting for a yes.")
    return list(woken)


def wait_slowly():
    try:
        return wait()
    finally:
        time.sleep(0.05)


def be_woken_meanwhile():
    run = api.current_run()
    if run.woken:
        return run.woken.value
    api.wake(run.id, "early")
    raise api.Snooze("1d")


def snooze_again():
    run = api.current_run()
    if run.snoozes < 2:
        raise api.Snooze("1d")
    return run.woken


def fail_when_woken():
    raise ValueError(wait()[0])


def be_contradicted():
    value, _by = wait()
    api.wake(api.current_run().id, "yes")
    raise ValueError(value)


def wait_for_item(item):
    return wait()


def charge(amount=1):
    return int(amount)


def fail_once():
    assert api.current_run().attempt > 1


def need_two_wakes():
    """The second comes while the job has the first, and then the first attempt fails."""
    run, (value, _by) = api.current_run(), wait()
    if run.attempt == 1:
        assert api.wake(run.id, "second")
        raise ValueError
    if value == "first":
        raise api.Snooze("1d")
    return value
