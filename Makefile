PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_BIN := $(VENV)-bench/bin
BUILD_BIN := $(VENV)-build/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/*)

.PHONY: demo test lint docs wheel bench sanitized-build sanitize gpu-check

demo: $(VENV)/installed
	$(BIN)/fastkl demo

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto --dist worksteal --durations=25

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, with the API reference, in build/site. A broken link or reference fails it.
docs: $(VENV)/installed
	$(BIN)/python -m mkdocs build --strict

# A manylinux wheel in dist/, for $(PYTHON)'s version and the oldest glibc that its symbols allow.
# libgomp is left out, so that the kernels share torch's and its threads.
wheel:
	$(PYTHON) -m venv --clear build/wheel
	build/wheel/bin/python -m pip install 'auditwheel>=6.4' build patchelf
	build/wheel/bin/python -m build --outdir build/wheel/raw
	PATH="$(CURDIR)/build/wheel/bin:$$PATH" \
		auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/raw/*.whl

bench: $(VENV)-bench/installed
	$(BENCH_BIN)/python -m pytest benchmarks --benchmark-quiet --table build/benchmarks.md

# The kernels' tests, on a build of its own under AddressSanitizer and UBSan.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitized-build: $(VENV)-build/installed
	NVCC= CXXFLAGS='-O1 $(SANITIZERS)' LDFLAGS='$(SANITIZERS)' \
		$(BUILD_BIN)/python setup.py --quiet build --force --build-base build/sanitize --build-lib build/sanitized

sanitize: sanitized-build $(VENV)/installed
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -P -m pytest -o pythonpath='build/sanitized .' \
		-q -n auto --dist worksteal --capture=sys -k 'not interpreted and not reference- and not cuda' \
		tests/ops/test_agreement.py tests/ops/test_aggregate.py tests/ops/test_bounds.py \
		tests/ops/test_sums.py tests/ops/test_summable.py tests/optim/test_relay.py \
		tests/optim/test_prepared_step.py tests/optim/test_drop_in.py tests/optim/test_bad_input.py tests/privacy/test_mechanisms.py

# It installs nothing: $(PYTHON) must have torch, triton, numpy, setuptools, pybind11, ninja, pytest
# and pytest-benchmark. STAGES names some stages, and may hold --out and --root.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels
gpu-check:
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU")'
	$(PYTHON) -m benchmarks.gpu_check $(STAGES)

%/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

# Only what setup.py needs, so that it can compile while torch installs.
$(VENV)-build/installed: pyproject.toml | $(BUILD_BIN)/python
	$(BUILD_BIN)/python -m pip install 'setuptools>=77' pybind11 ninja
	touch $@

# Apart from the others, since Flower holds several packages at older versions.
$(VENV)-bench/installed: $(SOURCES) | $(BENCH_BIN)/python
	$(BENCH_BIN)/python -m pip install --editable '.[bench]'
	touch $@
