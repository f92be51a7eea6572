PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo docs lint test-quick test test-full test-gpu benchmark

install: $(INSTALLED)

# DeepSpeed looks for torch while it builds, so torch comes first.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch ninja
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,qlora,lm-eval,trackers,dev]'
	$(BIN)/python -m compileall -q src
	touch $@

jobs/tiny-model/config.json: jobs/make_tiny_model.py | $(INSTALLED)
	$(BIN)/python jobs/make_tiny_model.py jobs/tiny-model

demo: $(INSTALLED) jobs/tiny-model/config.json
	$(BIN)/jobctl submit jobs/demo.yaml --local --cluster cpu --wait >/dev/null
	$(BIN)/jobctl show demo

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The cluster's tests mostly wait, so there are more workers than cores. Each has a cluster of its own.
WORKERS ?= 3
QUICK := $(addprefix tests/,core/backends core/data core/diagnosis core/state login/checks login/config login/jobspec \
	ranks/scores ranks/session test_public_surface.py)

test-quick: lint
	$(BIN)/pytest -n 2 -m 'not full' $(QUICK)

test: lint
	$(BIN)/pytest -n $(WORKERS) -m 'not full'

test-full: lint
	$(BIN)/pytest -n $(WORKERS)
	$(BIN)/pytest -n $(WORKERS) --slurm 22.05 tests/cluster

test-gpu: $(INSTALLED)
	$(BIN)/python tests/gpu/check.py

BENCHMARKS := login_node data_check usage finding audit watch why supervision startup throughput padding overhead long_runs \
	estimates any_model preparing halving out_of_memory saves recovery

# All of them run, and it fails if any has missed a target.
benchmark: $(INSTALLED)
	status=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status
