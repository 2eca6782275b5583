"""Unedited Hugging Face models. They are small and random, unless INGOT_TEST_SIZE is "full" or "pretrained"."""

import os

import pytest
import torch
import transformers
from exporting import agree, compiled, dim

SIZE = os.environ.get("INGOT_TEST_SIZE", "small")
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


@pytest.fixture(autouse=True)
def _plain_fp32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def build(kind, name, small, device, **full):
    if SIZE == "pretrained":
        return kind.from_pretrained(name).to(device).eval()
    return kind(kind.config_class(**full | (small if SIZE == "small" else {}))).to(device).eval()


def test_bert(tmp_path, device):
    model = build(transformers.BertModel, "google-bert/bert-base-uncased", SMALL | {"vocab_size": 2000}, device)

    def inputs(batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return {
            "input_ids": torch.randint(1000, 2000, (batch, length)).to(device),
            "attention_mask": mask.long().to(device),
        }

    axes = {0: dim("batch", 1, 32), 1: dim("length", 1, 512)}
    package = compiled(model, inputs(2, 9), tmp_path, device, {"input_ids": axes, "attention_mask": axes})
    for size in ((1, 1), (1, 16), (3, 77)):
        given = inputs(*size)
        got, expected = package(**given), model(**given)
        assert type(got) is type(expected)
        agree(dict(got), dict(expected), 2e-4)


def check_classifier(model, side, tmp_path, device):
    package = compiled(
        model, (torch.randn(2, 3, side, side, device=device),), tmp_path, device, ({0: dim("batch", 1, 64)},)
    )
    for batch in (1, 3):
        images = torch.randn(batch, 3, side, side, device=device)
        got, expected = package(images), model(images)
        agree(getattr(got, "logits", got), getattr(expected, "logits", expected), 2e-4)


def test_vit(tmp_path, device):
    model = build(
        transformers.ViTForImageClassification, "google/vit-base-patch16-224", SMALL | {"image_size": 48}, device
    )
    check_classifier(model, model.config.image_size, tmp_path, device)


def test_resnet_18(tmp_path, device):
    if SIZE == "pretrained":
        model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
    else:
        small = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
        full = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}
        model = build(transformers.ResNetForImageClassification, None, small, device, **full)
    check_classifier(model, 40 if SIZE == "small" else 224, tmp_path, device)


def test_gpt2(tmp_path, device):
    small = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 256, "eos_token_id": None, "bos_token_id": None}
    model = build(transformers.GPT2LMHeadModel, "openai-community/gpt2", small, device)
    ids = torch.randint(256, (1, 23), device=device)
    shapes = {"input_ids": {1: dim(high=48)}, "use_cache": None}
    package = compiled(model, {"input_ids": ids[:, :5], "use_cache": False}, tmp_path, device, shapes)
    for count in (1, 23):
        agree(package(input_ids=ids[:, :count], use_cache=False).logits, model(ids[:, :count]).logits, 1e-3)
