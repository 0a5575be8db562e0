"""Whatever happens to the history's folder, training goes on, and the history is kept where it can be."""

import errno
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import warnings
from contextlib import closing
from pathlib import Path, PureWindowsPath

import lightning as L
import pytest

from lightning_gradwatch import GradWatch, GradWatchWarning, History
from lightning_gradwatch.history import writer
from lightning_gradwatch.history.files import uri_of
from lightning_gradwatch.history.store import Store
from tests.support.histories import history_of, row
from tests.support.runs import ROOT, Regressor, data, fit, python, watched

SAMPLE = ROOT / "tests/samples/history-1.db"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="stands in for another system by Linux's means")


def disturbed(act, steps=6, at=3):
    """Returns the watch and our warnings, of a run in which `act` is called before a step."""

    class Disturber(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == at:
                act()

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer = fit(Regressor(), data(steps), watch := GradWatch(every_n_steps=1, dirpath="run"), Disturber())
    assert trainer.global_step == steps
    return watch, [str(w.message) for w in warned if w.category is GradWatchWarning]


def steps_of(history):
    return history["grad_l2"].steps.tolist()


def replace_with(source):
    shutil.copy(source, "other")
    os.replace("other", "run/history.db")


@pytest.mark.parametrize(
    "act",
    [
        lambda: os.unlink("run/history.db"),
        lambda: shutil.rmtree("run"),
        lambda: os.rename("run", "renamed"),
        lambda: replace_with("run/history.db"),
        lambda: replace_with(SAMPLE),
        lambda: replace_with(__file__),
    ],
    ids=["deleted", "folder deleted", "folder renamed", "its copy", "another run", "no history"],
)
def test_a_history_that_is_deleted_or_replaced_is_written_again_whole(act):
    watch, warned = disturbed(act)
    assert (steps_of(watch.history), steps_of(History.load("run")), warned) == ([*range(6)], [*range(6)], [])


@pytest.mark.parametrize("content", [b"", b"step,loss\n" * 999, SAMPLE.read_bytes()], ids=["empty", "text", "run"])
def test_a_history_that_is_overwritten_starts_again_and_says_so(content):
    watch, (warning,) = disturbed(lambda: Path("run/history.db").write_bytes(content))
    assert "earlier steps are lost" in warning
    assert steps_of(watch.history) == [3, 4, 5]
    assert [kept.read_bytes() for kept in Path("run").glob("history.*.db")] == [content]


def test_a_run_that_began_in_the_deleted_folder_keeps_it():
    def begin_another():
        shutil.rmtree("run")
        others.append(Store(Path("run").absolute()))

    others = []
    watch, warned = disturbed(begin_another)
    others[0].append(row(77, ["a"], grad_l2=[1]))
    others[0].close()
    assert (steps_of(watch.history), steps_of(History.load("run")), warned) == ([*range(6)], [77], [])


def test_a_folder_that_cannot_come_back_costs_one_warning():
    _, warned = disturbed(lambda: (shutil.rmtree("run"), Path("run").touch()))
    assert len(warned) == 1


def test_a_history_that_stays_locked_is_not_waited_for():
    first = watched(Regressor(), data(2), dirpath="run")
    fit(Regressor(), data(2), first, max_epochs=1).save_checkpoint("last.ckpt")
    with closing(sqlite3.connect("run/history.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.warns(GradWatchWarning, match="a new one starts"):
            watch = watched(Regressor(), data(2), {"ckpt_path": "last.ckpt", "max_epochs": 2}, dirpath="run")
    assert steps_of(watch.history) == [2, 3]


@pytest.mark.parametrize("recovers", [True, False])
def test_a_folder_that_hangs_is_waited_for_once(monkeypatch, recovers):
    answers, commit, closed = threading.Event(), Store._commit, Store.close

    def hang():
        monkeypatch.setattr(writer, "PATIENCE_S", 0.2)
        monkeypatch.setattr(Store, "_commit", lambda *args: (answers.wait(), commit(*args)))
        close = writer.Writer.close
        if recovers:
            monkeypatch.setattr(writer.Writer, "close", lambda self: (answers.set(), close(self)))
        monkeypatch.setattr(Store, "close", lambda store: (closed(store), done.set()))

    done = threading.Event()
    watch, (warning,) = disturbed(hang)
    assert "did not answer" in warning
    answers.set()
    assert done.wait(60)
    assert steps_of(watch.history) == [*range(6)]


WITHOUT_LOCKS = """
from pathlib import Path
from lightning_gradwatch import History
from lightning_gradwatch.history.writer import open_store
from lightning_gradwatch.history.errors import Failures
from tests.support.histories import row

def start(earlier=None, step=0):
    store = open_store(Path("run").absolute(), earlier, step, Failures())
    return store, History.load("run")

store, _ = start()
store.append(row(0, ["a"], grad_l2=[1]))
store.close()
(first, resumed) = start(store.file, 1)
first.append(row(1, ["a"], grad_l2=[1]))
second, fresh = start()  # nothing tells it of the first
for step in (2, 3):
    for store in (first, second):
        store.append(row(step, ["a"], grad_l2=[1]))
print([history["grad_l2"].steps.tolist() for history in (resumed, fresh)])
"""


@on_linux
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_file_system_that_refuses_locks_still_gets_its_histories(code):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "no_locks.so", Path(__file__).with_name("no_locks.c")], check=True)
    refusing = {"LD_PRELOAD": os.path.abspath("no_locks.so"), "LOCK_ERRNO": str(code)}
    result = python("-c", WITHOUT_LOCKS, env=refusing, timeout=60)
    assert (result.stdout, result.stderr) == ("[[0, 1, 2, 3], [2, 3]]\n", "")
    assert [path for path in Path("run").iterdir() if path.suffix != ".db"] == [Path("run/.lock")]


@on_linux
def test_sqlite_takes_the_address_of_a_unc_path():
    file = history_of([row(0, ["a"], grad_l2=[1])], "a #share").path
    unc = PureWindowsPath(f"/{file}")  # Linux reads //server/share as /server/share
    assert unc.drive.startswith("\\\\")
    with closing(sqlite3.connect(f"{uri_of(unc)}?mode=rw", uri=True)) as db:
        assert db.execute("SELECT step FROM steps").fetchall() == [(0,)]
    assert uri_of(PureWindowsPath(r"C:\runs\history.db")) == "file:///C:/runs/history.db"


@pytest.fixture
def as_on_windows(monkeypatch):
    """A file that this process has open cannot be renamed or replaced."""

    def refusing(move):
        def checked(*paths):
            if {os.path.abspath(path) for path in paths} & set(map(os.path.realpath, Path("/proc/self/fd").iterdir())):
                raise PermissionError(13, "The file is being used by another process")
            return move(*paths)

        return checked

    monkeypatch.setattr(os, "replace", refusing(os.replace))
    monkeypatch.setattr(Path, "rename", refusing(Path.rename))


@on_linux
@pytest.mark.parametrize("lets_go", [True, False])
def test_on_windows_a_reader_that_holds_on_costs_no_row(as_on_windows, lets_go):
    store = Store(Path("run").absolute())
    with closing(sqlite3.connect(store.file)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM steps").fetchall()
        for step in range(150):
            store.append(row(step, ["a"], grad_l2=[step]))
        assert steps_of(History.load("run")) == [*range(150)]
        if lets_go:
            reader.close()
        store.close()
    assert steps_of(History.load("run")) == [*range(150)]
    assert len(list(Path("run").glob("*.db"))) == (1 if lets_go else 2)


@on_linux
def test_on_windows_an_open_history_is_left_where_it_is(as_on_windows):
    old = history_of([row(77, ["a"], grad_l2=[1])])
    with old.path.open("rb"), pytest.warns(GradWatchWarning, match=r"Another program has .* open.* in .*run_1"):
        watch = watched(Regressor(), data(2), dirpath="run")
    assert (steps_of(old), steps_of(watch.history)) == ([77], [0, 1])
