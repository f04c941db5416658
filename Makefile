MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The GPU's targets install nothing. Without .venv they run from the source, on the Python that has torch and Triton.
ON_GPU = TRITON_INTERPRET=0 PYTHONPATH=src $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

.PHONY: install serve test test-gpu lint bench bench-gpu soak clean

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
	@sh scripts/check-system.sh $(PYTHON)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing; compiling the kernels takes a few minutes the first time."
	$(PIP) scikit-build-core nanobind cmake ninja
	@# With an NVIDIA GPU, take torch's CUDA build: === rules out a build marked +cpu, even one that is installed.
	if nvidia-smi -L >/dev/null 2>&1; then $(PIP) "$$(sed -n 's/^torch==/torch===/p' constraints.txt)"; fi
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable ".[dev]" \
		--config-settings build-dir=build/editable --config-settings cmake.define.TONNAGE_EMULATE=ON
	@# pip compiles none of an editable package, and with PYTHONDONTWRITEBYTECODE every start would.
	$(BIN)/python -m compileall -q src
	touch $@

serve: install
	$(BIN)/tonnage serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-gpu:
	$(ON_GPU) -m pytest -rP --show-capture=stdout tests/gpu tests/kernels/test_cuda.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	! grep -n '.\{121\}' csrc/*
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-gpu:
	$(ON_GPU) -m benchmarks.gpu $(ARGS)

soak: install
	$(BIN)/python -m tests.soak.run $(ARGS)

clean:
	rm -rf .venv build dist
