PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
BIN := $(VENV)/bin

.PHONY: setup demo quick test parity lint

setup: $(VENV)/installed

$(VENV)/installed: setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[cpu,dev]'
	@# pip would compile on one core, and the packages' own tests too.
	-@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' $(VENV)/lib
	touch $@

demo: setup
	$(BIN)/autostrategy dry-run demo --world-size 2
	@echo "The first run compiles the CPU kernels, so its first step can take a minute."
	$(BIN)/autostrategy train demo --nproc 2 --steps 60

quick: setup
	$(BIN)/python -m pytest tests/unit -m 'not slow' --numprocesses 2 --dist loadfile

# Three workers, as each spends a part of its time waiting for launches.
test: setup
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

ifeq ($(DEVICE),gpu)
# Paddle's GPU build is not on PyPI, so this uses the environment in which you installed it.
parity:
	$(PYTHON) tests/support/run_parity.py gpu --check
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[gpu,parity]'
	$(PYTHON) tests/support/run_parity.py gpu
else
parity: setup
	$(BIN)/python tests/support/run_parity.py $(DEVICE)
endif

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
