"""Calibrates the strict compile and the emulator on known-good kernels and planted faults."""

from dataclasses import replace
from functools import cache

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext.kernels.launch import Launch
from tests.support.metal.baseline import recording_gated_delta
from tests.support.metal.build import BuildError
from tests.support.metal.emulator import KernelFault, emulate, needs_compiler
from tests.support.metal.source import generated_source
from tests.support.metal.strict import Rejected, check, needs_clang

each_float = pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)

COPY = "y[i] = x[i];"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);\n"


def toy(body=COPY, *, header="", dtype=mx.float32, size=64, **changes):
    """One group of two SIMD groups, in which thread `i` turns `x` into `y`."""
    launch = Launch(
        name="toy",
        source=f"uint i = thread_position_in_grid.x;\n{body}",
        header=header,
        inputs={"x": mx.arange(size).astype(dtype)},
        outputs={"y": ((size,), dtype)},
        template={"T": dtype, "N": 64},
        grid=(64, 1, 1),
        threadgroup=(64, 1, 1),
    )
    return replace(launch, **changes)


def test_the_source_is_what_mlx_generates():
    assert "const constant float* x [[buffer(0)]]" in generated_source(toy(size=7))
    assert "const device float* x [[buffer(0)]]" in generated_source(toy(size=8))


# mlx-lm's kernels

# The entry point, whether it gets a mask, and whether each key dimension has its own gate.
ROUTES = {
    "packed": ("gated_delta_kernel", False, False),
    "unpacked": ("gated_delta_kernel_unpacked", False, False),
    "tree": ("gated_delta_kernel_xtree", False, False),
    "masked": ("gated_delta_kernel", True, False),
    "vector": ("gated_delta_kernel", False, True),
    "masked vector": ("gated_delta_kernel", True, True),
}
mlx_lm = cache(recording_gated_delta)


def gated_delta(route, dtype):
    """A launch of one of mlx-lm's kernels, and the arguments that led to it."""
    entry, masked, vector = ROUTES[route]
    rng = np.random.default_rng(0)

    def uniform(low, high, *shape):
        return mx.array(rng.uniform(low, high, shape).astype(np.float32))

    q, k = uniform(-0.15, 0.15, 2, 2, 3, 1, 128).astype(dtype)
    v = uniform(-1, 1, 2, 3, 2, 16).astype(dtype)
    g = uniform(0.5, 1, 2, 3, 2, *[128] * vector)
    beta = uniform(0, 1, 2, 3, 2).astype(dtype)
    state = uniform(-1, 1, 2, 2, 16, 128)
    mask = mx.array([[True, True, True], [False, True, True]]) if masked else None
    arguments = (q, k, v, g, beta, state, mask)
    return getattr(mlx_lm()[0], entry)(*arguments), arguments


def test_the_routes_reach_every_gated_delta_kernel_of_mlx_lm():
    assert {gated_delta(route, mx.float32)[0].name for route in ROUTES} == mlx_lm()[1]


@needs_clang
@each_float
@pytest.mark.parametrize("route", ROUTES)
def test_strict_accepts_mlx_lm(route, dtype):
    assert check(gated_delta(route, dtype)[0]) is None


@needs_compiler
@each_float
@pytest.mark.parametrize("route", ROUTES)
def test_emulated_mlx_lm_agrees_with_its_ops(route, dtype):
    launch, (*arrays, mask) = gated_delta(route, dtype)
    y, state = emulate(launch)

    want_y, want_state = mlx_lm()[0].gated_delta_ops(*(a.astype(mx.float32) for a in arrays), mask)
    if mask is not None:
        want_y = want_y * mask[..., None, None]  # Only the kernel zeroes masked positions.
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype(mx.float32), want_y, rtol=mx.finfo(dtype).eps, atol=1e-5)
    np.testing.assert_allclose(state, want_state, atol=1e-5)


# The strict compile


def edited(body, good, bad, **options):
    return toy(body.replace("?", good), **options), toy(body.replace("?", bad), **options)


def with_header(header, good, bad):
    return toy(header=header.replace("?", good)), toy(header=header.replace("?", bad))


def with_inputs(count, body=COPY):
    return toy(body, inputs={"x": mx.zeros(64)} | {f"a{n}": mx.zeros(8) for n in range(count - 1)})


DEVICE_HELPER = {
    "body": "y[i] = first(x);",
    "header": "METAL_FUNC float first(const device float* p) { return p[0]; }\n",
}
TILES = "threadgroup T a[N][128];\nthreadgroup float b[N * 64];\n" + COPY

# Each is a kernel that passes, its faulty twin, and the reason to expect.
REFUSALS = {
    "constant as device": (toy(**DEVICE_HELPER), toy(**DEVICE_HELPER, size=7), "address space"),
    "threadgroup as device": (
        *edited("threadgroup float a[N];\n? float* p = a;", "threadgroup", "device"),
        "cannot initialize|address space",
    ),
    "bare pointer": (*edited("? float* p = y;", "device", ""), "no address space"),
    "bare reference": (*with_header("void f(? float& a) {}\n", "thread", ""), "no address space"),
    "bare constant": (*with_header("? float c = 1.0f;\n", "constant", "constexpr"), "file-level"),
    "static variable": (*edited("? int a = 0;", "const", "static"), "static variable"),
    "write to an input": (*edited("?[i] = 0;", "y", "x"), "read-only"),
    "subscript of a 0-d input": (
        *(toy("y[i] = x[0];", inputs={"x": mx.ones(shape)}) for shape in [(1,), ()]),
        "subscripted value",
    ),
    "float to bfloat": (
        *edited("y[i] = ?(x[i] * 2.0f);", "static_cast<T>", "", dtype=mx.bfloat16),
        "no viable overloaded '='",
    ),
    "bfloat to half": (
        *edited("half h = ?(x[i]);", "static_cast<half>", "", dtype=mx.bfloat16),
        "deleted",
    ),
    "double": (*edited("? a = 0.5;", "float", "double"), "'double'"),
    "long long": (*edited("? a = i;", "long", "long long"), "long long"),
    "lambda": (*edited("auto a = ?;", "1", "[] { return 1; }()"), "a lambda"),
    "array of run-time size": (*edited("float a[?];", "N", "i"), "variable length|not a constant"),
    "mixed arguments": (*edited("y[i] = metal::min(i, ?);", "1u", "1"), "ambiguous"),
    "not in Metal": (*edited("y[i] = ?log1p(x[i]);", "", "metal::"), "no member named 'log1p'"),
    "fast math": (*edited("y[i] = metal::?exp(x[i]);", "precise::", ""), "fast version"),
    "template parameter redeclared": (*edited("int ? = 0;", "M", "N"), "shadows template"),
    **{
        f"reserved {name}": (*edited("int ? = 0;", "local", name), f"int {name} = 0")
        for name in ("half", "thread", "kernel", "vertex", "device", "constant", "threadgroup")
    },
    **{
        f"MLX's {name}": (*with_header(header, "ours", name), f"`{name}` is already declared")
        for name, header in {
            "ceildiv": "METAL_FUNC int ?(int a, int b) { return a / b; }\n",
            "cast_to": "template <typename U> U ?(float a) { return U(a); }\n",
            "Limits": "struct ? {};\n",
            "RMS_N_READS": "constant int ? = 4;\n",
        }.items()
    },
    "threadgroup memory": (toy(TILES, dtype=mx.bfloat16), toy(TILES), "49152 bytes"),
    "buffers": (with_inputs(30), with_inputs(31), "32 buffers"),
    "shape buffer": (with_inputs(29, "x_shape;"), with_inputs(30, "x_shape;"), "32 buffers"),
    "threads": (
        *(toy(grid=(64, rows, 1), threadgroup=(64, rows, 1)) for rows in (4, 5)),
        "320 threads",
    ),
    "partial group": (toy(grid=(128, 1, 1)), toy(grid=(96, 1, 1)), "partial threadgroup"),
}


@needs_clang
@pytest.mark.parametrize("fault", REFUSALS)
@pytest.mark.thinned(2)
def test_strict_rejects_a_planted_fault_and_accepts_its_twin(fault):
    good, bad, reason = REFUSALS[fault]
    check(good)
    with pytest.raises(Rejected, match=reason):
        check(bad)


@needs_clang
def test_fast_math_can_be_allowed():
    assert check(REFUSALS["fast math"][1], allow_fast_math=True) is None


@needs_clang
@each_float
@pytest.mark.parametrize("size", [1, 8])
def test_strict_accepts_plain_uses_in_either_address_space(size, dtype):
    body = "auto p = x + 1; T a = p[0]; y[0] = x[0]; y[1] = i ? a * x[0] : static_cast<T>(0);"
    assert check(toy(body, dtype=dtype, size=size)) is None


# The emulator

SHARE = "threadgroup float a[N];\na[i] = x[i];\n"

FAULTS = {
    "write past the end": (*edited("y[i + ?] = 1;", "0", "1"), "byte 256 of `y`"),
    "write before the start": (*edited("y[int(i) - ?] = 1;", "0", "1"), "byte -4 of `y`"),
    "read past the end": (*edited("y[i] = x[i + ?];", "0", "1"), "byte 256 of `x`"),
    "unsigned index wraps": (*edited("y[i] = x[i - ?];", "0", "1"), "out of bounds"),
    "threadgroup overrun": (*edited(SHARE + "y[i] = a[i + ?];", "0", "1"), "out of bounds"),
    "overrun into the next row": (
        *edited("threadgroup float a[2][?];\na[0][i] = 1;\ny[i] = a[0][i];", "N", "N / 2"),
        "out of bounds",
    ),
    "missing barrier": (*edited(SHARE + "?y[i] = a[63 - i];", BARRIER, ""), "race"),
    "missing barrier before reuse": (
        *edited(SHARE + BARRIER + "y[i] = a[0];\n?if (i == 0) a[0] = 9;", BARRIER, ""),
        "race",
    ),
    "two writers": (*edited("y[i / ?] = x[i];", "1", "2"), "race"),
    "barrier in half the lanes": (*edited("if (i < ?) " + BARRIER, "64", "16"), "divergent barr"),
    "barrier in one SIMD group": (*edited("if (i < ?) " + BARRIER, "64", "32"), "divergent barr"),
    "two different barriers": (
        *edited(f"if (i < ?) {BARRIER} else {BARRIER}", "64", "32"),
        "divergent barrier",
    ),
    "divergent sum": (*edited("if (i < ?) y[i] = simd_sum(x[i]);", "32", "40"), "divergent SIMD"),
    "short SIMD group": (
        *(toy("y[i] = simd_sum(x[i]);", threadgroup=(n, 1, 1)) for n in (32, 16)),
        "only 16 lanes",
    ),
    "shuffle from no lane": (*edited("y[i] = simd_shuffle(x[i], ?);", "31", "32"), "lane 32"),
    "partial group": (toy(), toy(grid=(48, 1, 1)), "partial threadgroup"),
}


@needs_compiler
@pytest.mark.parametrize("fault", FAULTS)
def test_emulator_exposes_a_planted_fault_and_runs_its_twin(fault):
    good, bad, reason = FAULTS[fault]
    emulate(good)
    with pytest.raises(KernelFault, match=reason):
        emulate(bad)


@needs_compiler
@each_float
def test_an_unwritten_output_is_nan(dtype):
    (y,) = emulate(toy("if (i != 5) y[i] = x[i];", dtype=dtype))
    assert mx.isnan(y).tolist() == [i == 5 for i in range(64)]


@needs_compiler
def test_threadgroup_memory_starts_as_nan_in_every_group():
    body = f"threadgroup float a[1];\nif (i == 0) a[0] = 1;\n{BARRIER}y[i] = a[0];"
    (y,) = emulate(toy(body, threadgroup=(32, 1, 1)))
    assert mx.isnan(y).tolist() == [False] * 32 + [True] * 32


@needs_compiler
def test_a_threadgroup_declaration_that_the_emulator_cannot_share_is_refused():
    with pytest.raises(BuildError, match="one to a statement"):
        emulate(toy("threadgroup float a[N], b[N];"))


@needs_compiler
@pytest.mark.parametrize("dtype", [mx.float32, mx.uint32], ids=str)
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("simd_sum(x[i])", lambda x: x.sum(1, keepdims=True)),
        ("simd_min(x[i])", lambda x: x.min(1, keepdims=True)),
        ("simd_max(x[i])", lambda x: x.max(1, keepdims=True)),
        ("simd_shuffle(x[i], 3)", lambda x: x[:, 3:4]),
        ("simd_shuffle_xor(x[i], 5)", lambda x: x[:, np.arange(32) ^ 5]),
    ],
)
def test_simd_operations_span_32_lanes(call, expected, dtype):
    x = np.random.default_rng(0).permutation(64).reshape(2, 32)
    (y,) = emulate(toy(f"y[i] = {call};", dtype=dtype, inputs={"x": mx.array(x).astype(dtype)}))
    np.testing.assert_array_equal(y.reshape(2, 32), np.broadcast_to(expected(x), (2, 32)))


@needs_compiler
def test_a_literal_with_no_suffix_is_a_float():
    (y,) = emulate(toy("y[i] = ((1.0 + 1e-9) - 1.) * 1e9f + metal::max(x[i], .5);"))
    assert y[:2].tolist() == [0.5, 1]


@needs_compiler
def test_positions_and_shapes_follow_metal():
    body = """
        auto at = thread_position_in_grid;
        auto out = y + ((at.z * x_shape[1] + at.y) * x_shape[2] + at.x) * 4;
        out[0] = thread_index_in_threadgroup;
        out[1] = simdgroup_index_in_threadgroup * 100 + thread_index_in_simdgroup;
        out[2] = threadgroup_position_in_grid.z * 100 + threadgroup_position_in_grid.y;
        out[3] = thread_position_in_threadgroup.y;
    """
    launch = toy(
        body,
        inputs={"x": mx.zeros((2, 8, 16))},
        outputs={"y": ((2, 8, 16, 4), mx.int32)},
        template={},
        grid=(16, 8, 2),
        threadgroup=(16, 4, 1),
    )
    z, y, x = np.indices((2, 8, 16))
    index = y % 4 * 16 + x
    expected = [index, index // 32 * 100 + index % 32, z * 100 + y // 4, y % 4]
    np.testing.assert_array_equal(emulate(launch)[0], np.stack(expected, -1))


@needs_compiler
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_narrow_floats_convert_as_mlx_converts_them(dtype):
    def convert(x, to):
        body = "y[i] = static_cast<T>(x[i]);"
        outputs = {"y": (x.shape, to)}
        return emulate(toy(body, dtype=to, inputs={"x": x}, outputs=outputs, grid=(x.size, 1, 1)))[
            0
        ]

    narrow = mx.arange(1 << 16).astype(mx.uint16).view(dtype)
    wide = narrow.astype(mx.float32)
    assert mx.array_equal(convert(narrow, mx.float32), wide, equal_nan=True)

    # Every tie between neighbours, and the floats on either side of it.
    ties = (wide / 2 + mx.roll(wide, 1) / 2).view(mx.uint32)
    x = mx.concatenate([ties - 1, ties, ties + 1]).view(mx.float32)
    x = mx.concatenate([x, wide, wide * 1.0004])
    assert mx.array_equal(convert(x, dtype), x.astype(dtype), equal_nan=True)
