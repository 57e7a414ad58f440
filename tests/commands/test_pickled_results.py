"""A result can be returned from a worker process, or cached."""

import pickle

import pytest
from helpers import ROOT

import trainvet

RUN = ROOT / "examples" / "diverging_run"


@pytest.mark.parametrize("command", ["info", "compare"])
@pytest.mark.parametrize("has_log", [False, True])
def test_a_runs_result_survives_pickling(command, has_log, tmp_path):
    log = tmp_path / "metrics.csv"
    log.write_text("epoch,loss\n" + "".join(f"{n},{1 / n}\n" for n in range(1, 9)))
    result = getattr(trainvet, command)(RUN, log=[log] if has_log else [])
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.to_dict(), copy.to_text()) == (result.to_dict(), result.to_text())
