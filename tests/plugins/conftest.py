import pytest

from scaling import plugins
from tests.support import ROOT, own_plugins


@pytest.fixture(scope="module")
def ideas():
    with own_plugins():
        for file in (ROOT / "tests/plugins/ideas.py", "ideas/mixed_heads", "ideas/schedule_free", "ideas/z_loss"):
            plugins.load(file)
        yield
