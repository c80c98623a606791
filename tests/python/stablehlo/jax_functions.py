"""JAX's functions, each in a small call. The names of a case's parameters choose its arguments from `INPUTS`."""

import inspect

import numpy as np

from jax_support import jax, jnp, lax
from support import normal

nn, special, linalg = jax.nn, jax.scipy.special, jax.scipy.linalg
NHWC = ("NHWC", "HWIO", "NHWC")

INPUTS = {
    "x": normal(4, 6, seed=1),
    "y": normal(4, 6, seed=2),
    "positive": np.abs(normal(4, 6, seed=3)) + 0.25,
    "unit": np.tanh(normal(4, 6, seed=4)) * 0.95,
    "v": normal(6, seed=5),
    "long": normal(2, 75, seed=6),
    "cube": normal(2, 3, 4, seed=7),
    "square": normal(4, 4, seed=8) + 3 * np.eye(4, dtype=np.float32),
    "image": normal(2, 7, 6, 4, seed=9),
    "filters": normal(3, 2, 4, 6, seed=10),
    "heads": normal(2, 5, 4, 8, seed=11),
    "z": normal(4, 6, seed=12) + 1j * normal(4, 6, seed=13),
    "w": normal(4, 6, seed=14) + 1j * normal(4, 6, seed=15),
    "edges": np.array([0, -0.0, 0.5, -0.5, 0.49999997, 1, -1, 2.5, -1.5, 3e9, -3e9, np.inf, -np.inf, np.nan], "f4"),
    "ties": np.array([[2, 0, np.nan, -0.0, 2, -np.inf], [1, 1, 0, 1, 0, 0]], np.float32),
    "i": np.array([3, 0, -1, 3, 1], np.int32),
    "stray": np.array([2, 9, -11, 0, 4], np.int32),
    "m": np.array([7, -7, 0, 1, -1, 2**31 - 1, -(2**31), 12345], np.int32),
    "n": np.array([2, 3, 0, 0, -3, 31, -1, 33], np.int32),
    "k": np.int32(2),
}


def of_one(module, names, argument):
    return {name: (getattr(module, name), [argument]) for name in names.split()}


def of_two(module, names, *arguments):
    return {name: (getattr(module, name), arguments) for name in names.split()}


def calls(**cases):
    return {name: (case, list(inspect.signature(case).parameters)) for name, case in cases.items()}


def conv(x, filters, strides=(1, 1), padding="SAME", **settings):
    return lax.conv_general_dilated(x, filters, strides, padding, dimension_numbers=NHWC, **settings)


def pool(x, initial, op, window, strides, padding="VALID", **settings):
    return lax.reduce_window(x, initial, op, (1, *window, 1), (1, *strides, 1), padding, **settings)


# Each is compared with its gradient.
DIFFERENTIABLE = {
    "arithmetic": of_one(jnp, "abs negative square reciprocal sign floor ceil round trunc deg2rad", "x")
    | of_two(jnp, "add subtract multiply divide maximum minimum fmod remainder hypot copysign", "x", "y")
    | calls(clip=lambda x: jnp.clip(x, -0.5, 0.5), where=lambda x, y: jnp.where(x > y, x, 2 * y)),
    "exponentials": of_one(jnp, "exp exp2 expm1 sinh cosh tanh arcsinh cbrt", "x")
    | of_one(jnp, "log log2 log10 log1p sqrt", "positive")
    | of_two(jnp, "logaddexp logaddexp2", "x", "y")
    | of_two(jnp, "power", "positive", "x")
    | calls(
        arccosh=lambda positive: jnp.arccosh(positive + 1),
        rsqrt=lambda positive: lax.rsqrt(positive),
        integer_pow=lambda x: lax.integer_pow(x, 5),
    ),
    "trigonometry": of_one(jnp, "sin cos tan arctan sinc", "x")
    | of_one(jnp, "arcsin arccos arctanh", "unit")
    | of_two(jnp, "arctan2", "x", "y"),
    "special functions": of_one(lax, "erf erfc bessel_i0e", "x")
    | of_one(lax, "lgamma digamma", "positive")
    | of_one(lax, "erf_inv", "unit"),
    "activations": of_one(nn, "relu relu6 sigmoid softplus soft_sign silu log_sigmoid leaky_relu mish", "x")
    | of_one(nn, "hard_sigmoid hard_silu hard_tanh elu celu selu gelu glu squareplus sparse_plus", "x")
    | calls(exact_gelu=lambda x: nn.gelu(x, approximate=False)),
    "softmax and norms": of_one(nn, "softmax log_softmax logsumexp standardize", "x")
    | calls(
        softmax_down=lambda cube: nn.softmax(cube, 1),
        softmax_where=lambda x, y: nn.softmax(x, where=y > -1),
        attention=lambda heads: nn.dot_product_attention(heads, heads[:, :, :2], heads[:, :, 2:], is_causal=True),
    ),
    "reductions": of_one(jnp, "sum prod max min mean var std ptp trace nansum nanmax", "x")
    | calls(
        sum_axes=lambda cube: cube.sum((0, 2), keepdims=True),
        max_initial=lambda x: jnp.max(x, 1, initial=1.0),
        average=lambda x, positive: jnp.average(x, 0, positive),
        norm=lambda x: jnp.linalg.norm(x, axis=1),
        cov=lambda x: jnp.cov(x),
    ),
    "scans": of_one(jnp, "cumsum diff", "x")
    | of_one(lax, "cumprod cummax cumlogsumexp", "x")
    | calls(
        cummin=lambda x: lax.cummin(x, 1, reverse=True),
        associative_scan=lambda v: lax.associative_scan(jnp.multiply, v),
        trapezoid=lambda x: jnp.trapezoid(x),
    ),
    "movement": of_one(jnp, "transpose ravel flip rot90 tril triu diag", "x")
    | calls(
        reshape=lambda cube: cube.reshape(6, 4),
        moveaxis=lambda cube: jnp.moveaxis(cube, 0, -1),
        broadcast_in_dim=lambda x: lax.broadcast_in_dim(x, (4, 2, 6), (0, 2)),
        concatenate=lambda x, y: jnp.concatenate([x, y[:, :2], x], 1),
        stack=lambda x, y: jnp.stack([x, y], 1),
        split=lambda x: jnp.split(x, [1, 4], 1),
        tile=lambda x: jnp.tile(x, (2, 2)),
        repeat=lambda x: jnp.repeat(x, 2, 1),
        roll=lambda x: jnp.roll(x, 2, 1),
        slice=lambda x: x[::-2, 1:5:3],
        pad=lambda x: jnp.pad(x, ((1, 2), (0, 3)), constant_values=1.5),
        pad_reflect=lambda x: jnp.pad(x, 2, "reflect"),
        pad_between=lambda x, v: lax.pad(x, v[0], ((1, -1, 2), (-2, 1, 1))),
    ),
    "gathers": calls(
        index=lambda x, i: x[i],
        index_pairs=lambda x, i: x[i, i[::-1]],
        take_clip=lambda x, stray: jnp.take(x, stray, 1, mode="clip"),
        take_fill=lambda x, stray: jnp.take(x, stray, 0, fill_value=7),
        take_along_axis=lambda x, i: jnp.take_along_axis(x, i[:4, None], 1),
        dynamic_slice=lambda x, k: lax.dynamic_slice(x, (k, k + 5), (3, 2)),
        windows=lambda v, stray: jax.vmap(lambda at: lax.dynamic_slice(v, (at,), (3,)))(stray),
        batched_windows=lambda x, stray: jax.vmap(lambda row, at: lax.dynamic_slice(row, (at,), (2,)))(x, stray[:4]),
        interp=lambda x, v: jnp.interp(x, jnp.linspace(-2, 2, 6), v),
    ),
    "scatters": calls(
        set=lambda x, y, stray: x.at[stray[:4]].set(y),
        set_one=lambda x, v, k: (x.at[k].set(v), x.at[k + 2].set(v)),
        set_slice=lambda x, y: x.at[1:3, ::2].set(y[:2, :3]),
        scatter_add=lambda x, v, i: x.at[i].add(v),
        scatter_sub=lambda x, stray: x.at[:, stray].subtract(x[:, :5]),
        scatter_mul=lambda x, y, stray: x.at[stray[:4]].multiply(y, unique_indices=True),
        scatter_max=lambda x, v, i: x.at[i].max(v),
        segment_sum=lambda x, i: jax.ops.segment_sum(x, i[:4], 4),
        dynamic_update_slice=lambda x, y, k: lax.dynamic_update_slice(x, y[:3, :2], (k, k)),
        batched_update=lambda x, stray: jax.vmap(lambda row, at: row.at[at].set(row[0] * 2))(x, stray[:4]),
    ),
    "products": of_two(jnp, "vdot inner outer kron tensordot", "x", "y")
    | calls(
        dot=lambda x, v: jnp.dot(x, v),
        matmul=lambda cube, x: cube @ x,
        einsum=lambda image, heads: jnp.einsum("bijc,bkcd->bjkid", image, heads),
        cross=lambda x, y: jnp.cross(x[:, :3], y[:, :3]),
        polyval=lambda v, x: jnp.polyval(v, x),
    ),
    "convolutions": calls(
        conv=lambda image, filters: conv(image, filters),
        conv_strided=lambda image, filters: conv(image, filters, (2, 3), ((2, 0), (-1, 1))),
        conv_dilated=lambda image, filters: conv(image, filters, (2, 1), rhs_dilation=(2, 2)),
        conv_grouped=lambda image, filters: conv(image, filters[:, :, :2], feature_group_count=2),
        conv_depthwise=lambda image, filters: conv(image, filters[:, :, :1, :4], (2, 2), feature_group_count=4),
        conv_spread=lambda image, filters: conv(image, filters, (2, 1), ((1, 1), (3, 0)), lhs_dilation=(3, 2)),
        conv_transpose=lambda image, filters: lax.conv_transpose(image, filters, (2, 2), "SAME"),
        conv_transpose_grouped=lambda image, filters: conv(
            image, filters[:, :, :2], padding=((2, 1), (0, 2)), lhs_dilation=(2, 3), feature_group_count=2
        ),
        convolve=lambda long, v: jnp.convolve(long[0], v),
    ),
    "pools": calls(
        max_pool=lambda image: pool(image, -jnp.inf, lax.max, (2, 2), (2, 2)),
        max_pool_overlapping=lambda image: pool(jnp.round(image), -jnp.inf, lax.max, (3, 3), (2, 1), "SAME"),
        max_pool_wide=lambda image: pool(image, -jnp.inf, lax.max, (7, 5), (1, 1)),
        min_pool=lambda image: pool(image, jnp.inf, lax.min, (2, 3), (1, 2)),
        sum_pool=lambda image: pool(image, 0.0, lax.add, (3, 2), (2, 2), "SAME", window_dilation=(1, 2, 1, 1)),
        resize=lambda image: jax.image.resize(image, (2, 10, 4, 4), "bilinear"),
    ),
    "sorts": of_one(jnp, "sort median", "x")
    | calls(
        sort_down=lambda x: jnp.sort(x, 0, descending=True),
        sort_key_val=lambda x, y: lax.sort_key_val(x, y),
        top_k=lambda long: lax.top_k(long, 3)[0],
    ),
    "control flow": calls(
        cond=lambda x, k: lax.cond(k > 1, jnp.sin, lambda x: x[::-1] * 2, x),
        switch=lambda x, k: [lax.switch(at, [jnp.sin, jnp.cos, jnp.tanh, jnp.exp], x) for at in (k, k - 9)],
        scan=lambda x, v: lax.scan(lambda h, row: (jnp.tanh(h + row), h.sum()), v, x, reverse=True),
        long_scan=lambda long: lax.scan(lambda h, pair: (h * 0.9 + pair, h), long[:, 0], long.T),
        fori_loop=lambda v: lax.fori_loop(1, 4, lambda step, v: jnp.sin(v) * step, v),
        checkpoint=lambda x: jax.checkpoint(lambda x: jnp.sin(x) ** 2)(x),
    ),
    "complex numbers": of_one(jnp, "conj angle", "z")
    | calls(
        complex_arithmetic=lambda z, w: (z * w + z / w - 2j, jnp.abs(z), z**w),
        complex_exponentials=lambda z: (jnp.exp(z), jnp.log(z), jnp.sqrt(z), jnp.expm1(z), jnp.tanh(z)),
        complex_product=lambda z, w: (z @ w.T).sum(0),
    ),
    "transforms": of_one(jnp.fft, "fft ifft2 irfft", "z")
    | of_one(jnp.fft, "rfft2", "x")
    | calls(odd_irfft=lambda z: jnp.fft.irfft2(z, (4, 11))),
    "linear algebra": of_one(jnp.linalg, "slogdet", "square")
    | calls(
        cholesky=lambda square: jnp.linalg.cholesky(square @ square.T),
        solve=lambda square, x: jnp.linalg.solve(square[::-1], x),
        solve_triangular=lambda square, x: linalg.solve_triangular(square, x, trans=1),
    ),
}

# These have no gradient, or are here for their values at the edges.
PLAIN = {
    "edges": of_one(jnp, "isfinite isnan signbit rint sign cbrt log1p expm1", "edges")
    | calls(
        round_away=lambda edges: lax.round(edges),
        arctan2=lambda edges: jnp.arctan2(edges[:, None], edges),
        nextafter=lambda edges: jnp.nextafter(edges[:, None], edges).view(jnp.int32)[:-1, :-1],
        astype=lambda edges: [edges.astype(each) for each in (bool, jnp.int8, jnp.int32, jnp.uint32)],
        reduce_precision=lambda long: lax.reduce_precision(long**9, 4, 3).view(jnp.int32) >> 18,
        frexp=lambda x: jnp.frexp(x),
    ),
    "integers": of_two(lax, "div rem shift_left shift_right_logical shift_right_arithmetic bitwise_xor", "m", "n")
    | of_two(jnp, "floor_divide mod", "m", "n")
    | of_one(lax, "population_count clz bitwise_not", "m")
    | calls(
        gcd=lambda i, stray: jnp.gcd(i * 6, stray),
        view=lambda m: (m.view(jnp.uint8), m.astype(jnp.int16).view(jnp.uint32)),
        packbits=lambda x: jnp.packbits(x > 0),
        int8_product=lambda x: lax.dot((x * 40).astype("i1"), (x.T * 40).astype("i1"), preferred_element_type="i4"),
        one_hot=lambda stray: nn.one_hot(stray, 5),
    ),
    "searches": calls(
        argmax=lambda ties: (jnp.argmax(ties, 1), jnp.argmin(ties, 0), jnp.argmax(ties > 0)),
        argsort=lambda ties: (jnp.argsort(ties), jnp.argsort(ties, descending=True)),
        lexsort=lambda ties: jnp.lexsort(ties),
        top_k=lambda ties: lax.top_k(ties, 5),
        approx_max_k=lambda long: lax.approx_max_k(long, 4),
        any=lambda x: (jnp.any(x > 1, 0), jnp.all(x > -1, 1)),
        searchsorted=lambda v, x: jnp.searchsorted(jnp.sort(v), x),
        nonzero=lambda x: jnp.nonzero(x > 0, size=8),
        unique=lambda i: jnp.unique(i, size=4),
        bincount=lambda i: jnp.bincount(i, length=4),
    ),
    "regions": calls(
        while_loop=lambda v: lax.while_loop(lambda c: c[0].sum() < 50, lambda c: (c[0] ** 2 + 1, c[1] + 1), (v, 0)),
        counted_by_data=lambda v, k: [lax.fori_loop(k, end, lambda step, v: v + step, v) for end in (3 * k, -k)],
        reduce=lambda long, m: (jnp.logaddexp.reduce(long, 1), lax.reduce(m, 0, lax.bitwise_xor, (0,))),
        reduce_tree=lambda long: lax.reduce(long, 0.0, jnp.hypot, (0, 1)),
        reduce_complex=lambda z: jnp.prod(z, 1),
        scan_region=lambda x: lax.cumlogsumexp(x, 1, reverse=True),
        pool_tangent=lambda image: jax.jvp(lambda x: pool(x, -jnp.inf, lax.max, (2, 2), (1, 2)), [image], [2 * image]),
        apply=lambda x, stray: x.at[stray].apply(jnp.sin, unique_indices=True),
        not_definite=lambda square: jnp.linalg.cholesky(-square),
    ),
}
