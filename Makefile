PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
BENCH := .bench

.PHONY: demo test lint docs bench

demo: .venv/installed
	$(BIN)/python examples/dynamics_model.py

test: .venv/installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/mkdocs build --strict

bench: .venv/installed $(BENCH)/jax/installed $(BENCH)/torch/installed
	rm -f $(BENCH)/data/runs.jsonl
	$(BIN)/python benchmarks/compare.py $(BENCH)/data --chart docs/speed.svg \
		--jax $(BENCH)/jax/bin/python --torch $(BENCH)/torch/bin/python

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(BENCH)/jax/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet flashbax grain h5py pillow
	touch $@

$(BENCH)/torch/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0
	$(@D)/bin/python -m pip install --quiet torchrl d3rlpy pillow termcolor imageio matplotlib psutil
	$(@D)/bin/python -m pip install --quiet --no-deps robomimic
	touch $@
