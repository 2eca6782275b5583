"""DLRMv3 against its plain reference: eagerly, through both entries of one package, and from the C++ server."""

import contextlib
import json
import re
import subprocess

import dlrmv3
import pytest
import torch
from exporting import agree, target
from programs import example_program

import ingot

# The two small tables are shorter than the longest history, so that their caps are reached.
CONFIG = dlrmv3.Config(
    items=300, users=20, width=32, hidden=16, heads=2, layers=2, positions=100, time_buckets=60, regression_tasks=1
)
MIXES = {
    "one user": [(40, 7)],
    "ragged": [(5, 3), (0, 1), (150, 200), (12, 0), (19, 1), (18, 1)],
    "at the edges of tiles": [(63, 64), (64, 63), (127, 129), (128, 1), (62, 130)],
    "a full batch": [(3 * user, 1 + user % 4) for user in range(CONFIG.max_batch)],
    "one event": [(1, 1)],
    "no history": [(0, 3), (0, 25)],
}
# A GPU approximates tanh, and may round products to TF32.
TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}


def build(device):
    torch.manual_seed(0)
    model = dlrmv3.DLRMv3(CONFIG).eval().requires_grad_(False)
    # Fresh norms are all alike, which would hide one used in place of another.
    for weight in model.dense.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return model.to(device)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def exported(request, tmp_path_factory):
    device = request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU is attached")
    model, folder = build(device), tmp_path_factory.mktemp("dlrmv3")
    dlrmv3.export(model, folder / "dlrmv3.ingot", [[(9, 4), (20, 6), (3, 3)]], targets=[target(device)], tune=False)
    dlrmv3.save_tables(model, folder)
    return device, folder, model, ingot.load(folder / "dlrmv3.ingot", device)


@pytest.mark.parametrize("mix", MIXES)
def test_both_entries_match_the_reference(exported, mix):
    device, _, model, package = exported
    inputs = dlrmv3.request(CONFIG, MIXES[mix], device)
    expected = dlrmv3.reference(model)(*inputs)
    agree(package(*inputs), expected, TOLERANCE[device])
    agree(package.from_rows(*model.with_rows(*inputs)), expected, TOLERANCE[device])


@pytest.mark.parametrize("choice", range(len(dlrmv3.kernels.attention_kernel.configs)))
def test_every_config_matches_the_reference_eagerly(device, monkeypatch, choice):
    for name, kernel in vars(dlrmv3.kernels).items():
        if name.endswith("_kernel"):
            monkeypatch.setattr(kernel, "configs", [kernel.configs[choice % len(kernel.configs)]])
    model = build(device)
    # More users than a kernel searches in one step.
    inputs = dlrmv3.request(CONFIG, MIXES["ragged"] * 5 + MIXES["at the edges of tiles"], device)
    with ingot.on_cpu() if device == "cpu" else contextlib.nullcontext():
        agree(model(*inputs), dlrmv3.reference(model)(*inputs), TOLERANCE[device])


def test_ids_beyond_a_table_are_clamped(exported):
    device, _, model, package = exported
    users, lengths, items, *rest = dlrmv3.request(CONFIG, MIXES["ragged"], device)
    inputs = (users + 10**6, lengths, 3 * items - CONFIG.items, *rest)
    agree(package(*inputs), dlrmv3.reference(model)(*inputs), TOLERANCE[device])


@pytest.mark.parametrize("wrong", [(500, 2), (1, 1), (-2, 14)])
@pytest.mark.parametrize("which", [1, 6])
def test_lengths_that_do_not_add_up_give_nan(exported, which, wrong):
    device, _, _, package = exported
    inputs = list(dlrmv3.request(CONFIG, [(8, 8), (4, 4)], device))
    inputs[which] = torch.tensor(wrong, device=device)
    assert package(*inputs).isnan().all()


def serve(folder, *options):
    command = [example_program("serve_dlrmv3"), folder / "dlrmv3.ingot", *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("host_tables", [False, True])
def test_the_server_gives_each_request_its_scores(exported, tmp_path, host_tables):
    device, folder, model, _ = exported
    # All arrive at once, so they wait for the one stream and then share it.
    options = ["--requests", 14, "--rate", 10**6, "--streams", 1, "--batch", 4, "--history", 70, "--candidates", 5]
    options += ["--device", device, "--log", tmp_path / "log", *(["--tables", folder] if host_tables else [])]
    done = serve(folder, *options)
    assert 4 <= int(re.match(r"14 requests in (\d+) batches", done.stdout)[1]) <= 14, done.stderr
    requests = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert len(set(map(str, requests))) == 14
    for request in requests:
        *features, scores = (torch.tensor(part, device=device) for part in request)
        agree(scores.view(2, 5), dlrmv3.reference(model)(*features), TOLERANCE[device])


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--rate", "0"], 2, "--rate expects a positive integer, but got 0"),
        (["--speed", "1"], 2, "unknown option --speed"),
        (["--history", 300_000, "--candidates", 2, "--requests", 1], 1, "events"),
    ],
)
def test_the_server_explains_what_it_refuses(exported, options, status, message):
    done = serve(exported[1], *options)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
