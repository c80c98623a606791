"""Compares `torch.compile` with `fallback=False` against eager mode, on the samples of PyTorch's OpInfo database.

python tests/python/pytorch/opinfo.py [PATTERN] [--variant f32 bf16 i64 strided extreme grad] [--samples N]
"""

import argparse
import collections
import math
import random
import re
import sys
import types
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import ferrule

VARIANTS = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "strided": torch.float32,
    "extreme": torch.float32,
    "grad": torch.float32,
}
EXTREMES = [math.inf, -math.inf, math.nan, 0.0, -0.0, 1e30, -1e30, 1e-30, 100.0, -100.0]
# Where infinities or huge terms meet in these, the result depends on the order of the operations, which differs among
# eager mode's own kernels. They get only the mild extremes.
ORDER_DEPENDENT = re.compile(
    r"fft\..*|stft|linalg\..*|lu|geqrf|cholesky.*|pinverse|.*_mean|.*(layer|group)_norm|.*avg_pool.*|.*_aa|.*area|.*zeta"
)
MILD_EXTREMES = [0.0, -0.0, 1e-30, 100.0, -100.0]
# Which of equal elements they give the index of is not specified.
UNSPECIFIED_TIES = ("topk", "kthvalue", "mode")
# Their elements are whatever was in memory.
UNDEFINED = re.compile(r"(new_)?empty.*")


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout == torch.strided


def with_extremes(x, extremes, chooser):
    x = x.detach().contiguous().clone()
    for place in chooser.sample(range(x.numel()), -(-x.numel() // 8)):
        x.view(-1)[place] = chooser.choice(extremes)
    return x


def samples_of(op, variant, count, device, chooser):
    samples = list(op.sample_inputs(device, VARIANTS[variant], requires_grad=variant == "grad"))
    extremes = MILD_EXTREMES if ORDER_DEPENDENT.fullmatch(op.name) else EXTREMES
    for sample in chooser.sample(samples, min(count, len(samples))):
        is_dense = getattr(sample.input, "layout", torch.strided) == torch.strided
        sample = sample.noncontiguous() if variant == "strided" and is_dense else sample
        first = (
            with_extremes(sample.input, extremes, chooser)
            if variant == "extreme" and is_float(sample.input) and op.name != "searchsorted"
            else sample.input
        )
        yield (first, *sample.args), sample.kwargs


def observed(function, arguments, keywords, variant, dtype=None):
    """The results, and then any gradients. Tensors are given as inputs, and all else is compiled in."""
    leaves, tree = tree_flatten((arguments, keywords))
    if dtype:
        leaves = [
            each.detach().to(dtype).requires_grad_(each.requires_grad) if is_float(each) else each for each in leaves
        ]
    leaves = tree_map_only(torch.Tensor, lambda x: x if x.requires_grad or not x.is_contiguous() else x.clone(), leaves)
    arguments, keywords = tree_unflatten(leaves, tree)
    results = tree_leaves(function(*arguments, **keywords))
    outputs = [each for each in results if is_float(each) and each.requires_grad]
    if variant == "grad" and outputs:
        seeds = [(torch.arange(each.numel()) % 4 - 1.25).to(each).view(each.shape) for each in outputs]
        sources = [each for each in leaves if is_float(each) and each.requires_grad]
        results += torch.autograd.grad(outputs, sources, seeds, materialize_grads=True)
    return [each.detach() if isinstance(each, torch.Tensor) else each for each in results]


def difference(actual, eager, exact, *, has_values):
    """An element is right if it is near eager mode's, or near that of a run in f64."""
    if not isinstance(eager, torch.Tensor):
        return None if actual == eager or actual != actual else f"{actual}, not {eager}"
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {eager.dtype}{list(eager.shape)}"
    if not has_values or not eager.numel():
        return None
    actual, eager = actual.to_dense(), eager.to_dense()
    references = [eager] + [exact.to_dense().to(eager.dtype)] * (getattr(exact, "shape", None) == eager.shape)
    if eager.is_floating_point() or eager.is_complex():
        tolerance = 2e-2 if torch.finfo(eager.dtype).bits <= 16 else 1e-4
        wide = torch.complex128 if eager.is_complex() else torch.float64
        scale = eager.to(wide).abs().nan_to_num(0, 0, 0).flatten().median().clamp(min=0.1).item()
        agreements = [
            torch.isclose(actual.to(wide), each.to(wide), tolerance, tolerance * scale, True) for each in references
        ]
    else:
        agreements = [actual == each for each in references]
    is_wrong = ~torch.stack(agreements).any(0)
    if not is_wrong.any():
        return None
    at = tuple(is_wrong.nonzero()[0].tolist())
    return (
        f"{int(is_wrong.sum())} of {eager.numel()} differ. At {list(at)}: {actual[at].item()}, not {eager[at].item()}"
    )


def check_sample(op, arguments, keywords, variant):
    # Random ops come wrapped in a call that seeds the generator, which Dynamo does not trace.
    unseeded = lambda function, *inner, **settings: function(*inner, **settings)  # noqa: E731
    operator = op.op
    if "wrapper_set_seed" in getattr(getattr(operator, "__code__", None), "co_names", ()):
        operator = types.FunctionType(
            operator.__code__, operator.__globals__ | {"wrapper_set_seed": unseeded}, closure=operator.__closure__
        )
    before = torch.get_rng_state()
    try:
        eager = observed(operator, arguments, keywords, variant)
    except Exception:
        return "skipped", ""
    is_random = not torch.equal(before, torch.get_rng_state())
    try:
        exact = observed(operator, arguments, keywords, variant, torch.float64)
    except Exception:
        exact = eager

    def run(backend, **settings):
        torch._dynamo.reset()
        compiled = torch.compile(
            lambda *given, **named: operator(*given, **named),
            backend=backend,
            fullgraph=True,
            dynamic=False,
            **settings,
        )
        return observed(compiled, arguments, keywords, variant)

    try:
        actual = run("ferrule", options={"fallback": False, "threads": 1})
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        summary = f"{type(cause).__name__}: {' '.join(str(cause).split())[:200]}"
        if isinstance(cause, ferrule.ModelError):
            return "refused", summary
        try:
            run("aot_eager")
        except Exception:
            return "untraceable", summary
        return "failed", summary
    has_values = not is_random and not UNDEFINED.fullmatch(op.name)
    for number, results in enumerate(zip(actual, eager, exact, strict=True)):
        may_tie = number == 1 and op.name in UNSPECIFIED_TIES and variant in ("bf16", "i64", "extreme")
        if found := difference(*results, has_values=has_values and not may_tie):
            shown = tree_map_only(
                torch.Tensor, lambda x: x.tolist() if x.numel() < 5 else x.shape, (arguments, keywords)
            )
            return "wrong", f"result {number}: {found}, for {shown}"
    return "random" if is_random else "passed", ""


def check(op, variant, count, device="cpu", seed=0):
    """The worst status among the samples, and its details."""
    if VARIANTS[variant] not in op.supported_dtypes(device) or (variant == "grad" and not op.supports_autograd):
        return "skipped", ""
    ranking = ["wrong", "failed", "refused", "untraceable", "random", "passed", "skipped"]
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        samples = samples_of(op, variant, count, device, random.Random(f"{op.full_name} {variant} {seed}"))
        outcomes = [check_sample(op, *sample, variant) for sample in samples]
    return min(outcomes, key=lambda outcome: ranking.index(outcome[0]), default=("skipped", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=["f32"])
    parser.add_argument("--samples", type=int, default=3, help="of each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    is_wrong = False
    for variant in arguments.variant:
        counts = collections.Counter()
        for op in (op for op in op_db if re.search(arguments.pattern, op.full_name)):
            status, detail = check(op, variant, arguments.samples, arguments.device, arguments.seed)
            counts[status] += 1
            if detail:
                print(variant, op.full_name, status, detail[:400], flush=True)
        print(variant, dict(counts), flush=True)
        is_wrong |= counts["wrong"] + counts["failed"] > 0
    sys.exit(is_wrong)


if __name__ == "__main__":
    main()
