PYTHON ?= python3.15
BIN = .venv/bin
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check
# Caching bytecode on import is faster than having pip compile every module.
INSTALL = $(BIN)/python $(PIP_INSTALL) --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint docs bench bench-speed bench-statistics lock

demo: .venv/demo.installed
	$(BIN)/python examples/flights.py

test: .venv/test.installed node_modules/installed
	$(MAKE) --no-print-directory --jobs=2 --output-sync lint pytest

# Each file stays in one process, so that its Dask cluster or browser starts once.
pytest: .venv/test.installed node_modules/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: .venv/test.installed node_modules/installed
	node_modules/.bin/biome check --error-on-warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy --num-workers=auto

docs: .venv/test.installed
	$(BIN)/python docs/generate_reference.py

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/demo.installed: pyproject.toml requirements/dev.txt .venv/pyvenv.cfg
	$(INSTALL) --constraint requirements/dev.txt --group demo --editable .
	touch $@

.venv/test.installed: pyproject.toml requirements/dev.txt .venv/pyvenv.cfg
	$(INSTALL) --no-deps --requirement requirements/dev.txt --editable .
	touch $@

node_modules/installed: package.json package-lock.json
	npm ci --silent --no-audit --no-fund
	touch $@

# The peers have their own environments, so that their pins never constrain the package.
BENCH_ENVS ?= .venv-bench
EVIDENTLY_PYTHON ?= python3.14
RUN_BENCHMARK = $(BENCH_ENVS)/bench/bin/python -m
BENCH_OPTIONS ?= --write

bench: bench-speed bench-statistics

bench-speed: $(BENCH_ENVS)/bench/installed $(BENCH_ENVS)/evidently/installed \
		$(BENCH_ENVS)/scoringrules/installed
	$(RUN_BENCHMARK) benchmarks.grouped $(BENCH_OPTIONS)
	$(RUN_BENCHMARK) benchmarks.shapes $(BENCH_OPTIONS)
	$(RUN_BENCHMARK) benchmarks.audits $(BENCH_OPTIONS) \
		--evidently-python $(BENCH_ENVS)/evidently/bin/python
	$(RUN_BENCHMARK) benchmarks.backtests $(BENCH_OPTIONS) \
		--scoringrules-python $(BENCH_ENVS)/scoringrules/bin/python
	$(RUN_BENCHMARK) benchmarks.decompositions $(BENCH_OPTIONS)
	$(RUN_BENCHMARK) benchmarks.states $(BENCH_OPTIONS)
	$(RUN_BENCHMARK) benchmarks.scale $(BENCH_OPTIONS) --size-factor 4
	$(RUN_BENCHMARK) benchmarks.catalogue $(BENCH_OPTIONS)
	$(RUN_BENCHMARK) benchmarks.sweep $(BENCH_OPTIONS)

bench-statistics: $(BENCH_ENVS)/bench/installed
	POLARS_MAX_THREADS=1 OPENBLAS_NUM_THREADS=1 $(RUN_BENCHMARK) benchmarks.scorecard $(BENCH_OPTIONS)

$(BENCH_ENVS)/evidently/installed: override PYTHON = $(EVIDENTLY_PYTHON)
$(BENCH_ENVS)/%/installed: requirements/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --no-deps --requirement $<
	touch $@

# Pins the latest releases. Only this target needs uv.
UV ?= uv
COMPILE = $(UV) pip compile --quiet --upgrade --universal --no-annotate \
	--prerelease if-necessary --custom-compile-command "make lock"

lock:
	$(COMPILE) pyproject.toml --all-extras --group test -o requirements/dev.txt
	$(COMPILE) pyproject.toml --group bench -o requirements/bench.txt
	$(COMPILE) requirements/evidently.in --python-version 3.14 -o requirements/evidently.txt
	$(COMPILE) requirements/scoringrules.in -o requirements/scoringrules.txt
