import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from scaling.errors import InputError
from scaling.evaluate import evaluation
from scaling.evaluate.harness import Adapter
from scaling.inference import LanguageModel
from scaling.study.eval_command import evaluate
from tests.inference.tiny import ONE_DEVICE, Tiny, encode, tiny, tokenizer
from tests.support import prose

WORDS = prose(1)[0].split()


def write_task(folder, count=13, text='choices: ["{{a}}", "{{b}}"]\nlabel: "{{label}}"\nmetrics: [acc, f1]'):
    rows = [{"q": f"{i} {WORDS[i]}", "a": WORDS[i + 1], "b": WORDS[i + 40], "label": i % 2} for i in range(count)]
    (folder / "validation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "pick.yaml").write_text(f'data: .\nprompt: "{{{{q}}}}:"\n{text}')
    return folder / "pick.yaml", rows


def saved_items(folder):
    return [json.loads(line) for path in sorted(Path(folder).glob("*.jsonl")) for line in path.read_text().splitlines()]


def test_scores_and_saved_items_match_the_plain_model(tmp_path):
    (task, rows), reference = write_task(tmp_path), tiny("modern")
    zero, few = evaluate(reference.model, task, shots=[0, 10], seeds=[1, 2], out=tmp_path / "out")
    logprobs = np.array(
        [[reference.score(encode(f"{r['q']}: {r[key]}"), len(encode(f"{r['q']}:")))[0] for key in "ab"] for r in rows]
    )
    labels = np.arange(13) % 2
    assert zero.metrics["acc"] == (logprobs.argmax(1) == labels).mean()
    assert zero.metrics["logprob"] == pytest.approx(logprobs[np.arange(13), labels].mean(), abs=1e-4)
    assert [item["prompt"] for item in saved_items(zero.saved[0])] == [f"{row['q']}:" for row in rows]
    items = [item for folder in few.saved for item in saved_items(folder)]
    assert (len(items), few.shortened, few.cut, few.shots_from) == (26, 13, 0, "validation")
    assert 2 < few.shots_used == np.mean([item["prompt"].count("\n\n") for item in items]) < 10
    whole = encode(f"{items[0]['prompt']} {rows[0]['a']}")
    assert items[0]["logprobs"][0] == pytest.approx(
        reference.score(whole, len(encode(items[0]["prompt"])))[0], abs=1e-4
    )


def test_an_evaluation_resumes_and_never_reuses_a_stale_item(tmp_path, monkeypatch):
    (task, _), model, scored = write_task(tmp_path), tiny("modern").model, []
    (unbroken,) = evaluate(model, task, out=tmp_path / "unbroken")
    score = evaluation.score_spans

    def counted(runner, spans, advance):
        scored.append(len(spans) // 2)
        if scored == [8, 5]:
            raise KeyboardInterrupt
        return score(runner, spans, advance)

    def run(model=model, **options):
        before = len(scored)
        return evaluate(model, task, out=tmp_path / "out", **options)[0], sum(scored[before:])

    monkeypatch.setattr(evaluation, "score_spans", counted)
    monkeypatch.setattr(evaluation, "_BLOCK_ITEMS", 8)
    with pytest.raises(KeyboardInterrupt):
        run()
    resumed, count = run()
    assert (count, resumed.items, resumed.metrics) == (5, 13, pytest.approx(unbroken.metrics))
    assert run() == (resumed, 0)
    assert run(description="Choose")[1] == run(tiny("modern").on(ONE_DEVICE))[1] == 13
    data = tmp_path / "validation.jsonl"
    data.write_text(data.read_text().replace('"label": 1', '"label": 0', 1))
    assert run()[1] == 13


def test_generation_is_matched_against_any_right_answer(tmp_path):
    reference = tiny("modern")
    task, rows = write_task(tmp_path, 4, 'target: ["{{b}}", "{{a}}"]\nmax_tokens: 4\nignore: "#"\nignore_case: true')
    written = [tokenizer().decode(reference.greedy(encode(f"{row['q']}:"), 4)).split("\n")[0] for row in rows]
    rows[2]["a"] = f"#{written[2].strip().upper()}"
    (tmp_path / "validation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (result,) = evaluate(reference.model, task, out=tmp_path / "out")
    assert [item["generation"] for item in saved_items(result.saved[0])] == written
    assert result.metrics["exact_match"] == 0.25


def test_strided_perplexity_scores_every_token_once(tmp_path):
    """With its blocks silenced the model is a table of bigrams, whose answer depends on no window."""
    reference = Tiny("modern", context=16)
    for name in ("blocks.attention_out", "blocks.down"):
        reference.params[name] *= 0
    model = LanguageModel.from_params(reference.config, reference.params, tokenizer(), mesh=ONE_DEVICE)
    bigrams = np.array([reference.logprobs([token])[0] for token in range(300)])
    digits = "".join(map(str, np.random.default_rng(0).integers(10, size=50)))
    texts = [digits[:length] for length in (1, 15, 16, 17, 32, 33, 50)] + ["三国 é"]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    nats = -sum(bigrams[[1, *encode(text)[:-1]], encode(text)].sum() for text in texts)
    tokens, size = sum(len(encode(text)) for text in texts), len("".join(texts).encode())
    for stride in (None, 1, 7, 15):
        (result,) = evaluate(model, "perplexity", data=tmp_path, stride=stride, out=tmp_path / "out")
        expected = {"perplexity": math.exp(nats / tokens), "bits_per_byte": nats / size / math.log(2)}
        assert result.metrics == pytest.approx(expected | {"logprob": -nats / tokens}, rel=1e-5)
        assert result.chance["perplexity"] == pytest.approx(300)
    (tmp_path / "book.txt").write_bytes(f"\ufeff{digits}\r\n{digits}".encode())
    (result,) = evaluate(model, "perplexity", data=tmp_path / "book.txt", out=tmp_path / "out")
    assert "".join(item["text"] for item in saved_items(result.saved[0])) == f"{digits}\n{digits}"
    assert result.stderr["perplexity"] > 0
    with pytest.raises(InputError, match="a stride of 17 would skip tokens"):
        evaluate(model, "perplexity", data=tmp_path, stride=17, out=tmp_path / "out")


def test_the_adapter_answers_the_harnesss_requests():
    reference = tiny("modern")
    adapter, logprob = Adapter(reference.model, batch_size=8), reference.score([1, *encode("ab cd")], 1)[0]

    def requests(*arguments):
        return [SimpleNamespace(args=each) for each in arguments]

    assert adapter.loglikelihood(requests(("", "ab cd")))[0][0] == pytest.approx(logprob, abs=1e-4)
    assert adapter.loglikelihood_rolling(requests(("ab cd",))) == pytest.approx([logprob], abs=1e-4)
    asked = [("ab", 3), (prose(1)[0], 2), ("cd", 3)]
    found = adapter.generate_until(requests(*((text, {"until": ["zzz"], "max_gen_toks": n}) for text, n in asked)))
    assert found == [tokenizer().decode(reference.greedy(encode(text)[n - 96 :], n)) for text, n in asked]
    with pytest.raises(InputError, match="repetition_penalty"):
        adapter.generate_until(requests(("a", {"repetition_penalty": 1.2})))
