PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
RUN_PACKAGES = torch numpy safetensors tokenizers huggingface_hub jinja2 tqdm filelock pyyaml matplotlib pillow pyarrow

.PHONY: run test slow lint oldest newest parity mutants bench bench-growth bench-ranks bench-data bench-vision bench-audit seeds addition

run: $(VENV)/.run  ## train; flags go in ARGS="..."
	$(BIN)/python grpo.py $(ARGS)

test: $(VENV)/.test  ## offline
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --ignore tests/parity -m "not slow" $(ARGS)

slow: $(VENV)/.test  ## offline: installing, the docs' commands, learning, and tests that start many processes
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --ignore tests/parity -m slow $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.layers

oldest:  ## the offline tests on the lower bounds in pyproject.toml
	$(call test-in,.venv-oldest,$$(sed -nE '/darwin|hatchling/d; s/.*"([a-z_0-9-]+)>=([0-9.]+)[",].*/\1==\2/p' pyproject.toml))

newest:  ## the same on the newest packages; give the newest Python as PYTHON=python3.N
	$(call test-in,.venv-newest,--upgrade $(RUN_PACKAGES) math-verify 'tokenizers<1')

define test-in
	$(call make-venv,$(1))
	$(1)/bin/python -m pip install -q $(2) pytest pytest-xdist hypothesis
	$(1)/bin/python -m pip install -q --no-deps -e .
	$(1)/bin/python -m pytest -q -n 2 --dist worksteal --ignore tests/parity --ignore tests/slow $(ARGS)
endef

parity: $(VENV)/.parity  ## against transformers, TRL, peft and the trackers; downloads three small models
	$(BIN)/python -m pytest -q tests/parity $(ARGS)

mutants: $(VENV)/.test  ## plant known faults in a copy of the source; each must fail a test
	$(BIN)/python -m tests.mutants $(ARGS)

bench: $(VENV)/.parity  ## speed and memory beside TRL
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-growth bench-ranks bench-data bench-vision: bench-%: $(VENV)/.run
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-audit: $(VENV)/.run  ## the audit kit's false alarms and diagnosis rate
	$(BIN)/python -m tests.planted

seeds addition: $(VENV)/.run  ## held-out accuracy: the sort task on five seeds, or addition on three
	$(BIN)/python -m benchmarks.learning $@ $(ARGS)

IS_NEW_ENOUGH = -c 'import sys; sys.exit(sys.version_info < (3, 11))'
WHICH_PYTHON = -c 'import sys; print(sys.base_prefix, sys.version)'
refuse = { echo "error: $(1)" >&2; exit 2; }

# A folder that is there already is used if its Python will do, and is the one that PYTHON=... names.
define make-venv
	@test -e $(1) || $(PYTHON) $(IS_NEW_ENOUGH) || $(call refuse,$(PYTHON) is not Python 3.11 or later. Name one: make PYTHON=python3.13)
	test -e $(1) || $(PYTHON) -m venv $(1) || { rm -rf $(1); exit 2; }
	@$(1)/bin/python $(IS_NEW_ENOUGH) || $(call refuse,$(1) has no Python 3.11 or later. Delete that folder)
	@test "$(origin PYTHON)" = file || test "$$($(PYTHON) $(WHICH_PYTHON))" = "$$($(1)/bin/python $(WHICH_PYTHON))" \
		|| $(call refuse,$(1) was made by another Python than $(PYTHON). Delete that folder)
endef

$(VENV)/.run: constraints.txt
	$(call make-venv,$(VENV))
	$(BIN)/python -m pip install -q -c constraints.txt $(RUN_PACKAGES) hatchling editables
	$(BIN)/python -m pip install -q --no-deps --no-build-isolation -e .
	touch $@

$(VENV)/.test: $(VENV)/.run
	$(BIN)/python -m pip install -q -c constraints.txt pytest pytest-xdist hypothesis math-verify ruff mypy types-tqdm types-PyYAML
	touch $@

$(VENV)/.parity: $(VENV)/.test
	$(BIN)/python -m pip install -q -c constraints.txt transformers trl peft tensorboard wandb
	touch $@
