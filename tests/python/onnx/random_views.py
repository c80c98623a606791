"""Views that keep a value's rank, so that they can stand before and after any op, and after each other."""

import numpy as np

from random_graph import RejectedError

END = 2**63 - 1


def with_dim(x, axis, dim):
    dims = x.dims
    dims[axis] = dim
    return dims


def flipped(g, x, axes):
    return g.add("Slice", x, [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))


def reverse(g, x, axes):
    return flipped(g, x, g.sample(axes, g.randint(1, len(axes))))


def stride(g, x, axes):
    step = g.choice((2, 2, 3, -2))
    start, end = (g.randint(0, 1), END) if step > 0 else (-g.randint(1, 2), -END)
    return g.add("Slice", x, [start], [end], [g.choice(axes)], [step])


def crop(g, x, axes):
    return g.add("Slice", x, [g.randint(0, 2)], [g.choice((-1, -2, END))], [g.choice(axes)])


def pad(g, x, axes):
    amounts = (0, 1, 1, 2, 3)
    pads = [g.choice(amounts) if axis in axes else 0 for axis in [*range(x.rank)] * 2]
    if g.chance(0.2):
        return g.add("Pad", x, pads, mode=g.choice(("reflect", "edge", "wrap")))
    return g.add(
        "Pad", x, pads, g.constant(g.choice((1, 2 if x.dtype.kind == "u" else -2)), x.dtype) if g.chance(0.25) else None
    )


def broadcast(g, x, axes):
    axis = g.choice(axes)
    if g.chance(0.3):
        return g.add("Tile", x, [2 if each == axis else 1 for each in range(x.rank)])
    return g.add("Expand", g.add("Slice", x, [-1], [END], [axis]), g.add("Shape", x))


def swap(g, x, axes):
    order = list(range(x.rank))
    for axis, other in zip(axes, g.sample(axes, len(axes)), strict=True):
        order[axis] = other
    return g.add("Transpose", x, perm=order)


def shuffle(g, x, axes):
    """The same shape, with the elements of a transpose. Its index has divisions."""
    return g.add("Reshape", swap(g, x, axes), g.add("Shape", x), allowzero=1)


VIEWS = (reverse, reverse, reverse, stride, crop, pad, pad, broadcast, swap, shuffle)


def view(g, x):
    """Mostly along the last two axes, which are the pixels of an image and the matrix of a product."""
    if x.rank == 0:
        raise RejectedError
    axes = list(range(x.rank))
    return g.choice(VIEWS)(g, x, axes[-2:] if g.chance(0.7) else axes)


def operand(g, dims, dtype=np.float32):
    """A new value of these sizes: an input or a constant, or a view of one."""
    if not dims or g.chance(0.6):
        return g.fresh(dims, dtype)
    axis = g.randrange(len(dims))

    def source(change):
        return g.fresh([tuple(map(change, dim)) if i == axis else dim for i, dim in enumerate(dims)], dtype)

    kind = g.choice(("reversed", "transposed", "strided", "sliced", "padded", "broadcast"))
    if kind == "transposed":
        return g.add("Transpose", g.fresh(dims[::-1], dtype))
    if kind == "strided":
        return g.add("Slice", source(lambda size: 2 * size), [g.randint(0, 1)], [END], [axis], [2])
    if kind == "sliced":
        return g.add("Slice", source(lambda size: size + 3), [1], [-2], [axis])
    if kind == "padded" and min(dims[axis]) > 1:
        return g.add("Pad", source(lambda size: size - 1), g.sample([0, 1], 2), None, [axis])
    if kind == "broadcast" and len(set(dims[axis])) == 1:
        return g.add("Expand", source(lambda _: 1), [dim[0] if i == axis else 1 for i, dim in enumerate(dims)])
    return flipped(g, g.fresh(dims, dtype), [axis])
