.PHONY: dev

PYTHON ?= python3
JOBS ?= $(shell nproc)
TARGETS ?= _core

dev:
	@test -f build/build.ninja || cmake -S . -B build -G Ninja -DINGOT_TESTS=ON -DINGOT_EXAMPLES=ON \
	  -DPython_EXECUTABLE=$$($(PYTHON) -c 'import sys; print(sys.executable)')
	cmake --build build -j $(JOBS) --target $(TARGETS)
	@for module in build/_core.*.so; do test ! -f $$module || ln -sfr $$module python/ingot/; done
