PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint sweep bench

demo: $(VENV)/.dev
	$(BIN)/loadstone run HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4 --prompt "Why is the sky blue?"

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(VENV)/.dev
	$(BIN)/python -m tests.sweep $(ARGS)

# The peers get an environment of their own: transformers imports torchao wherever it finds it.
bench: $(VENV)-bench/.bench
	$(VENV)-bench/bin/python -m benchmarks.load $(ARGS)

$(VENV)/.dev $(VENV)-bench/.bench: pyproject.toml constraints.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$(subst .,,$(@F))]"
	@# The reference for the Meta and FMS layouts. Its own pins would replace torch.
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --no-deps ibm-fms
	touch $@
