"""How a spawned run's results reach its parent."""

import os
import tempfile

import pytest

from lightning_gradwatch.integrations import results
from tests.support.runs import Regressor, data, watched


@pytest.mark.filterwarnings("ignore:Non-finite")
@pytest.mark.parametrize("collected_after", [None, 50])
def test_each_incident_is_written_once_and_all_arrive(collected_after, monkeypatch, tmp_path):
    (incident,) = watched(Regressor(), data(bad=[1]), on_nonfinite="skip").incidents
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    written, to_json = [], results.incident_to_json
    monkeypatch.setattr(results, "incident_to_json", lambda each: written.append(each) or to_json(each))
    parent, sent = results.Mailbox(), results.Results()
    child = results.Mailbox(parent.name, owner=os.getpid() + 1)
    for count in range(100):
        sent.incidents.append(incident)
        child.post(sent, {"next_step": count})
        if count == collected_after:
            assert len(parent.collect()[0].incidents) == count + 1
    assert len(written) == 100 + (0 if collected_after is None else collected_after + 1)
    assert {file.stat().st_mode & 0o77 for file in tmp_path.glob("gradwatch-*")} == {0}
    assert parent.collect() == (sent, {"next_step": 99})
    assert not list(tmp_path.glob("gradwatch-*"))
