import logging
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing
from contextvars import copy_context
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from pipeline.errors import InputError, PipelineError
from pipeline.utils.execution import Resources, job_progress
from pipeline.utils.parallel import job_queue, jobs, worker_count
from pipeline.utils.parallel.jobs import is_worker_process, map_jobs, run_jobs, start_job, use_workers
from pipeline.utils.parallel.timing import JobClock, Timing
from pipeline.utils.threads import get_cpu_count, limit_native_threads
from processes import wait_until


@pytest.fixture(autouse=True, scope="module")
def disable_fork_delay():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(jobs, "FORK_DELAY_SECONDS", 0)
        yield


def run_in_worker(job):
    with start_job(job) as future:
        pass
    return future.result()


def raise_error(error):
    raise error


@settings(max_examples=8)
@given(st.integers(1, 3), st.lists(st.lists(st.integers(), max_size=4), max_size=4))
def test_nested_results_keep_their_order(process_count, rows):
    with use_workers(process_count):
        actual = map_jobs(lambda row: map_jobs(lambda value: -value, row), rows)
    assert actual == [[-value for value in row] for row in rows]


def test_nested_jobs_never_exceed_worker_count():
    def get_interval(_):
        start = time.monotonic()
        time.sleep(0.03)
        return start, time.monotonic()

    with use_workers(2):
        intervals = np.concatenate(map_jobs(lambda _: map_jobs(get_interval, range(4)), range(4)))
    assert max(np.sum((intervals[:, 0] <= start) & (start < intervals[:, 1])) for start, _ in intervals) <= 2


def test_jobs_run_concurrently_on_one_thread_each(tmp_path):
    def wait_for_all_jobs(index):
        (tmp_path / str(index)).touch()
        wait_until(lambda: all((tmp_path / str(other)).exists() for other in range(3)))
        return os.getpid(), get_cpu_count()

    with use_workers(3):
        pids, thread_counts = zip(*map_jobs(wait_for_all_jobs, range(3)), strict=True)
    assert len(set(pids)) == 3
    assert thread_counts == (1, 1, 1)
    assert [pid for pid in pids if psutil.pid_exists(pid)] == [os.getpid()]


def test_worker_is_reused_for_small_jobs_and_shares_large_table(monkeypatch):
    monkeypatch.setattr(job_queue, "_MAX_PICKLE_BYTES", 100_000)
    table = np.zeros(100_000)
    with use_workers(2):
        first_pid = run_in_worker(os.getpid)
        assert run_in_worker(os.getpid) == first_pid != os.getpid()
        assert run_in_worker(lambda: (is_worker_process(), table.ctypes.data)) == (True, table.ctypes.data)


def test_small_tensor_is_pickled_and_large_tensor_is_not():
    with closing(job_queue.JobQueue.create(1)) as queue:
        assert not queue.store_jobs([partial(sum, torch.zeros(1).expand(2**30))])
    with closing(job_queue.JobQueue.create(1)) as queue:
        assert queue.store_jobs([partial(sum, torch.ones(3))])
        assert queue.load_jobs()[0]() == 3


def test_pinned_jobs_run_in_calling_process():
    with use_workers(2):
        results = run_jobs([lambda index=index: (index, os.getpid()) for index in range(4)], pinned=[1, 3])
    assert [index for index, _ in results] == [0, 1, 2, 3]
    assert results[1][1] == results[3][1] == os.getpid()


def test_other_thread_runs_jobs_sequentially():
    pids = []
    with use_workers(2):
        thread = threading.Thread(target=copy_context().run, args=[lambda: pids.append(run_in_worker(os.getpid))])
        thread.start()
        thread.join()
    assert pids == [os.getpid()]


def test_parent_emits_warnings_and_log_records_of_worker(caplog):
    def job():
        warnings.warn("from the worker", RuntimeWarning, stacklevel=1)
        logging.getLogger("pipeline.test").warning("process %d", os.getpid())
        return os.getpid()

    logging.getLogger("pipeline.test").addHandler(caplog.handler)
    with use_workers(2), pytest.warns(RuntimeWarning, match="from the worker"):
        pid = run_in_worker(job)
    logging.getLogger("pipeline.test").removeHandler(caplog.handler)
    assert pid != os.getpid()
    assert f"process {pid}" in caplog.messages


def test_parent_raises_error_of_worker_and_continues():
    with use_workers(2):
        with pytest.raises(InputError, match="invalid column"):
            run_in_worker(lambda: raise_error(InputError("invalid column")))
        assert map_jobs(abs, [-1, -2, -3]) == [1, 2, 3]


def test_killed_worker_raises_error_that_names_setting():
    with use_workers(2), pytest.raises(PipelineError, match="lower `workers`"):
        run_in_worker(lambda: is_worker_process() and os.kill(os.getpid(), signal.SIGKILL))


def test_error_in_parent_kills_running_worker():
    children = set(psutil.Process().children())
    with pytest.raises(InputError), use_workers(2), start_job(lambda: time.sleep(600 * is_worker_process())):
        raise InputError("invalid column")
    assert set(psutil.Process().children()) <= children


def test_blas_limit_lasts_until_last_overlapping_block_exits():
    def get_blas_limits():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first, second = limit_native_threads(), limit_native_threads()
    with threadpool_limits(2, user_api="blas"):
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert min(get_blas_limits()) == 1
        assert get_blas_limits() == {2}


@pytest.mark.parametrize(("limit", "cell_count", "expected"), [("max", 10, 3), (2**33, 10**6, 3), (2**32, 10**8, 1)])
def test_default_worker_count_fits_container_memory(tmp_path, monkeypatch, limit, cell_count, expected):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(worker_count, "_CGROUP_MEMORY_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert worker_count.choose_worker_count(cell_count) == expected


def test_parallel_items_share_time_limit_by_cost():
    def get_seconds(_, resources):
        return resources.deadline.remaining_seconds

    assert Resources.from_time_limit(1e6).map(get_seconds, "ab", [1, 3]) == pytest.approx([0.25e6, 1e6], rel=1e-3)
    with use_workers(2):
        seconds = Resources.from_time_limit(1e6).map(get_seconds, "abcd")
    assert seconds == pytest.approx([0.5e6, 0.5e6, 1e6, 1e6], rel=1e-3)


def test_progress_of_nested_items_is_fraction_of_all_items():
    fractions = []
    with job_progress.set(fractions.append):
        Resources().map(lambda _, resources: resources.map(lambda *_: job_progress.get()(0.5), "ab"), "ab")
    assert sorted(set(fractions)) == [index / 8 for index in range(8)]


def test_critical_path_counts_only_longest_job_of_batch(monkeypatch):
    clock = JobClock()
    monkeypatch.setattr(time, "process_time", lambda: 6.0)  # 1 s of serial work, and the two local jobs
    clock.record_batch(local=[Timing(2, 2), Timing(3, 1)], remote=[Timing(8, 4)])
    assert clock.read() == Timing(work=14, critical_path=7)


SCRIPT_WITHOUT_MAIN_GUARD = """
import os, time
from pipeline.utils.parallel import jobs

def block(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

jobs.FORK_DELAY_SECONDS = 0
with jobs.use_workers(4):
    jobs.map_jobs(lambda _: jobs.map_jobs(block, range(2)), range(2))
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_signal_leaves_no_worker(send_signal, signal_number):
    command = [sys.executable, "-c", SCRIPT_WITHOUT_MAIN_GUARD]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        pids = {int(process.stdout.readline()) for _ in range(4)}
        send_signal(process.pid, signal_number)
        _, errors = process.communicate(timeout=60)
    assert len(pids) == 4
    assert errors.count(b"Traceback") <= 1
    wait_until(lambda: not any(map(is_running, pids)))
