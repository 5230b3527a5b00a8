PYTHON ?= python3
VENV ?= .venv
# To use an environment that is ready, such as a GPU image's, pass RUN=python3 and nothing is installed.
RUN ?= $(VENV)/bin/python
SETUP := $(if $(filter $(VENV)/bin/python,$(RUN)),$(VENV)/.installed)
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

# The versions that `make test` installs, and the two ends of the range that `make test-versions` covers.
PINS ?= torch==2.13.0
OLDEST := torch==2.11.0 lightning==2.5.0 pytorch-lightning==2.5.0 torchmetrics==1.6.0 numba==0.61.0 numpy==1.26.4
NEWEST := torch==2.16.0 lightning==2.6.6 pytorch-lightning==2.6.6
CONDA ?= micromamba
# Other files of tests import packages that a GPU's image may lack.
GPU_TESTS := tests/kernels/test_contracts.py tests/kernels/test_16_bit_rows.py tests/kernels/test_softmax.py tests/kernels/test_stores.py tests/kernels/test_triton.py tests/test_cuda.py tests/test_cuda_queue.py tests/test_cuda_stores.py
GPU_JOBS ?= 14

.PHONY: demo test test-versions test-oldest test-newest lint soak bench test-gpu test-simulated-gpu bench-gpu bench-gpu-stores

demo: $(SETUP)
	$(RUN) examples/demo.py

test: $(SETUP)
	$(RUN) -m compileall -q lightning_sharedemb tests
	$(RUN) -m pytest -q -m "not gpu" -n 2 --dist worksteal

lint: $(SETUP)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

soak: $(SETUP)
	SOAK=1 $(RUN) -m pytest -q -m "sweep and not gpu" -n 2 --dist worksteal --hypothesis-show-statistics
	$(RUN) benchmarks/endurance.py

test-versions: test-oldest test-newest

test-oldest: build/python-3.11/bin/python
	$(MAKE) test PYTHON=$< VENV=build/oldest PINS="$(OLDEST)"

test-newest: build/python-3.13/bin/python
	$(MAKE) test PYTHON=$< VENV=build/newest PINS="$(NEWEST)"

bench: $(SETUP)
	$(RUN) benchmarks/compare.py
	$(RUN) benchmarks/release.py e60b014
	$(RUN) benchmarks/gpu.py --device cpu
	$(RUN) benchmarks/compiled.py
	$(RUN) benchmarks/accumulation.py
	$(RUN) benchmarks/whole_weight.py
	$(RUN) benchmarks/output_layer.py
	$(RUN) benchmarks/language_model.py
	$(RUN) benchmarks/search.py
	$(RUN) benchmarks/keyed.py speed
	$(RUN) benchmarks/cache.py
	$(RUN) benchmarks/serving.py
	$(RUN) benchmarks/own_loop.py
	$(RUN) benchmarks/monitor.py
	$(RUN) benchmarks/cluster.py traffic

# Each layout of ranks gets a process of its own, and the other tests share the remaining ones.
test-gpu: $(SETUP)
	$(MAKE) --jobs=$(GPU_JOBS) --keep-going --output-sync $(addprefix test-gpu-,$(shell seq $(GPU_JOBS)))

test-gpu-%:
	$(RUN) -m pytest -q -p no:cacheprovider -m gpu --part $* $(GPU_JOBS) $(GPU_TESTS)

test-simulated-gpu: build/simulated_gpu.so
	SIMULATED_GPU=$(CURDIR)/$< PYTHONPATH=$(PYTHONPATH):$(CURDIR)/tests/simulated_gpu \
		$(RUN) -m pytest -q -m "gpu and not hardware" -n 2 --dist worksteal $(GPU_TESTS)

bench-gpu: $(SETUP)
	$(RUN) benchmarks/gpu.py
	$(RUN) benchmarks/gpu_queries.py

bench-gpu-stores: $(SETUP)
	$(RUN) benchmarks/gpu.py --stores

build/simulated_gpu.so: TORCH = $(shell $(RUN) -c "import torch; print(torch.__path__[0])")
build/simulated_gpu.so: $(wildcard tests/simulated_gpu/*.cpp tests/simulated_gpu/*.h) $(SETUP)
	mkdir -p build
	$(CXX) -std=c++20 -O1 -shared -fPIC -isystem $(TORCH)/include $(filter %.cpp,$^) \
		-L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -lc10 -ltorch_cpu -o $@

build/python-%/bin/python:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/build/python-$* --override-channels --channel conda-forge python=$*

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(PINS) --editable ".[dev]"
	touch $@
