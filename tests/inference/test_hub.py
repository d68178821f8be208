"""Import and export. A model that is exported and read back passes through every name and layout twice."""

import functools
import json
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from scaling import api
from scaling.data.tokenizer import JsonTokenizer, train_tokenizer
from scaling.devices.backend import Backend
from scaling.devices.mesh import abstract_params
from scaling.errors import InputError
from scaling.evaluate import Evaluation, Protocol, load_task
from scaling.hub import export
from scaling.hub.export import export_model
from scaling.hub.loading import load
from scaling.model import Model
from tests import support
from tests.inference.tiny import ONE_DEVICE, encode, tiny

STOCK = {
    "OpenAIGPTLMHeadModel": ("gpt1", {}),
    "GPT2LMHeadModel": ("gpt2", {"mlp_width": 48}),
    "LlamaForCausalLM": ("modern", {"qk_norm": False, "tied": True}),
    "Qwen3ForCausalLM": ("modern", {"head_dim": 16, "rope_base": 500}),
}
AWKWARD = ["def f():\r\n\t  return   1\n\n", "  a\u00a0b 🙂 三国 \u2581x </s> <unk> <0x41> 2024", " " * 37]


def exported(architecture, folder):
    reference = tiny(STOCK[architecture][0], **STOCK[architecture][1])
    assert export.write_model(reference.model.stored, folder) == architecture
    return reference


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def read_params(model):
    return model.stored.read(abstract_params(Model(model.config, model.backend).parameters, model.mesh))


@pytest.mark.parametrize("architecture", STOCK)
def test_an_export_reads_back_as_the_same_model(architecture, tmp_path, monkeypatch):
    if architecture == "LlamaForCausalLM":
        monkeypatch.setattr(export, "_SHARD_BYTES", 20_000)
    reference = exported(architecture, tmp_path)
    model = load(tmp_path, mesh=ONE_DEVICE)
    assert model.config == reference.config
    assert (tmp_path / "model.safetensors").exists() == (architecture != "LlamaForCausalLM")
    np.testing.assert_equal({name: np.asarray(x) for name, x in read_params(model).items()}, reference.params)
    assert [tokens.tolist() for tokens in model.vocabulary.prompts(AWKWARD)] == list(map(encode, AWKWARD))
    assert (model.vocabulary.start, model.vocabulary.ends) == (1, (1,))


@functools.cache
def code_tokenizers():
    """Source code has the runs of spaces on which two byte-pair encoders are likeliest to part."""
    source = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text()
    ours = train_tokenizer([source], 1000)
    return source, ours, JsonTokenizer(json.dumps(export._tokenizer_json(ours)).encode())


@settings(max_examples=300)
@given(
    st.lists(st.text() | st.text(" \n-=#_", max_size=70) | st.sampled_from([*AWKWARD, "self", "ss"]), max_size=6).map(
        "".join
    )
)
def test_the_exported_tokenizer_gives_our_tokens(text):
    _, ours, theirs = code_tokenizers()
    tokens = ours.encode([text])[0].tolist()
    assert theirs.encode([text])[0].tolist() == tokens
    assert theirs.decode(tokens) == text


def test_the_exported_tokenizer_on_a_whole_file():
    source, ours, theirs = code_tokenizers()
    np.testing.assert_array_equal(*theirs.encode([source]), *ours.encode([source]))


@pytest.mark.parametrize(
    ("preset", "changes", "named"),
    [("gpt3", {}, "window = 5"), ("gpt2", {"kv_heads": 2}, "kv_heads = 2"), ("modern", {"bias": True}, "bias = True")],
)
def test_a_variant_with_no_stock_equivalent_is_not_exported(preset, changes, named, tmp_path):
    with pytest.raises(InputError, match=named):
        export.write_model(tiny(preset, **changes).model.stored, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_overwrites_nothing_else(tmp_path):
    exported("GPT2LMHeadModel", tmp_path)
    exported("GPT2LMHeadModel", tmp_path)
    with pytest.raises(InputError, match="holds something else"):
        exported("Qwen3ForCausalLM", tmp_path)


@pytest.mark.parametrize(
    ("architecture", "values", "named"),
    [
        ("GPT2LMHeadModel", {"model_type": "gpt_neox"}, "gpt_neox"),
        ("GPT2LMHeadModel", {"activation_function": "gelu"}, "activation_function = 'gelu'"),
        ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("GPT2LMHeadModel", {"n_layer": 1}, r"hold h\.1\."),
        ("GPT2LMHeadModel", {"n_layer": 3}, r"lack transformer\.h\.2\."),
        ("GPT2LMHeadModel", {"n_positions": 50}, "shape of transformer.wpe.weight"),
        ("GPT2LMHeadModel", {"vocab_size": 200}, "has 300 tokens"),
        ("GPT2LMHeadModel", {"n_head": "four"}, "whole numbers"),
        ("GPT2LMHeadModel", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("LlamaForCausalLM", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3"),
        ("LlamaForCausalLM", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ("LlamaForCausalLM", {"attention_bias": True}, "attention_bias"),
        ("LlamaForCausalLM", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("Qwen3ForCausalLM", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("Qwen3ForCausalLM", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "full_attention"),
        ("Qwen3ForCausalLM", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("Qwen3ForCausalLM", {"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(architecture, values, named, tmp_path):
    exported(architecture, tmp_path)
    change(tmp_path / "config.json", **values)
    with pytest.raises(InputError, match=named):
        load(tmp_path, mesh=ONE_DEVICE)


def test_weights_that_cannot_be_read(tmp_path):
    exported("GPT2LMHeadModel", tmp_path)
    weights = tmp_path / "model.safetensors"
    tensors = safetensors.numpy.load_file(weights)
    safetensors.numpy.save_file({name: x.astype(np.int8) for name, x in tensors.items()}, weights)
    with pytest.raises(InputError, match="stored as I8"):
        load(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled weights"):
        load(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        load(tmp_path / "missing")


def test_a_published_tokenizer_keeps_its_start_token_and_reads_special_ones(tmp_path):
    exported("LlamaForCausalLM", tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    theirs.post_processor = tokenizers.processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 1)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    change(tmp_path / "tokenizer_config.json", split_special_tokens=False)
    vocabulary = load(tmp_path, mesh=ONE_DEVICE).vocabulary
    found = [tokens.tolist() for tokens in vocabulary.prompts(["a</s>", "</s>a", ""])]
    assert found == [[1, *encode("a"), 1], [1, *encode("a")], [1]]
    ((tokens, start),) = vocabulary.spans([("a", " b")], as_harness=True)
    assert (tokens.tolist(), start) == ([1, *encode("a b")], 2)


def test_transformers_gives_our_tokens_and_logits(ask_peer, tmp_path):
    models = {name: exported(name, tmp_path / name).model for name in STOCK}
    for preset in ("gpt2", "modern"):
        study = support.write_study(tmp_path, model={"preset": preset, "context": 32}, tokens=[60 * 256])
        api.train(study, tmp_path / f"study-{preset}")
        (run,) = support.run_folders(tmp_path / f"study-{preset}")
        export_model(run.path, tmp_path / preset)
        models[preset] = load(run.path, mesh=ONE_DEVICE)
    prompt, texts = support.prose(1, words=3)[0][:-2], [*AWKWARD, *support.prose(3, seed=1)]
    question = {"folders": [str(tmp_path / name) for name in models], "prompt": prompt, "texts": texts}
    answers = ask_peer(Path(__file__).with_name("transformers_peer.py"), question)
    for (name, model), (kind, faults, tokens, decoded, logits, written) in zip(models.items(), answers, strict=True):
        assert kind == {"gpt2": "GPT2LMHeadModel", "modern": "Qwen3ForCausalLM"}.get(name, name)
        assert (faults, tokens, decoded) == ([], [x.tolist() for x in model.tokenizer.encode(texts)], texts)
        plain, params = Model(model.config, Backend("cpu", "float32")), read_params(model)
        ours = plain.hidden(params, model.tokenizer.encode([prompt])[0][None])[0] @ plain.head(params).T
        print(f"{name}: the logits differ by at most {np.abs(ours - np.array(logits)).max():.1e}")
        np.testing.assert_allclose(ours, logits, atol=1e-4)
        assert [model.generate(prompt, max_tokens=12, beams=beams)[0].tokens for beams in (1, 3)] == written
        again = load(tmp_path / f"{name}-again", mesh=ONE_DEVICE)  # as `transformers` writes it: bfloat16, in shards
        assert again.config == model.config
        np.testing.assert_allclose(read_params(again)["blocks.key"], params["blocks.key"], rtol=2**-8)


@pytest.mark.parametrize(
    "name",
    [
        *("distilbert/distilgpt2", "openai-community/openai-gpt", "HuggingFaceTB/SmolLM2-135M"),
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),  # distilgpt2's architecture
    ],
)
def test_published_models_give_the_reference_scores(name, shared_data):
    reference, model = (
        json.loads((shared_data / "reference_scores.json").read_text())[name],
        load(name, mesh=ONE_DEVICE),
    )
    assert model.parameters == reference["parameters"]
    pairs = [(case["context"], case["continuation"]) for case in reference["loglikelihood"]]
    expected = [(case["logprob"], case["is_greedy"]) for case in reference["loglikelihood"]]
    if "lambada" in reference:
        items = Evaluation(load_task("lambada_openai"), Protocol(limit=40), str(shared_data / "tasks")).items
        pairs += [(item.prompts[0], f" {item.answers[0]}") for item in items]
        expected += zip(reference["lambada"]["logprob"], reference["lambada"]["is_greedy"], strict=True)
    worst = np.abs(np.subtract(model.loglikelihood(pairs), expected, dtype=float)).max()
    print(f"{name}: {len(pairs)} log-probabilities differ by at most {worst:.1e}")
    assert worst < 2e-3
    for key, beams in (("greedy", 1), ("beam4", 4)):
        cases = reference.get(key, [])
        written = model.generate([case["prompt"] for case in cases], max_tokens=16, beams=beams)
        assert [new.tokens for new in written] == [case["tokens"] for case in cases]
