"""A run is stale if its numbers could differ. These tests edit a copy of the package, and run that copy."""

import json
import shutil

import grimp
import pytest

from scaling import api
from scaling.runs import provenance
from tests.support import ROOT, contents, run, run_folders, write_study

# These make the tokens, which have a digest of their own, or keep records. A new module belongs here or in TRAINING.
UNTRACKED = """
data/declared data/exclusion data/held_out data/overlap data/text_sample data/tokenizer devices/hosts
devices/jaxpr_digest devices/signals errors io/numbers io/progress io/settings io/shipped io/storage
runs/comparability runs/legacy runs/life_cycle runs/planned runs/pretrained runs/provenance runs/records
spec/counts spec/traced train/fingerprint train/metrics_log train/programs
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staleness")
    run("train", write_study(folder, tokens=2560, seeds=2), "--out", folder / "out")
    return folder


@pytest.fixture
def copy(trained, tmp_path):
    shutil.copytree(ROOT / "scaling", tmp_path / "scaling")
    return shutil.copytree(trained, tmp_path, dirs_exist_ok=True)


def train_after(folder, *edits, code=0):
    for name, old, new in edits:
        text = (folder / "scaling" / name).read_text()
        assert text.count(old) == 1
        (folder / "scaling" / name).write_text(text.replace(old, new))
    before = contents(folder / "out/runs")
    errors = run("train", "study.yaml", "--out=out", cwd=folder, code=code)[1]
    assert contents(folder / "out/runs") == before
    return errors


def test_a_comment_and_a_new_setting_at_its_neutral_default_leave_runs_fresh(copy):
    train_after(
        copy,
        ("train/loop.py", "class Loop", "# a comment\nclass Loop"),
        ("config.py", "    rope_base:", "    value_gain: float = 1.0\n    rope_base:"),
        ("model/decoder.py", 'block.record("key", key), value', 'block.record("key", key), value * config.value_gain'),
    )
    assert "several versions" not in run("report", "out", cwd=copy)[0]


@pytest.mark.parametrize(
    "edit",
    [
        ("model/decoder.py", "up * jax.nn.silu(gate)", "up * jax.nn.relu(gate)"),
        ("optimizers/standard.py", "eps=1e-10", "eps=1e-9"),
        ("optimizers/groups.py", "rate_factor if name", "rate_factor**2 if name"),
    ],
)
def test_a_change_of_behaviour_makes_them_stale(copy, edit):
    assert f"predate a change to scaling/{edit[0]}. Their ids" in train_after(copy, edit, code=2)


def test_each_module_that_a_run_imports_is_either_tracked_or_known_to_decide_no_number():
    graph = grimp.build_graph("scaling", exclude_type_checking_imports=True, cache_dir=None)
    imported = {name.replace(".", "/") + ".py" for name in graph.find_upstream_modules("scaling.train.pretrain")}
    untracked = {name for name in imported if (ROOT / name).exists()} - set(
        provenance.package_digests(" ".join(provenance.TRAINING))
    )
    assert sorted(name.removeprefix("scaling/").removesuffix(".py") for name in untracked) == UNTRACKED.split()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record["software"].update(jax="0.9.9"), "libraries (jax "),
        (lambda record: record.update(precision="bfloat16"), "bfloat16 on some machines"),
    ],
)
def test_a_study_that_mixes_libraries_or_precisions_says_so(tmp_path, one_device, change, message):
    api.train(write_study(tmp_path, tokens=2560, seeds=2, train={"batch_tokens": 256}), tmp_path / "out")
    for folder in run_folders(tmp_path / "out"):
        for name in ("run.json", "result.json"):
            with open(folder.file(name)) as file:
                record = json.load(file) | {"precision": "float32"}
            if folder == run_folders(tmp_path / "out")[0]:
                change(record)
            with open(folder.file(name), "w") as file:
                json.dump(record, file)
    assert message in api.report(tmp_path / "out").summary
