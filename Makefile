PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml))
GPU_TESTS := tests/devices/test_hardware.py tests/devices/test_hardware_kernels.py \
	tests/conformance/test_backends.py
GPU_WORKERS ?= 4

.PHONY: demo test gpu test-gpu lint packaging sweep sweep-convert sweep-lora sweep-tp bench bench-ranks bench-gpu

demo: $(VENV)/.dev
	$(BIN)/loadstone run HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4 --prompt "Why is the sky blue?"

# Idle OpenMP threads spin by default, on a core that the other worker needs.
test: $(VENV)/.dev
	LOADSTONE_DEVICE=cpu OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# The two time limits add up to less than ten minutes. The workers compile kernels in parallel.
# The benchmark runs even if a test fails, because time on a GPU may be hard to get again.
gpu: $(VENV)/.dev
	status=0; export HF_HUB_OFFLINE=1; \
	OMP_WAIT_POLICY=PASSIVE timeout --signal=INT --kill-after=10 270 \
		$(BIN)/python -m pytest -q -rfEs -n $(GPU_WORKERS) $(GPU_TESTS) || status=1; \
	$(BIN)/python -m benchmarks.gpu --shape smollm2-1.7b --seconds 290 \
		--device $${LOADSTONE_TEST_DEVICE:-auto} $(ARGS) || status=1; \
	exit $$status

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -rs $(GPU_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

packaging:
	$(PYTHON) tests/packaging/check.py

sweep: $(VENV)/.dev
	$(BIN)/python -m tests.sweep $(ARGS)

sweep-convert: $(VENV)/.dev
	$(BIN)/python -m tests.saving.sweep $(ARGS)

sweep-lora: $(VENV)/.dev
	$(BIN)/python -m tests.lora.sweep $(ARGS)

sweep-tp: $(VENV)/.dev
	$(BIN)/python -m tests.tp.sweep $(ARGS)

# The peers get an environment of their own: transformers imports torchao wherever it finds it.
bench: $(VENV)-bench/.bench
	$(VENV)-bench/bin/python -m benchmarks.load $(ARGS)

bench-ranks: $(VENV)-bench/.bench
	$(VENV)-bench/bin/python -m benchmarks.ranks $(ARGS)

bench-gpu: $(VENV)-bench/.bench
	$(VENV)-bench/bin/python -m benchmarks.gpu $(ARGS)

# The tests run only tiny models in llama.cpp, which compiles much sooner without optimisation.
# Without GGML_NATIVE, it rounds alike on every x86 processor.
$(VENV)/.dev: export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0

$(VENV)/.dev $(VENV)-bench/.bench: pyproject.toml setup.py constraints.txt $(wildcard native/*) \
		$(PLUGINS:%=%pyproject.toml)
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[$(subst .,,$(@F))]" $(PLUGINS:%=--editable %)
	@# The reference for the Meta and FMS layouts. Its own pins would replace torch.
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --no-deps ibm-fms
	touch $@
