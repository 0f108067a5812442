# Build vLLM for a CPU. Run this in its unpacked sdist.
# PREFIX is the conda environment with torch.
#
# On x86, vLLM's own build fetches oneDNN and triton-cpu from GitHub. This file follows its build for
# other CPUs, which needs neither: it uses torch's matrix products and a runner without Triton.
SOURCES := cpu_attn torch_bindings cpu_fused_moe sgl-kernels/fla activation block_table cpu_isa \
	dynamic_4bit_int_moe_cpu fp8_quant input_batch layernorm mamba_cpu mla_decode pos_encoding \
	sampling_kernels spec_decode_utils utils
OBJECTS := $(SOURCES:%=csrc/cpu/%.o)
CXXFLAGS := -std=c++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c \
	-DVLLM_CPU_EXTENSION -DVLLM_STANDALONE_CPU_MRV2 -DVLLM_NUMA_DISABLED -Icsrc \
	$(addprefix -I$(PREFIX)/include,/ /torch/csrc/api/include /python3.12)

vllm/_C.abi3.so: $(OBJECTS)
	$(CXX) -shared -fopenmp -o $@ $^ -L$(PREFIX)/lib -Wl,-rpath,$(PREFIX)/lib -ltorch_cpu -lc10
	ln -sf _C.abi3.so vllm/_C_AVX2.abi3.so

$(OBJECTS): %.o: %.cpp torch.h.gch patched
	$(CXX) $(CXXFLAGS) -include torch.h -c -o $@ $<

# Precompile torch's headers, which would otherwise take most of each file's compile time.
torch.h.gch:
	echo '#include <torch/all.h>' > torch.h
	$(CXX) $(CXXFLAGS) -x c++-header -o $@ torch.h

# These edits to vLLM's source, in order:
# - use only the AVX2 kernels, on any processor;
# - allow the runner without Triton on x86 (two edits);
# - leave out oneDNN's operators;
# - compile attention only for heads of size 64, and not for twelve sizes;
# - repack the experts' weights after every load. vLLM packs them for its CPU kernel only at the
#   first load, and so computes wrong values after a reload.
patched:
	grep -rlF --include='*.py' torch.cpu._is_ vllm | \
		xargs sed -Ei 's/torch\.cpu\._is_(avx512|amx)\w*_supported\(\)/False/g'
	sed -i 's/cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/False:/' vllm/platforms/cpu.py
	sed -i 's/\(return not HAS_TRITON\) and cls.get_cpu_architecture() != CpuArchEnum.X86/\1/' vllm/platforms/cpu.py
	sed -i '/^  \/\/ Quantization$$/,/^#endif/d' csrc/cpu/torch_bindings.cpp
	sed -i 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [64]/; s/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' \
		csrc/cpu/generate_cpu_attn_dispatch.py
	sed -i 's/^    \( *self.moe_kernel.fused_experts.process_weights_after_loading\)/\1/' \
		vllm/model_executor/layers/fused_moe/unquantized_fused_moe_method.py
	$(PREFIX)/bin/python csrc/cpu/generate_cpu_attn_dispatch.py
	touch $@
