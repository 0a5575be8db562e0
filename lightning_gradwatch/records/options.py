"""The checked and frozen arguments of ``GradWatch`` and ``watch_loop``."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal

from lightning_gradwatch.records.events import Finding, Incident
from lightning_gradwatch.records.selection import as_tuple, clean_patterns, wrong
from lightning_gradwatch.records.stats import SOURCES, STATS

OnNonFinite = Literal["raise", "stop", "skip", "warn"]
Notify = Callable[[Incident | Finding], object]
DEFAULT_LOG_STATS = ("grad_l2", "grad_inf", "act_l2", "act_inf")


@dataclass(frozen=True)
class Rollback:
    """How a run goes back to a good state, where it would otherwise end or be lost.

    Args:
        every_n_steps: How often the state is copied to host memory. A copy counts as good once the steps after it
            have stayed normal for this long.
        max_times: How many rollbacks a run may have, over all its resumes.
        lr_factor: What each rollback multiplies the applied learning rate by.

    Raises:
        ValueError: If an argument has a wrong value.

    Example::

        GradWatch(on_nonfinite="skip", rollback=Rollback(every_n_steps=500))
    """

    every_n_steps: int = 100
    max_times: int = 3
    lr_factor: float = 0.5

    def __post_init__(self) -> None:
        if not check_count("every_n_steps", self.every_n_steps, valid := "a whole number, 1 or more"):
            raise wrong("every_n_steps", self.every_n_steps, valid)
        check_count("max_times", self.max_times)
        if isinstance(self.lr_factor, bool) or not isinstance(self.lr_factor, Real) or not 0 < self.lr_factor <= 1:
            raise wrong("lr_factor", self.lr_factor, "a number above 0 and at most 1")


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
    rollback: Rollback | None = None
    extra_pass: bool | None = None
    notify: Notify | None = None


def check_options(given: Mapping[str, Any], stats: Sequence[str] = ()) -> Options:
    """Picks the options from a function's arguments. Raises ``ValueError`` with the name, the value and the choices.

    ``stats`` are those that the probes declare.
    """
    checks: dict[str, Any] = _CHECKS | {
        "log_stats": lambda name, value: _names(name, value, list(dict.fromkeys([*STATS, *stats])))
    }
    options = Options(**{name: check(name, given[name]) for name, check in checks.items()})
    if options.rollback is not None and options.on_nonfinite != "skip":
        raise ValueError(f'`rollback` needs on_nonfinite="skip", but that is {options.on_nonfinite!r}.')
    return options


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


def _rollback(name: str, value: object) -> Rollback | None:
    keys = [field.name for field in fields(Rollback)]
    if isinstance(value, Mapping) and set(value) <= set(keys):  # as a YAML file gives it
        return Rollback(**value)
    if value is not None and not isinstance(value, bool | Rollback):
        raise wrong(name, value, f"True, False, a Rollback, or a dict with its arguments ({', '.join(keys)})")
    return Rollback() if value is True else value or None


def _function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise wrong(name, value, "None or a function that takes an Incident or a Finding")
    return value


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
    "rollback": _rollback,
    "extra_pass": lambda name, value: None if value is None else check_flag(name, value),
    "notify": _function,
}
