"""Jobs whose signatures the admin turns into fields."""

from __future__ import annotations

from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Literal


def report(
    region: Literal["eu", "us"],
    days: int = 7,
    *,
    draft: bool = False,
    title: str = "",
    since: date | None = None,
    shops: list[int] | None = None,
    note=None,
):
    """Report on a region."""
    return [region, days, draft, title, since, shops, note]


def upload(host, password, options=None):
    return host


class Unit(Enum):
    GRAM = "g"
    KILOGRAM = "kg"


def convert(
    day: date = date(2020, 2, 29),
    rate: Decimal = Decimal("1.50"),
    folder: Path = Path("out"),
    unit: Unit = Unit.GRAM,
):
    return [day, rate, folder, unit]
