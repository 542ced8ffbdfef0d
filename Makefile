PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed
# The tests already fill the cores, and idle threads of BLAS and OpenMP would spin on them.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest --dist worksteal
# Flower pins older versions of some of our libraries, so it gets a folder of its own.
FLOWER := .venv/flower
LOOPBACK_ONLY := unshare --map-root-user --net sh -c 'ip link set lo up && "$$@"' sh

# uv is several times quicker. `make UV=` uses pip although uv is there.
UV ?= $(shell command -v uv)
ifeq ($(UV),)
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
else
# uv does not read pip's settings, which may name a folder with the CPU build of torch.
INSTALL := $(UV) pip install --quiet --python $(BIN)/python $(addprefix --find-links=,$(PIP_FIND_LINKS))
endif

.PHONY: run test test-slow test-flower lint docs install install-flower compile

run: $(RUNNABLE)
	$(BIN)/fedsim run meters

test: $(INSTALLED)
	$(PYTEST) --numprocesses auto --maxprocesses 4 -m "not slow"

# Many of these wait for a broker or a slow link, so three processes keep two cores busy.
test-slow: $(INSTALLED)
	$(PYTEST) --numprocesses 3 -m slow

test-flower: $(INSTALLED) $(FLOWER)
	PATH="$$PATH:/usr/sbin" PYTHONPATH=$(FLOWER) FLWR_TELEMETRY_ENABLED=0 HF_HUB_DISABLE_TELEMETRY=1 \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(LOOPBACK_ONLY) \
		$(BIN)/pytest -p pytest_asyncio.plugin tests/learning/test_flower.py tests/learning/data/test_partitioned.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict
	@echo "Open site/index.html"

install: $(INSTALLED)

install-flower: $(FLOWER)

# Otherwise each of the tests' processes would compile the engine for itself.
compile: $(INSTALLED)
	$(BIN)/fedsim check digits --set stop.rounds=1 >/dev/null

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(RUNNABLE): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable ".[dev]"
	touch $(RUNNABLE) $@

$(FLOWER): | $(INSTALLED)
	$(INSTALL) --target $@ flwr==1.42.0 flwr-datasets==0.6.1
