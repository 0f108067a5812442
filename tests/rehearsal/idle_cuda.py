"""Builds `idle_cuda.c`, and gives the environment in which torch takes it for a GPU."""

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
    (nvidia,) = importlib.util.find_spec("nvidia").submodule_search_locations
    toolkit = next(Path(nvidia).glob("cu1*"))
    libraries = [path for pattern in LIBRARIES for path in toolkit.glob(f"lib/{pattern}")]
    exported = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    names = re.findall(r" T (cu(?:da|blas)\w+|__cuda(?:Launch|GetKernel)\w*)", exported)
    names += re.findall(r"\bcu[A-Z]\w+", (toolkit / "include/cuda.h").read_text())
    rest = folder / "rest.c"
    rest.write_text("int count_launch(void);\n" + "".join(map(_stub, set(names))))
    library = folder / "libcuda.so.1"
    # Triton's wheel has the `crt` headers that the runtime's include.
    triton = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{toolkit}/include"]
    sources = [Path(__file__).with_suffix(".c"), rest]
    subprocess.run(["cc", *options, f"-I{triton}", *sources, "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder)}


def _stub(name):
    """Return the C source of a call that succeeds, unless `idle_cuda.c` defines it."""
    status = "count_launch()" if LAUNCH.fullmatch(name) else "0"
    return f"__attribute__((weak)) int {name}() {{ return {status}; }}\n"
