"""`ingot.Batching` at export, and `ingot.Batcher`, against eager on each request alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import packages
import pytest
import torch
import torch.nn.functional as F
from exporting import agree, compiled, dim
from served_models import BATCH, ITEMS, TOKENS, WORDS, Encoder, Total, bags, encoder_package, sentences, total_package

import ingot

MODEL = Encoder()
TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}


def outcomes(batcher, requests):
    def attempt(request):
        try:
            return batcher(**request)
        except ingot.Error as error:
            return error

    with ThreadPoolExecutor(24) as pool:
        return list(pool.map(attempt, requests))


def test_padded_requests_get_their_own_results_and_errors(device):
    batcher = ingot.Batcher(ingot.load(encoder_package(device), device), max_batch=6, streams=1)
    sizes = random.Random(0)
    requests = [sentences(sizes.randint(1, 3), sizes.randint(1, 64)) for _ in range(120)]
    for index in range(0, len(requests), 10):
        requests[index]["ids"][-1, -1] = 1000 + index
    for index, (request, got) in enumerate(zip(requests, outcomes(batcher, requests))):
        if index % 10:
            agree(got, MODEL(**request), TOLERANCE[device])
        else:
            assert str(got).endswith(
                f"embedding: an index is out of range for an axis of size {WORDS}: got {1000 + index}"
            )
    stats = batcher.stats()
    assert (stats["requests"], stats["rows"]) == (108, sum(len(r["ids"]) for i, r in enumerate(requests) if i % 10))
    assert stats["rows"] <= 6 * stats["calls"]


def test_a_batch_gives_each_request_what_it_gets_alone(device):
    package = ingot.load(encoder_package(device), device)
    requests = [sentences(2, 5), sentences(1, 64), sentences(3, 1)]
    for request, got in zip(requests, ingot.Batcher(package)._together([list(r.values()) for r in requests])):
        agree(got, list(MODEL(**request).values()), TOLERANCE[device])
    requests = [bags(3), bags(0, 0, 4), bags(1, 70, 0)]
    for request, got in zip(requests, ingot.Batcher(package, "bags")._together([[*r.values(), 3.0] for r in requests])):
        agree(got, list(MODEL.bags(**request, scale=3.0)), TOLERANCE[device])


def test_requests_that_differ_in_a_shared_input_keep_their_own():
    batcher = ingot.Batcher(ingot.load(encoder_package()), "bags", streams=1)
    requests = [bags(1 + index % 5, 2) | {"scale": float(index % 3)} for index in range(90)]
    for request, got in zip(requests, outcomes(batcher, requests)):
        agree(got, MODEL.bags(**request))
    with pytest.raises(ingot.InputError, match="do not fit one batch"):
        batcher._together([list(request.values()) for request in requests[:2]])


@pytest.mark.parametrize("offsets", [[0, 2, 9], [0, 2, 3], [1, 2, 4], [0, 5, 4], [0, -3, 4]])
def test_offsets_that_could_reach_another_request_are_refused(offsets):
    batcher = ingot.Batcher(ingot.load(encoder_package()), "bags")
    with pytest.raises(ingot.InputError, match="'offsets': expected offsets that start at 0, never fall and end at 4"):
        batcher(bags(2, 2)["items"], torch.tensor(offsets).int())


def test_undeclared_requests_run_apart_and_take_any_strides():
    batcher = ingot.Batcher(ingot.load(encoder_package()), "positives")
    requests = [{"x": np.random.default_rng(n).normal(size=2 * n).astype(np.float32)[::2]} for n in range(30)]
    for request, (kept, count) in zip(requests, outcomes(batcher, requests)):
        assert (kept.tolist(), count) == (request["x"][request["x"] > 0].tolist(), len(request["x"]))
    assert batcher.stats()["calls"] == 30


def test_a_batcher_explains_what_it_refuses():
    with pytest.raises(ingot.InputError, match="has state, which all requests would share"):
        ingot.Batcher(ingot.load(total_package()))
    with pytest.raises(ingot.InputError, match="1 <= tokens <= 64, got tokens = 65"):
        ingot.Batcher(ingot.load(encoder_package()))(**sentences(1, 65))


def test_inspect_says_which_entries_combine():
    lines = packages.command("inspect", encoder_package()).stdout.splitlines()
    assert [line.endswith("requests combine") for line in lines if line.startswith("  entry")] == [True, True, False]


ROWS = ingot.Batching(BATCH)
PADDED = ingot.Batching("batch", pad={"tokens": 0})
LEAKS = {
    "a statistic of the batch": (lambda x: x - x.mean(0), ROWS, "see each other's data"),
    "a trace of the others": (lambda x: x + 1e-7 * x.abs().max(), ROWS, "see each other's data"),
    "the others' NaN": (lambda x: x + 0 * x.roll(1, 0), ROWS, "are NaN"),
    "the position in the batch": (lambda x: x + torch.arange(len(x))[:, None], ROWS, "between the batch and a call"),
    "a branch on a large batch": (lambda x: x * (2 if x.shape[0] > 12 else 1), ROWS, "between the batch and a call"),
    "padding in a mean": (lambda x: x.mean(1), PADDED, "must not depend on padding"),
    "no batch axis": (lambda x: x.sum(0), ROWS, "output 0 needs exactly one axis of the batch .* has 0"),
    "two batch axes": (lambda x: x @ x.T, ROWS, "output 0 needs exactly one axis of the batch .* has 2"),
    "rows that do not add up": (lambda x: F.pad(x, (0, 0, 0, 1)), ROWS, "parts do not make up its sizes"),
    "sizes from values": (lambda x: x[x[:, 0] > 0], ROWS, "depend on the inputs' values"),
    "random numbers": (lambda x: x + torch.rand_like(x), ROWS, "draws random numbers"),
    "a written input": (lambda x: x.add_(1) * 2, ROWS, "writes its input 'x'"),
    "an unknown size": (lambda x: x * 2, ingot.Batching("rows"), "names the size 'rows'"),
    "an unknown input": (lambda x: x * 2, ingot.Batching(BATCH, pad={TOKENS: {"y": 0}}), "names the input 'y'"),
    "the batch padded": (lambda x: x * 2, ingot.Batching(BATCH, pad={BATCH: 0}), "not two of these"),
}


@pytest.mark.parametrize("case", LEAKS)
def test_export_refuses_requests_that_would_affect_each_other(tmp_path, case):
    model, batching, message = LEAKS[case]
    with pytest.raises(ingot.ExportError, match=f"entry 'forward' can't be batched: .*{message}"):
        compiled(model, (torch.randn(3, 5),), tmp_path, "cpu", ((BATCH, TOKENS),), batching=batching, validate=False)
    assert not list(tmp_path.glob("*.ingot"))


def test_export_refuses_state_and_what_it_cannot_run(tmp_path):
    example = (torch.tensor([0, 1]),)
    with pytest.raises(ingot.ExportError, match="it has state"):
        compiled(Total(), example, tmp_path, "cpu", ((BATCH,),), batching=ROWS, validate=False)
    with pytest.raises(ingot.ExportError, match="none of the targets can run here"):
        ingot.export(torch.neg, example, tmp_path / "m.ingot", ((BATCH,),), ["gfx942"], batching=ROWS)


def test_starts_a_filler_an_optional_input_and_a_batch_on_the_second_axis(tmp_path):
    def model(items, starts, scores, bias=None):
        best = scores.amax(0) if bias is None else scores.amax(0) + bias
        return F.embedding_bag(items, MODEL.table, starts, mode="max")[:, 0] + best

    def request(lengths, steps, *bias):
        given = bags(*lengths)
        return [given["items"], given["offsets"][:-1], -1 - torch.rand(steps, len(lengths)), *bias]

    steps = dim("steps", 1, 9)
    examples = [tuple(request([2, 3], 4)), tuple(request([1, 1, 4], 3, torch.randn(3)))]
    shapes = {"items": (ITEMS,), "starts": (BATCH,), "scores": (steps, BATCH), "bias": (BATCH,)}
    batching = ingot.Batching(BATCH, pad={steps: {"scores": -torch.inf}}, offsets={"starts": ITEMS})
    batcher = ingot.Batcher(compiled(model, examples, tmp_path, "cpu", shapes, batching=batching, validate=False))
    for biases in ([None, None], [torch.randn(1), torch.randn(3)]):
        requests = [request([4], 9, biases[0]), request([1, 2, 3], 2, biases[1])]
        agree(batcher._together(requests), [[model(*each)] for each in requests])
