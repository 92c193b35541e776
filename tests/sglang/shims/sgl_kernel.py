"""Stands in for SGLang's compiled kernels, which it imports even where it calls none."""


def __getattr__(name):
    def missing(*_, **__):
        raise NotImplementedError(f"these tests run without sgl_kernel, and {name} was called")

    if name.startswith("__"):
        raise AttributeError(name)
    return missing
