MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
# The GPU's targets install nothing. Without .venv they run from the source, on the Python that has torch and Triton.
ON_GPU = TRITON_INTERPRET=0 PYTHONPATH=src $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
# pytest would import, and recompile for its assertions, every package that offers a plugin.
PYTEST = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist -p timeout --numprocesses 2 --dist loadfile

.PHONY: install serve test test-fast test-gpu lint bench bench-gpu soak clean

install: .venv/installed

.venv/installed: $(SOURCES) | $(BIN)/pip
	@$(BIN)/python scripts/install.py dev
	@touch $@

.venv/runtime: $(SOURCES) | $(BIN)/pip
	@$(BIN)/python scripts/install.py runtime
	@touch $@

$(BIN)/pip:
	@sh scripts/check-system.sh $(PYTHON)
	@echo "Making a virtual environment in .venv ..."
	@$(PYTHON) -m venv .venv

serve: $(if $(wildcard .venv/installed),.venv/installed,.venv/runtime)
	@exec $(BIN)/python scripts/install.py serve $(MODEL) $(ARGS)

# In the order of the files, or else those with a few long tests would come last, and leave a core idle.
test: install
	$(PYTEST) --no-loadscope-reorder $(ARGS)

# Offline, with an empty cache, so that a test that needs a model fails here until it is marked slow.
test-fast: install
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=build/no-models $(PYTEST) -m "not slow" $(ARGS)

test-gpu:
	$(ON_GPU) -m pytest -rP --show-capture=stdout tests/gpu tests/kernels/test_cuda.py \
		tests/kernels/test_cuda_ggml.py $(ARGS)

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
