"""The pools of a scheduler, as the settings describe them."""

from collections.abc import Callable

from django_sched import conf
from django_sched.executors.messages import SharedLimits
from django_sched.executors.pool import Pool
from django_sched.executors.process_pool import ProcessPool
from django_sched.executors.shared_pool import SharedPool


def local_pools(workers: int, notify: Callable[[], object]) -> dict[str, Pool]:
    """A pool for each executor whose jobs run in the scheduler's own processes, by name."""
    pools: dict[str, Pool] = {conf.LOCAL_EXECUTOR: ProcessPool(workers, notify)}
    for name, entry in conf.get().local_executors.items():
        if entry["BACKEND"] == "process":
            pools[name] = ProcessPool(entry["WORKERS"], notify, on_demand=True)
        else:
            pools[name] = SharedPool(SharedLimits(entry["CONCURRENCY"], entry["THREADS"]), workers, notify)
    return pools
