# `make quickstart` and `make test` need only Python 3.11 to 3.14. PYTHON=... chooses which.
PYTHON_NAMES := python3 python3.13 python3.12 python3.11 python3.14
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := base device text formats model dataset chat eval trainer app benchmarks

.PHONY: quickstart install test test-slow test-all test-bench test-families test-gpu test-lowest lint check docs

quickstart: $(VENV)/installed
	$(BIN)/kindling quickstart $(FLAGS)

install: $(VENV)/installed

# The tests' models are too small to gain from threads, so each core runs tests of its own.
ON_CORES := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
test test-slow test-all test-bench test-families test-lowest: export OMP_NUM_THREADS = 1

test: $(VENV)/installed-dev
	$(BIN)/pytest -m "not (gpu or slow or bench)" $(ON_CORES) $(FLAGS)

test-slow: $(VENV)/installed-dev
	$(BIN)/pytest -m "not gpu and slow" $(ON_CORES) $(FLAGS)

# Both in one run, which trains the tests' shared models only once.
test-all: $(VENV)/installed-dev
	$(BIN)/pytest -m "not (gpu or bench)" $(ON_CORES) $(FLAGS)

test-bench: $(VENV)/installed-dev
	$(BIN)/pytest -m bench $(ON_CORES) $(FLAGS)

# Every family with every algorithm, and every run on every simulated device. `make check` tries a sample of those pairs.
test-families: $(VENV)/installed-dev
	KINDLING_EVERY_FAMILY=1 $(BIN)/pytest -m "not gpu" tests/trainer/test_other_families.py tests/trainer/test_replacing.py tests/trainer/test_calibration.py tests/model/test_four_bits.py tests/app/test_doctor.py tests/device $(ON_CORES) $(FLAGS)

test-gpu: $(VENV)/installed-dev
	KINDLING_TESTS_MUST_RUN=1 $(BIN)/pytest -m gpu $(FLAGS)

# The lowest torch and transformers that pyproject.toml declares, in an environment of their own.
test-lowest: | $(BIN)/python
	$(BIN)/python -m venv build/lowest
	sed -nE 's/^ *"(torch|transformers)>=(.+)",$$/\1==\2/p' pyproject.toml > build/lowest/floors.txt
	build/lowest/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -c build/lowest/floors.txt -e ".[dev]"
	build/lowest/bin/pytest -m "not (gpu or bench)" $(ON_CORES) $(FLAGS)

# mypy finds packages by folder name, so it is shown the checkout under the name that it installs as.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types && ln -sfn ../.. build/types/kindling
	MYPYPATH=build/types $(BIN)/mypy $(addprefix -p kindling.,$(PACKAGES) scripts) -m kindling.web_demo

check: lint test-all

docs: $(VENV)/installed
	$(BIN)/python -m kindling.app.cli.flag_page > docs/flags.md

# Exits with the cause and the remedy if the pinned torch has no wheel for the Python that runs it, however old that is.
define CHECK_PYTHON
import platform, subprocess, sys

remedy = "Install Python 3.13 (on a Mac: brew install python@3.13), or name another: make PYTHON=/path/to/python"
found = "%s is %d.%d" % ((sys.executable,) + sys.version_info[:2])
if platform.system() == "Darwin":
    if platform.machine() != "arm64":
        sysctl = subprocess.Popen(["sysctl", "-in", "sysctl.proc_translated"], stdout=subprocess.PIPE)
        if sysctl.communicate()[0].strip() != b"1":
            sys.exit("Kindling needs a Mac with Apple silicon: torch has had no wheel for Intel Macs since 2.2. "
                     "On this one, run Kindling in a Linux container or virtual machine.")
        sys.exit("%s runs as an Intel program under Rosetta, for which torch has no wheel. Install an arm64 Python "
                 "(arch -arm64 /opt/homebrew/bin/brew install python@3.13), and run: arch -arm64 make" % sys.executable)
    if int(platform.mac_ver()[0].split(".")[0]) < 14:
        sys.exit("Kindling needs macOS 14 or newer, as torch does, and this is %s. Update macOS." % platform.mac_ver()[0])
if sys.version_info < (3, 11):
    sys.exit("Kindling needs Python 3.11 or newer, and %s. %s" % (found, remedy))
if sys.version_info >= (3, 15):
    sys.exit("The pinned torch has no wheel for a Python newer than 3.14, and %s. %s" % (found, remedy))
endef
export CHECK_PYTHON

# Without PYTHON, every folder of PATH is tried, since an unsuitable Python may hide a suitable one of the same name.
# If none suits, the first one found says why.
$(BIN)/python:
ifdef PYTHON
	@$(PYTHON) -c "$$CHECK_PYTHON"
	$(PYTHON) -m venv $(VENV)
else
	@IFS=:; first=; for name in $(PYTHON_NAMES); do for folder in $$PATH; do \
		python="$$folder/$$name"; [ -x "$$python" ] || continue; first="$${first:-$$python}"; \
		if "$$python" -c "$$CHECK_PYTHON" 2>/dev/null; then \
			echo "$$python -m venv $(VENV)"; exec "$$python" -m venv $(VENV); \
		fi; \
	done; done; \
	if [ -n "$$first" ]; then "$$first" -c "$$CHECK_PYTHON"; \
	else echo "Kindling needs Python 3.11 to 3.14, and there is no python3 on PATH. Install Python 3.13." >&2; fi; \
	exit 1
endif

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	@$(BIN)/python -c "$$CHECK_PYTHON" || { echo "Then delete $(VENV), which was made with that Python." >&2; exit 1; }
	@echo "Installing into $(VENV). This takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e ".[dev]"
	@touch $@
