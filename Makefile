PYTHON ?= python3
PORT ?= 8000
# How many test files run at once. Each starts ranks of its own.
JOBS ?= 2

BIN := .venv/bin
READY := .venv/installed.txt
# Stored outputs come from generated images, whatever data this machine has.
GENERATED := EVERYRANK_CIFAR10=generated
SOURCE := $(wildcard everyrank tutorials examples tools benchmarks docs/conf.py conftest.py)
BENCHMARKS := $(filter-out _%,$(sort $(basename $(notdir $(wildcard benchmarks/*.py)))))

.PHONY: help run lab test test-slow test-cluster test-package test-site lint notebooks docs serve bench
.NOTPARALLEL:

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-13s %s\n", $$1, $$2}' Makefile

run: $(READY) ## Run a lesson as a script (LESSON=name, default ddp_basics)
	@EVERYRANK_FIGURES="$${EVERYRANK_FIGURES:-build/figures/$(or $(LESSON),ddp_basics)}" \
	$(BIN)/python -m everyrank run "$(or $(LESSON),ddp_basics)"

lab: $(READY) ## Open the notebooks in JupyterLab
	@# Served from here, because notebooks link to pages in docs/.
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks .

test: lint ## Run lint, types, unit tests and all notebooks
	$(BIN)/python -m tools.notebooks --check
	$(GENERATED) $(BIN)/python -m pytest -q -n $(JOBS) --dist loadfile --nbval tests notebooks

test-slow: $(READY) ## Run the full-size and long tests, which `make test` leaves out
	$(GENERATED) $(BIN)/python -m pytest -q -m slow tests

test-cluster: $(READY) ## Run jobs across network namespaces, Slurm and mpirun (needs root)
	$(GENERATED) $(BIN)/python -m pytest -q -rs -m cluster tests/cluster

test-package: $(READY) ## Install from a wheel and from a git URL, and run each command
	$(BIN)/python -m pytest -q -m package tests/release/test_package.py

test-site: docs ## Build the site, and open every page in Chromium
	$(BIN)/python -m pytest -q -rs -m site tests/site

lint: $(READY) ## Run ruff and mypy only
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCE)

notebooks: $(READY) ## Regenerate notebooks/ from tutorials/ (LESSON=name for one)
	$(BIN)/python -m tools.notebooks $(LESSON)

docs: $(READY) ## Build the site in docs/_build/html
	@# Read every page afresh: Sphinx would not repeat a warning about an unchanged one.
	@rm -rf docs/_build/html docs/_build/doctrees
	$(BIN)/python -m sphinx --fail-on-warning -d docs/_build/doctrees docs docs/_build/html

serve: docs ## Build the site and serve it on this machine (PORT=8000)
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory docs/_build/html $(PORT)

bench: $(READY) ## Run the benchmarks (BENCH=name for one)
	$(if $(filter-out $(BENCHMARKS),$(BENCH)),$(error No benchmark is named '$(BENCH)'. Choose from: $(BENCHMARKS)))
	@for name in $(or $(BENCH),$(BENCHMARKS)); do \
	  echo "== $$name"; $(BIN)/python "benchmarks/$$name.py" || exit; \
	done

$(READY): requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || test -x $(BIN)/pip || { \
	  echo "everyrank needs Python 3.11 or newer, but $(PYTHON) is: $$($(PYTHON) --version 2>&1)"; \
	  echo "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -r requirements.txt
	@cp requirements.txt $@
