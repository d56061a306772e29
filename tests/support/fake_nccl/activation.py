"""The `sitecustomize` of a job on the stand-in, which it installs during `import torch`."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

_C10D = "torch.distributed.distributed_c10d"


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        if self.name == _C10D:
            from _fake_nccl import operators

            operators.install_bindings()
        super().exec_module(module)
        if self.name == "torch":
            from _fake_nccl import autograd, cuda, operators, tensors

            for part in (cuda, tensors, autograd, operators):
                part.install()


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in ("torch", _C10D) else None
        if spec is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
