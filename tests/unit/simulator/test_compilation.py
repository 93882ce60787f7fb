import pytest
import torch

pytestmark = pytest.mark.simulator


def twice(x):
    return x * 2


@pytest.fixture
def x():
    return torch.ones(1, device="xpu")


def test_a_compiled_function_or_module_needs_ocloc_for_a_device_tensor(x):
    compiled = torch.compile(dynamic=True)(twice)
    assert compiled(x.cpu()).item() == 2
    with pytest.raises(RuntimeError, match=r"test_compilation\.twice .* 'ocloc'"):
        compiled(x=x)
    layer = torch.nn.ReLU()
    with pytest.raises(RuntimeError, match=r"ReLU\.forward .* 'ocloc'"):
        torch.compile(layer)(x)
    assert layer(x).item() == 1


@pytest.mark.parametrize(
    "off", [lambda: torch.compiler.set_stance("force_eager"), lambda: torch._dynamo.config.patch(disable=True)]
)
def test_compilation_can_be_turned_off_later(x, off):
    compiled = torch.compile(twice)
    with off():
        assert compiled(x).item() == 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: torch.compile(function, disable=True),
        lambda function: torch.compile(torch.compiler.disable(function)),
        lambda function: torch.compiler.disable(torch.compile(function)),
        lambda function: torch.compile(function, backend="eager"),
    ],
)
def test_what_never_reaches_inductor_runs(x, wrap):
    result = wrap(twice)(x)
    assert (result.device, result.item()) == (x.device, 2)


def test_spir_v_needs_no_ocloc(x, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_XPU_KERNEL_FORMAT", "spv")
    assert torch.compile(twice)(x).item() == 2


def test_another_back_end_is_given_a_graph_of_host_tensors():
    graphs = []
    assert torch.compile(twice, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1)).item() == 2
    assert len(graphs) == 1
