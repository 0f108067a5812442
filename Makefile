# Each target builds the environment that it needs. `.ci/run` runs the targets that CI requires.
PYTHON ?= python3
# The main environment has the CPU build of torch and the oldest megatron-core that we support.
VENV := .venv
BIN := $(VENV)/bin
# This environment has Python 3.12 and the newest megatron-core that we support.
NEWEST := .venv-newest
NEWEST_DESIGNS := qwen3_5_moe deepseek_v3 gpt_oss gemma3 qwen3_vl qwen4_moe glm_moe_dsa gemma4_moe nemotron_h_moe
# This environment has torch's CUDA build, which the rehearsal runs on a stand-in for a GPU.
REHEARSAL := .venv-rehearsal
REHEARSED_OUTSIDE_CI := family or quick_start or 9B
# This environment has Transformer Engine's Python layer, without its compiled kernels.
TE := .venv-te
PYTEST := pytest -q --numprocesses 2
# Many tests wait for a timeout or for another process, so a third worker keeps two cores busy.
PYTEST_WITH_WAITS := pytest -q --numprocesses 3
# This test's 512 processes would starve those of any test beside it.
RUNS_ALONE := control_plane_of_512_ranks

.PHONY: demo test test-slow test-newest test-te test-gpu rehearse rehearse-families lint

# Container images often set this variable. Every process that a test starts would then compile
# its imports again, in the environments that are installed with --no-compile.
unexport PYTHONDONTWRITEBYTECODE

# Several tests run at a time, so each gets one thread.
test test-slow test-newest test-te rehearse rehearse-families: export OMP_NUM_THREADS := 1

# Run the quick start.
demo: $(VENV)/installed
	rm -rf runs/quickstart
	$(BIN)/megatron-rl train configs/quickstart.yaml

# Run the fast tests.
test: $(VENV)/installed
	$(BIN)/$(PYTEST_WITH_WAITS) --dist loadfile

# Run the launchers, injected faults, learning runs and other slow tests.
# This needs root and Debian's slurm-wlm.
test-slow: $(VENV)/installed
	$(BIN)/$(PYTEST_WITH_WAITS) --dist loadgroup -m 'slow and not extra' -k 'not $(RUNS_ALONE)'
	$(BIN)/pytest -q -m slow -k $(RUNS_ALONE) tests/launch/test_large_jobs.py

# Run the tests that depend most on Megatron again, on its newest release.
test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/$(PYTEST) -m 'not slow or xdist_group(name="families")' \
		tests/trainer/test_layouts.py tests/checkpoint/test_resume.py tests/model/test_balancing.py \
		tests/chat/test_turn_tokens.py::test_a_mistral_folder_works_where_mistral_common_is_installed \
		$(patsubst %,tests/model/test_families_in_layouts.py::test_every_gradient_is_transformers[%],$(NEWEST_DESIGNS))
	$(NEWEST)/bin/$(PYTEST) -m slow -k kill tests/checkpoint/test_resume.py

# Train on Transformer Engine's layers, with torch in the place of its compiled kernels.
test-te: $(TE)/installed
	TRANSFORMER_ENGINE_ON_CPU=1 $(TE)/bin/$(PYTEST) -m te tests/te

# Test on a real GPU, with the machine's own torch and Transformer Engine.
# First run: pip install -e '.[test]'
# The slowest tests come first. They keep all cores busy, so each compiles in its own process alone.
test-gpu:
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
		$(PYTHON) -m pytest -q -rsfP -m gpu --numprocesses auto --maxprocesses 14 \
		$(patsubst %,tests/gpu/test_%.py,verify recurrences kernels layouts objectives sampling commands attention logprobs)
	@if $(PYTHON) -c 'import torch; exit(not torch.cuda.is_available())'; then \
		for model in qwen3-1.7b moe-small; do \
			$(PYTHON) tools/benchmarks/step.py --model tools/models/$$model --dtype bfloat16 \
				--groups 8 --length 960 --token-budget 8192 --micro-batches 2 || exit; \
		done; \
	else echo 'SKIPPED the step benchmarks: they need a GPU'; fi

# Run the large recipes on the stand-in GPU (see docs/gpus.md). This needs a C compiler.
rehearse: $(REHEARSAL)/installed
	$(REHEARSAL)/bin/$(PYTEST) --dist loadgroup -rP -m rehearsal -k 'not ($(REHEARSED_OUTSIDE_CI))' tests/rehearsal

# Rehearse the model families that have no recipe or that read images, LoRA and the quick start.
rehearse-families: $(REHEARSAL)/installed
	$(REHEARSAL)/bin/$(PYTEST) -rP -m rehearsal -k '$(REHEARSED_OUTSIDE_CI)' tests/rehearsal

include tools/servers/servers.mk

# Check the style, the types and the order of imports between packages.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenEnv asks for a version of fastmcp that conflicts with the Agents SDK, and for a web interface
# that its server does not need. So the extra `dev` lists what it imports.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps openenv==0.10.0
	touch $@

$(REHEARSAL)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(REHEARSAL)
	$(REHEARSAL)/bin/pip install --quiet --no-compile --constraint constraints.txt torch==2.14.1 --editable '.[test,fla]'
	touch $@

# conda-forge has a small CPU build of torch for Python 3.12.
$(NEWEST)/installed: pyproject.toml constraints.txt
	rm -rf $(NEWEST)
	micromamba create --quiet --yes --prefix ./$(NEWEST) --channel conda-forge python=3.12 pytorch-cpu=2.13 pip
	$(NEWEST)/bin/pip install --quiet --no-compile megatron-core==0.21.0 mistral-common==1.13.1 \
		$$(grep -E '^(transformers|pydantic|typer)==' constraints.txt) --editable '.[test]'
	touch $@

# megatron-core 0.18 is the newest release that does not mark Transformer Engine's expert weights as
# tensor-parallel, so on it the tests fail unless we mark them. Transformer Engine's wheel does not
# declare what its Python layer imports, so those packages are listed here.
$(TE)/installed: pyproject.toml constraints.txt
	rm -rf $(TE)
	micromamba create --quiet --yes --prefix ./$(TE) --channel conda-forge python=3.12 pytorch-cpu=2.13 pip
	$(TE)/bin/pip install --quiet --no-compile megatron-core==0.18.2 transformer-engine==2.20.2 \
		triton==3.9.0 einops==0.8.2 nvdlfw-inspect==0.2.2 onnx==1.24.0 onnxscript==0.7.2 \
		$$(grep -E '^(transformers|pydantic|typer)==' constraints.txt) --editable '.[test]'
	touch $@
