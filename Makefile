PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
TRITON := build/triton
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo demo-model test lint bench gpu-check gpu-coverage constraints redis-server chromium

demo: $(VENV)/.serving
	$(BIN)/dinserve demo

demo-model: $(VENV)/.developing
	mkdir -p build
	printf 'extends = "../examples/demo/din.toml"\nname = "dinserve-demo"\n' > build/demo.toml
	$(BIN)/dinserve train build/demo.toml --data examples/demo --out build/demo
	rm -r service/dinserve/cli/demo_bundle
	cp -r build/demo/bundle service/dinserve/cli/demo_bundle
	gzip -dc examples/demo/log.csv.gz | awk -F, 'NR == 1 || $$4 == 1' | cut -d, -f1-3 | gzip -9n > service/dinserve/cli/demo_clicks.csv.gz

test: $(VENV)/.developing redis-server chromium
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.developing $(TRITON)/.installed
	$(BIN)/python -m loadtest.benchmark $(TRITON) $(ARGS)

# NVIDIA's server has an environment of its own, since it needs numpy 1, whose last Python is 3.12.
TRITON_PYTHON ?= $(firstword $(shell for each in python3.12 python3.11 /usr/bin/python3.1[21]; do $$each -c '' 2>/dev/null && echo $$each; done))
$(TRITON)/.installed:
	$(or $(TRITON_PYTHON),$(error Triton needs Python 3.12 or 3.11: install one, or name it with TRITON_PYTHON=)) -m venv $(TRITON)
	$(TRITON)/bin/pip install --quiet nvidia-pytriton==0.7.0 $$(grep ^onnxruntime constraints.txt | sed s/-gpu//)
	touch $@

# Installs nothing: it runs with PYTHON= if that is given, or else with the venv's, or else with the host's python3.
CHECK_PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) python3),$(PYTHON))
gpu-check:
	PYTHONPATH=service$${PYTHONPATH:+:$$PYTHONPATH} $(CHECK_PYTHON) -m loadtest.gpu.check $(ARGS)

# Fails unless the tests, of which the rehearsal is one, reach every line that only a card needs.
GPU_CODE := '*/dinserve/engines/cuda/*,*/dinserve/engines/devices.py'
gpu-coverage: $(VENV)/.developing redis-server
	$(BIN)/coverage run -m pytest tests/service/gpu tests/model_export/test_exactness.py
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report --show-missing --fail-under 100 --include $(GPU_CODE)

# Without these, the tests of the Redis tier and of the page skip, or fail if CI is set.
redis-server chromium:
	@command -v $@ >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq && apt-get install -qq --no-install-recommends $@; } \
		|| { [ $@ = redis-server ] && command -v brew >/dev/null && brew install redis; } \
		|| echo "Install $@ to run all the tests."

# Pins what is installed, after `pip install --upgrade` of whatever should move.
constraints: $(VENV)/.developing
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serving: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.developing: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.serving
