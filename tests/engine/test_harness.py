import psutil
import pytest

from tests.harness import EngineError, models, serve


def test_a_worker_s_crash_reaches_the_test_and_leaves_no_process():
    def sabotage(scheduler):
        scheduler.run_batch = lambda *args, **kwargs: 1 / 0

    with serve(models.llama()) as engine:
        workers = engine.get_all_child_pids()
        engine.in_workers(sabotage)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            engine.compare([None])
    assert workers and not any(map(psutil.pid_exists, workers))
