"""Writes dlrmv3.ingot, users.f16 and items.f16 for serve_dlrmv3, with random weights."""

import argparse
from pathlib import Path

import torch

from dlrmv3 import LARGE, SMALL, Config, DLRMv3, export, save_tables

parser = argparse.ArgumentParser("python -m dlrmv3", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--items", type=int, default=Config.items, help="rows of the item table")
parser.add_argument("--users", type=int, default=Config.users, help="rows of the user table")
parser.add_argument("--no-tune", action="store_true", help="export sooner, with default configs")
options = parser.parse_args()

gpu = torch.cuda.is_available()
torch.manual_seed(0)
with torch.device("cuda" if gpu else "cpu"):
    model = DLRMv3(Config(items=options.items, users=options.users)).eval().requires_grad_(False)
model.dense.bfloat16()
options.folder.mkdir(parents=True, exist_ok=True)
target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if gpu else "cpu"
examples = [LARGE if gpu else SMALL]
print(export(model, options.folder / "dlrmv3.ingot", examples, targets=[target], tune=not options.no_tune))
save_tables(model, options.folder)
