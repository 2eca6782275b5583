"""The benchmark gives its peers fair settings."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import peers


@pytest.fixture
def masking(monkeypatch):
    """Undoes the settings afterwards."""
    module = pytest.importorskip("transformers.masking_utils")
    monkeypatch.setattr(module, "is_tracing", module.is_tracing)
    before = torch.backends.cuda.cudnn_sdp_enabled()
    yield
    torch.backends.cuda.enable_cudnn_sdp(before)


@pytest.mark.usefixtures("masking")
@pytest.mark.parametrize("strict", [False, True])
def test_traced_bert_attends_with_no_mask(strict):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    tokens = torch.randint(50, (2, 9))
    expected = model(tokens).last_hidden_state
    peers.favour_attention("small")
    program = torch.export.export(model, (tokens,), strict=strict)
    (attention,) = (node for node in program.graph.nodes if "scaled_dot_product" in str(node.target))
    assert len(attention.all_input_nodes) == 3
    torch.testing.assert_close(program.module()(tokens).last_hidden_state, expected)
