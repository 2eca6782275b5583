"""Each kind of model gives the tokens of `transformers`, over several turns; or is refused with the cause."""

import functools
import os

import pytest
import torch
import transformers as t
from exporting import agree, plan_of, target
from language_models import CONFIGS, SMALL, build, exported, greedy, ids, slow

import ingot
from ingot.__main__ import main

QUICK = ["qwen3", "gemma3", "mistral", "qwen3_moe", "lfm2", "mamba", "t5", "whisper"]
ENCODERS = ["t5", "whisper", "bart"]


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=slow) for name in names]


@pytest.fixture(autouse=True)
def _plain_fp32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", cases(name for name in CONFIGS if name not in ENCODERS))
def test_a_batch_over_several_turns(name, tmp_path, device):
    model = build(name, device)
    lm = exported(model, tmp_path, device, max_batch=3, chunk=8)
    prompts = [ids(18), ids(1, 1), ids(7, 2)]
    # The rows stop at different steps, and those that have stopped must stay as they are.
    stops = [greedy(model, prompts[1], 3)[-1], greedy(model, prompts[2], 5)[-1]]
    for turn in range(3):
        before = lm.stats()["prefilled_tokens"]
        replies = lm.generate(prompts, 7, stop_tokens=stops)
        assert replies == [greedy(model, prompt, 7, eos_token_id=stops, pad_token_id=0) for prompt in prompts]
        assert turn == 0 or lm.stats()["prefilled_tokens"] - before == 3 * (1 + turn)
        prompts = [[*prompt, *reply, *ids(turn + 1, turn)] for prompt, reply in zip(prompts, replies)]
    # One that goes back, and one that fills the cache.
    prompts = [prompts[0][:11] + ids(2, 9), ids(48, 5)]
    for got, prompt in zip(lm.logits(prompts), prompts, strict=True):
        agree(torch.from_numpy(got), model(torch.tensor([prompt], device=device)).logits[0, -1].cpu(), 2e-3)


@pytest.mark.parametrize("name", cases(ENCODERS))
def test_an_encoder_decoder(name, tmp_path, device, capsys):
    model = build(name, device)
    model.generation_config.update(suppress_tokens=[11, 39], begin_suppress_tokens=[195])
    options = {} if name == "whisper" else {"max_source_length": 40}
    lm = exported(model, tmp_path, device, max_batch=2, chunk=8, **options)
    sources = list(torch.randn(3, 8, 20)) if name == "whisper" else [ids(40), ids(1, 1), ids(9, 2)]
    start = [model.config.decoder_start_token_id]
    assert lm.generate(sources, 9) == [greedy(model, start, 9, source) for source in sources]
    starts = [start + ids(10, seed) for seed in range(2)]
    for _ in range(2):
        replies = lm.generate(sources[1:], 6, repetition_penalty=1.5, decoder_prompts=starts)
        assert replies == [greedy(model, p, 6, s, repetition_penalty=1.5) for p, s in zip(starts, sources[1:])]
        starts = [[*prompt, *reply, 5] for prompt, reply in zip(starts, replies)]
    assert lm.stats()["reused_tokens"] == 2 * 16
    for got, prompt, source in zip(lm.logits(sources[:2], decoder_prompts=starts), starts, sources):
        given = (torch.as_tensor(x, device=device)[None] for x in (source, prompt))
        expected = model(next(given), decoder_input_ids=next(given)).logits[0, -1]
        agree(torch.from_numpy(got), expected.cpu(), 2e-3)
    with pytest.raises(ingot.InputError, match="one length, got 2 after 1"):
        lm.generate(sources[:2], 3, decoder_prompts=[[1], [1, 2]])
    with pytest.raises(ingot.InputError, match=r"shape \[8, 20\], got \[20, 8\]|1 to 40 tokens for the encoder"):
        lm.generate([sources[0].T if name == "whisper" else ids(41)], 3)
    assert main(["chat", str(tmp_path / "m.ingot")]) == 1
    assert ("reads features" if name == "whisper" else "carries no tokenizer") in capsys.readouterr().err


def test_a_long_cache_in_bfloat16(tmp_path, device):
    """Attention splits the keys of such a cache, and the vocabulary has several parts."""
    config = CONFIGS["gemma3"]()
    config.update({"vocab_size": 5000, "sliding_window": 1030})
    model = t.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().to(device)
    lm = exported(model, tmp_path, device, max_length=1200, max_batch=2, chunk=256)
    prompts = [ids(1150), ids(270, 1)]
    logits = torch.from_numpy(lm.logits(prompts))
    model.float()
    for got, prompt in zip(logits, prompts, strict=True):
        expected = model(torch.tensor([prompt], device=device)).logits[0, -1].cpu()
        assert (got - expected).norm() < 0.04 * expected.norm()
    assert lm.generate(prompts, 1) == logits.argmax(1, keepdim=True).tolist()
    decode = plan_of(tmp_path / "m.ingot", target(device))["entries"][1]
    steps = [step for variant in decode["variants"] for step in variant["steps"]]
    assert all(step["op"] == "launch" for step in steps)
    assert sum(step["name"] == "_join_parts" for step in steps) == 2 * len(decode["variants"])


class _Branching(t.LlamaForCausalLM):
    def forward(self, input_ids, past_key_values=None, position_ids=None, **others):
        result = super().forward(input_ids, position_ids=position_ids, past_key_values=past_key_values, **others)
        result.logits = result.logits * (2 if result.logits.max() > 1000 else 1)
        return result


class _OnePosition(t.LlamaForCausalLM):
    def forward(self, input_ids, past_key_values=None, **others):
        return super().forward(input_ids, past_key_values=past_key_values, **others)


def _with_settings(**settings):
    model = build("llama")
    vars(model.generation_config).update(settings)
    return model


def _dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return t.LlamaForCausalLM(t.LlamaConfig(**SMALL, max_position_embeddings=32, rope_parameters=rope))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "expected a transformers model that can generate"),
        (lambda: build("llama").model, {}, "got a LlamaModel"),
        (lambda: build("gpt2"), {"max_length": 65}, "only 64 positions"),
        (_dynamic_rope, {}, "past 32 tokens the model changes its rotary frequencies"),
        (lambda: _with_settings(num_beams=4), {}, "num_beams=4.*--generation num_beams=null"),
        (lambda: _OnePosition(CONFIGS["llama"]()), {"max_batch": 2}, "export it with max_batch=1"),
        (lambda: t.RwkvForCausalLM(t.RwkvConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2)), {}, "no cache"),
        (lambda: t.LlamaForCausalLM(t.LlamaConfig(**SMALL, is_causal=False)), {}, "cannot serve LlamaForCausalLM"),
        (lambda: build("llama"), {"max_batch": 0}, "max_batch: expected a whole number"),
        (lambda: build("llama"), {"max_source_length": 5}, "whose encoder reads token ids"),
        (lambda: build("llama"), {"tokenizer": object()}, "one that the `tokenizers` library runs"),
        (lambda: build("llama"), {"generation": {"top_q": 1}}, "got 'top_q'"),
        (lambda: build("llama"), {"generation": {"temperature": 0.7}}, "does nothing while do_sample is off"),
        pytest.param(lambda: _Branching(CONFIGS["llama"]()), {}, "value of a tensor, at test_lm_models.py", marks=slow),
    ],
)
def test_what_cannot_be_served_is_refused(make, options, message, tmp_path):
    with pytest.raises(ingot.ExportError, match=message):
        exported(make(), tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_loop_of_transformers_is_refused_if_a_token_can_stop_it(tmp_path):
    generate = functools.partial(build("llama").generate, max_new_tokens=3, eos_token_id=5)
    with pytest.raises(ingot.ExportError, match=r"`generate` loops in Python.*ingot\.lm\.export"):
        ingot.export(generate, (torch.tensor([ids(4)]),), tmp_path / "m.ingot")


def test_frequencies_that_change_only_past_the_cache(tmp_path):
    model = _dynamic_rope()
    model(torch.zeros(1, 40, dtype=torch.int64))
    lm = exported(model, tmp_path, max_length=None)
    assert model.training and model.config._attn_implementation == "sdpa"
    assert lm.max_length == 32
    assert lm.generate([ids(20)], None) == [greedy(model.eval(), ids(20), 12)]


@pytest.mark.skipif(os.environ.get("INGOT_TEST_SIZE") != "pretrained", reason="needs INGOT_TEST_SIZE=pretrained")
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small", "openai/whisper-tiny"],
)
def test_real_weights(name, tmp_path, device):
    tokenizer = t.AutoTokenizer.from_pretrained(name)
    kinds = {"t5": t.AutoModelForSeq2SeqLM, "whisper": t.AutoModelForSpeechSeq2Seq}
    kind = kinds.get(t.AutoConfig.from_pretrained(name).model_type, t.AutoModelForCausalLM)
    model = kind.from_pretrained(name, dtype=torch.float32).to(device)
    lm = exported(model, tmp_path, device, max_length=400, tokenizer=tokenizer)
    texts = ["translate English to German: The house is wonderful.", " Now say it in French, s'il vous plaît."]
    source, prompt = None, []
    if "whisper" in name:
        sound = torch.sin(torch.arange(32000.0) ** 1.3 / 100).numpy()
        source = t.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000).input_features[0]
        prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"])
    elif "t5" in name:
        source, prompt = lm.tokenizer.encode(texts[0]), [0]
    # A model may end its second turn at once, so that one stops only at a token that it never gives.
    for text, stops in zip(texts, [lm.settings["stop_tokens"], [lm.vocabulary - 2]]):
        assert lm.tokenizer.encode(text) == tokenizer.encode(text)
        prompt = prompt if source is not None and text == texts[0] else prompt + tokenizer.encode(text)
        given = {"prompts": [prompt]} if source is None else {"prompts": [source], "decoder_prompts": [prompt]}
        (reply,) = lm.generate(**given, max_new_tokens=24, stop_tokens=stops)
        assert reply == greedy(model, prompt, 24, source, eos_token_id=stops)
        print(name, repr(lm.tokenizer.decode(reply)))
        prompt = prompt + reply
    assert len(reply) == 24
