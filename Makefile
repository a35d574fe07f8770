PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Dragon's launcher and mpiexec are looked up on PATH.
export PATH := $(abspath $(BIN)):$(PATH)
# Tests start hundreds of interpreters, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-dragon test-core test-all lint explore mutants soak bench bytecode

demo: $(VENV)/.has-base
	$(BIN)/python examples/ensemble.py

test: $(VENV)/.has-dev bytecode
	$(BIN)/pytest -m "not heavy" --numprocesses 4 --dist worksteal $(TESTS)

test-dragon: $(VENV)/.has-dev bytecode
	$(BIN)/pytest tests/on_dragon/test_launches.py::test_one_node_runs_tasks_as_dragon_users_expect

test-core: $(VENV)/.has-dev bytecode
	$(BIN)/pytest -m "not heavy" --numprocesses 4 --dist worksteal --ignore tests/on_dragon $(TESTS) \
		$(addprefix --ignore tests/,integrations/test_rhapsody.py engine/test_notebook.py cli/test_report.py)

test-all: $(VENV)/.has-dev-all test
	$(BIN)/pytest -m heavy --numprocesses 2 --dist loadgroup

lint: $(VENV)/.has-dev $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

explore: $(VENV)/.has-testing bytecode
	$(BIN)/python tests/testing/explore_long.py

mutants: $(VENV)/.has-mutants bytecode
	$(BIN)/python tests/testing/mutants.py $(MUTANTS)

soak: $(VENV)/.has-base bytecode
	$(BIN)/python tests/soak.py

bench: $(VENV)/.has-dev-all $(VENV)/.has-bench bytecode
	$(BIN)/python benchmarks/compare.py --chart docs/performance.png
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/services.py
	$(BIN)/python benchmarks/sharing.py
	$(BIN)/python benchmarks/recording.py
	$(BIN)/python benchmarks/scheduler.py
	$(BIN)/python benchmarks/batch.py
	$(BIN)/python benchmarks/plain.py
	$(BIN)/python benchmarks/error_lines.py

# As an ordinary install has it.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q actors backends statemachine src

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
