"""A function under `torch.compile` runs as plain torch, unless the user has asked for compilation."""

import pytest

from tests.harness import in_child, models


def _compiles(model, options):
    import torch
    from sglang.srt import runtime_context
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    torch._dynamo.config.disable = False
    runtime_context.publish(ServerArgs(model_path=model, **options), role="scheduler")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)).item() == 2
    return bool(graphs)


@pytest.mark.parametrize("asked", [False, True])
def test_nothing_is_compiled_unless_the_user_asks(asked):
    env = {"TORCHDYNAMO_DISABLE": "0"}
    assert in_child(_compiles, models.llama(), {"enable_torch_compile": asked}, env=env) == asked
