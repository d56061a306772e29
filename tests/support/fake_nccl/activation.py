"""The `sitecustomize` of a job on the stand-in, which it installs as `import torch` ends."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from _fake_nccl import autograd, cuda, operators, tensors

        for part in (cuda, tensors, autograd, operators):
            part.install()


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name == "torch" else None
        if spec is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
