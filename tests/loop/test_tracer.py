"""The operation, line and values that the tracer blames, and the words for them."""

import gc
import inspect
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from traced_steps import Apply, Net, batch, trace, tracing

from trainvet.checks.loop.incidents.causes import told
from trainvet.loop.tracing.nan_replacer import NanReplacer

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
KEEP = torch.ones(6, 3, 1)
KEEP[2, 1] = 0
ONE = 1 - KEEP  # 1 for one token
WEIGHTS = torch.tensor([1, math.inf, 1, 1])


class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(root := x.abs().sqrt())
        return root

    @staticmethod
    def backward(context, gradient):
        return gradient / context.saved_tensors[0]


def length(h):
    return (h * KEEP).square().sum(-1, keepdim=True).sqrt()


def slope(h):
    return torch.autograd.grad((h * KEEP).abs().pow(1.5).sum(), h, create_graph=True)[0]


def guarded_root(h):
    return torch.where(h > 0, h.sqrt(), 0)


def line_of(function, text=""):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def with_value(value):
    x, _ = batch()
    x[2, 1, 1] = value
    return x


FAULTS = [
    ("forward log", "gets 0,|rounds to 1", lambda h: (1 - (h + 99 * ONE).sigmoid()).log()),
    ("backward sqrt", "divides by 0|under the root", lambda h: (h * KEEP).abs().sqrt()),
    ("backward pow", "divides by 0|eps", lambda h: (h * KEEP).abs() ** 0.5),
    ("backward log", "for 0,|where(ok", lambda h: torch.where(KEEP > 0, (h * h * KEEP).log(), 0)),
    ("backward sqrt", "for -|where(ok", lambda h: torch.where(h > 0, h.sqrt(), 0)),
    ("forward acos", "gets 1.0000002|Clamp", lambda h: (h.tanh() * KEEP + ONE * 1.0000002).acos()),
    ("backward acos", "got 1|Clamp", lambda h: (h.tanh() * KEEP * 0.9 + ONE).acos()),
    ("forward softmax", "every key", lambda h: h.where(KEEP > 0, -math.inf).softmax(-1)),
    ("forward softmax", "every key|from log", lambda h: (h + KEEP.log()).softmax(-1)),
    ("forward softmax", "every key", lambda h: (h + (ONE * -1e9).half()).softmax(-1)),
    ("backward logsumexp", "every key", lambda h: (h + KEEP.log()).logsumexp(-1, True).exp()),
    ("forward std", "single value|correction=0", lambda h: h[..., :1].std(-1, keepdim=True)),
    ("forward mean", "no values|empty", lambda h: h[h > 99].mean()),
    ("forward div", "divides 0 by 0", lambda h: h * KEEP / (h * KEEP).norm(dim=-1, keepdim=True)),
    ("forward div", " by 0", lambda h: torch.where(h > 0, h.log(), 0) / KEEP),
    ("forward normalize", "norm of 0|float16", lambda h: F.normalize((h * KEEP).half(), dim=-1)),
    ("forward pow", "and 1.5|negative", lambda h: h**1.5),
    ("forward exp", "overflows float32|exponent", lambda h: (h + 200 * ONE).exp()),
    ("backward exp", "overflows|sigmoid", lambda h: 1 / (1 + (h + 200 * ONE).exp())),
    ("forward div", " by 0", lambda h: (-h.exp() / KEEP).log_softmax(-1)),
    ("forward log", "gets 0,", lambda h: (h + KEEP.log()).sum(-1, keepdim=True)),
    ("forward xlogy", "log_prob", lambda h: torch.xlogy(h, KEEP)),
    ("forward mul", "by 0|xlogy", lambda h: h * KEEP * KEEP.log()),
    ("forward kl_div", "negative|log_target", lambda h: F.kl_div(h, h, reduction="sum")),
    ("forward ctc_loss", "too long", lambda h: F.ctc_loss(h, torch.ones(3, 5), [6] * 3, [5] * 3)),
    ("backward linalg.eigh", "equal", lambda h: torch.linalg.eigh(h.mT @ h * 0)[1][:, :3]),
    ("forward nll_loss", "class weight", lambda h: F.nll_loss(h[:, 0], batch()[1] % 2, WEIGHTS)),
    ("backward sqrt", "by 0", lambda h: torch.fft.fft(h * KEEP).sqrt().abs()),
    ("backward sqrt", "by 0", lambda h: (h * KEEP).abs().clone()[:, 1:2].sqrt_()),
    ("forward log", "gets 0,", lambda h: (h * KEEP).abs().log().transpose_(0, 1).transpose(0, 1)),
    ("backward Root", "by 0", lambda h: Root.apply(h * KEEP)),
    ("forward mean", "no values", lambda h: h * h[h > 99].mean().item()),
    ("forward div", "0 by 0", lambda h: h * torch.from_numpy((KEEP / KEEP).numpy() * 2)),
    ("backward div", "norm overflows", lambda h: 1 / (h - h.detach() + 1e-10) - 1e10),
]  # fmt: skip


@pytest.mark.parametrize(("where", "words", "part"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_the_operation_is_named_with_a_cure_that_fits(where, words, part):
    cause = trace(part)
    assert cause.origin == (*where.split(), "part", "test_tracer.py", line_of(part))
    assert all(word in " ".join(told(cause)) for word in words.split("|")), told(cause)


@pytest.mark.parametrize(
    "part",
    [
        torch.tanh,
        lambda h: torch.where(h > 0, h.log(), 0),
        lambda h: h.detach().log().nan_to_num(0),
        lambda h: h + torch.empty(6, 3, 4).copy_(h),
    ],
)
def test_a_bad_value_that_is_dropped_is_no_cause(part):
    assert trace(part) is None


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30])
def test_a_bad_input_is_blamed_at_its_first_use(value):
    cause = trace(x=with_value(value))
    assert cause.origin[:3] == ("input", "linear", "embed")
    assert cause.origin.line == line_of(Net.forward, "self.embed")
    assert f"holds {value} in field `x`".replace("+", "") in told(cause).what.lower()


def test_a_bad_input_that_passes_through_numpy():
    x = with_value(math.nan)
    with tracing() as tracer:
        tracer.mark_inputs({"x": x})
        assert tracer.cause_of([torch.from_numpy(x.numpy() * 2).sum()]).name == "x"


def test_a_mask_among_the_inputs_is_not_blamed():
    mask = KEEP.log()
    with tracing() as tracer:
        tracer.mark_inputs({"mask": mask})
        cause = tracer.cause_of([(torch.ones(6, 3, 4) + mask).softmax(-1)])
    assert cause.origin[:2] == ("forward", "softmax")


def test_all_labels_ignored():
    cause = trace(y=torch.full((6,), -100))
    assert cause.origin.op == "cross_entropy" and "every label is ignored" in told(cause).what


def test_a_buffer_that_was_spoilt_earlier():
    model = Net(torch.tanh).eval()
    model.norm.running_var[1] = math.nan
    assert "NaN from norm.running_var" in told(trace(model=model)).what


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("function", [length, guarded_root])
def test_activation_checkpointing(function, is_reentrant):
    part = Apply(lambda h: checkpoint(part.inner, h, use_reentrant=is_reentrant))
    part.inner = Apply(function)
    origin = "backward", "sqrt", "part.inner", "test_tracer.py", line_of(function, "sqrt")
    assert trace(part).origin == origin


def test_double_backward():
    assert trace(slope).origin[::4] == ("backward", line_of(slope, "pow"))


def test_a_sparse_gradient():
    table = nn.Embedding(2, 4, sparse=True)
    with tracing() as tracer:
        length(table(torch.zeros(6, 3).long())).sum().backward()
        assert tracer.cause_of([table.weight.grad]).origin.op == "sqrt"


def test_an_overflow_in_a_cast_of_autocast():
    cause = trace(x=with_value(1e5), autocast=True)
    assert told(cause).what == (
        "linear (`embed`) casts 100000 to float16, whose largest value is 65,504"
    )


def test_a_scale_that_is_too_high_is_routine_and_hides_no_fault():
    assert trace(autocast=True, scale=2.0**30).is_routine
    cause = trace(length, autocast=True, scale=2.0**30)
    assert cause.origin.op == "sqrt" and not cause.is_routine


@pytest.mark.parametrize("foreach", [False, True])
def test_adam_in_float16(foreach):
    x = batch()[0].half() * torch.tensor([1, 1, 1, 0])  # so that some gradients are 0
    cause = trace(model=Net(torch.tanh).half(), x=x, foreach=foreach)
    assert cause.origin[:2] == ("update", "step") and "eps" in told(cause).cure
    assert cause.origin.line == line_of(trace, "scaler.step")


@pytest.mark.parametrize(
    "use",
    [
        lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
        lambda p: torch.distributions.Bernoulli(p, validate_args=True),
        lambda p: int(p.sum().item()),
    ],
)
def test_a_script_that_dies_on_the_value_lives_on_with_a_stopgap(use):
    def step(x):
        p = x.sqrt().sigmoid()
        torch.where(x > 9, (x - 9).log(), 0)
        use(p)

    with tracing() as tracer, pytest.raises((RuntimeError, ValueError)):
        step(KEEP - 0.5)
    assert tracer.last_cause().origin.op == "sqrt"
    for x, is_bad in ((KEEP - 0.5, True), (KEEP, False)):
        with tracing(NanReplacer, tracer.last_cause()) as replacer:
            step(x)
        assert replacer.went_wrong == is_bad


def test_tracing_changes_no_value_and_keeps_no_activation():
    def step():
        x, _ = batch()
        model = Net(lambda h: F.dropout(h.log()).nan_to_num(0) + torch.rand_like(h))
        hidden = model.embed(x).log()
        return model(x), model.norm.running_var, weakref.ref(hidden.untyped_storage())

    with tracing():
        *traced, storage = step()
        gc.collect(0)
        assert storage() is None
    assert all(map(torch.equal, traced, step()))
