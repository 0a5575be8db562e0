"""The checked and frozen arguments of ``GradWatch`` and ``watch_loop``."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from lightning_gradwatch.records.selection import as_tuple, clean_patterns, wrong
from lightning_gradwatch.records.stats import SOURCES, STATS

OnNonFinite = Literal["raise", "stop", "skip", "warn"]
DEFAULT_LOG_STATS = ("grad_l2", "grad_inf", "act_l2", "act_inf")


@dataclass(frozen=True, kw_only=True)
class Options:
    every_n_steps: int | None
    sources: tuple[str, ...]
    log_stats: tuple[str, ...]
    histograms: bool
    include: tuple[Any, ...]
    exclude: tuple[Any, ...]
    blocks: tuple[Any, ...]
    on_nonfinite: OnNonFinite
    max_skips: int
    spike_threshold: float | None
    explain: bool
    save_repro: bool
    diagnose: bool
    log_figures: bool
    dirpath: str | None


def check_options(given: Mapping[str, Any], stats: Sequence[str] = ()) -> Options:
    """Picks the options from a function's arguments. Raises ``ValueError`` with the name, the value and the choices.

    ``stats`` are those that the probes declare.
    """
    checks: dict[str, Any] = _CHECKS | {
        "log_stats": lambda name, value: _names(name, value, list(dict.fromkeys([*STATS, *stats])))
    }
    return Options(**{name: check(name, given[name]) for name, check in checks.items()})


def check_choice(name: str, value: object, choices: Sequence[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise wrong(name, value, "one of " + ", ".join(map(repr, choices)))
    return value


def check_count(name: str, value: object, valid: str = "a whole number, 0 or more") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
        raise wrong(name, value, valid)
    return int(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, value, "True or False")
    return value


def _interval(name: str, value: object) -> int | None:
    return None if value is None else check_count(name, value, "None or a whole number, 0 or more")


def _names(name: str, value: object, choices: Sequence[str]) -> tuple[str, ...]:
    if value is None:
        raise wrong(name, value, "a list (which may be empty) of " + ", ".join(map(repr, choices)))
    return tuple(dict.fromkeys(check_choice(name, item, choices) for item in as_tuple(value)))


def _threshold(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise wrong(name, value, "None or a positive number of standard deviations, such as 10")
    return float(value)


def _folder(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "://" in os.fspath(value):
        raise wrong(name, value, "None or the path of a local folder")
    return os.path.expanduser(value)


_CHECKS: dict[str, Any] = {
    "every_n_steps": _interval,
    "sources": lambda name, value: _names(name, value, SOURCES),
    "histograms": check_flag,
    "include": clean_patterns,
    "exclude": clean_patterns,
    "blocks": lambda name, value: clean_patterns(name, value, classes=True),
    "on_nonfinite": lambda name, value: check_choice(name, value, ("raise", "stop", "skip", "warn")),
    "max_skips": check_count,
    "spike_threshold": _threshold,
    "explain": check_flag,
    "save_repro": check_flag,
    "diagnose": check_flag,
    "log_figures": check_flag,
    "dirpath": _folder,
}
