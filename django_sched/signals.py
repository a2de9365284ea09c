"""Public signals. Each is sent with `sender=Run` and `run`, after the change has been committed."""

from django.dispatch import Signal

run_started = Signal()
run_finished = Signal()
