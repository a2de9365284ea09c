import time


def wait_for(condition, timeout=30):
    """Return the condition's first true value, or fail."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


def ended(run, timeout=30):
    """The run as stored once it has ended."""
    return wait_for(type(run).objects.filter(pk=run.pk, finished_at__isnull=False).first, timeout)
