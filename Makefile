PYTHON ?= python3
BIN := .venv/bin
IN_PARALLEL := --numprocesses 2 --dist loadgroup --no-loadscope-reorder
export AWS_EC2_METADATA_DISABLED := true

.PHONY: install demo stack test test-quick test-install lint format reference docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[all,dev]'
	@# pip would compile on one core, and not mera itself. Some packages ship files that are not meant to compile.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib mera flows tasks dashboards || true
	touch $@

# From scratch each time: a second cycle on the same traffic would have a champion to beat.
demo: install
	rm -rf build/demo
	$(BIN)/mera demo build/demo
	@echo "To put mera on your PATH: source $(BIN)/activate"

stack: install
	$(BIN)/python -m infra up

test: install
	$(BIN)/pytest $(IN_PARALLEL)

test-quick: install
	$(BIN)/pytest $(IN_PARALLEL) -m 'not slow'

# Each extra in a new environment. It needs a package index, and the demo downloads its models.
test-install: install
	$(BIN)/pytest tests/install $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

reference: install
	$(BIN)/python -m tests.reference

docs: install
	$(BIN)/mkdocs build

bench-%: install
	$(BIN)/python -m benchmarks.$* $(ARGS)
