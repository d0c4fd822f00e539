PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
NEEDS := PyTorch 2.13 needs Python 3.10 to 3.14, which you can choose as in 'make demo PYTHON=python3.12'.
OTHERWISE := On a Mac it needs macOS 14 and Apple silicon. The README says how to use an older PyTorch.
refuse = { echo "error: $(1)" >&2; exit 2; }

.PHONY: demo test test-all

demo: .venv/.core
	$(BIN)/python demo.py

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

.venv/.core: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 15))' || $(call refuse,$(NEEDS))
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt || $(call refuse,The install failed. $(NEEDS) $(OTHERWISE))
	touch $@

.venv/.dev: requirements-dev.txt .venv/.core
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@
