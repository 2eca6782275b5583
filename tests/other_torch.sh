#!/usr/bin/env bash
# Runs tests on another release of PyTorch: other_torch.sh VERSION [quick | export | arguments for pytest]
#
# The release gets a venv of its own, which holds only PyTorch, its Triton and its CUDA libraries. All else, Ingot and
# pytest included, comes from .venv, so nothing is built again.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:?name a release of PyTorch, such as 2.13.0}
shift
venv=$PWD/.venv-torch-$version
tests=tests/python

# transformers imports torchvision, which is built for one release of PyTorch.
wanted=("torch==$version" torchvision)
# Earlier releases pin their own Triton.
[[ $version != 2.14.1 ]] || wanted+=(triton==3.8.0)

case "${*:-export}" in
  quick)
    # The two that are left out are slow, and test the file system and the installation more than PyTorch.
    set -- "$tests"/test_versions*.py "$tests"/test_export{,_complex,_corners,_folding,_launches,_sizes}.py \
      "$tests"/test_{reported_faults,op,backend,aot_tensor}.py -k 'not beyond_4_gb and not needs_no_toolchain'
    ;;
  export) set -- "$tests"/test_versions*.py "$tests"/test_export*.py "$tests"/test_reported_faults.py ;;
esac

if [[ ! -e $venv/ready ]]; then
  .venv/bin/python -m venv --clear --without-pip "$venv"
  printf '%s\n' filelock fsspec jinja2 networkx numpy pillow setuptools sympy typing-extensions >"$venv/shared.txt"
  # uv unpacks these 3 GB several times faster than pip.
  .venv/bin/uv pip install --python "$venv/bin/python" --no-cache --no-progress --system-certs \
    ${PIP_INDEX_URL:+--default-index "$PIP_INDEX_URL"} --excludes "$venv/shared.txt" "${wanted[@]}"
  packages=$(.venv/bin/python -c 'import sys; print("lib/python%d.%d/site-packages" % sys.version_info[:2])')
  echo "$PWD/.venv/$packages" >"$venv/$packages/main.pth"
  ln -s "$PWD/.venv/bin/ingot" "$venv/bin/"
  touch "$venv/ready"
fi

export PATH=$venv/bin:$PATH
python - "$version" <<'END'
import importlib.metadata, sys
torch, triton = map(importlib.metadata.version, ("torch", "triton"))
print(f"PyTorch {torch}, Triton {triton}")
sys.exit(None if torch.startswith(sys.argv[1]) else f"expected PyTorch {sys.argv[1]}")
END
exec python -m pytest -n 2 --dist worksteal "$@"
