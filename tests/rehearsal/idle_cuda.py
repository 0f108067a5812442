"""Build `idle_cuda.c`, a stand-in for the CUDA driver that torch takes for a real GPU."""

import importlib.util
import re
import subprocess
from pathlib import Path

LIBRARIES = ("libcudart.so.*", "libcublas.so.*", "libcublasLt.so.*")
# The calls that queue work on the device. `idle_cuda.c` counts the copies itself.
LAUNCH = re.compile(
    r"(__cuda|cuda|cu)Launch(Cooperative)?Kernel\w*|cu(da)?Memset\w*|cublasLtMatmul"
    r"|cublas[A-Z]*([Gg]emm|gemv|[Dd]ot|trsm)\w*"
)


def build(folder):
    """Compile the stand-in CUDA driver into `folder`, and return the variables that preload it.

    Every function of the driver, the runtime and cuBLAS that `idle_cuda.c` does not define gets a
    generated definition that only reports success.
    """
    (nvidia,) = importlib.util.find_spec("nvidia").submodule_search_locations
    toolkit = next(Path(nvidia).glob("cu1*"))
    libraries = [path for pattern in LIBRARIES for path in toolkit.glob(f"lib/{pattern}")]
    exported = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    names = re.findall(r" T (cu(?:da|blas)\w+|__cuda(?:Launch|GetKernel)\w*)", exported)
    names += re.findall(r"\bcu[A-Z]\w+", (toolkit / "include/cuda.h").read_text())
    stubs = folder / "stubs.c"
    stubs.write_text("int count_launch(void);\n" + "".join(map(_stub, set(names))))
    library = folder / "libcuda.so.1"
    # The CUDA runtime's headers include `crt` headers that only Triton's wheel has.
    triton = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{toolkit}/include"]
    sources = [Path(__file__).with_suffix(".c"), stubs]
    subprocess.run(["cc", *options, f"-I{triton}", *sources, "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder)}


def _stub(name):
    """Return C source for a function that succeeds. It is weak, so `idle_cuda.c` can override."""
    status = "count_launch()" if LAUNCH.fullmatch(name) else "0"
    return f"__attribute__((weak)) int {name}() {{ return {status}; }}\n"
