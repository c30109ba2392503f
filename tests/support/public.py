"""Walks the public names, for the list that pins them and for the API reference."""

import inspect

PACKAGES = [
    "",
    ".accelerator",
    ".accelerator.real_accelerator",
    ".analyzer",
    ".cli",
    ".comm",
    ".launcher",
    ".logging",
    ".testing",
]
MODULES = [f"rankwise{suffix}" for suffix in PACKAGES]


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("rankwise")]
    for name in sorted({name for base in own for name in vars(base)}):
        if not name.startswith("_") or name in ("__init__", "__len__", "__getitem__"):
            yield name, inspect.getattr_static(cls, name)


def signature(function):
    """Without annotations, which may change."""

    def plain(parameter):
        default = parameter.default
        is_constant = hasattr(default, "name") and hasattr(default, "value")  # torch prints these its own way
        return parameter.replace(annotation=parameter.empty, default=default.name if is_constant else default)

    return str(
        inspect.Signature([plain(parameter) for parameter in inspect.signature(function).parameters.values()])
    )
