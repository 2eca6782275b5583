"""Exports a model for one device and compares the package with a reference."""

import dataclasses
import json

import safetensors
import torch
from torch.export import Dim

import ingot
from ingot._compiler.pipeline import write
from ingot._compiler.plan import pdl
from ingot._compiler.tune import whole


def target(device):
    return "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())


def compiled(model, examples, folder, device, shapes=None, **options):
    path = folder / "model.ingot"
    ingot.export(model, examples, path, shapes, [target(device)], **({"tune": False} | options))
    return ingot.load(path, device, host_ops=options.get("host_ops"))


def agree(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def dim(name="n", low=1, high=4096):
    return Dim(name, min=low, max=high)


def plan_of(path, name):
    with safetensors.safe_open(path, "np") as package:
        return json.loads(package.get_tensor(f"__ingot__/plan/{name}").tobytes())


def variants(folder, device):
    return plan_of(folder / "model.ingot", target(device))["entries"][0]["variants"]


def kernels(folder, device):
    return plan_of(folder / "model.ingot", target(device))["kernels"]


def as_if_tuned(monkeypatch, tuner=lambda *args: None):
    """Gives every untuned plan the form of a tuned one, with no measurement."""
    plain = write.plan

    def plan(programs, target, contents, settings, *others):
        return plain(programs, target, contents, dataclasses.replace(settings, tuner=tuner), *others)

    monkeypatch.setattr(write, "plan", plan)


def launch_early(monkeypatch, release):
    """Gives every untuned plan the early launch that only a measurement would."""
    plain = write.plan

    def plan(programs, target, contents, *others):
        found = plain(programs, target, contents, *others)
        return whole.applied(
            [whole.Way(dict.fromkeys(pdl.kinds(found), release))] * len(found["entries"]), found, contents
        )

    monkeypatch.setattr(write, "plan", plan)
