"""The checked and frozen arguments of ``GradWatch`` and ``watch_loop``."""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args

from lightning_gradwatch.history.events import Finding, Incident
from lightning_gradwatch.history.stats import SOURCES, STATS
from lightning_gradwatch.pickles import pickled_by_name

Patterns = str | re.Pattern | Sequence[str | re.Pattern] | None
Blocks = str | type | Sequence[str | type] | None

OnNonFinite = Literal["raise", "stop", "skip", "warn"]
Notify = Callable[[Incident | Finding], object]


def wrong(name: str, value: object, valid: str) -> ValueError:
    return ValueError(f"`{name}` must be {valid}, but got {value!r}.")


def as_tuple(value: object) -> tuple[Any, ...]:
    """A lone value stands for a list of one, and ``None`` for an empty list."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | type):
        return tuple(value)
    return () if value is None else (value,)


def clean_patterns(name: str, value: object, classes: bool = False) -> tuple[Any, ...]:
    valid = "a module class, a class name, a regular expression" if classes else "a regular expression"
    valid += " or a list of them"
    items = as_tuple(value)
    for item in items:
        if classes and isinstance(item, type) and hasattr(item, "named_modules"):
            continue
        if not isinstance(item, str | re.Pattern):
            raise wrong(name, value, valid)
        try:
            re.compile(item)
        except re.error as error:
            raise ValueError(f"`{name}` must be {valid}, but {item!r} does not parse: {error}.") from None
    return items


def matches(patterns: Iterable[Any], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def is_selected(name: str, include: Sequence[Any], exclude: Sequence[Any]) -> bool:
    return (not include or matches(include, name)) and not matches(exclude, name)


@pickled_by_name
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


def _flag_or_none(name: str, value: object) -> bool | None:
    return None if value is None else check_flag(name, value)


def _interval(name: str, value: object) -> int | None:
    return None if value is None else check_count(name, value, "None or a whole number, 0 or more")


def _names(name: str, value: object, choices: Sequence[str]) -> tuple[str, ...]:
    if value is None:
        raise wrong(name, value, "a list (which may be empty) of " + ", ".join(map(repr, choices)))
    return tuple(dict.fromkeys(check_choice(name, item, choices) for item in as_tuple(value)))


def _kinds(name: str, value: object, choices: Sequence[str]) -> tuple[str, ...]:
    kinds = as_tuple(value)
    for kind in kinds:
        if not isinstance(kind, str) or kind not in choices:
            nearest = get_close_matches(str(kind).lower().replace(" ", "_"), choices, n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"The kinds are {', '.join(choices)}."
            raise ValueError(f"`{name}` has {kind!r}, which is no kind of finding. {advice}")
    return tuple(dict.fromkeys(kinds))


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


def _rollback(name: str, value: object) -> bool | Rollback:
    keys = [each.name for each in fields(Rollback)]
    if isinstance(value, Mapping) and set(value) <= set(keys):  # as a YAML file gives it
        return Rollback(**value)
    if value is not None and not isinstance(value, bool | Rollback):
        raise wrong(name, value, f"True, False, a Rollback, or a dict with its arguments ({', '.join(keys)})")
    return Rollback() if value is True else value or False


def _function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise wrong(name, value, "None or a function that takes an Incident or a Finding")
    return value


@pickled_by_name
@dataclass(frozen=True, kw_only=True)
class Options:
    """The one declaration of each argument: its name, type, check and default. ``GradWatch`` says what they mean.

    A check is given the name and the value, and returns the value in its clean form.
    """

    every_n_steps: Annotated[int | None, _interval] = None
    sources: Annotated[str | Sequence[str], partial(_names, choices=SOURCES)] = SOURCES
    log_stats: Annotated[str | Sequence[str], _names] = ("grad_l2", "grad_inf", "act_l2", "act_inf")
    histograms: Annotated[bool, check_flag] = False
    include: Annotated[Patterns, clean_patterns] = None
    exclude: Annotated[Patterns, clean_patterns] = None
    blocks: Annotated[Blocks, partial(clean_patterns, classes=True)] = None
    on_nonfinite: Annotated[OnNonFinite, partial(check_choice, choices=get_args(OnNonFinite))] = "raise"
    max_skips: Annotated[int, check_count] = 10
    spike_threshold: Annotated[float | None, _threshold] = None
    explain: Annotated[bool, check_flag] = True
    save_repro: Annotated[bool, check_flag] = True
    diagnose: Annotated[bool, check_flag] = True
    ignore: Annotated[str | Sequence[str] | None, _kinds] = ()
    log_figures: Annotated[bool, check_flag] = True
    dirpath: Annotated[str | os.PathLike | None, _folder] = None
    rollback: Annotated[bool | Rollback, _rollback] = False
    extra_pass: Annotated[bool | None, _flag_or_none] = None
    notify: Annotated[Notify | None, _function] = None


def check_options(given: Mapping[str, Any], stats: Sequence[str], kinds: Sequence[str]) -> Options:
    """The options in their clean form. Raises ``ValueError`` with the name, the value and the choices.

    ``stats`` are those that the probes declare, and ``kinds`` those of the findings.
    """
    checks = {each.name: get_args(each.type)[1] for each in fields(Options)}
    checks["log_stats"] = partial(checks["log_stats"], choices=list(dict.fromkeys([*STATS, *stats])))
    checks["ignore"] = partial(checks["ignore"], choices=kinds)
    for name in given.keys() - checks.keys():
        guess = "".join(f" Did you mean `{close}`?" for close in get_close_matches(name, checks, n=1))
        raise TypeError(f"Got an unexpected keyword argument {name!r}.{guess}")
    options = Options(**{name: check(name, given.get(name, getattr(Options, name))) for name, check in checks.items()})
    if options.rollback and options.on_nonfinite != "skip":
        raise ValueError(f'`rollback` needs on_nonfinite="skip", but that is {options.on_nonfinite!r}.')
    return options


def show_options(function: Any, **defaults: Any) -> None:
    """Spell out a function's ``**options`` in its signature, which ``help`` and LightningCLI read."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    options = [
        each.replace(default=defaults.get(name, each.default), annotation=get_args(each.annotation)[0])
        for name, each in inspect.signature(Options).parameters.items()
    ]
    function.__signature__ = signature.replace(parameters=own + options)
    function.__annotations__ = {
        each.name: each.annotation for each in own + options if each.annotation is not each.empty
    }
