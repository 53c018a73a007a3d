"""Installs vLLM or SGLang without its GPU kernels, beside this Python: install.py NAME==VERSION"""

import re
import subprocess
import sys
from importlib.metadata import requires

_FOR_GPUS = re.compile(
    r"cuda|nvidia|torch(?!_c_dlpack)|flash|tilelang|triton|kernel|sgl-|quack|humming|tokenspeed|tvm"
    r"|deep.?(?:gemm|ep)|fastsafetensors|instanttensor|tml-renderers",
    re.IGNORECASE,
)


def install(*arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *arguments], check=True)


install("--no-deps", sys.argv[1])
needed = (each for each in requires(sys.argv[1].partition("=")[0]) if "extra ==" not in each)
install("torch==2.13.0", *(each for each in needed if not _FOR_GPUS.search(each)))
