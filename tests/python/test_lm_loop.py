"""The loop, on one small Llama: sampling, streaming, errors, the command and C++."""

import collections
import concurrent.futures
import copy
import itertools
import math

import numpy
import pytest
import torch
import transformers as t
from conftest import needs_gpu
from exporting import compiled, target
from language_models import VOCABULARY, build, greedy, ids
from packages import command
from programs import example_program, output_of

import ingot
from ingot.lm import _choose


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def llama(request, tmp_path_factory):
    model, path = build("llama", request.param), tmp_path_factory.mktemp("llama") / "m.ingot"
    ingot.lm.export(model, path, 48, 4, targets=[target(request.param)], chunk=8, tune=request.param != "cpu")
    return model.requires_grad_(False), path, request.param


LARGE_VOCABULARY, SAMPLES = 20_011, 200


def choice_inputs(logits, top_k, seed, device):
    rows = torch.zeros(SAMPLES, _choose.FIELDS, dtype=torch.int64)
    rows[:, _choose.END], rows[:, _choose.STREAM] = 1, torch.arange(SAMPLES)
    flags = torch.zeros(SAMPLES, len(logits), dtype=torch.uint8)
    given = logits.repeat(SAMPLES, 1), rows, torch.ones(3), torch.tensor([top_k, seed]), flags[0].clone(), flags
    return tuple(tensor.to(device) for tensor in given)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def choose(request, tmp_path_factory):
    example = choice_inputs(torch.zeros(LARGE_VOCABULARY), 1, 0, request.param)
    return compiled(
        _choose.choose, example, tmp_path_factory.mktemp("choose"), request.param, validate=False
    ), request.param


@pytest.fixture
def model(llama):
    return llama[0]


@pytest.fixture
def lm(llama):
    return ingot.lm.load(*llama[1:])


def test_more_prompts_than_rows(model, lm):
    prompts = [ids(count, count) for count in (9, 1, 17, 2, 30, 10)]
    assert lm.generate(prompts, 8) == [greedy(model, prompt, 8) for prompt in prompts]
    assert lm.generate(torch.tensor(prompts[:1]), 8) == lm.generate(numpy.array(prompts[:1]), 8)
    assert lm.generate([]) == []
    assert [len(reply) for reply in lm.generate(prompts[3:], None)] == [46, 18, 38]


def test_a_step_is_one_replayed_graph(lm):
    if lm.device == "cpu":
        pytest.skip("the CPU device has no graphs")
    lm.generate([[5]], 8)
    before = lm.stats()
    lm.generate([[6]], 40)
    change = {name: count - before[name] for name, count in lm.stats().items()}
    assert (change["graph_replays"], change["graph_patches"], change["direct_launches"]) == (40, 0, 0)


def test_the_repetition_penalty(model, lm):
    prompts = [ids(20), ids(3, 1)]
    for penalty in (1.0, 1.8, 0.5, 1.0):
        expected = [greedy(model, prompt, 20, repetition_penalty=penalty) for prompt in prompts]
        assert lm.generate(prompts, 20, repetition_penalty=penalty) == expected


def is_likely(counts, chances):
    """Pearson's test, with the rare tokens pooled. A right distribution passes all but one time in a million."""
    expected = chances.double() * counts.sum()
    rare = expected < 5
    seen, due = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts.double(), expected))
    statistic, freedom = ((seen - due) ** 2 / due.clamp(min=5)).sum(), max(len(due) - 1, 1)
    return torch.special.gammaincc(torch.tensor(freedom / 2).double(), statistic / 2) > 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_p": 0.7},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "repetition_penalty": 3.0},
    ],
)
def test_the_distribution_of_samples(model, lm, options):
    prompt = torch.tensor([[*greedy(model, [7], 1), 7]], device=model.device)
    scores = model(prompt).logits[:, -1]
    stages = {
        "repetition_penalty": t.RepetitionPenaltyLogitsProcessor,
        "temperature": t.TemperatureLogitsWarper,
        "top_k": t.TopKLogitsWarper,
        "top_p": t.TopPLogitsWarper,
    }
    for name in filter(options.__contains__, stages):
        scores = stages[name](options[name])(prompt, scores)
    chances = scores[0].softmax(0).cpu()
    counts = torch.tensor(lm.generate(prompt.tolist() * 3000, 1, seed=1, **options))[:, 0].bincount(None, VOCABULARY)
    assert counts[chances == 0].sum() == 0
    assert is_likely(counts, chances)
    assert not is_likely(counts, (scores[0] * 1.6).softmax(0).cpu())


@pytest.mark.parametrize("top_k", [0, 1, 7, 128, 129])
def test_top_k_of_a_large_vocabulary(choose, top_k):
    """Its likeliest tokens crowd into one part, tie across parts, and lie in the last part, which is short."""
    package, device = choose
    logits = torch.randn(LARGE_VOCABULARY)
    logits[300:304], logits[[5, 9_000, 16_000, 17_000]], logits[-1], logits[512:640] = 10.0, 9.5, 10.5, -math.inf
    scores = t.TopKLogitsWarper(top_k)(None, logits[None])[0] if top_k else logits
    tokens = torch.cat([package(*choice_inputs(logits, top_k, seed, device)) for seed in range(3)]).cpu()
    counts = tokens.bincount(None, LARGE_VOCABULARY)
    assert counts[scores == -math.inf].sum() == 0
    assert is_likely(counts, scores.softmax(0))


def test_each_position_draws_anew(lm):
    replies = lm.generate([[7]] * 40, 40, 1e9, seed=3)
    steps = collections.Counter((b - a) % VOCABULARY for reply in replies for a, b in itertools.pairwise(reply))
    assert is_likely(torch.tensor([steps[i] for i in range(VOCABULARY)]), torch.ones(VOCABULARY) / VOCABULARY)


def test_a_seed_repeats_the_samples(model, lm):
    prompts = [ids(5), ids(5)]
    first = lm.generate(prompts, 12, 1.5, seed=5)
    assert first[0] != first[1]
    assert lm.generate(prompts, 12, 1.5, seed=6) != first != lm.generate(prompts, 12, 1.5)
    assert lm.new_cache().generate(prompts, 12, 1.5, seed=5) == first
    assert lm.generate(prompts[:1], 12, 1.5, seed=5) == first[:1]
    assert lm.generate(prompts[:1], 12, 1.5, top_k=1) == [greedy(model, prompts[0], 12)]


def test_streaming_and_cancelling(model, lm):
    prompts = [ids(6), ids(9, 1)]
    expected = [greedy(model, prompt, 12) for prompt in prompts]
    stop = next(token for token in expected[0] if token not in expected[1])
    tokens = list(lm.stream(prompts, 12, stop_tokens=[stop]))
    first, second = ([token for token in tokens if token.prompt == index] for index in range(2))
    assert [token.id for token in first] == expected[0][: expected[0].index(stop) + 1]
    assert [token.id for token in second] == expected[1]
    assert [token.finish for token in tokens if token.finish] == ["stop", "length"]

    stream = lm.stream(prompts[:1], 30)
    taken = [next(stream).id for _ in range(3)]
    lm.cancel()
    assert list(stream) == []
    turn = prompts[0] + taken + [9]
    dropped = lm.stream([turn], 30)
    next(dropped)
    assert lm.generate([turn], 5) == [greedy(model, turn, 5)]
    with pytest.raises(ingot.InputError, match="a later call has ended this stream"):
        next(dropped)


def test_threads_with_one_cache_and_with_their_own(model, lm):
    prompts = [ids(4 + seed, seed) for seed in range(6)]
    caches = [lm, lm, lm.new_cache()] * 2
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda cache, prompt: cache.generate([prompt], 10)[0], caches, prompts))
    assert replies == [greedy(model, prompt, 10) for prompt in prompts]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], [1] * 45], {}, "prompt 1 is too long: it has 45 tokens and needs room for 4 new ones.* is 48"),
        ([[1] * 48], {"max_new_tokens": None}, "prompt 0 is too long"),
        ([[1]], {"max_new_tokens": 10**30}, "prompt 0 is too long"),
        ([[1, 200]], {}, "prompt 0: expected ids from 0 to 199, the vocabulary, got 200 at position 1"),
        ([[-1]], {}, "got -1 at position 0"),
        ([[2**32 + 1]], {}, "got 4294967297 at position 0"),
        ([[1.0]], {}, "got 1.0 at position 0"),
        ([[]], {}, "prompt 0 is empty"),
        ([1, 2], {}, "prompt 0: expected a list of token ids, got int"),
        (["Hello"], {}, "tokenizer.encode"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens: expected a whole number of 1 or more"),
        ([[1]], {"temperature": -1}, "temperature: expected 0, or"),
        ([[1]], {"temperature": math.nan}, "temperature: expected 0, or"),
        ([[1]], {"temperature": 10**400}, "temperature: expected 0, or"),
        ([[1]], {"top_k": -2}, "top_k: expected"),
        ([[1]], {"top_p": 0}, "top_p: expected"),
        ([[1]], {"top_p": 1.5}, "top_p: expected"),
        ([[1]], {"repetition_penalty": -1}, "repetition_penalty: expected"),
        ([[1]], {"seed": "a"}, "seed: expected"),
        ([[1]], {"stop_tokens": [200]}, "stop_tokens: expected ids"),
        ([[1]], {"decoder_prompts": [[1]]}, "the model has no encoder"),
    ],
)
def test_a_bad_request_changes_nothing(model, lm, prompts, options, message):
    stream = lm.stream([ids(9)], 6)
    taken = [next(stream).id]
    with pytest.raises(ingot.InputError, match=message):
        lm.generate(prompts, **{"max_new_tokens": 4, **options})
    taken += [token.id for token in stream]
    assert taken + lm.generate([ids(9) + taken], 3)[0] == greedy(model, ids(9), 9)
    assert lm.stats()["reused_tokens"] == 14


def test_new_weights_empty_the_cache(model, lm):
    other, prompt = copy.deepcopy(model), ids(20)
    name = "model.layers.0.self_attn.v_proj.weight"
    before = lm.generate([prompt], 6)
    lm.new_cache().update_weights({name: other.get_parameter(name).neg_()})
    assert before != lm.generate([prompt], 6) == [greedy(other, prompt, 6)]

    lm.update_weights({name: other.get_parameter(name) * math.nan})
    for temperature in (0, 1):
        with pytest.raises(ingot.DeviceError, match="NaN logits"):
            lm.generate([prompt], 6, temperature)
    lm.update_weights({name: model.get_parameter(name)})
    assert lm.generate([prompt[:5]], 6) == [greedy(model, prompt[:5], 6)]


def test_the_command(llama, model, lm):
    _, path, device = llama
    prompts = [ids(12), ids(2, 1)]
    given = [path, "--device", device, "--prompt", prompts[0], "--prompt", ",".join(map(str, prompts[1]))]

    def lines(*options):
        done = command("generate", *given, "--max-new-tokens", 7, *options)
        assert done.returncode == 0, done.stderr
        return [[int(word) for word in line.split(",")] for line in done.stdout.splitlines()]

    stop = greedy(model, prompts[1], 2)[-1]
    assert lines("--stop", stop) == [greedy(model, p, 7, eos_token_id=stop, pad_token_id=0) for p in prompts]
    sampled = lines("--temperature", 1.5, "--top-k", 30, "--top-p", 0.9, "--repetition-penalty", 1.2, "--seed", 4)
    assert sampled == lm.generate(prompts, 7, 1.5, top_k=30, top_p=0.9, repetition_penalty=1.2, seed=4)
    for option, value, code, message in [("--prompt", "hi", 2, "expected token ids"), ("--prompt", 200, 4, "got 200")]:
        done = command("generate", *given, "--max-new-tokens", 7, option, value)
        assert (done.returncode, done.stdout) == (code, "") and message in done.stderr


def test_the_cpp_example(llama, model):
    first = greedy(model, [4, 5, 6], 5)
    second = greedy(model, [4, 5, 6, *first, 4, 5, 6], 5)
    lines = [" ".join(map(str, first)), " ".join(map(str, second)), "7 tokens came from the cache"]
    assert output_of(example_program("generate"), llama[1], 5, 4, 5, 6).splitlines() == lines


def test_a_package_of_another_kind(tmp_path):
    package = compiled(torch.neg, (torch.ones(2),), tmp_path, "cpu", data={"notes.txt": b"kept"})
    assert (package.data("notes.txt"), package.data("other")) == (b"kept", b"")
    with pytest.raises(ingot.PackageError, match=r"one that ingot\.lm\.export wrote"):
        ingot.lm.load(tmp_path / "model.ingot")
