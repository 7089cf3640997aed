# The interpreter that makes the virtual environment, as in `make install PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --no-warn-conflicts --no-compile --constraint constraints.txt
TEST_SPLIT := --env-kwargs '{"split": "test"}'
# One test file at a time on each core, with one thread: most tests are too small to gain from more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Only what is imported gets compiled, and it must then be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-all gpu

# All that the tests use, at the tested versions.
install: $(VENV)/.installed-all

# Train on LangRearrange-v0, evaluate and write a report, in the first free runs/demo-N.
demo: $(VENV)/.installed-core
	@set -e; n=1; while [ -e runs/demo-$$n ]; do n=$$((n + 1)); done; run=runs/demo-$$n; \
	$(BIN)/rollhouse train bc --env LangRearrange-v0 --preset demo --out $$run; \
	$(BIN)/rollhouse eval $$run $(TEST_SPLIT); \
	$(BIN)/rollhouse report $$run $(TEST_SPLIT)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python scripts/typecheck.py

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

# The tests that need a GPU, and the benchmarks on it, which write results/benchmark-NAME-cuda.json.
gpu: install
	$(BIN)/python -c 'import torch, sys; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(PYTEST) --dist load -m gpu --junitxml results/tests-cuda.xml
	set -e; for name in rearrange safe search wrappers; do $(BIN)/python scripts/benchmark.py $$name --device cuda; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rollhouse needs Python 3.11 or later: pass PYTHON=python3.11 to make")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# torch goes first, so that no other package chooses its build.
$(VENV)/.installed-core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $$(grep '^torch==' constraints.txt)
	$(INSTALL) --editable .
	@touch $@

# Safety-Gymnasium's own pins clash with ours, so it comes without its dependencies.
$(VENV)/.installed-all: $(VENV)/.installed-core
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps safety-gymnasium==1.0.0
	@touch $@
