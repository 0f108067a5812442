# Real inference servers on a CPU, each in an environment of its own. Needs Linux on x86-64,
# micromamba, `unshare` and `ip`. vLLM also needs g++ 12.
SERVER_TOOLS := tools/servers
SITE := lib/python3.12/site-packages

.PHONY: test-servers test-vllm

test-servers test-vllm: export OMP_NUM_THREADS := 1

test-servers: $(VENV)/installed .venv-sglang/installed
	$(call test_through,real_sglang)

test-vllm: $(VENV)/installed .venv-vllm/installed
	$(call test_through,real_vllm)

# The model is fetched first, since the tests have no network.
define test_through
$(BIN)/python -c 'from megatron_rl.checkpoint.source import ModelSource; \
	ModelSource.find("HuggingFaceTB/SmolLM2-135M-Instruct")'
$(SERVER_TOOLS)/isolated.sh $(BIN)/$(PYTEST) --dist loadfile -m servers -k $(1) tests/servers
endef

# conda-forge has torchvision for a CPU build of torch, which PyPI has not.
define create_server_environment
rm -rf $(@D)
micromamba create --quiet --yes --prefix ./$(@D) --channel conda-forge \
	python=3.12 pytorch-cpu=2.13 'torchvision=0.28=cpu*' pip
$(@D)/bin/pip install --quiet --no-deps --no-compile --root-user-action=ignore --requirement $<
endef

.venv-sglang/installed: $(addprefix $(SERVER_TOOLS)/,sglang.txt sgl_kernel.py)
	$(create_server_environment)
	cp $(SERVER_TOOLS)/sgl_kernel.py $(@D)/$(SITE)
	touch $@
