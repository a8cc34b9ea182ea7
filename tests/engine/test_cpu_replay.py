"""A recording gives what its Python would, or is never replayed."""

from dataclasses import dataclass
from itertools import count

import pytest
import torch

from anycard_engine.decoding.recording import Step
from anycard_engine.decoding.replay import Replayer

pytestmark = pytest.mark.usefixtures("inference")
WEIGHT = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def inference():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


@dataclass
class Metadata:
    rows: torch.Tensor
    length: int = 2
    nested: tuple = ()


def step(**metadata):
    shared = Metadata(torch.randint(4, (3,)), **metadata)
    slots = torch.randperm(4)[:2]
    return Step({"x": torch.randn(4, 8)}, {"a": shared, "b": shared}, {"a": slots, "b": slots})


def replays(make_model, steps=None):
    """How many of six steps are replayed. Each must give what a twin of the model gives in Python."""
    replayer, twin = Replayer(make_model()), make_model()
    given = steps or [step() for _ in range(6)]
    outputs = [replayer("size", one) for one in given]
    for got, one in zip(outputs, given, strict=True):
        assert torch.equal(got, twin(one))
    return replayer.replays


def test_views_writes_state_and_metadata_are_replayed():
    def make_model():
        cache = torch.zeros(4, 8)

        def model(step):
            x, metadata = step.arguments["x"], step.attn_metadata["b"]
            assert isinstance(metadata, Metadata)
            y = torch.nn.functional.linear(x, WEIGHT)
            y[:, 2:5] *= 0.5
            cache[step.slot_mapping["b"]] += y[: metadata.length]
            low, high = cache[metadata.rows[1:]].t_().chunk(2)
            values, ids = torch.cat([low.double().float(), high.relu()], dim=1).topk(2)
            return (values + ids + torch.zeros(2))[1:]

        return model

    assert replays(make_model) == 4


def test_a_step_that_breaks_a_guard_runs_in_python():
    def model(step):
        return step.arguments["x"][: step.attn_metadata["a"].length] + 1

    steps = [step(length=length) for length in (2, 2, 2, 3, 2)]
    wider, strided = step(), step()
    wider.arguments["x"], strided.arguments["x"] = torch.randn(4, 9), torch.randn(8, 4).t()
    assert replays(lambda: model, [*steps, wider, strided]) == 2


def writes_metadata(x, metadata):
    metadata.seen = True
    return x + 1


@pytest.mark.parametrize(
    "work",
    [
        lambda x, _: x + (x.sum().item() > -1e9),
        lambda x, _: x + 1 if x.sum() > -1e9 else x,
        lambda x, _: x + (x.tolist()[0][0] > -1e9),
        lambda x, _: x + bool(x.numpy().sum() > -1e9),
        lambda x, _: x[x > -1e9],
        lambda x, _: (x > -1e9).nonzero(),
        lambda x, _: x + torch.tensor([1.0]),
        lambda x, _: torch.add(x, 1, out=torch.empty(0)),
        lambda x, metadata: x + len(metadata.nested),
        writes_metadata,
    ],
    ids=[
        "item",
        "branch",
        "tolist",
        "numpy",
        "mask",
        "nonzero",
        "literal",
        "resize",
        "nested",
        "write",
    ],
)
def test_a_pass_that_python_could_steer_is_refused(work):
    def model(step):
        return work(step.arguments["x"], step.attn_metadata["a"])

    assert replays(lambda: model) == 0
    assert "tolist" not in vars(torch.Tensor)


@pytest.mark.parametrize("wrap", [float, lambda n: torch.Size([n, 1]), None], ids=str)
def test_a_pass_that_depends_on_something_unwatched_is_refused(wrap):
    def make_model():
        counter, fresh = count(1), iter(torch.arange(9.0)[:, None].unbind())

        def model(step):
            if wrap is None:
                return step.arguments["x"] + next(fresh)
            value = wrap(next(counter))
            return step.arguments["x"][0] + (value if wrap is float else torch.ones(value))

        return model

    assert replays(make_model) == 0


def test_an_error_in_the_pass_ends_the_recording():
    with pytest.raises(ZeroDivisionError):
        Replayer(lambda step: step.arguments["x"].exp() + 1 / 0)("size", step())
    assert replays(lambda: lambda step: step.arguments["x"] * 2) == 4
