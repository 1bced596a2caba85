# `make quickstart` and `make test` need only Python 3.11 or newer. PYTHON=... chooses which.
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && exit; done; echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := device model dataset chat eval trainer app

.PHONY: quickstart install test test-gpu test-lowest lint check docs

quickstart: $(VENV)/installed
	$(BIN)/kindling quickstart $(FLAGS)

install: $(VENV)/installed

# The tests' models are too small to gain from threads, so each core runs tests of its own.
ON_CORES := --numprocesses auto --maxprocesses 4 --dist loadfile
test test-lowest: export OMP_NUM_THREADS = 1

test: $(VENV)/installed-dev
	$(BIN)/pytest -m "not gpu" $(ON_CORES) $(FLAGS)

test-gpu: $(VENV)/installed-dev
	KINDLING_TESTS_MUST_RUN=1 $(BIN)/pytest -m gpu $(FLAGS)

# The lowest torch and transformers that pyproject.toml declares, in an environment of their own.
test-lowest: | $(BIN)/python
	$(BIN)/python -m venv build/lowest
	build/lowest/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -e ".[dev]" \
		$$(sed -nE 's/^ *"(torch|transformers)>=([0-9.]+)",/\1==\2/p' pyproject.toml)
	build/lowest/bin/pytest -m "not gpu" $(ON_CORES) $(FLAGS)

# mypy finds packages by folder name, so it is shown the checkout under the name that it installs as.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types && ln -sfn ../.. build/types/kindling
	MYPYPATH=build/types $(BIN)/mypy $(addprefix -p kindling.,$(PACKAGES) scripts) -m kindling.web_demo

check: lint test

docs: $(VENV)/installed
	$(BIN)/python -m kindling.app.flag_page > docs/flags.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Kindling needs Python 3.11 or newer, and $(PYTHON) is %d.%d. Install a newer one (on a Mac: brew install python), or name it: make PYTHON=/path/to/python" % sys.version_info[:2])'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e ".[dev]"
	@touch $@
