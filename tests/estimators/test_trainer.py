from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pipeline.config.model_settings import SearchSettings
from pipeline.estimators.neural import optimizers
from pipeline.estimators.neural.brackets import Bracket, train_brackets
from pipeline.estimators.neural.network import Inputs, backward, forward, initialize_weights, predict
from pipeline.estimators.neural.trainer import Member, Pack, Tensors, iterate_batches
from pipeline.estimators.neural.trials import draw_trials
from pipeline.model.network_shape import Shape, apply_gains
from pipeline.utils.execution import Resources

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
Y = 2 * X[:, 0] * X[:, 1]
INPUTS = Inputs(X, X.tanh(), torch.arange(400).view(200, 2) % 7)
SHAPE = Shape(dense=4, numbers=4, ramps=0, categories=0, levels=0, hidden=(16, 16, 8), activation="silu")
EMBEDDING_SHAPE = Shape(dense=4, numbers=4, ramps=5, categories=2, levels=7, hidden=SHAPE.hidden, activation="gelu")
BASE_TRIAL = draw_trials(
    SearchSettings(hidden=[SHAPE.hidden], dropout=0, averaging=0, batch_size=32, decay="constant"), 1, 200, 0
)[0]
LOSSES = {"mse": nn.MSELoss(), "l1": nn.L1Loss(), "huber": nn.HuberLoss()}
STEPS = 40


def make_member(seed, **settings):
    return Member(BASE_TRIAL.with_values(**settings), seed, torch.arange(seed, 150), torch.arange(150, 200 - seed))


def make_pack(members, checkpoints=(STEPS,), **settings):
    return Pack(SHAPE, members, Tensors(INPUTS, Y), checkpoints[-1], checkpoints, **settings)


def make_torch_optimizers(model, trial):
    rates = {"lr": trial.learning_rate, "weight_decay": trial.weight_decay}
    betas = (trial.momentum, optimizers.ADAM_BETA2)
    if trial.optimizer == "sgd":
        return [torch.optim.SGD(model.parameters(), momentum=trial.momentum, **rates)]
    if trial.optimizer != "muon":
        return [
            {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[trial.optimizer](
                model.parameters(), betas=betas, **rates
            )
        ]
    hidden = [model[2].weight, model[4].weight]
    rest = [tensor for tensor in model.parameters() if all(tensor is not other for other in hidden)]
    return [
        torch.optim.Muon(hidden, momentum=trial.momentum, ns_steps=optimizers.MUON_ITERATIONS, **rates),
        torch.optim.AdamW(rest, betas=betas, **{**rates, "lr": trial.learning_rate * optimizers.MUON_ADAM_RATE_RATIO}),
    ]


def train_reference_network(member):
    generator = torch.Generator().manual_seed(member.seed)
    start = SHAPE.unpack(initialize_weights(SHAPE, 1.0, generator)[None])
    layers = [nn.Linear(*sizes) for sizes in pairwise([4, *SHAPE.hidden, 1])]
    for index, layer in enumerate(layers):
        layer.weight.data = start[f"weight{index}" if index else "of_dense"][0].T.clone()
        layer.bias.data = start[f"bias{index}"][0, 0].clone()
    model = nn.Sequential(*[part for layer in layers for part in (layer, nn.SiLU())][:-1], nn.Flatten(0))
    reference_optimizers = make_torch_optimizers(model, member.trial)
    for rows in next(iterate_batches(member, 32, generator))[:STEPS]:
        model.zero_grad()
        LOSSES[member.trial.loss](model(X[rows]), Y[rows]).backward()
        for optimizer in reference_optimizers:
            optimizer.step()
    return model(X[member.validation]).detach()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "muon"])
def test_pack_member_matches_torch_nn_reference(optimizer):
    members = [
        make_member(
            seed,
            optimizer=optimizer,
            loss=loss,
            learning_rate=0.01 * seed,
            momentum=1 - 0.1 * seed,
            weight_decay=0.01 * seed,
        )
        for seed, loss in enumerate(LOSSES, start=1)
    ]
    tolerance = 0.02 if optimizer == "muon" else 1e-4  # torch's Muon works in bfloat16.
    for member, history in zip(members, make_pack(members)(), strict=True):
        torch.testing.assert_close(
            history.checkpoints[0].predictions, train_reference_network(member), atol=tolerance, rtol=0
        )


@given(
    st.sampled_from(["relu", "silu", "gelu"]),
    st.integers(0, 3),
    st.sampled_from([0, 5]),
    st.sampled_from([0, 2]),
    st.booleans(),
)
def test_backward_pass_matches_autograd(activation, depth, bin_count, categories, dropout):
    shape = Shape(4, 4, bin_count, categories, 7, (6,) * depth, activation)
    generator = torch.Generator().manual_seed(0)
    flat = torch.stack([initialize_weights(shape, 0.5, generator) for _ in range(3)]).requires_grad_()
    masks = [torch.rand(3, 10, 6, generator=generator).round() for _ in range(depth * dropout)]
    weights, tape, derivative = shape.unpack(flat), {}, torch.randn(3, 10, generator=generator)
    batch = INPUTS.take(torch.arange(30).view(3, 10))
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        forward(shape, apply_gains(shape, weights), batch, masks, tape).backward(derivative)
    with torch.no_grad():
        torch.testing.assert_close(backward(shape, weights, masks, tape, derivative), shape.unpack(flat.grad))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_diverged_or_stopped_member_does_not_affect_others(precision):
    stable = make_member(1, optimizer="sgd", learning_rate=0.01, dropout=0.2, averaging=0.2)
    others = [
        make_member(2, optimizer="sgd", loss="mse", learning_rate=1e6),
        replace(make_member(3, optimizer="sgd"), last_step=20),
    ]
    diverged, short, packed = make_pack([*others, stable], (20, 40), precision=precision)()
    (alone,) = make_pack([stable], (20, 40), precision=precision)()
    assert diverged.diverged and not packed.diverged and len(short.checkpoints) == 1
    torch.testing.assert_close(packed.checkpoints[-1].weights, alone.checkpoints[-1].weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_is_deterministic(precision):
    pack = replace(
        make_pack([make_member(1, batch_size=128), make_member(2, batch_size=128)], precision=precision),
        shape=EMBEDDING_SHAPE,
    )
    first, second = ([history.checkpoints[0].weights for history in pack()] for _ in range(2))
    assert all(map(torch.equal, first, second, strict=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_training_matches_cpu(monkeypatch):
    pack = replace(
        make_pack([make_member(1, dropout=0.1, averaging=0.2), make_member(2)], (10, 20)), shape=EMBEDDING_SHAPE
    )
    on_gpu = pack()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for gpu, cpu in zip(on_gpu, pack(), strict=True):
        torch.testing.assert_close(gpu.checkpoints[-1].weights, cpu.checkpoints[-1].weights, atol=1e-3, rtol=0)


def test_checkpoint_weights_are_unaffected_by_later_steps():
    member = make_member(1)
    early, late = make_pack([member], (10, 80))()[0].checkpoints
    recomputed = predict(SHAPE, early.weights[None], INPUTS, member.validation[None])[0]
    torch.testing.assert_close(recomputed, early.predictions)
    assert not torch.equal(early.weights, late.weights)


def test_successive_halving_prunes_stalled_trial():
    members = [make_member(1, learning_rate=rate) for rate in (1e-9, 0.03)]
    bracket = Bracket(make_pack(members, (10, 20, 40, 80, 120)), successive_halving=True)
    train_brackets([bracket], Resources())
    stalled, learning = bracket.histories
    assert len(stalled.checkpoints) < len(learning.checkpoints)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_resumed_member_equals_uninterrupted_member(optimizer):
    member = make_member(1, optimizer=optimizer, learning_rate=0.01, dropout=0.2, averaging=0.2, decay="linear")
    pack = make_pack([member], (70, 90))
    (first_part,) = replace(pack, checkpoints=(70,), is_resumable=True)()
    (resumed,) = replace(pack, members=[replace(member, state=first_part.state)], first_step=70, checkpoints=(90,))()
    expected = pack()[0].checkpoints[-1]
    assert resumed.checkpoints[-1].step == expected.step
    assert torch.equal(resumed.checkpoints[-1].weights, expected.weights)


@given(st.integers(0, 999), st.integers(4, 12))
def test_trials_are_within_search_space_and_cover_it(seed, count):
    space = SearchSettings(optimizer=["sgd", "adam"], loss=["l1", "mse"], learning_rate=[1e-4, 1e-2], dropout=[0, 0.4])
    trials = draw_trials(space, count, 1000, seed)
    assert len({(trial.optimizer, trial.loss) for trial in trials}) == 4
    rates = sorted(trial.learning_rate for trial in trials)
    assert 1e-4 <= rates[0] < 4e-4 and 2.5e-3 < rates[-1] <= 1e-2 and max(trial.dropout for trial in trials) <= 0.4
