"""The kinds of term. Every module here is imported, so a new kind needs no more than its own."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
