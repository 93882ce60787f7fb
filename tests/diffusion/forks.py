"""Runs in a process that imports the diffusion runtime once, and forks a worker for each test."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import dill

from tests.harness import ON_GPU, cold_cuda


def preload():
    gc.disable()
    if ON_GPU:
        cold_cuda.answer_from_memory()
    importlib.import_module("tests.diffusion.tiny")
    hooks = importlib.import_module("sglang_xpu.host.diffusion.hooks")
    hooks.ledger.survey(hooks.features.__name__)  # imports every seam's target
    gc.freeze()
    gc.enable()


def run(function, args, ranks=None, env=None):
    context, pipes, workers = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks or 1):
                ours, theirs = context.Pipe()
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks or 1, "TEST_FOLDER": folder}
                workers.append(context.Process(target=_work, args=(theirs, place | (env or {}), function, args)))
                workers[-1].start()
                theirs.close()
                pipes.append(ours)
            results = {}
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                for pipe in multiprocessing.connection.wait(waiting):
                    results[pipe], failure = dill.loads(pipe.recv_bytes())
                    if failure:
                        raise RuntimeError(failure)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    return [results[pipe] for pipe in pipes] if ranks else results[pipes[0]]


def _work(pipe, env, function, args):
    os.environ.update({name: str(value) for name, value in env.items()})
    cold_cuda.warm_up()
    try:
        pipe.send_bytes(dill.dumps((function(*args), None)))
    except BaseException:
        pipe.send_bytes(dill.dumps((None, traceback.format_exc())))
    pipe.poll(None)  # the other ranks may still need this one
