"""On PostgreSQL, the writes that every turn makes are prepared once and sent together."""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any


class Stale(Exception):
    """The rows are not what the loop remembered. The turn is rolled back and they are read again."""


class Express:
    """For one session that no pooler shares. Each write is taken to match all its rows, until `send`."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor
        self._calls: dict[str, str] = {}
        self._queue: list[tuple[str, Sequence[Any], int]] = []
        # A plan is kept. One made while a table was small must not read all of it when it is large.
        cursor.execute("SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan")

    def add(self, name: str, text: str, params: Sequence[Any], rows: int) -> int:
        if name not in self._calls:
            numbers = count(1)
            numbered = re.sub("%s", lambda _: f"${next(numbers)}", text)
            self._cursor.execute(f"PREPARE sched_{name} AS {numbered}")
            self._calls[name] = f"EXECUTE sched_{name}({', '.join(['%s'] * len(params))})"
        self._queue.append((self._calls[name], params, rows))
        return rows

    def send(self) -> None:
        if self._queue:
            calls, params, sizes = zip(*self._queue, strict=True)
            self.drop()
            self._cursor.execute(";".join(calls), [value for each in params for value in each])
            for size in sizes:
                if self._cursor.rowcount != size:
                    raise Stale
                self._cursor.nextset()

    def drop(self) -> None:
        self._queue.clear()
