PYTHON ?= python3
VENV ?= .venv
# To use an environment that is ready, such as a GPU image's, pass RUN=python3 and nothing is installed.
RUN ?= $(VENV)/bin/python
SETUP := $(if $(filter $(VENV)/bin/python,$(RUN)),$(VENV)/.installed)
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test lint soak bench test-gpu bench-gpu

demo: $(SETUP)
	$(RUN) examples/demo.py

test: $(SETUP)
	$(RUN) -m pytest -q -m "not gpu"

lint: $(SETUP)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

soak: $(SETUP)
	SOAK_DRAWS=2000 $(RUN) -m pytest -q tests/test_property.py tests/embedding/test_differential.py tests/storage/test_vector_fuzz.py --hypothesis-show-statistics
	SOAK_INJECTIONS=500 $(RUN) -m pytest -q tests/distributed/test_interrupts.py -k random_line
	$(RUN) benchmarks/endurance.py

bench: $(SETUP)
	$(RUN) benchmarks/compare.py
	$(RUN) benchmarks/release.py e60b014
	$(RUN) benchmarks/accumulation.py
	$(RUN) benchmarks/whole_weight.py
	$(RUN) benchmarks/output_layer.py
	$(RUN) benchmarks/search.py
	$(RUN) benchmarks/keyed.py speed
	$(RUN) benchmarks/cluster.py traffic

test-gpu: $(SETUP)
	$(RUN) -m pytest -v -m gpu tests/kernels tests/test_cuda.py

bench-gpu: $(SETUP)
	$(RUN) benchmarks/gpu.py
	$(RUN) benchmarks/kernels.py --device cuda

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@
