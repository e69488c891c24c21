PYTHON ?= python3
BIN := .venv/bin
DATA ?= build/data
BENCH ?=
WHEELS ?= wheels
ENVS ?= build/envs
PYTHONS ?= python3.12 python3.13
TESTS ?=

.PHONY: demo docs test test-slow test-gpu test-merlin lint format support-table clean \
	bench bench-cli bench-convert bench-files bench-frameworks bench-gpu bench-memory bench-metrics \
	bench-operators bench-peers bench-ray bench-remote bench-scoring bench-training \
	bench-schemas bench-vocabularies bench-wide test-install test-lowest test-python test-pythons

# $(call environment,FOLDER,PIP ARGUMENTS)
define environment
	$(PYTHON) -m venv $(1)
	$(1)/bin/pip install --quiet $(2)
endef

.venv/ready: pyproject.toml requirements-dev.txt
	$(call environment,.venv,-r requirements-dev.txt)
	touch $@

.venv-demo/ready: pyproject.toml
	$(call environment,.venv-demo,-e . torch==2.13.0 tqdm)
	touch $@

.venv-peers/ready: benchmarks/requirements-peers.txt
	$(call environment,.venv-peers,-r $<)
	touch $@

# Merlin's declared dependencies include GPU packages, so its CPU ones are named by hand.
.venv-merlin/ready: benchmarks/requirements-merlin.txt
	$(call environment,.venv-merlin,-r $<)
	.venv-merlin/bin/pip install --quiet --no-deps merlin-core==23.8.0 merlin-dataloader==23.8.0 \
		nvtabular==23.8.0
	touch $@

# Laid over the development environment, this has Merlin's objects and ours in one process.
.venv-merlin/overlay/ready: .venv/ready .venv-merlin/ready
	$(BIN)/pip install --quiet --upgrade --target $(@D) distributed==2024.7.1 pytz
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps merlin-core==23.8.0 pandas==2.3.3
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv/ready
	$(BIN)/pytest -q -m "not slow and not merlin"

test-slow: .venv/ready
	$(BIN)/pytest -q -m slow

# These use the machine's own Python and frameworks, and no network. No framework may take all
# of the GPU's memory, since they share it.
ON_GPU := PYTHONPATH=build/gpu JAX_PLATFORMS= XLA_PYTHON_CLIENT_PREALLOCATE=false \
	TF_FORCE_GPU_ALLOW_GROWTH=true

build/gpu/ready:
	$(PYTHON) -m pip install --quiet --upgrade --no-index --find-links "$(WHEELS)" --target $(@D) \
		nanoarrow polars
	touch $@

test-gpu: build/gpu/ready
	$(ON_GPU) MERLIN_ARROW_NEEDS_GPU=1 $(PYTHON) -m pytest -q -rfEs -m gpu \
		tests/test_gpu.py tests/test_conformance.py

bench-gpu: build/gpu/ready
	$(ON_GPU) $(PYTHON) -m benchmarks.gpu $(DATA) $(BENCH)

test-merlin: .venv-merlin/overlay/ready
	$(BIN)/pytest -q -m merlin

test-install: .venv/ready
	$(BIN)/pytest -q tests/installs.py $(TESTS)

# Each lower bound in pyproject.toml becomes a pin.
$(ENVS)/lowest/ready: pyproject.toml requirements-dev.txt
	rm -rf $(@D) && mkdir -p $(@D)
	grep -Ev '^(import-linter|mypy|ruff)' requirements-dev.txt > $(@D)/requirements.txt
	grep -Eo '"[][a-z0-9-]+>=[0-9.]+"' pyproject.toml | grep -v setuptools \
		| sed 's/"//g; s/\[.*]//; s/>=/==/; s/tensorflow==/tensorflow-cpu==/' > $(@D)/pins.txt
	$(call environment,$(@D),-r $(@D)/requirements.txt -c $(@D)/pins.txt)
	touch $@

test-lowest: $(ENVS)/lowest/ready
	$(<D)/bin/pytest -q -m "not slow and not merlin" $(TESTS)

# These need no torch, which takes gigabytes for each Python.
PORTABLE := $(patsubst %,tests/test_%.py,engine finding_files metrics_streaming ops order ranks \
	schema_files stored_schemas) tests/test_parquet.py::test_any_nesting
PYTHON_ENV = $(ENVS)/$(subst /,-,$(PYTHON))

$(PYTHON_ENV)/ready: pyproject.toml
	$(call environment,$(@D),-e ".[jax]" tensorflow-cpu pandas hypothesis jsonschema pytest \
		pytest-timeout "setuptools>=70.1")
	touch $@

test-python: $(PYTHON_ENV)/ready
	$(<D)/bin/pytest -q -m "not slow" -k "not torch" $(PORTABLE)
	$(<D)/bin/pytest -q -k "wheel and not torch" tests/installs.py

test-pythons:
	set -e; for python in $(PYTHONS); do $(MAKE) test-python PYTHON=$$python; done

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/ready
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/ready
	$(BIN)/mkdocs build --strict

support-table: .venv/ready
	$(BIN)/python -m tests.conformance

bench: .venv/ready
	$(BIN)/python -m benchmarks.epoch $(DATA) $(BENCH)

bench-convert: .venv/ready .venv-merlin/ready
	$(BIN)/python -m benchmarks.convert .venv-merlin/bin/python $(BENCH)

bench-files: .venv/ready .venv-merlin/ready
	$(BIN)/python -m benchmarks.files $(DATA) .venv-merlin/bin/python $(BENCH)

bench-training: .venv/ready
	$(BIN)/python -m benchmarks.training $(DATA) $(BENCH)

bench-remote: .venv/ready
	$(BIN)/python -m benchmarks.remote $(DATA) $(BENCH)

bench-cli: .venv/ready
	$(BIN)/python -m benchmarks.cli $(DATA) $(BENCH)

bench-schemas: .venv/ready
	$(BIN)/python -m benchmarks.schemas $(DATA) $(BENCH)

bench-wide: .venv/ready
	$(BIN)/python -m benchmarks.wide $(DATA) $(BENCH)

bench-metrics: .venv/ready
	$(BIN)/python -m benchmarks.metrics

bench-vocabularies: .venv/ready
	$(BIN)/python -m benchmarks.vocabularies

bench-scoring: .venv/ready
	$(BIN)/python -m benchmarks.scoring $(DATA) --batches 4096 256 $(BENCH)

bench-ray: .venv/ready
	$(BIN)/python -m benchmarks.isolated $(BIN)/python -m benchmarks.scoring $(DATA) --ray \
		--copies 4 --repeats 3 $(BENCH)

bench-operators: .venv/ready
	$(BIN)/python -m benchmarks.operators

bench-frameworks: .venv/ready
	$(BIN)/python -m benchmarks.epoch $(DATA) --against frameworks --repeats 5 $(BENCH)

bench-memory: .venv/ready
	$(BIN)/python -m benchmarks.memory $(DATA) $(BENCH)

bench-peers: .venv/ready .venv-peers/ready .venv-merlin/ready
	$(BIN)/python -m benchmarks.isolated \
		$(BIN)/python -m benchmarks.epoch $(DATA) --against peers --scale 0.2 --repeats 3 \
		--peer merlin=.venv-merlin/bin/python --peer ray_data=.venv-peers/bin/python \
		--peer hf_streaming=.venv-peers/bin/python $(BENCH)

clean:
	rm -rf build .venv .venv-demo .venv-merlin .venv-peers
