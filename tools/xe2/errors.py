"""The two ways in which a run fails."""


class Error(Exception):
    """The interpreter refused a kernel. The message quotes the instruction, if one is to blame."""


class Unsupported(Error):
    """The interpreter does not know an instruction, a modifier, a message or a payload argument."""


class Fault(Error):
    """The kernel did something that is undefined on the hardware, or that would hang it."""
