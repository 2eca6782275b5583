"""The private names of PyTorch and Triton stay in `ingot._torch`, which is what a new release of either can break."""

import ast
import re
from pathlib import Path

import pytest

import ingot

ROOT = Path(ingot.__file__).parent
PRIVATE = re.compile(r"(torch|triton)(\.\w+)*\._[^_]")
# Ops have the names of their schemas, and the checks are documented.
PUBLIC = re.compile(r"torch\.(ops\.|_check|_assert$)")
ATTRIBUTES = {"_schema", "_version", "_cdata", "_opname", "_overloadname", "_orig_mod", "_dispatch_cache"}


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [".".join(filter(None, (getattr(node, "module", ""), alias.name))) for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for name in names:
            if (PRIVATE.match(name) and not PUBLIC.match(name)) or name.rpartition(".")[2] in ATTRIBUTES:
                yield name


@pytest.mark.parametrize(
    "source", ["import torch._dynamo", "from torch.utils import _pytree", "triton._C.x", "f()._schema"]
)
def test_the_search_finds_a_private_name(source):
    assert list(private_names(source))


def test_only_the_adapters_use_private_names():
    files = [path for path in ROOT.rglob("*.py") if not path.is_relative_to(ROOT / "_torch")]
    assert len(files) > 200
    assert [(path.name, name) for path in files for name in private_names(path.read_text())] == []
