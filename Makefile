PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench docs reference lint format

demo: .venv/product
	$(BIN)/twinrig demo

# PYTEST_ARGS and BENCH_ARGS are passed on, to narrow a selection.
test: .venv/tests
	$(BIN)/pytest -n 2 -m "not realtime and not slow" $(PYTEST_ARGS)
	$(BIN)/pytest -m "realtime and not slow" $(PYTEST_ARGS)

# The real-time tests mostly wait, so the others run meanwhile, at a priority that gives way to any other process.
test-slow: .venv/tests .venv/labgrid/bin/labgrid-client
	log=$$(mktemp); \
	chrt --idle 0 $(BIN)/pytest -n 2 --dist worksteal -m "slow and not realtime" $(PYTEST_ARGS) >$$log 2>&1 & \
	trap 'kill $$!' INT TERM; $(BIN)/pytest -m "slow and realtime" $(PYTEST_ARGS); realtime=$$?; \
	wait $$!; virtual=$$?; cat $$log; rm $$log; exit $$((realtime | virtual))

bench: .venv/tests
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

docs: .venv/docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

reference: .venv/product
	$(BIN)/python docs/reference/generate.py

# mypy and import-linter follow the folders' import names through these links.
lint: .venv/linters
	mkdir -p build/types/a build/types/b/twinrig
	ln -sfn ../../../harness build/types/a/twinrig
	ln -sfn ../../../../drivers build/types/b/twinrig/drivers
	ln -sfn ../../../../faults build/types/b/twinrig/faults
	ln -sfn ../../../../rigs build/types/b/twinrig/rigs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	rm -rf build/layers && mkdir -p build/layers && cp -r harness build/layers/twinrig && cp -r drivers faults build/layers/twinrig
	cd build/layers && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

format: .venv/linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("twinrig needs Python 3.11 or later: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable . && touch $@

.venv/tests: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test]' && touch $@ .venv/product

.venv/linters: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test,lint]' && touch $@ .venv/tests .venv/product

.venv/docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[docs]' && touch $@ .venv/product

# labgrid has an environment of its own, because it installs a fork of pyserial that would replace ours.
.venv/labgrid/bin/labgrid-client: | $(BIN)/python
	$(BIN)/python -m venv .venv/labgrid
	.venv/labgrid/bin/pip install --quiet 'labgrid>=26,<27'
