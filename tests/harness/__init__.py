"""The real SGLang for tests. Importing this imports neither SGLang nor transformers.

model = models.llama()
with serve(model, adapters={"a": models.adapter(model, r=4)}) as engine:
    with engine.recording() as ran:
        result = engine.compare(["a", None])
assert result.error < TOLERANCE < result.effect and ran.kernels
"""

from tests.harness import models
from tests.harness.child import EngineError, in_child
from tests.harness.engine import NO_FLAGS, serve
from tests.harness.rig import DEVICE, DTYPE, ON_GPU, TOLERANCE, plain_environment

__all__ = [
    "DEVICE",
    "DTYPE",
    "NO_FLAGS",
    "ON_GPU",
    "TOLERANCE",
    "EngineError",
    "in_child",
    "models",
    "plain_environment",
    "serve",
]
