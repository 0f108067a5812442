PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Python 3.12 with the newest megatron-core that we support.
NEWEST := .venv-newest
NEWEST_DESIGNS := qwen3_5_moe deepseek_v3 gpt_oss gemma3
# torch's CUDA build, for a GPU that does nothing.
REHEARSAL := .venv-rehearsal
REHEARSED_BY_HAND := family or quick_start or 9B
# Transformer Engine's Python layer, without its compiled kernels.
TE := .venv-te
PYTEST := pytest -q --numprocesses 2

.PHONY: demo test test-slow test-newest test-te test-gpu rehearse rehearse-families lint

# Images often set it, and each of the tests' many processes would then compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# Two tests at a time, on a thread each.
test test-slow test-newest test-te rehearse rehearse-families: export OMP_NUM_THREADS := 1

demo: $(VENV)/installed
	rm -rf runs/quickstart
	$(BIN)/megatron-rl train configs/quickstart.yaml

test: $(VENV)/installed
	$(BIN)/$(PYTEST) --dist loadfile

# Needs root and Debian's slurm-wlm.
test-slow: $(VENV)/installed
	$(BIN)/$(PYTEST) --dist loadgroup -m 'slow and not extra'

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/$(PYTEST) tests/trainer/test_layouts.py tests/checkpoint/test_resume.py tests/model/test_balancing.py \
		$(patsubst %,tests/model/test_families_in_layouts.py::test_every_gradient_is_transformers[%],$(NEWEST_DESIGNS))

test-te: $(TE)/installed
	TRANSFORMER_ENGINE_ON_CPU=1 $(TE)/bin/$(PYTEST) -m te tests/te

# On this machine's own torch and Transformer Engine. First: pip install -e '.[test]'
test-gpu:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -rsfP -m gpu --numprocesses auto --maxprocesses 14 \
		$(patsubst %,tests/gpu/test_%.py,attention kernels logprobs delta_rule verify layouts sampling commands)
	@if $(PYTHON) -c 'import torch; exit(not torch.cuda.is_available())'; then \
		for model in qwen3-1.7b moe-small; do \
			$(PYTHON) tools/benchmarks/step.py --model tools/models/$$model --dtype bfloat16 \
				--groups 8 --length 960 --token-budget 8192 --micro-batches 2 || exit; \
		done; \
	else echo 'SKIPPED the step benchmarks: they need a GPU'; fi

# Needs a C compiler.
rehearse: $(REHEARSAL)/installed
	$(REHEARSAL)/bin/$(PYTEST) --dist loadgroup -rP -m rehearsal -k 'not ($(REHEARSED_BY_HAND))' tests/rehearsal

# The families that have no recipe, the LoRA recipe and the quick start.
rehearse-families: $(REHEARSAL)/installed
	$(REHEARSAL)/bin/$(PYTEST) -rP -m rehearsal -k '$(REHEARSED_BY_HAND)' tests/rehearsal

include tools/servers/servers.mk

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

$(REHEARSAL)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(REHEARSAL)
	$(REHEARSAL)/bin/pip install --quiet --no-compile --constraint constraints.txt torch==2.14.1 --editable '.[test,fla]'
	touch $@

# conda-forge has a small CPU build of torch for Python 3.12.
$(NEWEST)/installed: pyproject.toml constraints.txt
	rm -rf $(NEWEST)
	micromamba create --quiet --yes --prefix ./$(NEWEST) --channel conda-forge python=3.12 pytorch-cpu=2.13 pip
	$(NEWEST)/bin/pip install --quiet megatron-core==0.21.0 \
		$$(grep -E '^(transformers|pydantic|typer)==' constraints.txt) --editable '.[test]'
	touch $@

# megatron-core 0.18 is the newest that leaves Transformer Engine's experts unmarked as split, so
# these tests fail if we do not mark them. The wheel does not declare what its Python layer imports.
$(TE)/installed: pyproject.toml constraints.txt
	rm -rf $(TE)
	micromamba create --quiet --yes --prefix ./$(TE) --channel conda-forge python=3.12 pytorch-cpu=2.13 pip
	$(TE)/bin/pip install --quiet megatron-core==0.18.2 transformer-engine==2.20.2 triton==3.9.0 \
		einops==0.8.2 nvdlfw-inspect==0.2.2 onnx==1.24.0 onnxscript==0.7.2 \
		$$(grep -E '^(transformers|pydantic|typer)==' constraints.txt) --editable '.[test]'
	touch $@
