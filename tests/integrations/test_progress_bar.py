import pytest
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_gradwatch import GradWatch, GradWatchWarning
from tests.support.runs import Regressor, data, fit


class Bar(TQDMProgressBar):
    def __init__(self):
        super().__init__()
        self.shown = []

    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        self.shown.append(self.train_progress_bar.postfix or "")


def test_skipped_steps_are_shown_from_the_first_one_on_and_after_a_resume():
    def run(loader, **settings):
        watch, bar = GradWatch(every_n_steps=0, on_nonfinite="skip", explain=False), Bar()
        return fit(Regressor(), loader, watch, bar, enable_progress_bar=True, **settings), bar.shown

    with pytest.warns(GradWatchWarning):
        trainer, shown = run(data(5, bad=[2, 4]))
    assert shown == ["", "", "skipped_steps=1", "skipped_steps=1", "skipped_steps=2"]
    trainer.save_checkpoint("last.ckpt")
    assert run(data(2), ckpt_path="last.ckpt", max_epochs=2)[1] == ["skipped_steps=2"] * 2
