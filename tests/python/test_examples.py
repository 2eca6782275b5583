"""The examples. The ranker is exported once, and run from Python, from the command and from C++."""

import subprocess

import decoder
import pytest
import ranker
import torch
import vector_add
from exporting import agree, compiled, dim, kernels, target
from packages import command
from programs import example_program
from safetensors.torch import load_file, save_file

import ingot
from ingot._compiler.tune import whole

CONFIG = ranker.Config(rows=500)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def exported(request, tmp_path_factory):
    device = request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU is attached")
    torch.manual_seed(0)
    model = ranker.Ranker(CONFIG).to(device, torch.bfloat16).eval()
    path = tmp_path_factory.mktemp("ranker") / "ranker.ingot"
    example = ranker.request(CONFIG, 32, torch.bfloat16, device)
    ingot.export(model, example, path, ranker.dynamic_shapes(CONFIG), [target(device)])
    return device, path, ranker.reference(model, CONFIG).requires_grad_(False)


def check(got, reference, dense, ids, offsets):
    expected = reference(dense.float(), ids, offsets).cpu()
    errors = (got.float().cpu() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.max() < 0.03


@pytest.mark.parametrize("graphs", [True, False])
def test_matches_pytorch_from_python_and_from_the_command(exported, tmp_path, graphs):
    device, path, reference = exported
    if device == "cpu" and not graphs:
        pytest.skip("the CPU device has no graphs to turn off")
    package = ingot.load(path, device, graphs=graphs)
    for batch in (1, 2, 17, 32, 4096):
        for _ in range(1 if device == "cpu" else 4):
            dense, ids, offsets = ranker.request(CONFIG, batch, torch.bfloat16, device)
            check(package(dense, ids, offsets), reference, dense, ids, offsets)
        files = ["--inputs", tmp_path / "in.safetensors", "--outputs", tmp_path / "out.safetensors"]
        save_file({"dense": dense, "ids": ids, "offsets": offsets}, files[1])
        done = command("run", path, *files, "--device", device, *([] if graphs else ["--no-graphs"]))
        assert done.returncode == 0, done.stderr
        check(load_file(files[3])["output0"], reference, dense, ids, offsets)
    assert (package.stats()["graph_patches"] > 0) == (graphs and device == "cuda")


def test_the_cpp_example_scores_a_batch(exported):
    done = subprocess.run([example_program("run_ranker"), exported[1], "5"], capture_output=True, text=True)
    assert done.stdout.startswith("scores: 5 x 4 x 8, starting"), done.stderr
    assert all(0 < abs(float(word)) < 10 for word in done.stdout.split()[-4:])


def test_vector_add(capsys):
    vector_add.main()
    assert "matches PyTorch: True" in capsys.readouterr().out


def test_the_decoder_with_and_without_early_launch(tmp_path, device, monkeypatch):
    config = decoder.Config(layers=3, width=64, heads=2, hidden=96, max_tokens=40)
    model = decoder.Decoder(config).to(device, torch.bfloat16).requires_grad_(False)
    reference = decoder.reference(model, config).requires_grad_(False)
    measure, verdicts = whole.search, []
    # The trial runs, but early launch is kept whatever it measures.
    monkeypatch.setattr(whole, "search", lambda *args: verdicts.append(measure(*args)) or whole.Way({}, lanes=2))
    monkeypatch.setattr(whole, "facts", lambda *args: tmp_path)
    example = (torch.randn(8, 64, device=device).bfloat16(),)
    for tune in (False, True) if device == "cuda" else (False,):
        package = compiled(model, example, tmp_path, device, ({0: dim("tokens", 2, 40)},), tune=tune)
        assert any(kernel.get("pdl") for kernel in kernels(tmp_path, device)) == bool(verdicts)
        for tokens in (2, 17, 40, 17, 17):
            x = torch.randn(tokens, 64, device=device).bfloat16()
            agree(package(x).float(), reference(x.float()), 0.08)
    assert len(verdicts) == (device == "cuda" and torch.cuda.get_device_capability()[0] >= 9)
