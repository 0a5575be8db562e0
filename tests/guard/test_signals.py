"""The exception of a signal's handler ends the run, wherever in our code the signal lands."""

import gc
import signal
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_gradwatch import GradWatch
from lightning_gradwatch.runtime import patching
from tests.origin.test_exceptions import checked
from tests.support.runs import Regressor, data, fit

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


def plain(kind):
    def handler(number, frame):
        del number, frame
        raise kind("out of time")

    return handler


def once(kind):
    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise kind("out of time")

    return handler


def bound(kind):
    class Alarm:
        def ring(self, kind, number, frame):
            raise kind("out of time")

    return partial(Alarm().ring, kind)


class Interrupter:
    """Sends the signal when a function of ours begins for the first time, or else notes which ones do."""

    def __init__(self, target=None):
        self.target, self.seen = target, {}

    def __call__(self, frame, event, _):
        code = frame.f_code
        # An exception that is raised into a generator from outside is no part of a real signal's way.
        if event == "call" and "lightning_gradwatch" in code.co_filename and not code.co_flags & 0x20:
            self.seen[code] = None
            if code is self.target:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)


def train(interrupter):
    module = Regressor(loss=lambda output, target: checked(output, target.nan_to_num()) + target.sum() * 0)
    watch = GradWatch(on_nonfinite="skip", every_n_steps=1, extra_pass=True, rollback=True)
    sys.setprofile(interrupter)
    try:
        fit(module, data(3, bad=[1], bad_labels=[2]), watch, logger=CSVLogger("logs"))
    finally:
        sys.setprofile(None)


@pytest.fixture
def tidy():
    """A signal can land between two lines that belong together, which other tests must not inherit."""
    before = signal.getsignal(signal.SIGUSR1)

    def clean_up():
        gc.enable()
        torch.set_grad_enabled(True)
        while patching.active:
            patching.active[-1].__exit__()

    yield clean_up
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("every", [29, pytest.param(1, marks=[pytest.mark.heavy, pytest.mark.timeout(1200)])])
def test_it_ends_the_fit_wherever_it_lands(every, tidy):
    train(Interrupter())  # what is imported or cached runs only once
    train(survey := Interrupter())
    assert len(survey.seen) > 500
    lost = []
    for at, code in enumerate(list(survey.seen)[::every]):
        kind, make = (TimeoutError, RuntimeError, ValueError, Exception)[at % 4], (plain, once, bound)[at % 3]
        signal.signal(signal.SIGUSR1, make(kind))
        try:
            train(interrupter := Interrupter(code))
            lost += [code] if code in interrupter.seen else []
        except Exception as error:
            lost += [] if "out of time" in str(error) else [(code, error)]
        tidy()
    assert lost == []
