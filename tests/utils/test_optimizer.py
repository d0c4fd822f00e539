import io
import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

from utils.devices import as_on_a_gpu
from utils.errors import UserError
from utils.optimizer import Optimizer, RunPlan, WeightAverage


@pytest.mark.parametrize(
    ("cfg", "rates"),
    [
        ({"scheduler": "none"}, [1, 1, 1]),
        ({"scheduler": "cosine", "T_max": 2, "eta_min": 0.2}, [1, 0.6, 0.2, 0.2]),
        ({"scheduler": "cosine_warmup", "T_max": 3, "T_warmup": 1}, [0.5, 1, 0.5, 0]),
        ({"scheduler": "ramp_cosine", "T_max": 4, "T_warmup": 2}, [0.5, 1, 1, 0.5, 0]),
        ({"scheduler": "step", "step_size": 2, "gamma": 0.1}, [1, 1, 0.1]),
        ({"scheduler": "polyline", "milestones": [0, 2], "values": [1, 3]}, [1, 2, 3, 3]),
    ],
)
@pytest.mark.parametrize(("rule", "scale"), [("none", 1), ("sqrt", 2), ("linear", 4)])
def test_schedules_scale_with_the_world(cfg, rates, rule, scale):
    optimizer = Optimizer(nn.Linear(1, 1), cfg | {"init_lr": 1.0, "lr_scale_func": rule}, world_size=4)
    for rate in rates:
        assert optimizer.current_lr() == pytest.approx(rate * scale)
        optimizer.step_scheduler()


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "muon"])
def test_each_optimiser_learns_and_a_skipped_step_leaves_no_trace(name):
    results = []
    for spoilt in ((), (0, 7)):
        torch.manual_seed(0)
        net, x = nn.Linear(32, 40), torch.randn(64, 32)
        optimizer = Optimizer(net, {"opt": name, "init_lr": 0.02, "weight_decay": 0.01, "grad_clip": 5.0})
        start = net(x).square().sum(1).mean().item()
        for step in range(40):
            for factor in (math.nan, 1) if step in spoilt else (1,):
                optimizer.zero_grad()
                (factor * net(x).square().sum(1).mean()).backward()
                assert optimizer.step() == 0.02
        assert net(x).square().sum(1).mean() < start / 4
        results.append(net.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_gradients_are_clipped():
    net = nn.Linear(1, 1, bias=False)
    optimizer, before = Optimizer(net, {"opt": "sgd", "init_lr": 1.0, "grad_clip": 0.5}), net.weight.item()
    (100 * net.weight).sum().backward()
    optimizer.step()
    assert before - net.weight.item() == pytest.approx(0.5, abs=1e-5) and optimizer.grad_norm == 100


def test_the_average_trails_the_weights():
    net = nn.Linear(1, 1)
    average = WeightAverage(net, 0.9)
    before = net.bias.item()
    net.bias.data += 1
    average.update(1000)
    assert average.state["bias"].item() == pytest.approx(before + 0.1)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(body=nn.Linear(32, 40), head=nn.Linear(40, 32)))


def learn(net, optimizer, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        net(torch.eye(32)).square().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


SCHEDULERS = "torch.optim.lr_scheduler"
ONE_CYCLE = {"opt": "torch.optim:RAdam", "scheduler": f"{SCHEDULERS}:OneCycleLR", "init_lr": 0.01}


def test_classes_and_groups_give_what_plain_pytorch_does():
    groups = [{"pattern": "*.bias", "weight_decay": 0.0}, {"pattern": "head", "init_lr": 0.005}]
    arguments = {"opt_args": {"eps": 1e-6}, "scheduler_args": {"pct_start": 0.5}}
    ours, theirs = two_layers(), two_layers()
    cfg = ONE_CYCLE | arguments | {"weight_decay": 0.1, "param_groups": groups}
    learn(ours, Optimizer(ours, cfg, plan=RunPlan(2, 12)), 12)

    biases = {"params": [theirs.body.bias, theirs.head.bias], "weight_decay": 0.0}
    plain_groups = [{"params": [theirs.body.weight]}, biases, {"params": [theirs.head.weight]}]
    radam = torch.optim.RAdam(plain_groups, eps=1e-6, weight_decay=0.1)
    learn(theirs, radam, 12, torch.optim.lr_scheduler.OneCycleLR(radam, [0.01, 0.01, 0.005], 12, pct_start=0.5))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("more", [{}, {"opt": "muon"}, {"decay_matrices_only": True}])
def test_a_group_keeps_its_ratio_and_its_decay_under_a_short_named_schedule(more):
    net, group = two_layers(), {"pattern": "head.*", "lr_scale": 0.5, "weight_decay": 0.3}
    cfg = {"init_lr": 1.0, "weight_decay": 0.1, "scheduler": "step", "step_size": 1, "gamma": 0.5}
    optimizer = Optimizer(net, cfg | more | {"param_groups": [group], "lr_scale_func": "linear"}, world_size=2)
    optimizer.step_scheduler()
    found = {p: (one["lr"], one["weight_decay"]) for one in optimizer.opt.param_groups for p in one["params"]}
    assert [found[p] for p in net.parameters()] == [(1, 0.1), (1, 0 if more else 0.1), (0.5, 0.3), (0.5, 0.3)]


class CountsInItsGroups(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / group["count"]


@pytest.mark.parametrize(
    "cfg",
    [
        ONE_CYCLE,
        {"opt": "sgd", "scheduler": f"{SCHEDULERS}:CyclicLR", "scheduler_args": {"base_lr": 0, "step_size_up": 3}},
        {"opt": "muon", "scheduler": f"{SCHEDULERS}:CosineAnnealingLR", "per_step": True},
        {"scheduler": f"{SCHEDULERS}:MultiStepLR", "scheduler_args": {"milestones": [1, 3]}},
        {"scheduler": f"{SCHEDULERS}:LambdaLR", "scheduler_args": {"lr_lambda": lambda epoch: 1 / (1 + epoch)}},
        {"scheduler": f"{SCHEDULERS}:ReduceLROnPlateau", "scheduler_args": {"patience": 0}},
        {"opt": "mine:CountsInItsGroups", "scheduler": "cosine", "T_max": 4},
    ],
)
def test_any_class_resumes_exactly_and_a_spoilt_step_changes_no_weight(cfg):
    def optimizer_of(net):
        find = (lambda _: CountsInItsGroups) if "mine" in cfg.get("opt", "") else None
        return Optimizer(net, {"init_lr": 0.01} | cfg, plan=RunPlan(4, 13), find_class=find)

    results = []
    for resumes in (False, True):
        net, rates = two_layers(), set()
        optimizer = optimizer_of(net)
        for _ in range(4):
            learn(net, optimizer, 3)
            rates.add(optimizer.current_lr())
            optimizer.scores.append(1.0)
            optimizer.step_scheduler()
            if resumes:
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                optimizer = optimizer_of(net)
                optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        if resumes:
            net.body.bias.grad = torch.full((40,), math.nan)
            optimizer.step()
        assert len(rates) > 1
        results.append(net.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"opt": "torch.optim:Radam"}, "opt.opt is 'torch.optim:Radam'.*Did you mean RAdam"),
        ({"opt": "torch.nn:Linear"}, "does not derive from torch.optim.optimizer.Optimizer"),
        ({"opt": "torch.optim:LBFGS"}, "needs a closure"),
        ({"opt": "torch.optim:Rprop", "weight_decay": 0.1}, "Rprop cannot be built.*weight_decay"),
        ({"opt_args": {"beta": 1}}, "adam takes no 'beta'. Did you mean betas"),
        ({"opt_args": {"betas": (2, 2)}}, "opt.opt_args is .*Adam cannot be built.*beta"),
        ({"opt_args": {"lr": 1}}, "Give lr as opt.init_lr"),
        ({"scheduler": f"{SCHEDULERS}:StepLR"}, "StepLR cannot be built.*step_size"),
        (ONE_CYCLE | {"scheduler_args": {"total_steps": 5}}, "a cycle of 5 steps, and the run has 6"),
        ({"param_groups": [{"pattern": "haed.*"}]}, "fits no parameter of Sequential. Did you mean head"),
        ({"param_groups": [{"pattern": "*"}, {"pattern": "head"}]}, "leave 'head' nothing"),
        ({"param_groups": [{"pattern": "head", "lr": 1}]}, "unknown field `lr`"),
        ({"param_groups": [{"pattern": "head", "init_lr": 1, "lr_scale": 1}]}, "Give one of them"),
    ],
)
def test_a_wrong_class_argument_or_group_is_refused_at_the_start(cfg, message):
    with pytest.raises(UserError, match=message):
        Optimizer(two_layers(), cfg, plan=RunPlan(2, 6))


def test_muon_takes_the_same_step_when_rare_shapes_are_padded_into_one_stack():
    def trained():
        torch.manual_seed(0)
        net = nn.Sequential(*map(nn.Linear, (33, 80, 48, 80, 48, 90), (80, 48, 80, 48, 90, 32)))
        optimizer, x = Optimizer(net, {"opt": "muon", "init_lr": 0.02, "weight_decay": 0.1}), torch.randn(128, 33)
        for _ in range(2):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
        return net.state_dict()

    expected = trained()
    with as_on_a_gpu():
        torch.testing.assert_close(trained(), expected, rtol=0, atol=1e-4)
