"""Runs one of SGLang's programs on PyTorch's plain operations: sglang_on_cpu.py MODULE ...

Its package on PyPI imports kernels for CUDA, which it never calls on a CPU.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

_KERNELS = ("sgl_kernel", "torchvision._meta_registrations")


class _StandIns:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(_KERNELS) else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _StandIns())  # also in the processes that it spawns

if __name__ == "__main__":
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
