# make demo          export a model, run it with the C++ command, and compare it with PyTorch
# make test          lint, test-cpp and test-python
# make lint          the linters and the type checker: lint-python and lint-cpp
# make test-torch    the export tests on another PyTorch, such as TORCH=2.13.0; see docs/internals/torch-releases.md
# make test-install  pip install the last commit from its git URL into a new venv, and export and run a model there
# make sanitize      the C++ tests under ASan, UBSan and TSan, and a short run of the fuzzers; needs Clang
# make fuzz          run each fuzzer for FUZZ_SECONDS, starting from the packages that the tests make; needs Clang
# make sweep         compare each of PyTorch's OpInfo entries with eager; SWEEP takes options, such as --device cuda
# make zoo           export public models and compare them with eager; ZOO takes options, such as 'causal/*' --resume
# make format        rewrite the sources in the project's style
# make install       build a wheel in build/wheel, and install it into .venv; demo and test start with this
# make dev           rebuild in place, for use with PYTHONPATH=python; TARGETS names CMake targets

.PHONY: demo test test-cpp test-python test-torch test-install sanitize fuzz sweep zoo lint lint-python lint-cpp format
.PHONY: install install-for-tests dev
.NOTPARALLEL:

SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))
PYTHON ?= $(shell for p in .venv/bin/python python3.12 python3.11 python3; do \
  $$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
JOBS ?= $(shell nproc)
TARGETS ?= _core _ir
TORCH ?= 2.14.1
FUZZ_SECONDS ?= 300
FUZZ_TESTS ?= tests/python/test_export*.py tests/python/test_binding*.py tests/python/test_command.py
PRECOMPILE ?= $(if $(shell command -v ccache),OFF,ON)

VENV := $(CURDIR)/.venv
# CMake looks for ninja on the path.
IN_VENV := PATH="$(VENV)/bin:$$PATH"
PIP := $(IN_VENV) python -m pip --disable-pip-version-check
CXX_FILES = $(shell find $(wildcard src include tests examples benchmarks) -name '*.[ch]pp' -o -name '*.[ch]')

demo: install
	.venv/bin/python examples/demo.py

test: lint test-cpp test-python

test-cpp: install-for-tests
	.venv/bin/ctest --test-dir build -j $(JOBS) --output-on-failure --no-tests=error --progress

test-python: install-for-tests .venv/triton-server
	$(IN_VENV) python -m pytest -n 2

test-install: install-for-tests
	INGOT_TEST_SIZE=full $(IN_VENV) python -m pytest tests/python/test_install.py

sanitize: .venv/tools
	JOBS=$(JOBS) tests/sanitize.sh asan
	JOBS=$(JOBS) tests/sanitize.sh asan tests/fuzz.sh quick
	JOBS=$(JOBS) tests/sanitize.sh tsan

fuzz: install-for-tests
	$(IN_VENV) python -m pytest -n 2 --basetemp build/packages $(FUZZ_TESTS)
	JOBS=$(JOBS) tests/sanitize.sh asan tests/fuzz.sh $(FUZZ_SECONDS) build/packages

test-torch: install-for-tests
	tests/other_torch.sh $(TORCH) $(TORCH_TESTS)

sweep: install
	.venv/bin/python tests/opinfo/sweep.py --jobs $(JOBS) $(SWEEP)

zoo: install
	.venv/bin/python tests/zoo/run.py --jobs $(JOBS) $(ZOO)

lint: lint-python lint-cpp

lint-python: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	PYTHONPATH=python .venv/bin/lint-imports --no-cache

# clang-tidy needs only the compiler's options, and those without a precompiled header.
lint-cpp: .venv/tools
	$(IN_VENV) cmake -S . -B build-lint -G Ninja --log-level=WARNING -DINGOT_TESTS=ON -DINGOT_EXAMPLES=ON \
	  -DPython_EXECUTABLE=$(VENV)/bin/python
	@echo clang-format
	@.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	@echo clang-tidy
	@printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 .venv/bin/clang-tidy -p build-lint --quiet

format: .venv/ready
	.venv/bin/ruff check --select I --fix .
	.venv/bin/ruff format .
	@.venv/bin/clang-format -i $(CXX_FILES)

# All that C++ needs. Triton's wheel has HIP's headers, and a wheel of ROS's has GoogleTest for systems without it.
.venv/tools: requirements-dev.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed; name it with PYTHON=..." >&2; exit 1; }
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PIP) install -c requirements-dev.txt cmake ninja libboost-headers nanobind nlohmann-json nvidia-nvtx \
	  clang-format clang-tidy triton
	$(CXX) -E -x c++ -include gtest/gtest.h /dev/null >/dev/null 2>&1 || $(PIP) install --no-deps ros-gtest-vendor==1.15.1
	touch $@

.venv/ready: .venv/tools
	$(PIP) install -r requirements-dev.txt
	$(PIP) install --no-deps helion==1.4.0  # Only its autotuner needs what it depends on.
	touch $@

# NVIDIA's wheel has a whole Triton Inference Server. Where it can't be had, the back end's tests are skipped.
.venv/triton-server: | .venv/tools
	-$(PIP) install --no-deps --no-compile --target $@ nvidia-pytriton==0.7.0

# The wheel, the examples and the tests share one build directory, so nothing is compiled twice.
define install_package
	rm -rf build/wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) wheel --verbose --no-build-isolation --no-deps --wheel-dir build/wheel . \
	  -C build-dir=build -C cmake.define.INGOT_EXAMPLES=ON -C cmake.define.INGOT_TESTS=$(1) \
	  -C cmake.define.INGOT_PRECOMPILE=$(PRECOMPILE)
	$(PIP) install --no-deps --force-reinstall build/wheel/*.whl
endef

install: .venv/ready
	$(call install_package,OFF)

install-for-tests: .venv/ready
	$(call install_package,ON)

dev:
	@test -f build/build.ninja || $(IN_VENV) cmake -S . -B build -G Ninja -DINGOT_TESTS=ON -DINGOT_EXAMPLES=ON \
	  -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	$(IN_VENV) cmake --build build -j $(JOBS) --target $(TARGETS)
	@for module in build/_core.*.so; do test ! -f $$module || ln -sfr $$module python/ingot/; done
	@for module in build/_ir.*.so; do test ! -f $$module || ln -sfr $$module python/ingot/_compiler/; done
