"""The benchmark's padded peer gives eager's results, whatever earlier requests left in its inputs."""

import pytest
import torch
from graphs import Padded
from workloads import WORKLOADS

import ingot

TINY_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY_DLRM = {"items": 50, "users": 9, "width": 32, "hidden": 16, "heads": 2, "layers": 1}
# Each stream has a request that nearly fills a graph, and then a shorter one for the same graph.
STREAMS = {
    "ranker": ({"tables": 3, "rows": 40, "width": 16}, [15, 3, 16, 17, 129]),
    "decoder": ({"layers": 1, "width": 32, "heads": 2, "hidden": 48}, [31, 2, 33, 256]),
    "encoder": (TINY_BERT, [(2, 30), (1, 9), (4, 64), (3, 33), (16, 128)]),
    "dlrmv3": (TINY_DLRM, [[(15, 9)] * 8, [(2, 2)], [(40, 7), (3, 21)], [(20, 64)] * 3]),
}


def in_fp32(request):
    return tuple(x.float() if x.is_floating_point() else x for x in request)


@pytest.mark.parametrize("name", STREAMS)
@torch.no_grad()
def test_padded_requests_give_the_results_of_plain_pytorch(name, device):
    sizes, stream = STREAMS[name]
    workload = WORKLOADS[name](device, **sizes)
    model = workload.build().float()
    if name == "encoder":
        # With BERT's own small weights, attending to padding would hardly show.
        for weight in model.bert.encoder.parameters():
            weight.normal_(std=0.5)
    reference, requests = workload.reference(model), [workload.request(size) for size in stream]
    with ingot.on_cpu(), workload.serving():
        padded = Padded(workload.padding, lambda *_: lambda *inputs: model(*in_fp32(inputs)))
        results = [padded(*request) for request in requests]
    for result, request in zip(results, requests):
        torch.testing.assert_close(result, reference(*in_fp32(request)), atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("name", STREAMS)
def test_a_request_takes_the_first_size_that_holds_it(name):
    workload = WORKLOADS[name]("cpu", **STREAMS[name][0])
    padding, ran = workload.padding, []

    def function_for(size, _):
        return lambda *inputs: ran.append(size) or torch.empty(1, 1)

    padded = Padded(padding, function_for)
    for request in workload.requests("mixed", count=60):
        padded(*request)
        fitting = [size for size in padding.sizes if all(a >= b for a, b in zip(size, padding.size_of(request)))]
        assert ran[-1] == fitting[0]


@torch.no_grad()
def test_the_llama_step_is_the_token_after_the_prompt_however_often_it_runs():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    workload = WORKLOADS["llama"]("cpu", vocab_size=1000, num_hidden_layers=2, head_dim=8, **sizes)
    step, ((token, position),) = workload.reference(workload.build()), workload.requests("small")
    prompt = torch.randint(1000, (1, 300), generator=torch.Generator().manual_seed(0))
    expected = step.model(torch.cat([prompt, token], 1), use_cache=False).logits[:, -1:]
    for _ in range(2):
        torch.testing.assert_close(step(token, position), expected)
