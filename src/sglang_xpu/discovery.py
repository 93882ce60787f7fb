"""Finds the modules of a package, so that a new op or feature is one new file and no list to edit."""

import pkgutil
import sys


def submodules(package: str) -> list[str]:
    """The full names of an imported package's public modules and packages, in order."""
    found = pkgutil.iter_modules(sys.modules[package].__path__)
    return sorted(f"{package}.{module.name}" for module in found if not module.name.startswith("_"))
