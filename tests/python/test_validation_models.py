"""Right packages of 16-bit models must be accepted, with every output compared and other calls validated."""

import dlrmv3
import pytest
import torch
import transformers
from exporting import dim, target

import ingot

SMALL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def accepted(model, example, folder, device, shapes=None):
    report = ingot.export(model, example, folder / "model.ingot", shapes, [target(device)], tune=False)
    found = report.targets[target(device)]
    print(report, found.calls, report.stages)
    assert not found.not_compared
    assert len(found.calls) >= 3
    assert report.max_error > 0


class Step(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        config = transformers.Qwen3Config(**SMALL | {"num_hidden_layers": 1}, **HEADS)
        self.model = transformers.Qwen3ForCausalLM(config).to(device, torch.bfloat16)
        self.cache = transformers.StaticCache(config, max_cache_len=32)
        with torch.no_grad():
            self.model(torch.randint(256, (1, 9), device=device), past_key_values=self.cache)

    def forward(self, token):
        return self.model(token, past_key_values=self.cache).logits


def test_a_decoding_step_with_a_static_cache(tmp_path, device):
    accepted(Step(device).eval(), (torch.tensor([[17]], device=device),), tmp_path, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_convolutional_network(tmp_path, gpu, dtype):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    model = transformers.ResNetModel(config).to(gpu, dtype).eval()
    accepted(model, (torch.randn(2, 3, 32, 32).to(gpu, dtype),), tmp_path, gpu, ({0: dim(low=2, high=16)},))


def test_an_encoder_with_a_mask(tmp_path, gpu):
    config = transformers.BertConfig(**SMALL | {"hidden_size": 128}, num_attention_heads=2)
    model = transformers.BertModel(config).to(gpu, torch.bfloat16).eval()
    mask = (torch.arange(16) < torch.tensor([[16], [9]])).long()
    example = {"input_ids": torch.randint(256, (2, 16)).to(gpu), "attention_mask": mask.to(gpu)}
    axes = {0: dim("b", 2, 8), 1: dim("n", 2, 128)}
    accepted(model, example, tmp_path, gpu, dict.fromkeys(example, axes))


def test_jagged_kernels_with_autotuners(tmp_path, gpu):
    config = dlrmv3.Config(items=300, users=20, width=32, hidden=16, heads=2, layers=1, positions=100, time_buckets=60)
    model = dlrmv3.DLRMv3(config).to(gpu, torch.bfloat16).eval()
    example = dlrmv3.request(config, [(9, 4), (20, 6), (3, 3)], gpu)
    accepted(model, example, tmp_path, gpu, dlrmv3.dynamic_shapes(config, least=2))
