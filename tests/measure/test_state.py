import random

import pytest
import torch

from warpsmith.measure.state import preserved


class Restless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)
        self.register_buffer("history", torch.zeros(0, 4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.history = torch.cat([self.history, x.detach()])
        self.last = x
        return self.norm(x.mul_(2)) * torch.rand_like(x) * random.random()


def test_a_module_its_inputs_gradients_and_random_state_come_back(device):
    model, x = Restless().to(device), torch.randn(4, 3, device=device).t()
    gradient = model.norm.weight.grad = torch.ones(4, device=device)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    values, address = x.clone(), model.norm.running_mean.data_ptr()

    with preserved(model, {"x": x}):
        first = model(x)
        first.square().sum().backward()
        assert not torch.equal(model.norm.running_mean, before["norm.running_mean"])

    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert model.norm.running_mean.data_ptr() == address
    assert model.calls == 0 and not hasattr(model, "last")
    assert model.norm.weight.grad is gradient and gradient.tolist() == [1] * 4
    assert model.norm.bias.grad is None
    assert torch.equal(x, values)
    assert torch.equal(model(x), first)


def test_what_a_function_closes_over_comes_back_even_after_an_error():
    total, held = torch.zeros(3), {"rows": torch.zeros(0)}

    def step():
        total.add_(1)
        held["rows"] = torch.ones(2)
        raise KeyError

    with pytest.raises(KeyError), preserved(step):
        step()
    assert total.tolist() == [0, 0, 0] and held["rows"].numel() == 0


COUNT = torch.zeros(())


class Counter:
    def step(self):
        COUNT.add_(1)


@pytest.mark.parametrize("step", [lambda: sum(COUNT.add_(n) for n in (1, 2)), Counter().step])
def test_a_global_of_a_method_or_a_generator_expression_comes_back(step):
    with preserved(step):
        step()
        assert COUNT > 0
    assert COUNT == 0


head = torch.nn.LazyLinear(3)  # which could not be put back, and which nothing below uses


class Namesake:
    def __init__(self):
        self.COUNT, self.head = torch.zeros(()), torch.nn.Identity()

    @torch.no_grad()
    def step(self):
        return [part.head(part.COUNT.add_(1) + COUNT.add_(1)) for part in (self,)]


def test_attributes_are_not_taken_for_the_globals_of_the_same_names():
    with preserved(step := Namesake().step):
        step()
    assert step.__self__.COUNT == COUNT == 0


def test_a_pending_backward_pass_still_runs():
    model = torch.nn.Linear(3, 3)
    x = torch.randn(2, 3, requires_grad=True)
    loss = model(x).sum()
    with preserved(model, (x,)), torch.no_grad():
        model(x)
    loss.backward()
    torch.testing.assert_close(x.grad, model.weight.sum(0).expand(2, 3))


def test_broadcast_inputs_changed_shapes_and_growing_lists_come_back():
    base, row, log = torch.arange(3.0), torch.ones(2), []
    with preserved(None, (base.expand(5, 3), row, log)):
        base.zero_()
        row.unsqueeze_(0)
        log.append(row)
    assert (base.tolist(), row.shape, log) == ([0, 1, 2], (2,), [])
