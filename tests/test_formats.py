"""tests/formats/1 was written by release 0.1.0, and is never written again."""

import shutil

import jax
import pytest

import scaling
from scaling import api, checkpoint
from scaling.config import Execution
from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.train.setup import set_up
from scaling.train.validation import validate_on
from tests.support import ROOT, contents, run_folders


def test_a_study_of_the_first_release_opens_whole(tmp_path):
    shutil.copytree(ROOT / "tests/formats/1", tmp_path, dirs_exist_ok=True)
    study, out = tmp_path / "study.yaml", tmp_path / "study"
    (run,), before = run_folders(out), contents(out / "runs")
    assert [row["state"] for row in api.status(out)] == ["done"]
    assert scaling.load(run.path).generate("a", max_tokens=2)[0].tokens

    spec, store = run.spec(), TokenStore.open(str(next((out / "tokens").iterdir())))
    trainer, layout = set_up(spec.model, spec.optimizer.name, spec.batch, spec.precision, Execution())
    step, state = checkpoint.restore_newest(run, trainer.abstract_state)
    assert step == 10 and all(leaf.any() for leaf in jax.tree.leaves(state.optimizer["adam"]))
    loss = validate_on(store.validation["held_out"], store, trainer, state.params, layout)["loss"]

    with pytest.raises(InputError, match=r"predate a change to scaling/"):
        scaling.sweep(study, out)
    assert list(scaling.sweep(study, out, stale="keep").runs["loss"]) == [pytest.approx(loss, abs=1e-5)]
    (out / "tasks.csv").write_text("what `scaling eval` wrote")
    api.report(out=out)
    assert (out / "tasks.csv").read_text() == "what `scaling eval` wrote"
    assert contents(out / "runs") == before and store.digest == run.description()["tokens"]
