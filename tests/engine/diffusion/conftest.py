import pytest

from tests.engine.diffusion import forks
from tests.harness.child import Child


@pytest.fixture(scope="session")
def runtime():
    """`runtime(function, *args)` is what the function returns in a new worker of SGLang's diffusion runtime.

    With `ranks`, it is a list of what each worker returns.
    """
    with Child(fresh=True) as child:
        child.call(forks.preload)
        yield lambda function, *args, **options: child.call(forks.run, function, args, **options)
