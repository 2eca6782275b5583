"""The benchmark of generation: its peer generates what `transformers` does, and the docs show what was recorded."""

import generation
import generators
import pytest
import results
import stock_models
import torch
from language_models import greedy

MACHINE = {"card": "H", "torch": "2", "triton": "3"}


@torch.no_grad()
def test_the_peer_generates_the_models_tokens(monkeypatch, tmp_path, device):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(generators, "NEW_TOKENS", 5)
    model = stock_models.llama(**generators.MODELS["rehearsal"], initializer_range=0.3).to(device, torch.float32)
    prompts = torch.randint(256, (2, stock_models.PROMPT_LENGTH), device=device)
    expected = [greedy(model, prompt, 5, eos_token_id=None) for prompt in prompts.tolist()]
    loop = generators.InductorLoop(generators.Case("rehearsal", "Inductor", "bf16", 2), model, prompts, tmp_path)
    assert loop.run(generators.SAMPLED) != expected
    assert loop.run(generators.GREEDY) == expected
    assert loop.run(generators.FIRST) == [reply[:1] for reply in expected]


def test_the_table():
    def record(measure, microseconds):
        row = f"{measure}, batch 16"
        return {
            "workload": "generate llama-1b", "measure": row, "figures": {"Ingot, int8": {row: microseconds}},
            "compiled": {"Ingot, int8": {"step bytes": 1e9}}, "copy bytes/s": 4e12, "machine": MACHINE,
            "failures": ["Inductor, bf16: its process died"],
        }  # fmt: skip

    table = generation.tables([record("greedy", 500), record("first token", 2500)])
    assert "| Ingot, int8 | 16 | 500 | not measured | 32,000 | 50% | 2.5 |" in table
    assert table.count("Could not run (llama-1b, batch 16): Inductor, bf16: its process died") == 1


@pytest.mark.parametrize("stale", ["", "An old line.\n"])
def test_the_docs_show_the_recorded_figures(stale):
    page = generation.PAGE.read_text()
    changed = page.replace("<!-- /speed -->", f"{stale}<!-- /speed -->")
    assert generation.published(changed, results.read(results.PUBLISHED)) == page
