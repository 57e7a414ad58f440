"""What an installation says about itself."""

import sys

from click.testing import CliRunner
from helpers import ROOT

from trainvet.cli.main import program


def version() -> str:
    return CliRunner().invoke(program, ["--version"]).output


def test_the_version_tells_of_each_c_extension_that_was_not_built(monkeypatch):
    complete = version()
    assert "(C kernel" in complete and "no C" not in complete
    for source in (ROOT / "src").rglob("_*.c"):
        module = ".".join(source.relative_to(ROOT / "src").with_suffix("").parts)
        assert f'"{module}"' in (ROOT / "setup.py").read_text()
        if module != "trainvet.stats._kernel":  # chosen at import, and tested with the kernel
            with monkeypatch.context() as patch:
                patch.setitem(sys.modules, module, None)
                assert "no C for" in version()
