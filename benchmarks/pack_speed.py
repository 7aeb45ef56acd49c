"""Time the same 32 trials in a pack, in a DataLoader loop, and in a tensor loop in two processes; report GFLOP/s."""

import math
import multiprocessing
import time
from collections.abc import Callable
from functools import partial

import torch

from baseline_loops import build_network, fit_network
from pipeline.config.model_settings import SearchSettings
from pipeline.estimators.neural.network import Inputs
from pipeline.estimators.neural.search import SearchProblem, TrainingRequest, train_requests
from pipeline.estimators.neural.trainer import Member, Tensors
from pipeline.estimators.neural.trials import Trial, draw_trials
from pipeline.utils.execution import Resources

ROWS, FEATURES, HIDDEN, EPOCHS, TRIALS = 3_000, 10, (128, 64, 32), 30, 32
SGD_SETTINGS = {"optimizer": "sgd", "loss": "mse", "activation": "relu", "decay": "constant", "embedding": 0}
NO_REGULARIZATION = {"dropout": 0, "weight_decay": 0, "averaging": 0}
X = torch.randn(ROWS, FEATURES, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] * X[:, 1]


def train_separately(trial: Trial, use_loader: bool) -> None:
    model = build_network(FEATURES, HIDDEN)
    optimizer = torch.optim.SGD(model.parameters(), trial.learning_rate, trial.momentum)
    fit_network(model, optimizer, X, Y, trial.batch_size, EPOCHS, use_loader)


def train_packed(trials: list[Trial], precision: str) -> None:
    rows = torch.arange(ROWS)
    problem = SearchProblem(Tensors(Inputs(X, X[:, :0], X[:, :0].long()), Y), precision, 0)
    steps = EPOCHS * math.ceil(ROWS / trials[0].batch_size)
    train_requests(
        "",
        problem,
        [TrainingRequest([Member(trial, seed, rows, rows[:0])], steps, (steps,)) for seed, trial in enumerate(trials)],
        Resources(),
    )


def measure_min_seconds(action: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def limit_to_one_thread() -> None:
    torch.set_num_threads(1)


def main() -> None:
    weight_count = FEATURES * 128 + 128 * 64 + 64 * 32 + 32
    for batch_size in (64, 500):
        space = SearchSettings(
            hidden=[HIDDEN], batch_size=batch_size, learning_rate=(1e-5, 1e-2), **SGD_SETTINGS, **NO_REGULARIZATION
        )
        trials, train_without_loader = draw_trials(space, TRIALS, ROWS, 0), partial(train_separately, use_loader=False)
        with multiprocessing.get_context("spawn").Pool(2, limit_to_one_thread) as pool:
            pool.map(train_without_loader, trials[:4], 1)  # Starting the processes is not timed.
            two_process_seconds = measure_min_seconds(partial(pool.map, train_without_loader, trials, 1))
        train_separately(trials[0], True)
        loader_seconds = measure_min_seconds(lambda trials=trials: [train_separately(trial, True) for trial in trials])
        print(
            f"batch {batch_size}: DataLoader loop {loader_seconds:.2f} s; "
            f"tensor loop in two processes {two_process_seconds:.2f} s"
        )
        for precision in ("bfloat16", "float32"):
            pack_seconds = measure_min_seconds(partial(train_packed, trials, precision), 2)
            flops = 6 * weight_count * batch_size * math.ceil(ROWS / batch_size) * EPOCHS * TRIALS
            a, b = (torch.randn(32, *shape).to(getattr(torch, precision)) for shape in ((batch_size, 128), (128, 64)))
            peak = 2 * a.numel() * 64 / measure_min_seconds(partial(torch.bmm, a, b), 200)
            print(
                f"  pack, {precision}: {pack_seconds:.2f} s "
                f"({loader_seconds / pack_seconds:.1f}x and {two_process_seconds / pack_seconds:.1f}x); "
                f"{flops / pack_seconds / 1e9:.0f} GFLOP/s against torch.bmm's {peak / 1e9:.0f} on its largest layer"
            )


if __name__ == "__main__":
    main()
