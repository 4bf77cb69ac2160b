# Each target makes the environment it needs. PYTHON picks the interpreter, OLD_PYTHON the 3.9 for `test-oldest`.
PYTHON ?= python3
OLD_PYTHON ?= python3.9
BIN := .venv/bin
TORCH := $(shell grep '^torch==' requirements-dev.txt)
PYTEST := -m pytest -q -n 2 --dist worksteal
CORE_TESTS := $(addprefix tests/builder/test_,build.py chaos.py) tests/inputs tests/job tests/worker tests/dataset tests/ledger \
	$(addprefix tests/format/test_,pinned.py pinned_v2.py values.py record_batch.py) $(addprefix tests/recipes/nuplan/test_,builders.py native.py map_reference.py) \
	tests/released tests/test_surface.py
# These try many cases of logic that no version changes, and are slow. `make test` runs them.
LONG_TESTS := any_nodes_workers_and_shard_size or test_ledger.py or test_a_killed_copy or clean_build[1] or clean_build[3]
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# The tests import a small part of what is installed, hundreds of times. So pip compiles nothing, and Python keeps what
# it compiles.
INSTALL := -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-oldest test-wheel bench

demo: .venv/core
	$(BIN)/python jobs/demo.py

test: .venv/dev
	$(BIN)/python $(PYTEST) $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The core on the oldest Python, with every dependency at its declared lower bound.
test-oldest: .venv-py39/oldest
	.venv-py39/bin/python $(PYTEST) $(CORE_TESTS) -k 'not ($(LONG_TESTS))' $(ARGS)

test-wheel: .venv/dev
	sh tests/check_wheel.sh $(BIN)/python

bench: .venv-peers/peers .venv-l5kit/l5kit
	.venv-peers/bin/python -m benchmarks $(ARGS)

.venv/core: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e '.[nuplan]' $(TORCH)
	touch $@

.venv/dev: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -e '.[all]' -r requirements-dev.txt
	touch .venv/core $@

.venv-py39/oldest: pyproject.toml
	test -x .venv-py39/bin/python || $(OLD_PYTHON) -m venv .venv-py39
	sed -n '/^dependencies/,/^]/s/ *"\([a-z0-9]*\)>=\([0-9.]*\)",/\1==\2/p' pyproject.toml > .venv-py39/bounds.txt
	sed -n '/^nuplan = /p' pyproject.toml | grep -o '[a-z]*>=[0-9.]*' | sed 's/>=/==/' >> .venv-py39/bounds.txt
	.venv-py39/bin/python $(INSTALL) -e . -r .venv-py39/bounds.txt hypothesis pytest pytest-timeout pytest-xdist safetensors
	touch $@

.venv-peers/peers: benchmarks/requirements.txt benchmarks/requirements-no-deps.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q -r benchmarks/requirements.txt
	.venv-peers/bin/python -m pip install -q --no-deps -r benchmarks/requirements-no-deps.txt
	touch $@

# l5kit needs numpy 1.23, and so Python 3.11 at most. Without it, its benchmark names another baseline.
.venv-l5kit/l5kit: benchmarks/requirements-l5kit.txt
	$(PYTHON) -m venv .venv-l5kit && .venv-l5kit/bin/python -m pip install -q --no-deps l5kit==1.5.0 \
		&& .venv-l5kit/bin/python -m pip install -q --no-warn-conflicts -r $< && touch $@ || rm -rf .venv-l5kit
