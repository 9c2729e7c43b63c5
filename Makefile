# `make quick` and `make test` set everything up in .venv. They need Python 3.10 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Three processes, because the tests on Slurm often wait.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal

.PHONY: demo quick test test-fast test-slow lint docs gpu install

demo: install
	$(BIN)/prelowd run rates

quick: install
	$(BIN)/prelowd run starter

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual as a site, in build/site/. It runs the notebook, and any warning fails it.
docs: install
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 TQDM_DISABLE=1 mkdocs build

# On a machine with a GPU: its tests and the benchmark, with their output in results/gpu/.
# The benchmark is written even if a test fails, and a failure of either fails the target.
gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU')"
	mkdir -p results/gpu
	$(BIN)/pytest -m cuda --junitxml results/gpu/tests.xml; tests=$$?; \
	$(BIN)/prelowd bench steps frozen evaluation run overhead precision compile fno --json > results/gpu/bench.json \
	&& exit $$tests

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg setup.py constraints.txt $(wildcard prelowd_hpc/kernels/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,docs,files,mpi,tensorboard]'
	touch $@
