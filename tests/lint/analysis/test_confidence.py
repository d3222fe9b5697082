"""Confidence follows from how a zero comes about, and from where the line runs."""

import textwrap

import pytest

from tests.lint.source_harness import IMPORTS, cases, full_findings

LOSS = "def loss(x, y, mask, target, net):\n"
HELPER = "def f(x, y, mask, target, net):\n"


def surest(source):
    found = full_findings(IMPORTS + source)
    return max(finding.confidence for finding in found).label if found else "none"


IN_A_LOSS = {
    "high": """
torch.log(net(x).softmax(1))
torch.log(1 - torch.sigmoid(x))
torch.log(nn.Linear(2, 2)(x))
torch.log(1 + x.exp())
torch.where(x > 0, x.sqrt(), 0)
x / x.sum(1) + 1e-8
""",
    "medium": """
torch.log(x)
x / x.norm(dim=-1, keepdim=True)
x / x.std(dim=(2, 3), keepdim=True)
(x * mask).sum() / mask.sum()
x / F.relu(net(x)).sum(1)
(x - x.min()) / (x.max() - x.min())
(x - y).pow(2).sum(-1).sqrt()
torch.sqrt((x * x).mean(1) - x.mean(1) ** 2)
x[target == 1].mean()
x[y > 0].mean()
(y[:, 1] - y[:, 0]).log()
h = F.dropout(x); h / h.sum(1)
x.sum() / (target == 1).sum()
1 / torch.bincount(target)
x[..., :2] / x[..., 2:]
w = torch.ones(2, requires_grad=True); w.log()
""",
    "low": """
x / y
h = net(x); h / h.norm(dim=1, keepdim=True)
h = nn.Linear(2, 2)(x); h / h.std(1)
h = torch.randn(4, 2) + x; h / h.norm(dim=1)
v = torch.stack([x, y, torch.ones_like(x)], -1); v / v.norm(dim=-1)
x / (x - y)
(0.5 * nn.Linear(2, 2)(x)).exp()
(net(x).log_prob(y) - target).exp()
w = x * (x > 0.5); w / w.sum(1)
k = torch.exp(-0.5 * x); k / k.sum()
s = torch.exp(x @ y / 0.2); s / s.sum(1)
x.sum() / (torch.arange(9) < y).sum()
x.sum() / net.attention_mask.sum()
(1 - (target * x.sigmoid() + y)) ** 1.5
torch.log(1 + x / 700)
h = torch.normal(0, 1, (2, 3)); h / h.norm(dim=1)
h = F.pad(x, (0, 1), value=1.0); h / h.norm(dim=1)
xs = torch.cat([b for b in net.loader]); xs / xs.std(0)
counts = torch.bincount(target); 1 / counts[target]
print(x / x.norm(dim=1))
w = torch.ones(2, requires_grad=True); x / w
""",
    "none": """
def _reduce(v, how="mean"):
    if how == "mean":
        return v.mean()
    return v.sum()
|_reduce(x, "sum"), _reduce(x[target > 0], how="sum")
(x - y).pow(2).sum(-1).sqrt().topk(3).indices
n = x.sum(1)
|assert 0 not in n
|x / n
d = (x - y).pow(2).sum(-1).sqrt()
|x[d < 1]
d = (x - y).pow(2).sum(-1).sqrt()
|return d.argmin(), d.detach(), d.mean().item()
n = (target > 0).sum()
|if x[target > 0].numel():
    x.sum() / n
def rising(n):
    return torch.linspace(0.1, 0.2, n)
|def level(n):
    return torch.full((n,), 0.1)
|make = rising if y else level
|torch.log(make(3)), torch.log({"a": rising, "b": level}[y](3))
n = x.sum(1)
|if n.min() == 0:
    raise ValueError
|x / n
""",
}


@pytest.mark.parametrize(
    ("level", "body"), [(level, body) for level in IN_A_LOSS for body in cases(IN_A_LOSS[level])]
)
def test_how_the_zero_comes_about(level, body):
    assert surest(LOSS + textwrap.indent(body, "    ")) == level


@pytest.mark.parametrize(
    ("header", "count", "slope"),
    [
        ("class A(nn.Module):\n  def forward(self, x, y):", "medium", "medium"),
        ("class DiceLoss:\n  def __call__(self, x, y):", "medium", "medium"),
        ("def main(x, y):\n  for _ in range(9):", "low", "low"),
        ("def main(x, y):\n  for _ in range(9):\n    x.backward()", "medium", "medium"),
        ("def accuracy(x, y):", "medium", "low"),
        ("def heat(x, y):\n    plt.imshow(x)", "low", "low"),
        ("def plot_curves(x, y):", "low", "low"),
        ("class A:\n  def __init__(self, x, y):", "low", "none"),
    ],
)
def test_where_the_line_runs(header, count, slope):
    assert surest(f"{header}\n    x.sum() / (y.abs() > 0).sum()") == count
    assert surest(f"{header}\n    (x.abs() - y).pow(2).sum(1).sqrt()") == slope


IN_A_HELPER = {
    "high": """
z = torch.where(x.abs() > 1e-8, x, torch.sign(x) * 1e-8); 1 / z
torch.log(torch.exp(x) - 1)
torch.log(torch.expm1(x))
""",
    "medium": """
v = torch.stack([x, y]).sum(0) / 2; torch.where(v > 0.01, v.pow(1 / 3), v)
x / np.sqrt(np.mean(x**2))
y / np.mean(np.abs(x))
0.5 / max(np.amax(x), -np.amin(x))
x / (x.abs().amax(dim=1, keepdim=True) / 127)
h = net(x); lo, hi = h.amin(dim=1), h.amax(dim=1); (h - lo) / (hi - lo)
2 * (x * y).sum() / (x.sum() + y.sum())
a, b = x - x.mean(), y - y.mean(); (a * b).sum() / (a.pow(2).sum() * b.pow(2).sum()).sqrt()
(x[:, None] - x[None]).pow(2).sum(-1).sqrt()
torch.sqrt(x.real**2 + x.imag**2)
s = torch.stft(x, 512); s.pow(2).sum(-1).sqrt()
k = torch.tensor([[[-1.0, 1.0]]]); torch.sqrt(F.conv1d(x, k) ** 2 + F.conv1d(y, k) ** 2)
torch.log(x / (1 - x))
torch.atanh(x)
np.sum(x * np.log(x))
v = net.state; v.rsqrt() + 1e-8
""",
    "low": """
(x - y).pow(2).sum(-1).sqrt()
torch.sqrt(x[:, 0] ** 2 + x[:, 1] ** 2)
x / np.linalg.norm(x)
np.log(x)
tn, fp, fn, tp = confusion_matrix(x, y).ravel(); tp / (tp + fn)
data = np.load(x); (data - data.min()) / (data.max() - data.min())
torch.log((x @ y / 0.1).softmax(1))
e = torch.exp(2 * (x - x.amax(-1, keepdim=True)) * y); e / e.sum(-1)
torch.acos(x / (y.norm(dim=1) + 1e-5))
a, b = x > 0, y > 0
|if a.sum() == 0 and b.sum() == 0:
    return 1
|return (a & b).sum() / (a | b).sum()
a = (x > 0).float(); a.fill_diagonal_(1); a.sum(1).pow(-0.5)
nonpadding = (y > 0).float(); (x * nonpadding).sum() / nonpadding.sum()
""",
    "none": """
n = x.abs().sum(1); F.threshold(n, 1, 1, inplace=True); x / n
x = x.detach(); x[mask] = x[mask] / x[mask].std(1, correction=0); x[x.isnan()] = 0
torch.div(x, (y > 0).sum(), rounding_mode="floor")
""",
}


@pytest.mark.parametrize(
    ("level", "body"), [(level, body) for level in IN_A_HELPER for body in cases(IN_A_HELPER[level])]
)
def test_a_helper_is_judged_by_the_shape_of_its_operand(level, body):
    assert surest(HELPER + textwrap.indent(body, "    ")) == level


def test_an_optimizer_has_no_slopes_however_far_it_is_from_its_base_class():
    step = "(Base):\n  def step(self, g):\n    return g / (g.pow(2).sum(1).sqrt() + 1e-8)"
    assert surest("class Base(torch.optim.Optimizer): ...\nclass Mine" + step) == "none"
    assert surest("class Base(nn.Module): ...\nclass Mine" + step) != "none"


def test_a_t_that_is_summed_or_a_residual_is_no_timestep():
    assert surest("def loss(p, t):\n    return (p * t).sum() / (p.sum() + t.sum())") == "medium"
    assert surest("def loss(p, q):\n    t = p - q\n    return torch.log(1 + t.exp())") == "high"
    assert surest("def loss(p, t):\n    return torch.log(1 + t.exp())") == "low"


def test_a_statistic_of_a_whole_tensor_counts_in_training_alone():
    assert surest(LOSS + "    (x - x.mean()) / x.std()") == "medium"
    assert surest(HELPER + "    (x - x.mean()) / x.std()") == "low"


def test_callers_show_what_a_helper_gets():
    helper = "def unit(v):\n    return v / v.norm(dim=1)\n"
    assert surest(helper) == surest(helper + "unit(torch.randn(2, 2))") == "medium"
    assert surest(helper + LOSS + "    return unit(net(x))") == "low"


@pytest.mark.parametrize("name", ["small_probs", "eps", "num_pos", "tau", "safe_p", "root", "clamp_probs(x)"])
def test_a_name_never_proves_safety(name):
    header = f"def f(x, {name if name.isidentifier() else 'y'}):\n"
    assert surest(header + f"    return torch.log({name})") == "medium"
    assert surest(header + f"    return x.abs() / {name}") == "low"


def test_a_trained_tensor_does_not_keep_its_first_value():
    fit = "x = torch.tensor([[1.0, 2.0]])\nw = torch.zeros(2, requires_grad={})\ntorch.sigmoid(x @ w).log()"
    assert (surest(fit.format(True)), surest(fit.format(False))) == ("high", "none")


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        ("pass", "none"),
        ("self.spread.copy_(x.std(0, correction=0))", "medium"),
        ("self.spread = x.std(0, correction=0)", "medium"),
        ("self.spread.data[:] = x.std(0, correction=0)", "medium"),
        ("self.spread -= x", "low"),
    ],
)
@pytest.mark.parametrize("same_method", [False, True])
def test_a_buffer_that_is_written_does_not_keep_its_first_value(write, expected, same_method):
    source = (
        "class A(nn.Module):\n    def __init__(self):\n"
        "        self.register_buffer('spread', torch.ones(2))\n"
        "    def forward(self, x):\n        y = x / self.spread\n"
    )
    assert (
        surest(source + "    def observe(self, x):\n" * (not same_method) + f"        {write}\n") == expected
    )


PARAMETER = "class A(nn.Module):\n    def __init__(self):\n        self.w = nn.Parameter({})\n        {}\n"


@pytest.mark.parametrize(
    ("start", "then", "expected"),
    [
        ("torch.empty(2)", "pass", "medium"),
        ("torch.Tensor(2, 3)", "pass", "medium"),
        ("torch.empty(2)", "self.init_weights()", "low"),
        ("torch.empty(2)", "for p in self.parameters(): nn.init.normal_(p)", "low"),
        ("torch.empty(2)", "nn.init.normal_(self.w)", "none"),
        ("torch.empty(2)", "self.w.data.uniform_(0, 1)", "none"),
        ("torch.empty(2)", "self.w.data = torch.ones(2)", "none"),
        ("torch.empty(2)", "for w in [self.w]: glorot(w)", "none"),
        ("torch.empty(2)", "pass\ndef prepare(m):\n    nn.init.normal_(m.w)", "none"),
        ("torch.empty(2).normal_()", "pass", "none"),
        ("nn.init.normal_(torch.empty(2))", "pass", "none"),
        ("torch.Tensor([1.0, 2.0])", "pass", "none"),
        ("torch.empty(0)", "pass", "none"),
    ],
)
def test_a_parameter_that_nothing_initialises(start, then, expected):
    assert surest(PARAMETER.format(start, then)) == expected
