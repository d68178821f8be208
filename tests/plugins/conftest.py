import pytest

from scaling import plugins
from tests.support import ROOT


@pytest.fixture(scope="module")
def ideas():
    for file in (ROOT / "tests/plugins/ideas.py", "ideas/mixed_heads", "ideas/schedule_free", "ideas/z_loss"):
        plugins.load(file)
