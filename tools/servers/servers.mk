# Real inference servers on a CPU, each in an environment of its own. Needs Linux on x86-64,
# micromamba, `unshare` and `ip`. vLLM also needs g++ 12.
SERVER_TOOLS := tools/servers
SITE := lib/python3.12/site-packages

.PHONY: test-servers test-vllm test-extra

test-servers test-vllm test-extra: export OMP_NUM_THREADS := 1

test-servers: $(VENV)/installed .venv-sglang/installed
	$(call test_through,-m 'servers and not extra' -k real_sglang tests/servers)

test-vllm: $(VENV)/installed .venv-vllm/installed
	$(call test_through,-m servers -k real_vllm tests/servers)

test-extra: $(VENV)/installed .venv-sglang/installed
	$(call test_through,-m extra -k 'not real_vllm')

# The model is fetched first, since the tests have no network.
define test_through
$(BIN)/python -c 'from megatron_rl.checkpoint.source import ModelSource; \
	ModelSource.find("HuggingFaceTB/SmolLM2-135M-Instruct")'
$(SERVER_TOOLS)/isolated.sh $(BIN)/$(PYTEST) --dist loadfile $(1)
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
