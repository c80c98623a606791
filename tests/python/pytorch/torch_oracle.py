"""Runs a random program in Ferrule and in eager mode, and decides whether the two agree.

The truth is an eager run in f64. How far from it a right answer may lie is measured for each element: by eager mode's
own error in the program's type, and by stochastic arithmetic, which repeats the f64 run with noise of one rounding
error on every operand and result. So a difference that cancels is allowed its error, and a plain copy almost none.
"""

import contextlib
import dataclasses
import math
import re
import warnings

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ferrule
from ferrule._torch.layout import to_torch
from torch_programs import CALLS, WEIGHT_CHANGES, RandomProgram

NOISY_RUNS = 4
# Times the measured error. Functions such as `exp` are a few roundings off in f32, which a half does not show.
MARGINS = {torch.float64: 24, torch.float32: 24, torch.float16: 6, torch.bfloat16: 6}
# A refusal is right for what Ferrule does not support, and PyTorch's tracer answers for an exception or a layout that
# its own back end gives too. Nothing excuses a wrong value.
ACCEPTED = ("passed", "refused", "overflows", "pytorch")


class Rounding(TorchDispatchMode):
    """Adds the noise of `dtype` to f64 ops, and notes whether one would come near overflow in it."""

    def __init__(self, dtype, seed):
        super().__init__()
        self.limits = torch.finfo(dtype)
        # f32 exponentials may flush to 0.
        self.underflow = self.limits.tiny * (self.limits.eps if dtype == torch.float16 else 2)
        self.generator = torch.Generator().manual_seed(seed)
        self.overflows = False

    def noisy(self, x):
        if x.dtype != torch.float64:
            return x
        noise = torch.rand(x.shape, generator=self.generator, dtype=x.dtype) * 2 - 1
        return torch.where(x.isfinite() & (x != 0), x + noise * (x.abs() * self.limits.eps + self.underflow), x)

    def watch(self, tensors, limit):
        for x in tree_leaves(tensors):
            if isinstance(x, torch.Tensor) and x.dtype == torch.float64:
                self.overflows |= bool((x.isfinite() & (x.abs() > limit)).any())

    def __torch_dispatch__(self, op, types, arguments=(), settings=None):
        name, settings = op.__name__, settings or {}
        if op.is_view or "empty" in name or "_unsafe_view" in name or torch.Tag.inplace_view in op.tags:
            return op(*arguments, **settings)
        if any(word in name for word in ("norm", "attention", "var", "std")):  # These square their operands inside.
            self.watch(arguments, math.sqrt(torch.finfo(torch.float32).max) / 100)
        if not op._schema.is_mutable:
            # With the same strides, on which the result's depend.
            arguments = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x).copy_(self.noisy(x)), arguments)
        results = op(*arguments, **settings)
        self.watch(results, self.limits.max / 16)
        return tree_map_only(torch.Tensor, lambda x: x.copy_(self.noisy(x)) if x.dtype == torch.float64 else x, results)


class PlainAttention(TorchFunctionMode):
    """By its definition. Eager mode's kernels let a NaN through a mask, and take some rows of NaN for masked ones."""

    def __torch_function__(self, function, types, arguments=(), settings=None):
        settings = settings or {}
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*arguments, **settings)
        q, k, v = arguments
        is_seen = settings.get("attn_mask", torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool))
        is_seen = is_seen.tril() if settings.get("is_causal") else is_seen
        weights = torch._safe_softmax(torch.where(is_seen, q @ k.mT / math.sqrt(q.shape[-1]), -math.inf), -1)
        result = torch.where(is_seen[..., None], weights[..., None] * v[..., None, :, :], 0).sum(-2)
        return torch.empty_like(function(*arguments, **settings)).copy_(result)


@dataclasses.dataclass
class Trace:
    """All that a caller can observe, by name."""

    tensors: dict = dataclasses.field(default_factory=dict)
    facts: dict = dataclasses.field(default_factory=dict)

    def keep(self, call, tensors):
        self.tensors |= {f"{name} of call {call}": each.detach().cpu().double().clone() for name, each in tensors}


def _gradients(outputs, leaves):
    differentiable = [each for each in outputs if each.requires_grad]
    if not differentiable:
        return []
    seeds = [(torch.arange(each.numel()) % 4 - 1.25).to(each).view(each.shape) for each in differentiable]
    gradients = torch.autograd.grad(differentiable, list(leaves.values()), seeds, materialize_grads=True)
    return [(f"the gradient of {name}", each) for name, each in zip(leaves, gradients, strict=True)]


def _significant_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def trace(program, device, dtype, prepare=lambda module: module, context=None):
    result = Trace()
    with program.grad_mode():
        module = program.module(device, dtype)
    function = prepare(module)
    for call in range(CALLS):
        with program.grad_mode():
            bases, inputs = program.arguments(call, device, dtype)
            for each in inputs if program.dynamic_axis is not None else ():
                torch._dynamo.maybe_mark_dynamic(each, program.dynamic_axis)
            with context or contextlib.nullcontext():
                outputs = function(*inputs)
                gradients = _gradients(outputs, {"x": bases[0], **dict(module.named_parameters())})
            result.keep(call, [*zip(program.outputs, outputs, strict=True), *gradients])
            result.facts[f"the types of call {call}"] = [(each.dtype, each.shape) for each in outputs]
            if program.mode != "export":  # An exported model has weights of its own, and gives dense copies.
                result.keep(call, [(f"the memory of input {number}", each) for number, each in enumerate(bases)])
                result.keep(call, module.state_dict().items())
                memories = [each.untyped_storage().data_ptr() for each in (*bases, *outputs)]
                result.facts[f"what shares memory in call {call}"] = list(map(memories.index, memories))
                # On a GPU, eager mode lays attention out as whichever vendor's kernel it picks.
                if device == "cpu" or "attention" not in program.source():
                    result.facts[f"the strides of call {call}"] = list(map(_significant_strides, outputs))
            for weight in module.parameters() if program.change else ():
                WEIGHT_CHANGES[program.change](weight)
    return result


def _compiled(program, backend):
    options = {"cache_dir": "", "threads": 2, "fallback": False} | ({"freeze": True} if program.freezes else {})
    torch._dynamo.reset()
    settings = {"options": options} if backend == "ferrule" else {}
    return lambda module: torch.compile(module, backend=backend, fullgraph=True, **settings)


def _exported(program, device, backend):
    def prepare(module):
        sizes = {} if program.dynamic_axis is None else {program.dynamic_axis: torch.export.Dim.AUTO}
        inputs = tuple(program.arguments(0, device, program.dtype)[1])
        with torch.no_grad():
            exported = torch.export.export(module, inputs, dynamic_shapes=[sizes] * len(inputs))
        if backend != "ferrule":
            return exported.run_decompositions().module()
        model = ferrule.compile(exported, device=device, cache_dir="", threads=2)
        return lambda *inputs: [to_torch(each, program.dtype) for each in model(*inputs).values()]

    return prepare


def _kind(x):
    return x.isnan() + 2 * x.isposinf() + 3 * x.isneginf()


def _first_difference(actual, eager, truth, noisy, dtype):
    for name, fact in eager.facts.items():
        if actual.facts[name] != fact:
            return f"{name}: {actual.facts[name]}, not {fact}"
    limits = torch.finfo(dtype)
    for name, true in truth.tensors.items():
        ours, others = actual.tensors[name], torch.stack([each.tensors[name] for each in (eager, *noisy)])
        # Whether an element is finite at all may depend on rounding, or on which kernel eager mode chose.
        is_settled = (_kind(others) == _kind(true)).all(0)
        error = (others - true).abs().nan_to_num(0, 0, 0).amax(0)
        # A few runs may all happen to miss an element's error, but not that of most elements.
        typical = error[error > 0].quantile(0.75) if error.any() else 0
        allowed = MARGINS[dtype] * (error + typical + limits.eps * true.abs()) + limits.tiny
        is_wrong = is_settled & ((_kind(ours) != _kind(true)) | (true.isfinite() & ((ours - true).abs() > allowed)))
        if is_wrong.any():
            at = tuple(is_wrong.nonzero()[0].tolist())
            values = f"{ours[at]:.7g}, not {true[at]:.7g} within {allowed[at]:.2g} (eager has {others[0][at]:.7g})"
            return f"{name}: {int(is_wrong.sum())} of {is_wrong.numel()} elements differ. At {list(at)}: {values}"
    return None


def _refusal(error):
    """A run may refuse too: sizes that a program was not exported for, or a write to an input that overlaps itself."""
    error = getattr(error, "inner_exception", error)
    at_run_time = re.search(r"exported for|written-to tensor refers to a single", str(error))
    is_refusal = isinstance(error, ferrule.ModelError | ferrule.OptionError) or at_run_time
    return error if is_refusal else None


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def check(seed, device="cpu"):
    """A status, which is in `ACCEPTED` unless Ferrule is at fault, and the details."""
    with warnings.catch_warnings(action="ignore"):
        program = RandomProgram(seed)
        roundings = [Rounding(program.dtype, run) for run in range(NOISY_RUNS)]
        try:
            eager, truth = trace(program, device, program.dtype), trace(program, "cpu", torch.float64)
            noisy = [trace(program, "cpu", torch.float64, context=each) for each in roundings]
            noisy.append(trace(program, "cpu", torch.float64, context=PlainAttention()))
        except (RuntimeError, IndexError) as error:
            return "pytorch", f"eager mode fails: {error}"

        def outcome(backend):
            prepare = _exported(program, device, backend) if program.mode == "export" else _compiled(program, backend)
            try:
                actual = trace(program, device, program.dtype, prepare)
            except Exception as error:
                return (
                    ("refused", str(_refusal(error)))
                    if _refusal(error)
                    else ("failed", f"{type(error).__name__}: {error}")
                )
            if any(each.overflows for each in roundings):
                return "overflows", ""  # The result then depends on the order of sums.
            difference = _first_difference(actual, eager, truth, noisy, program.dtype)
            return ("wrong", difference) if difference else ("passed", "")

        status, detail = outcome("ferrule")
        subject = detail.partition(":")[0]
        if subject == "InputError" and program.mode == "export" and outcome("aot_eager")[0] == "failed":
            return "refused", detail  # The program's own guards refuse these sizes too.
        may_be_shared = status == "failed" or subject.startswith(("the strides", "what shares"))
        if may_be_shared and outcome("aot_eager")[1].partition(":")[0] == subject:
            return "pytorch", detail
        return status, detail
