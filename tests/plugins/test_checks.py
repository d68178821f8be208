"""Faulty ideas and faulty settings are refused, by name, before anything is written."""

import pytest

import scaling
from scaling import InputError, api, plugins
from tests.support import own_plugins, write_study

pytestmark = pytest.mark.usefixtures("ideas", "one_device")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.attention": "looks_ahead"}, "attention 'looks_ahead' looks ahead"),
        ({"model.attention": "looks_ahead_once_trained", "model.mlp": "experts"}, "^the attention '.*' looks ahead"),
        ({"model.mlp": {"name": "leaks_late", "position": 200}, "model.context": 256}, "from position 255 on"),
        ({"model.mlp": {"name": "leaks_late", "layer": 5}, "sizes": {"width": 8, "layers": 6}}, "looks ahead"),
        ({"model.block": "looped"}, "'looped' declares a weight inside a JAX loop"),
        ({"model.mlp": "wrongly_cached"}, "mlp 'wrongly_cached' gives other logits in inference .* cached=True"),
        ({"model.mlp": "counts_its_own_positions"}, "other logits in inference"),
        ({"model.mlp": "depends_on_the_length"}, "depend on the length"),
        ({"model.mlp": "batch_norm"}, "mixes the sequences of a batch"),
        ({"model.mlp": "unused_weight"}, "'unused_weight', no gradient reaches forgotten,"),
        ({"model.mlp": "zero_times_zero"}, "no gradient reaches first, second,"),
        ({"model.mlp": "wrong_shape"}, "'wrong_shape' failed: .* its input's shape"),
        ({"model.mlp": "crashes"}, r"mlp 'crashes' failed in line \d+ of .*ideas.py: TypeError"),
        ({"train.optimizer": "uphill"}, "optimizer 'uphill' steps up the gradient"),
        ({"train.optimizer": "fixed_rate"}, "must take `learning_rate`"),
        ({"train.loss_terms": "not_a_number"}, "loss term 'not_a_number' makes .* NaN"),
        ({"train.loss_terms": "unrecorded"}, "'entropy', but the blocks record only query, key, residual"),
        ({"train.optimizer": "lion"}, "no optimizer 'lion' .*adamw, muon.*--plugin"),
        ({"model.mlp": "experts", "model.mlp.cuont": "2"}, "did you mean 'count'"),
        ({"model.mlp": "experts", "model.mlp.count": "many"}, "count: .*integer"),
        ({"model.mlp": {"name": "gelu", "count": 2}}, "'gelu' has no setting 'count'"),
        ({"train.loss_terms": ["z_loss", "z_loss"]}, "twice"),
    ],
)
def test_a_fault_is_refused_before_the_folder_exists(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        api.train(write_study(tmp_path), tmp_path / "out", settings=settings)
    assert not (tmp_path / "out").exists()


def test_a_part_that_needs_the_real_heads_and_depth_passes(tmp_path):
    study = write_study(tmp_path, sizes={"width": 16, "layers": 5, "heads": 1}, train={"optimizer": "adamw"})
    assert len(api.check(study, settings={"model.attention": "halves_in_upper_layers"})) == 1


@pytest.mark.slow
def test_a_large_model_is_checked_on_a_small_copy(tmp_path):
    settings = {"model.mlp": "experts", "model.attention": "running_mean", "train.loss_terms": "balance"}
    study = write_study(tmp_path, sizes={"width": 8192}, model={"context": 8192}, tokens="100B", train={})
    assert len(api.check(study, settings=settings)) == 3


def test_settings_are_typed_and_a_default_changes_no_id(tmp_path):
    def ids(**changes):
        return [run["id"] for run in scaling.plan(write_study(tmp_path, tokens=2560, **changes))]

    terms = ["z_loss", "Z_LOSS", [{"name": "z_loss", "weight": "0.0001"}], {"name": "z_loss", "weight": "1e-3"}]
    first, second, third, other = (ids(train={"loss_terms": each}) for each in terms)
    assert first == second == third != other
    assert ids(train={"loss_terms": "z_loss"}, axes={"train.loss_terms.weight": [1e-4, 1e-3]}) == first + other
    variants = {"a": None, "b": {"train.loss_terms": {"name": "z_loss"}}}
    assert ids(train={"loss_terms": terms[3]}, variants=variants) == other + first


def test_a_file_that_fails_or_takes_a_used_name_is_refused(tmp_path):
    header = "from scaling import plugins\n"
    for text, message in (
        ("import nothing_of_this_name", "line 2 of .*ModuleNotFoundError"),
        ("def f(:", "SyntaxError"),
        ("@plugins.mlp\ndef gelu(block, x): return x", "already defined"),
        ("@plugins.mlp\ndef experts(block, x): return x", "already defined in .*ideas.py"),
    ):
        (tmp_path / "idea.py").write_text(header + text)
        with pytest.raises(InputError, match=message):
            plugins.load(tmp_path / "idea.py")
    with pytest.raises(InputError, match="neither a file"):
        plugins.load(tmp_path / "missing.py")


def test_a_part_that_is_defined_again_is_counted_again(tmp_path):
    study, counts = write_study(tmp_path, tokens=2560, model={"context": 32, "mlp": "mine"}), []
    with own_plugins():
        for size in (3, 5):

            @plugins.mlp
            def mine(block, x, size=size):
                return x * block.weight("scale", (size,)).sum()

            counts.append(scaling.plan(study)[0]["params"])
    assert counts[1] - counts[0] == 2


def test_a_wrong_formula_stops_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("scaling.spec.counts._block_matrices", lambda model: 1000)
    with pytest.raises(InputError, match=r"the plan counts .* parameters, but the model has"):
        api.train(write_study(tmp_path), tmp_path / "out")


@pytest.mark.parametrize("first_line", ["", "from __future__ import annotations"])
def test_a_type_may_be_imported_for_a_type_checker_alone(tmp_path, first_line):
    lines = [first_line, "from typing import Literal", "from scaling import plugins", "@plugins.mlp"]
    lines += ["def typed(block: Block, x: Array, *, sign: Literal['plus', 'minus']) -> Array: return x"]
    (tmp_path / "idea.py").write_text("\n".join(lines))
    with own_plugins():
        plugins.load(tmp_path / "idea.py")
        study = write_study(tmp_path, model={"context": 32, "mlp": {"name": "typed", "sign": "plus"}})
        assert len(scaling.plan(study)) == 2
        with pytest.raises(InputError, match="'plus' or 'minus'"):
            scaling.plan(study, settings={"model.mlp.sign": "times"})
