"""The lines of a random PyTorch program. A step takes the program and a variable, and gives source text.

A step need not check that it fits: the program runs each line in eager mode, and drops those that fail.
"""

import math

UNARY = [
    *(f"torch.{name}({{}})" for name in ("tanh", "sigmoid", "sin", "abs", "neg", "erf", "erfc", "relu", "atan")),
    *(f"F.{name}({{}})" for name in ("gelu", "silu", "elu", "leaky_relu", "softplus", "logsigmoid", "hardtanh")),
    *("{} * 0.3", "{} + 2", "1 - {}", "{} / 7", "{} ** 2", "{}.clamp(-0.5, 2)", "{}.clamp(max=3).exp()"),
    *("({}.abs() + 0.5).rsqrt()", "{}.abs().log1p()", "{}.clone()", "{}.contiguous()", "{}.nan_to_num(0, 3, -3)"),
]
BINARY = ["{} + {}", "{} * {}", "{} - {}", "torch.maximum({}, {})", "{} / ({}.abs() + 1)", "torch.add({}, {}, alpha=2)"]


def elementwise(p, x):
    return p.choice(UNARY).format(x) if p.chance(0.55) else p.choice(BINARY).format(x, p.like(x))


def view(p, x):
    axis, other, size = p.axis(x), p.axis(x), f"{x}.shape"
    start, step = p.randint(0, 2), p.randint(1, 3)
    return p.choice(
        [
            f"{x}.flip({axis})",
            f"{x}.flip(-1)",
            f"{x}.transpose({axis}, {other})",
            f"{x}[{':, ' * axis}{start}::{step}]",
            f"{x}[{':, ' * axis}{start}:-1]",
            f"{x}.roll({p.randint(-3, 3)}, {axis})",
            f"F.pad({x}, {[p.randint(-1, 2) for _ in range(p.choice((2, 4)))]}, value={p.choice((0, 0, 1.5))})",
            f"F.pad({x}, [1, 2, 0, 1], '{p.choice(('reflect', 'replicate', 'circular'))}')",
            f"{x}.narrow({axis}, 0, 1).expand({size})",
            f"{x}.unsqueeze(1).expand(-1, 3, *{size}[1:])",
            f"{x}.select({axis}, {p.randint(-1, 1)})",
            f"{x}.flatten({axis})",
            f"{x}.unflatten({axis}, (2, -1))",
            f"{x}.unfold({axis}, 2, {step})",
            f"{x}.diagonal({p.randint(-1, 1)}, -2, -1)",
            f"{x}.chunk(2, {axis})[1]",
            f"{x}.contiguous(memory_format=torch.channels_last)",
            f"torch.cat([{x}, {p.like(x)}], {axis})",
            f"{x}.repeat_interleave(2, {axis})",
            f"{x}.tril({start})",
        ]
    )


def raw_memory(p, x):
    """Only where the tensor is dense, since reading its gaps would show memory that nothing has written."""
    if p.trains or not all(p.is_dense(each) for each in p.values(x)):
        return None
    if p.chance(0.6):
        x += ".clone(memory_format=torch.contiguous_format)"
    return f"{x}.as_strided([2, {p.randint(2, 3)}], [{p.randint(1, 4)}, {p.randint(1, 2)}]) * 2"


def indexing(p, x):
    axis = p.axis(x)
    index = f"(torch.arange({x}.shape[{axis}], device={x}.device) * 2 % {x}.shape[{axis}])"
    return p.choice(
        [
            f"{x}.index_select({axis}, {index})",
            f"{x}[{':, ' * axis}{index} - 1]",
            f"{x}.index_add({axis}, {index}, {x})",
            f"{x}.index_fill({axis}, {index}[:1] - 1, 2)",
            f"{x}.masked_fill({index}.view(-1, *[1] * {p.rank(x) - 1 - axis}) > 1, -1)",
        ]
    )


def product(p, x):
    width, outputs = p.fixed(x, -1), p.choice((3, 8, 17, 32))
    return p.choice(
        [
            lambda: f"F.linear({x}, {p.weight(outputs, width)}, {p.weight(outputs)})",
            lambda: f"{x} @ {p.weight(outputs, width)}.t()",
            lambda: f"{x} @ {p.like(x)}.mT / {math.sqrt(width):.2f}",
            lambda: f"{x}.mT @ {x} / 4",
        ]
    )()


def convolution(p, x):
    rank, channels = p.rank(x) - 2, p.fixed(x, 1)
    if rank not in (1, 2) or p.trains:
        return None
    groups = p.choice((1, 1, 1, 2, channels))
    outputs, kernel = groups * p.choice((1, 2, 16) if groups < 3 else (1, 2)), [p.choice((1, 2, 3, 3))] * rank
    settings = f"stride={p.choice((1, 1, 2, 3))}, padding={p.choice((0, 1, 1))}, dilation={p.choice((1, 1, 2))}"
    if p.chance(0.3):
        weight = p.weight(channels, outputs // groups, *kernel)
        return f"F.conv_transpose{rank}d({x}, {weight}, {p.weight(outputs)}, {settings}, groups={groups})"
    weight = p.weight(outputs, channels // groups, *kernel)
    return f"F.conv{rank}d({x}, {weight}, {p.weight(outputs)}, {settings}, groups={groups})"


def pool(p, x):
    if p.trains:
        return None
    window = f"{p.randint(2, 3)}, {p.randint(1, 2)}, {p.randint(0, 1)}, ceil_mode={p.chance(0.3)}"
    return p.choice(
        [
            f"F.max_pool2d({x}, {window})",
            f"F.avg_pool2d({x}, {window}, count_include_pad={p.chance(0.5)})",
            f"F.adaptive_avg_pool2d({x}, ({p.randint(1, 4)}, {p.randint(1, 4)}))",
            f"F.interpolate({x}, scale_factor=2, mode='{p.choice(('nearest', 'bilinear'))}')",
        ]
    )


def norm(p, x):
    width, channels = p.fixed(x, -1), p.fixed(x, 1)
    return p.choice(
        [
            lambda: f"F.layer_norm({x}, [{width}], {p.weight(width)}, {p.weight(width)})",
            lambda: f"F.rms_norm({x}, [{width}], {p.weight(width)}, 1e-3)",
            lambda: f"F.group_norm({x}, {p.choice((1, 2))}, {p.weight(channels)}, {p.weight(channels)})",
            lambda: f"F.batch_norm({x}, {p.buffer(channels)}, {p.buffer(channels)}.abs() + 0.5)",
            lambda: f"{x}.softmax({p.axis(x)})",
            lambda: f"{x}.log_softmax({p.axis(x)})",
        ]
    )()


def attention(p, x):
    mask = f"attn_mask=torch.ones({x}.shape[-2], {x}.shape[-2], dtype=torch.bool, device={x}.device).tril(-1)"
    return f"F.scaled_dot_product_attention({x}, {p.like(x)}, {p.like(x)}, {p.choice(('', 'is_causal=True', mask))})"


def reduction(p, x):
    name = p.choice(("sum", "mean", "amax", "amin", "var", "std", "logsumexp", "cumsum", "sort"))
    if name == "cumsum":
        return f"{x}.cumsum({p.axis(x)})"
    if name == "sort":
        return None if p.trains else f"{x}.sort({p.axis(x)})[0]"
    return f"{x}.{name}({p.axis(x)}, keepdim={p.chance(0.7)})"


def mutation(p, x):
    """A statement that writes to a variable, an input, a buffer or a parameter, or to a view of one."""
    if p.chance(0.35):
        holder = p.buffer if p.trains or p.chance(0.7) else p.weight
        state = holder(p.fixed(x, -1))
        update = f"{x}.detach().reshape(-1, {x}.shape[-1])[0].tanh()"
        p.add_statement(p.choice((f"{state}.add_({update})", f"{state}[1:] = {update}[1:]", f"{state}[2:3].mul_(-1)")))
        return f"{x} + {state}"
    target = p.choice(p.inputs) if p.chance(0.4) else x
    target += p.choice(("", "", "[1:]", "[..., ::2]", ".transpose(0, -1)", "[..., 0]"))
    write = p.choice(("mul_(0.5)", "add_(1)", "relu_()", "fill_(2)", f"copy_({target}.flip(0))", f"add_({x}.mean())"))
    p.add_statement(f"{target}.{write}")
    return f"{x} * 2"


HEAVY = [product, product, convolution, convolution, convolution, pool, pool, norm, norm, attention, reduction]
STEPS = [*HEAVY, *[view] * 9, *[elementwise] * 4, *[mutation] * 3, indexing, indexing, raw_memory]
