# Every target but the checks sets up what it needs in .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile
BUILD := build/core$(notdir $(VENV))
CPP := $(shell find core_cpp tests benchmarks -name '*.cpp' -o -name '*.h')
OUTER_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
# The tests start many Pythons, and each would compile lowbit and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.SILENT:
.PHONY: demo test test-all test-triton test-asan test-tsan
.PHONY: check-installs check-versions check-gpu wheels-for-gpu
.PHONY: docs lint format bench bench-generators build dev clean

demo: build
	$(BIN)/python examples/demo.py

# Exhaustive suites run on a seeded sample.
test: dev
	$(PYTEST)

test-all: dev
	$(PYTEST) --whole
	$(MAKE) test-triton WHOLE=--whole

# Triton takes 1 GB, so it is kept apart from the packages that everything else sees.
test-triton: dev build/triton/.fetched
	PYTHONPATH=build/triton LOWBIT_TEST_TRITON=required $(PYTEST) tests/triton $(WHOLE)

test-asan test-tsan: test-%: dev
	PYTHONPATH=$(CURDIR)/build/xla $(BIN)/python -m tools.sanitize $*

# The checks leave .venv alone.
check-installs check-versions check-gpu wheels-for-gpu: PATH := $(OUTER_PATH)

check-installs:
	$(PYTHON) -m tools.check_installs

check-versions:
	$(PYTHON) -m tools.check_versions $(ARGS)

check-gpu:
	$(PYTHON) -m tools.check_gpu $(if $(filter-out 0,$(REHEARSE)),--rehearse)

# For check-gpu on a machine with no network: the pure-Python packages that it lacks.
PACKAGES ?= array-api-compat
wheels-for-gpu:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --platform any --dest build/wheels $(PACKAGES)

docs: dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

lint: dev
	ruff check .
	ruff format --check .
	$(BIN)/python -m mypy
	lint-imports
	clang-format --dry-run --Werror $(CPP)

format: dev
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CPP)

# `make bench ONLY=rounding` runs one file of benchmarks/.
bench: dev
	$(BIN)/python -m benchmarks $(ONLY)

# x86 Linux only.
bench-generators:
	mkdir -p build
	$(CXX) -std=c++17 -O3 -Icore_cpp benchmarks/generators.cpp -o build/generators \
	  -DLOWBIT_ISA=avx512 -DLOWBIT_VECTOR_BYTES=64 -DLOWBIT_INTRINSICS='"simd/avx512.h"' \
	  -mavx512f -mavx512bw -mavx512dq -mavx512vl
	if grep -q avx512bw /proc/cpuinfo; then build/generators; fi
	$(CXX) -std=c++17 -O3 -Icore_cpp benchmarks/generators.cpp -o build/generators \
	  -DLOWBIT_ISA=avx2 -DLOWBIT_VECTOR_BYTES=32 -DLOWBIT_INTRINSICS='"simd/avx2.h"' \
	  -mavx2 -mf16c && build/generators

build: $(VENV)/.built

dev: $(VENV)/.dev build

clean:
	rm -rf build dist $(VENV)

$(VENV)/.demo: requirements-demo.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) $$(grep ^torch== $<)
	$(PIP) -r $<
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.demo
	$(PIP) -r $<
	touch $@

build/triton/.fetched: | $(VENV)/.demo
	$(BIN)/python -c "import triton" 2>/dev/null || $(PIP) --no-deps --upgrade --target build/triton triton==3.7.1
	mkdir -p build/triton
	touch $@

# XLA's FFI headers come from the jaxlib that pyproject.toml pins, not from the one in use.
build/xla/.fetched:
	$(PIP) --no-deps --upgrade --target build/xla "$$(grep -o 'jaxlib==[^"]*' pyproject.toml)"
	mkdir -p build/xla
	touch $@
build/xla/.fetched: | $(VENV)/.demo

$(VENV)/.built: $(VENV)/.demo build/xla/.fetched pyproject.toml CMakeLists.txt $(filter core_cpp/%,$(CPP))
	PYTHONPATH=$(CURDIR)/build/xla $(PIP) --no-deps --no-build-isolation --editable . \
	  -Cbuild-dir=$(BUILD) -Ccmake.define.LOWBIT_WERROR=$(if $(WERROR),ON,OFF)
	touch $@
