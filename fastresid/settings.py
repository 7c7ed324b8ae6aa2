"""How a call is run, as against what it computes."""

from typing import Any, NamedTuple


class Settings(NamedTuple):
    """A verb or command makes one from its keywords, and passes it on whole. A reader is given the encoding alone."""

    device: Any = None  # "auto", "cpu", "gpu" or one of JAX's devices
    threads: int | None = None
    encoding: str | None = None  # of text files
