# Targets that test against real inference servers on a CPU. Each server has its own environment.
# They need Linux on x86-64, micromamba, `unshare` and `ip`. Building vLLM also needs g++ 12.
SERVER_TOOLS := tools/servers
SITE := lib/python3.12/site-packages

.PHONY: test-servers test-vllm test-extra test-coding-agents

test-servers test-vllm test-extra: export OMP_NUM_THREADS := 1

# Train through a real SGLang.
test-servers: $(VENV)/installed .venv-sglang/installed
	$(call test_without_network,-m 'servers and not extra' -k real_sglang tests/servers)

# Train through a real vLLM, which is first built from source.
test-vllm: $(VENV)/installed .venv-vllm/installed
	$(call test_without_network,-m servers -k real_vllm tests/servers)

# Run the learning runs and SGLang cases for which CI has no time, and the coding agents.
test-extra: $(VENV)/installed .venv-sglang/installed .venv-coding-agents/installed
	$(call test_without_network,-m extra -k 'not real_vllm')

# Play episodes of the real Codex and Claude Code programs. This needs npm.
test-coding-agents: $(VENV)/installed .venv-coding-agents/installed
	$(call test_without_network,-m extra tests/agents/test_coding_agents.py)

.venv-coding-agents/installed:
	npm install --prefix $(@D) --no-audit --no-fund --no-update-notifier \
		@openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358
	touch $@

# Download the model, and then run pytest with the given options and no network but loopback.
define test_without_network
$(BIN)/python -c 'from megatron_rl.checkpoint.source import ModelSource; \
	ModelSource.find("HuggingFaceTB/SmolLM2-135M-Instruct")'
$(SERVER_TOOLS)/isolated.sh $(BIN)/$(PYTEST) --dist loadfile $(1)
endef

# Only conda-forge has a torchvision that matches a CPU build of torch.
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

.venv-vllm/installed: $(addprefix $(SERVER_TOOLS)/,vllm.txt vllm_build.mk vllm_over_gloo.py)
	$(create_server_environment)
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.35.0 $(@D)/bin/pip download --quiet --no-deps \
		--no-binary vllm --no-build-isolation --dest $(@D) vllm==0.35.0
	tar --extract --file $(@D)/vllm-0.35.0.tar.gz --directory $(@D)
	$(MAKE) --jobs 2 --directory $(@D)/vllm-0.35.0 --file $(abspath $(SERVER_TOOLS))/vllm_build.mk \
		PREFIX=$(abspath $(@D))
	echo $(abspath $(@D))/vllm-0.35.0 > $(@D)/$(SITE)/vllm.pth
	cp $(SERVER_TOOLS)/vllm_over_gloo.py $(@D)/$(SITE)
	touch $@
