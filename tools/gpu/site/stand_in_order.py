"""Keeps the stand-in for sgl_kernel behind the rig's finder, so that the rig's hooks reach its modules too."""

import functools
import sys


def go_last(stand_in):
    install = stand_in.install

    @functools.wraps(install)
    def install_last():
        install()
        if stand_in.installed():
            sys.meta_path.remove(stand_in._finder)
            sys.meta_path.append(stand_in._finder)

    stand_in.install = install_last


HOOKS = {"sglang_xpu.integration.core.stand_in": go_last}
