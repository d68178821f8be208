import json
import shutil

import pytest

import scaling
from scaling.config import RunSpec
from scaling.errors import InputError
from scaling.study.definition import load_study
from scaling.study.plan import plan_runs
from tests.support import run, write_study


def ids(study, **settings):
    return [
        row["id"] for row in scaling.plan(study, settings={key.replace("__", "."): v for key, v in settings.items()})
    ]


def test_the_quickstart_plans_three_curves_without_jax_or_pandas():
    output, imports = run("plan", "quickstart", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not {"jax", "pandas", "matplotlib"} & {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    runs = json.loads(output)["runs"]
    assert len(runs) >= 15
    assert len({row["budget"] for row in runs}) == 3
    assert all(row["flops"] == pytest.approx(row["budget"], rel=0.01) and not row["repeats_data"] for row in runs)


def test_what_keeps_a_runs_id_and_what_changes_it(tmp_path):
    (tmp_path / "here").mkdir()
    study = write_study(tmp_path / "here")
    before = ids(study)
    assert ids(shutil.copytree(tmp_path / "here", tmp_path / "there") / "study.yaml") == before
    same_source = [{"path": "./corpus.jsonl", "tokens": "1M"}]
    assert (
        ids(
            study,
            execution={"mesh": {"fsdp": 2}, "log_every": 3},
            title="x",
            data__max_epochs=2,
            data__sources=same_source,
        )
        == before
    )
    changes = {"train__rate": 0.03, "train__seed": 1, "data__sources": "b.jsonl", "data__tokenizer__vocab": 301}
    changes |= {"train__precision": "bfloat16", "train__schedule": "cosine", "model__rope_base": 500}
    for key, value in changes.items():
        assert not set(ids(study, **{key: value})) & set(before), key


def test_a_stored_run_keeps_its_id():
    spec = {
        "model": {"vocab": 300, "context": 8, "layers": 1, "width": 8, "heads": 1, "kv_heads": 1, "head_dim": 8}
        | {"mlp_width": 24, "mlp": "swiglu", "norm": "rms", "norm_first": True, "norm_eps": 1e-6, "positions": "rotary"}
        | {"qk_norm": True, "bias": False, "tied": False, "init": "fan_in"},
        "data": {"sources": ["stdlib"], "tokenizer": {"vocab": 300}},
        "optimizer": {"name": "muon", "rate": 0.02, "embedding_rate": 0.1, "head_rate": 0.01, "vector_rate": 0.01}
        | {"weight_decay": 0, "momentum": 0.95, "beta1": 0.9, "beta2": 0.99, "clip": 1},
        "schedule": {"steps": 10, "warmup_steps": 1, "decay": "cooldown", "decay_steps": 5, "floor": 0},
        "batch": 4,
        "precision": "auto",
        "seed": 0,
    }
    assert RunSpec(**spec).id == "8ba54ef62367"
    for planned in plan_runs(*load_study("quickstart")):
        assert RunSpec.model_validate_json(planned.spec.model_dump_json()).id == planned.id


@pytest.mark.parametrize(("size", "count"), [("gpt1", 116_534_784), ("GPT2", 124_439_808)])
def test_published_sizes_by_name(tmp_path, size, count):
    (tmp_path / "s.yaml").write_text(f"sizes: {size}\ntokens: 20B\n")
    (row,) = scaling.plan(tmp_path / "s.yaml")
    assert (row["params"], row["tokens"]) == (count, pytest.approx(20e9, rel=1e-4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.rat": 1}, "train: unknown key 'rat'; did you mean 'rate'"),
        ({"budget": 1}, "did you mean 'budgets'"),
        ({"model.layers": "1.5"}, "model.layers: .*integer"),
        ({"model.preset": "gpt4"}, "model.preset"),
        ({"model.vocab": 9}, "data.tokenizer.vocab"),
        ({"sizes": ["gpt2-huge"]}, "unknown size 'gpt2-huge'"),
        ({"sizes": [100]}, "no shape has about 100 parameters"),
        ({"sizes": [{"width": 30, "heads": 4}]}, "does not split into 4 heads"),
        ({"budgets": [1e6]}, "raise the budget"),
        ({"budgets": [1e300]}, "past the limit"),
        ({"budgets": list(range(1, 5000))}, "past the limit of 10,000"),
        ({"tokens": 5}, "either `budgets`"),
        ({"train.batch_tokens": 100}, "multiple of model.context"),
        ({"train.rate": "nan"}, "train.rate"),
        ({"data.sources": [{"path": "a", "weight": 1}, "b"]}, "a weight to every source"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        scaling.plan("quickstart", settings=settings)


def test_the_plan_says_that_data_would_repeat():
    output, _ = run("plan", "quickstart", "--set", "data.sources.0.tokens=1M")
    assert "runs repeat data. To allow that, raise data.max_epochs" in output
