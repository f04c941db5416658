MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install serve test lint bench soak clean

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
	@sh scripts/check-system.sh $(PYTHON)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing; compiling the kernels takes a few minutes the first time."
	$(PIP) scikit-build-core nanobind cmake ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable ".[dev]" \
		--config-settings build-dir=build/editable --config-settings cmake.define.TONNAGE_EMULATE=ON
	touch $@

serve: install
	$(BIN)/tonnage serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.run $(ARGS)

soak: install
	$(BIN)/python -m tests.soak.run $(ARGS)

clean:
	rm -rf .venv build dist
