PYTHON ?= python3
VENV ?= .venv
LIBRARIES_VENV ?= .venv-libraries
DEVICE ?= cpu
BIN := $(VENV)/bin

# Containers often set this. Every rank of every test would then compile this package, and the model libraries, anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo quick test parity lint libraries-setup libraries libraries-quick

setup: $(VENV)/installed

$(VENV)/installed: setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[cpu,dev]'
	@# pip would compile on one core, and the packages' own tests too.
	-@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' $(VENV)/lib
	touch $@

DEMO_RANKS = $(shell $(BIN)/python -c 'from autostrategy.launch.devices import at_most; print(at_most(2))')
demo: setup
	$(BIN)/autostrategy dry-run demo --world-size 2 --fold
	@echo "The first run compiles the CPU kernels, so its first step can take a minute."
	$(BIN)/autostrategy train demo --set mesh.dp=$(DEMO_RANKS) --steps 60

quick: setup
	$(BIN)/python -m pytest tests/unit -m 'not slow' --numprocesses 2 --dist loadfile

# Three workers, as each spends a part of its time waiting for launches.
test: setup
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

libraries-setup: $(LIBRARIES_VENV)/installed

# The model libraries need an older NumPy. Paddle, pytest and this package come from the main environment.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(LIBRARIES_VENV)/installed: tests/libraries/requirements.txt | $(VENV)/installed
	$(BIN)/python -m venv --without-pip $(LIBRARIES_VENV)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(LIBRARIES_VENV)/bin/python $(SITE_PACKAGES))/main.pth"
	@# uv installs these several times as fast as pip.
	$(LIBRARIES_VENV)/bin/python -m pip install --quiet --disable-pip-version-check 'uv>=0.5'
	$(LIBRARIES_VENV)/bin/python -m uv pip install --quiet --no-deps --requirement $<
	touch $@

# The main environment's packages register pytest plugins that their older versions here do not have.
LIBRARY_PYTEST := $(LIBRARIES_VENV)/bin/python -m pytest --disable-plugin-autoload -p timeout
CENSUS := $(LIBRARY_PYTEST) tests/libraries/test_census.py
EXAMPLES := $(LIBRARY_PYTEST) tests/libraries/test_smollm2.py tests/libraries/test_detector.py

libraries: libraries-setup
	CENSUS_MODELS=all $(CENSUS)
	$(EXAMPLES)

libraries-quick: libraries-setup
	CENSUS_MODELS=dozen CENSUS_LAYOUTS='flops flash fused stage3' $(CENSUS)
	$(EXAMPLES)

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
