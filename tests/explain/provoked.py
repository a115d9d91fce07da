"""A way to make gradcheck, the autograd engine, checkpoints and opcheck raise each of their messages."""

import itertools

import torch
from torch.autograd import Function, forward_ad, gradcheck, gradgradcheck
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.explain.failing import at, checking, op, tensor

REFUSED, BROKEN = "error/exception", "wrong-gradient/contract"
_names = (f"op_{number}" for number in itertools.count())


def function(**methods):
    methods = {"forward": lambda ctx, x: x.sin(), "backward": lambda ctx, g: g} | methods
    return type("Op", (Function,), {name: staticmethod(one) for name, one in methods.items() if one})


def backward_of(f, *others):
    return lambda: f(tensor(3), *others).sum().backward()


def jvp_of(f):
    def action():
        with forward_ad.dual_level():
            f(forward_ad.make_dual(tensor(3).clone(), tensor(3).detach()))

    return action


def sine(backward=lambda x, g: g * x.cos(), **options):
    return op(torch.sin, backward, **options)


def dirtying(result):
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return result(x)

    return forward


def after(change):
    """Changes a tensor that the backward needs."""

    def action():
        y = tensor(3).exp()
        change(y)
        y.sum().backward()

    return action


def view_made_without_grad(y):
    with torch.no_grad():
        view = y[:2]
    view.mul_(tensor(2))


def twice():
    y = tensor(3).exp().sum()
    y.backward()
    y.backward()


def from_inference_mode():
    with torch.inference_mode():
        return torch.ones(3)


def with_saved_hooks(pack, unpack):
    def action():
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            tensor(3).clone().sin().sum().backward()

    return action


def nested_levels():
    with forward_ad.dual_level(), forward_ad.dual_level():
        pass


def recomputed(first, second, **options):
    def action():
        runs = iter([first, second])
        checkpoint(lambda x: next(runs)(x), tensor(4), use_reentrant=False, **options).sum().backward()

    return action


def saving(ctx, x):
    ctx.save_for_backward(x)
    return x.sin()


def drifting(step):
    """A function that gives another result on each call."""
    calls = itertools.count()
    return lambda x: x * (1 + step * next(calls))


def opchecking(test, body=torch.sin, fake=torch.empty_like, backward=None, needs_grad=True, **options):
    def action():
        name = next(_names)
        with torch.library._scoped_library("explain_provoked", "FRAGMENT") as library:
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: body(x), "CPU")
            qualified = f"explain_provoked::{name}"
            if fake:
                torch.library.register_fake(qualified, lambda x: fake(x), lib=library)
            if backward:
                torch.library.register_autograd(qualified, lambda ctx, g: backward(g), lib=library)
            operator = getattr(torch.ops.explain_provoked, name).default
            x = tensor(3).detach().requires_grad_(needs_grad)
            raise RuntimeError(torch.library.opcheck(operator, (x,), test_utils=test, **options))

    return action


x = tensor(3)
grad = torch.autograd.grad
reads_twice = function(
    forward=saving, backward=lambda ctx, g: g * ctx.saved_tensors[0] * ctx.saved_tensors[0]
)
only_forward = {"check_forward_ad": True, "check_backward_ad": False}

# Each action, its verdict, and words that the next steps must hold.
GRADCHECK = {
    "no input needs a gradient": (
        lambda: gradcheck(torch.sin, (torch.ones(2),)),
        REFUSED,
        "requires_grad=True",
    ),
    "stride 0": (lambda: gradcheck(torch.sin, (tensor(1).expand(3),)), REFUSED, ".contiguous()"),
    "sparse output": (checking(lambda x: x.to_sparse()), REFUSED, ".to_dense()"),
    "no direction": (checking(torch.sin, check_backward_ad=False), REFUSED, "Turn on"),
    "batched without its direction": (
        checking(torch.sin, check_batched_forward_grad=True),
        REFUSED,
        "Turn on",
    ),
    "no second direction": (
        checking(torch.sin, check=gradgradcheck, check_rev_over_rev=False),
        REFUSED,
        "Turn on",
    ),
    "shape moves with the input": (at(lambda x: x[x > 0], [0.0, 1.0]), REFUSED, "further than eps"),
    "dtype moves with the input": (
        at(lambda x: x.float() if x[0] < 0 else x + 0, [0.0]),
        REFUSED,
        "further than eps",
    ),
    "sparse gradient of a dense input": (
        checking(sine(lambda x, g: (g * x.cos()).to_sparse())),
        BROKEN,
        "zeros_like",
    ),
    "undefined cotangent gives a gradient": (
        checking(sine(lambda x, g: x + 0 if g is None else g * x.cos(), materialize=False)),
        BROKEN,
        "Return None",
    ),
    "undefined tangent": (
        lambda: gradcheck(
            function(
                forward=lambda ctx, a, b: ctx.set_materialize_grads(False) or a + b,
                jvp=lambda ctx, s, t: t + 1 if s is None else s + t,
            ).apply,
            (tensor(2), tensor(2)),
            **only_forward,
        ),
        BROKEN,
        "Return None",
    ),
    "batched jvp raises": (
        checking(
            sine(jvp=lambda x, t: torch.tensor(t.tolist(), dtype=t.dtype) * x.cos()),
            check_batched_forward_grad=True,
            **only_forward,
        ),
        REFUSED,
        "modes: [vmap]",
    ),
    "wrong jvp": (
        checking(sine(jvp=lambda x, t: t * x.sin()), **only_forward),
        "wrong-gradient/value",
        "the jvp",
    ),
    "wrong jvp, fast mode": (
        checking(sine(jvp=lambda x, t: 2 * t * x.cos()), fast_mode=True, **only_forward),
        "wrong-gradient/value",
        "modes: [forward]",
    ),
    "wrong jvp, complex": (
        checking(sine(jvp=lambda x, t: t * x.cos().conj()), dtype=torch.complex128, **only_forward),
        "wrong-gradient/value",
        "modes: [forward]",
    ),
    "right jvp, float32": (
        checking(torch.sin, dtype=torch.float32, **only_forward),
        "precision/roundoff",
        "modes: [forward]",
    ),
}

ENGINE = {
    "no cotangent": (lambda: x.sin().backward(), REFUSED, "a grad_output for each"),
    "complex loss": (lambda: (1j * x).sum().backward(), REFUSED, "a grad_output for each"),
    "cotangent's shape": (lambda: x.sin().backward(torch.ones(2)), REFUSED, "a grad_output for each"),
    "cotangent's dtype": (lambda: x.sin().backward(1j * torch.ones(3)), REFUSED, "a grad_output for each"),
    "cotangent's type": (lambda: x.sin().backward([1.0]), REFUSED, "a grad_output for each"),
    "batched cotangent": (
        lambda: grad(x.sin(), x, torch.ones(2, 2), is_grads_batched=True),
        REFUSED,
        "a grad_output for each",
    ),
    "no inputs": (lambda: x.sum().backward(inputs=[]), REFUSED, "among the inputs"),
    "no inputs to grad": (lambda: grad(x.sum(), []), REFUSED, "among the inputs"),
    "constant input": (lambda: grad(x.sum(), torch.ones(3)), REFUSED, "requires_grad=True"),
    "integer input": (lambda: torch.ones(3, dtype=torch.int64).requires_grad_(), REFUSED, "floating-point"),
    "flag of no leaf": (lambda: x.sin().requires_grad_(False), REFUSED, "leaf"),
    "retained constant": (lambda: torch.ones(3).retain_grad(), REFUSED, "requires_grad=True"),
    "hook on a constant": (lambda: torch.ones(3).register_hook(print), REFUSED, "requires_grad=True"),
    "detached loss": (lambda: x.detach().sum().backward(), REFUSED, "detach()"),
    "unused input": (lambda: grad(x.sum(), tensor(3)), REFUSED, "detach()"),
    "freed graph": (twice, REFUSED, "retain_graph"),
    "out argument": (lambda: torch.sin(x, out=torch.empty_like(x)), REFUSED, "new tensor"),
    "numpy": (lambda: x.numpy(), REFUSED, "autograd.Function"),
    "resize": (lambda: tensor(3).resize_(4), REFUSED, "new tensor"),
    "inference tensor saved": (lambda: x * from_inference_mode(), REFUSED, "inference_mode"),
    "inference tensor written": (lambda: from_inference_mode().add_(1), REFUSED, "inference_mode"),
    "backward under vmap": (lambda: torch.vmap(lambda y: y.backward())(x), REFUSED, "torch.func.grad"),
    "leaf written": (lambda: tensor(3).add_(1), BROKEN, "Clone"),
    "view of a leaf written": (lambda: tensor(3)[0].add_(1), BROKEN, "Clone"),
    "one of several views written": (after(lambda y: y.unbind()[0].add_(1)), BROKEN, "Clone"),
    "view without grad written": (after(view_made_without_grad), BROKEN, "Clone"),
    "negative slope in place": (
        backward_of(lambda x: functional.leaky_relu_(x + 0, -1.0)),
        BROKEN,
        "new tensor",
    ),
    "hook changes the size": (after(lambda y: y.register_hook(lambda g: g[:2])), REFUSED, "same shape"),
    "hook changes the dtype": (after(lambda y: y.register_hook(lambda g: g.float())), REFUSED, "same shape"),
    "hook returns no tensor": (after(lambda y: y.register_hook(lambda g: 1)), REFUSED, "same shape"),
    "unfit gradient assigned": (lambda: setattr(tensor(3), "grad", tensor(2)), REFUSED, "same shape"),
    "unpacked to no tensor": (with_saved_hooks(lambda t: t, lambda t: 1), REFUSED, "same shape"),
    "packed in place": (with_saved_hooks(lambda t: t.mul_(2), lambda t: t), REFUSED, "unchanged"),
    "no derivative for one input": (backward_of(torch.igamma, x.abs()), REFUSED, "Implement"),
    "no derivative at all": (backward_of(lambda x: torch.heaviside(x, x)), REFUSED, "Implement"),
    "no second derivative": (
        checking(lambda x: functional.embedding_bag(torch.tensor([[0, 1]]), x), 2, 2, check=gradgradcheck),
        REFUSED,
        "Implement",
    ),
    "not differentiable": (
        lambda: functional.batch_norm(tensor(2, 3), x, torch.ones_like(x)),
        REFUSED,
        "Implement",
    ),
    "no backward": (backward_of(function(backward=None).apply), REFUSED, "Implement"),
    "no forward": (backward_of(function(forward=None).apply), REFUSED, "static forward"),
    "called, not applied": (lambda: function()()(x), REFUSED, ".apply"),
    "backward and vjp": (backward_of(function(vjp=lambda ctx, g: g).apply), REFUSED, "one static backward"),
    "saves a number": (
        backward_of(function(forward=lambda ctx, x: ctx.save_for_backward(1) or x + 1).apply),
        REFUSED,
        "attributes",
    ),
    "saves a number for jvp": (
        backward_of(function(forward=lambda ctx, x: ctx.save_for_forward(1) or x + 1).apply),
        REFUSED,
        "attributes",
    ),
    "gradient is no tensor": (
        backward_of(function(backward=lambda ctx, g: 1.0).apply),
        BROKEN,
        "returned gradients",
    ),
    "gradient of a number": (
        backward_of(function(forward=lambda ctx, x, n: x * n, backward=lambda ctx, g: (g, g)).apply, 2),
        BROKEN,
        "None for all",
    ),
    "dirty, not returned": (after(function(forward=dirtying(torch.sin)).apply), BROKEN, "mark_dirty"),
    "dirty view, two outputs": (
        after(lambda y: function(forward=dirtying(lambda x: (x, x + 1))).apply(y[:2])),
        BROKEN,
        "mark_dirty",
    ),
    "returned input written": (
        after(lambda y: function(forward=lambda ctx, x: x).apply(y).add_(1)),
        BROKEN,
        "Clone",
    ),
    "no jvp": (jvp_of(function().apply), REFUSED, "modes: [forward]"),
    "no built-in jvp": (jvp_of(lambda x: torch.igamma(x, x)), REFUSED, "modes: [forward]"),
    "too many tangents": (jvp_of(function(jvp=lambda ctx, t: (t, t)).apply), BROKEN, "one tangent"),
    "tangent's shape": (jvp_of(function(jvp=lambda ctx, t: t[:2]).apply), BROKEN, "one tangent"),
    "tangent is no view": (
        jvp_of(function(forward=lambda ctx, x: x[:2], jvp=lambda ctx, t: t[:2] + 0).apply),
        BROKEN,
        "one tangent",
    ),
    "tangent not written in place": (
        jvp_of(function(forward=dirtying(lambda x: x), jvp=lambda ctx, t: 2 * t).apply),
        BROKEN,
        "one tangent",
    ),
    "nested levels": (nested_levels, REFUSED, "dual_level"),
    "no level": (lambda: forward_ad.make_dual(x, x), REFUSED, "dual_level"),
    "no setup_context": (lambda: torch.vmap(function().apply)(x), REFUSED, "modes: [vmap]"),
    "no vmap rule": (
        lambda: torch.vmap(function(forward=lambda x: x.sin(), setup_context=lambda *_: None).apply)(x),
        REFUSED,
        "generate_vmap_rule",
    ),
}

CHANGED = "nondeterminism/state"
CHECKPOINTS = {
    "other shapes": (recomputed(torch.sin, lambda x: x[:2].sin()), CHANGED, "modes: [checkpoint]"),
    "fewer tensors": (recomputed(lambda x: x.sin().sin(), torch.sin), CHANGED, "debug=True"),
    "read twice": (recomputed(reads_twice.apply, reads_twice.apply), REFUSED, "ctx.saved_tensors once"),
    "reentrant under grad": (
        lambda: grad(checkpoint(torch.sin, x, use_reentrant=True).sum(), x),
        REFUSED,
        "use_reentrant=False",
    ),
    "reentrant without a graph": (
        backward_of(lambda x: checkpoint(torch.ones_like, x, use_reentrant=True)),
        REFUSED,
        "use_reentrant=False",
    ),
}

TRACED = "test_aot_dispatch_dynamic"
OPCHECK = {
    "returns its input": (opchecking("test_schema", lambda x: x, needs_grad=False), BROKEN, "clone"),
    "raises": (opchecking("test_schema", lambda x: x[9], needs_grad=False), REFUSED, "only passes on"),
    "no autograd kernel": (opchecking("test_autograd_registration"), BROKEN, "register_autograd"),
    "no operator": (lambda: torch.library.opcheck(torch.sin, (x,)), REFUSED, "overload"),
    "fake of another shape": (
        opchecking("test_faketensor", fake=lambda x: x.new_empty(9), needs_grad=False),
        "wrong-output/contract",
        "modes: [compile]",
    ),
    "fake of another dtype, as a result": (
        opchecking("test_faketensor", fake=lambda x: x.float(), needs_grad=False, raise_exception=False),
        "wrong-output/contract",
        "dtypes",
    ),
    "no fake": (opchecking("test_faketensor", fake=None, needs_grad=False), REFUSED, "register_fake"),
    "backward reads its data": (
        opchecking(TRACED, backward=lambda g: torch.from_numpy(g.numpy())),
        REFUSED,
        "raw kernel",
    ),
    "other outputs": (opchecking(TRACED, drifting(1), needs_grad=False), "wrong-output/value", "traced"),
    "other gradients": (opchecking(TRACED, backward=drifting(1)), BROKEN, "traced"),
}
