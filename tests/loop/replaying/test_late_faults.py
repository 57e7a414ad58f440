"""Each known kind of NaN, and each kind of loop, at least once."""

import pytest
from late_faults import FAULTS, SET_UPS, mistakes, planted_batch, script
from replaying import replay
from watching import watch

PAIRS = [
    ("log", "accumulation"),
    ("sqrt", "scaler"),
    ("pow", "reentrant"),
    ("where", "clipping"),
    ("acos", "checkpointing"),
    ("masked", "ragged"),
    ("ignored", "transformers"),
    ("std", "dict"),
    ("nan", "workers"),
    ("1e30", "no loader"),
    ("float16", "compile"),
    ("eps", "lightning"),
    ("rate", "continue"),
    ("log", "raise"),
    ("masked", "assert"),
    ("ignored", "exit"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "loop"), PAIRS)
def test_the_step_the_line_the_sample_and_the_cure(kind, loop):
    fault, set_up = FAULTS[kind], SET_UPS[loop]
    batch = planted_batch(set_up)
    source = script(fault, set_up, batch)
    folder = watch(source, may_fail=True).summary.incidents[0].folder

    result = replay(folder, source)
    (finding,) = result.findings
    assert result.reproduced and not result.skipped
    assert mistakes(finding, fault, source, batch) == {}
    if fault.fix:
        assert replay(folder, source.replace(*fault.fix)).reproduced is False
