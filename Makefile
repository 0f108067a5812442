PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Python 3.12 with the newest megatron-core that we support.
NEWEST := .venv-newest
PYTEST := pytest -q --numprocesses 2

.PHONY: demo test test-slow test-newest lint

# Two tests at a time, on a thread each.
test test-slow test-newest: export OMP_NUM_THREADS := 1

demo: $(VENV)/installed
	rm -rf runs/quickstart
	$(BIN)/megatron-rl train configs/quickstart.yaml

test: $(VENV)/installed
	$(BIN)/$(PYTEST) --dist loadfile

# Needs root and Debian's slurm-wlm.
test-slow: $(VENV)/installed
	$(BIN)/$(PYTEST) --dist loadgroup -m slow

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/$(PYTEST) tests/test_layouts.py tests/checkpoint/test_resume.py tests/model/test_balancing.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# conda-forge has a small CPU build of torch for Python 3.12.
$(NEWEST)/installed: pyproject.toml constraints.txt
	rm -rf $(NEWEST)
	micromamba create --quiet --yes --prefix ./$(NEWEST) --channel conda-forge python=3.12 pytorch-cpu=2.13 pip
	$(NEWEST)/bin/pip install --quiet megatron-core==0.21.0 hypothesis pytest pytest-timeout pytest-xdist \
		$$(grep -E '^(transformers|pydantic|typer)==' constraints.txt) --editable .
	touch $@
