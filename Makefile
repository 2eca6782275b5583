# make demo     export a model, run it with the C++ command, and compare it with PyTorch
# make test     the linters, the type checker, and the C++ and Python tests
# make test-torch  the export tests on another PyTorch, such as TORCH=2.13.0; see docs/versions.md
# make lint     only the linters and the type checker
# make sweep    compare each of PyTorch's OpInfo entries with eager; SWEEP takes options, such as --device cuda
# make format   rewrite the sources in the project's style
# make install  build, and install the package and the command into .venv; demo, test and lint start with this
# make dev      rebuild in place, for use with PYTHONPATH=python; TARGETS names CMake targets

.PHONY: demo test test-torch sweep lint format install install-for-tests dev
.NOTPARALLEL:

SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))
PYTHON ?= $(shell for p in .venv/bin/python python3.12 python3.11 python3; do \
  $$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
JOBS ?= $(shell nproc)
TARGETS ?= _core
TORCH ?= 2.14.1

VENV := $(CURDIR)/.venv
# CMake looks for ninja on the path.
IN_VENV := PATH="$(VENV)/bin:$$PATH"
PIP := $(IN_VENV) python -m pip --disable-pip-version-check
CXX_FILES = $(shell find $(wildcard src include tests examples benchmarks) -name '*.[ch]pp' -o -name '*.[ch]')

demo: install
	.venv/bin/python examples/demo.py

test: lint
	.venv/bin/ctest --test-dir build -j $(JOBS) --output-on-failure --no-tests=error --progress
	$(IN_VENV) python -m pytest -n 2

test-torch: install-for-tests
	tests/other_torch.sh $(TORCH) $(TORCH_TESTS)

sweep: install
	.venv/bin/python tests/opinfo/sweep.py --jobs $(JOBS) $(SWEEP)

lint: install-for-tests
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	@echo clang-format
	@.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	@echo clang-tidy
	@printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 .venv/bin/clang-tidy -p build --quiet

format: .venv/ready
	.venv/bin/ruff check --select I --fix .
	.venv/bin/ruff format .
	@.venv/bin/clang-format -i $(CXX_FILES)

.venv/ready: requirements-dev.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed; name it with PYTHON=..." >&2; exit 1; }
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PIP) install -r requirements-dev.txt
	touch $@

# The wheel, the examples and the tests share one build directory, so nothing is compiled twice.
define install_package
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) install --verbose --no-build-isolation --no-deps --force-reinstall . \
	  -C build-dir=build -C cmake.define.INGOT_EXAMPLES=ON -C cmake.define.INGOT_TESTS=$(1)
endef

install: .venv/ready
	$(call install_package,OFF)

# Where the system has no GoogleTest, its sources come from a wheel of ROS's copy.
install-for-tests: .venv/ready
	$(CXX) -E -x c++ -include gtest/gtest.h /dev/null >/dev/null 2>&1 || $(PIP) install --no-deps ros-gtest-vendor==1.15.1
	$(call install_package,ON)

dev:
	@test -f build/build.ninja || $(IN_VENV) cmake -S . -B build -G Ninja -DINGOT_TESTS=ON -DINGOT_EXAMPLES=ON \
	  -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	$(IN_VENV) cmake --build build -j $(JOBS) --target $(TARGETS)
	@for module in build/_core.*.so; do test ! -f $$module || ln -sfr $$module python/ingot/; done
