"""Starts SGLang on a CPU that none of its kernels support. Each of its processes imports this file."""

import importlib.machinery
import runpy
import sys
import types


class Absent(types.ModuleType):
    """Stands for `sgl_kernel`, which SGLang imports but does not call with these options."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments, **keywords):
        raise NotImplementedError(f"{self.__name__} is not installed")


class AbsentKernels:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "sgl_kernel":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        """There is nothing to run."""


sys.meta_path.append(AbsentKernels())

from sglang.srt.plugins.hook_registry import HookRegistry, HookType  # noqa: E402

# SGLang tells NIXL that its cache is GPU memory even on a CPU, and the plugin refuses that.
HookRegistry.register(
    "sglang.srt.disaggregation.nixl.transport._mem_kind", lambda _: "DRAM", HookType.REPLACE
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
