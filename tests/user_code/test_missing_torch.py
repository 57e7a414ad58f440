"""A target that imports torch where it is not installed."""

import sys

import pytest

from trainvet import TrainvetError
from trainvet.user_code.tracebacks import user_errors


def test_the_hint_is_the_line_that_installs_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(TrainvetError, match="pip install torch"), user_errors("importing data.py"):
        import torch  # noqa: F401
