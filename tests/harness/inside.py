"""The part of the harness that runs in the child process and in SGLang's workers."""

import asyncio
import collections
import dataclasses
import functools
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import dill
import torch

from tests.harness import cold_cuda, rig

engine = None
_set_up = False
_broken = None
_noise = torch.Generator()

ran = {"kernels": collections.Counter(), "ops": collections.Counter(), "graphs": collections.Counter()}
ran["variants"], ran["others"] = set(), set()
_kept_open = []


def _forking(fresh):
    """Makes SGLang fork its workers unless `fresh`, because each spawned worker would import SGLang again."""
    choose = multiprocessing.set_start_method

    def choose_fork(method, force):
        choose("fork" if not fresh and (not rig.ON_GPU or cold_cuda.can_fork()) else method, force)
        print("harness: workers start by", multiprocessing.get_start_method(), flush=True)

    return mock.patch.object(multiprocessing, "set_start_method", choose_fork)


def _worker(setup):
    """Runs `setup`, and returns the function that a worker's process is to run."""
    global _set_up
    if setup:
        setup()
    _set_up = True
    return functools.partial(_work, dill.dumps(setup))


def launch(setup, options, fresh):
    global engine
    work = _worker(setup)
    from sglang.srt.entrypoints.engine import Engine

    Engine.run_scheduler_process_func = staticmethod(work)
    with _forking(fresh):
        engine = Engine(**options)


def launch_server(setup, argv):
    """Does what `python -m sglang.launch_server` does, and returns only when the server stops."""
    work = _worker(setup)
    from sglang.srt.entrypoints import http_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    arguments = prepare_server_args(argv)
    arguments.resolve_once()
    with _forking(fresh=False):
        http_server.launch_server(arguments, run_scheduler_process_func=work)


def _work(setup, *args, **kwargs):
    cold_cuda.warm_up()
    if not _set_up and (function := dill.loads(setup)):  # a spawned worker inherits nothing
        function()
    from sglang.srt.managers import scheduler

    _count_launches()
    _note_other_kernels()
    scheduler.Scheduler.handle_rpc_request = _accepting_functions(scheduler.Scheduler.handle_rpc_request)
    scheduler.run_scheduler_process(*args, **kwargs)


def _count_launches():
    """Makes this worker count its kernel launches, op calls and graph replays in `ran`."""
    from sglang_xpu import device, providers
    from sglang_xpu.ops.core import launch

    def counted(function, kind, name):
        @functools.wraps(function)
        def call(*args, **kwargs):
            ran[kind][name] += 1
            return function(*args, **kwargs)

        return call

    def count_launch(item):
        ran["kernels"][item.kernel.name] += 1
        _run_wrongly(item) if item.kernel.name == _broken else item.run()

    def through_triton(binding, grid, args, ask=launch.Binding.through_triton, **options):
        ran["variants"].add(_variant(binding, args))
        return ask(binding, grid, args, **options)

    launch.Binding.through_triton = through_triton
    choose = providers.choice

    @device.planned
    def counting_choice(name, rows=None):
        chosen = choose(name, rows)
        return chosen if chosen.run is None else dataclasses.replace(chosen, run=counted(chosen.run, "ops", name))

    providers.choice = counting_choice
    device.replan()
    _kept_open.append(launch.intercept(count_launch))
    _kept_open[-1].__enter__()
    graph = device.module().CUDAGraph if rig.ON_GPU else device.module().XPUGraph
    graph.replay = counted(graph.replay, "graphs", "replays")


def _note_other_kernels():
    from triton.runtime import interpreter, jit

    def run(kernel, *args, ask, **options):
        compiled = ask(kernel, *args, **options)
        if not kernel.fn.__module__.startswith("sglang_xpu"):
            made_for = compiled.hash if rig.ON_GPU else [each[:3] for each in compiled._parameters]
            ran["others"].add(f"{kernel.fn.__module__}.{kernel.fn.__name__} {made_for}")
        return compiled

    kind = jit.JITFunction if rig.ON_GPU else interpreter.InterpretedFunction
    kind.run = functools.partialmethod(run, ask=kind.run)


def _variant(binding, args):
    """Returns a text with everything for which Triton would compile a separate binary of this kernel."""

    def specialised(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if isinstance(value, tuple):
            return tuple(map(specialised, value))
        return value if value is None else (value == 1, value % 16 == 0)

    kernel, named = binding.kernel, zip(binding.kernel.argument_names, args, strict=True)
    kinds = {name: specialised(value) for name, value in named if name not in kernel.unspecialised}
    return f"{kernel.name} {binding.constants} {binding.options} {kinds}"


def break_kernel(name, scheduler):
    global _broken
    _broken = name
    _noise.manual_seed(0)


def _run_wrongly(launch):
    tensors = [value for value in launch.args if isinstance(value, torch.Tensor) and value.is_floating_point()]
    before = [tensor.clone() for tensor in tensors]
    launch.run()
    for tensor, old in zip(tensors, before, strict=True):
        written = (tensor != old) & ~tensor.isnan()
        if written.any():
            tensor.add_(written * 0.3 * torch.randn(tensor.shape, generator=_noise).to(tensor))


def _accepting_functions(handle):
    """Wraps the scheduler's RPC handler, so that it also runs the functions that `in_workers` sends."""

    def handle_ours_too(scheduler, request):
        from sglang.srt.managers.io_struct import RpcReqOutput

        if request.method != "harness":
            return handle(scheduler, request)
        folder = Path(request.parameters["folder"])
        try:
            reply = dill.dumps((dill.loads((folder / "function").read_bytes())(scheduler), None))
        except BaseException:
            reply = dill.dumps((None, traceback.format_exc()))
        (folder / f"{os.getpid()}.reply").write_bytes(reply)
        scheduler.tp_group.barrier()
        return RpcReqOutput(success=True, message="")

    return handle_ours_too


def in_workers(function):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "function").write_bytes(dill.dumps(function))
        engine.collective_rpc("harness", folder=folder)
        files = [Path(folder, f"{pid}.reply") for pid in engine.get_all_child_pids()]
        replies = [dill.loads(file.read_bytes()) for file in files if file.exists()]
    if failures := [failure for _, failure in replies if failure]:
        raise RuntimeError(f"In a worker:\n{failures[0]}")
    return [value for value, _ in replies]


def with_engine(function, *args):
    return function(engine, *args)


def method(name, args, kwargs):
    return getattr(engine, name)(*args, **kwargs)


def together(requests):
    async def ask(request):
        try:
            return await engine.async_generate(**request)
        except Exception as error:
            return str(error)

    async def ask_all():
        return await asyncio.gather(*map(ask, requests))

    return engine.loop.run_until_complete(ask_all())


def counts(scheduler):
    return ran


def specs(scheduler):
    from sglang_xpu.integration.core.layers import Layers

    runner = scheduler.tp_worker.model_runner
    return Layers(runner.model, runner.model_config, runner.lora_manager).specs()


def checked_variants(scheduler):
    """Returns the variants that the self-check launches for this worker's model."""
    from sglang_xpu import ops
    from sglang_xpu.ops.core import launch
    from sglang_xpu.ops.core.cases import Maker

    found, layers = set(), specs(scheduler)
    with launch.intercept(lambda item: found.add(_variant(item.binding, item.args))):
        for op in ops.declared().values():
            for case in op.checked_cases(layers):
                op.triton(**case.build(Maker(rig.DEVICE, case.dtype)))
    return found
