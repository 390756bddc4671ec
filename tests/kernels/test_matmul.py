"""Which matmul runs for each count of rows on each chip, and when that is checked and timed."""

from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_qnext.kernels import matmul
from mlx_qnext.kernels.autotune import Autotuner
from mlx_qnext.kernels.chip import Chip
from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from tests.support import as_numpy, assert_close, kernel_cases
from tests.support.chips import M1, M4_MAX, M5, Prefers
from tests.support.kernel_cases import RUNNER, Draw

pytestmark = kernel_cases.needs_runner
FEW, TILES = "few_row_matmul", "simdgroup_matmul"


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(matmul, "_LARGE_BYTES", 0)
    monkeypatch.setattr(matmul, "_SMALL_BYTES", 0)


class Recording(Kernels):
    """Records launches and takes each for checked, so that it can serve matrices of any size."""

    def __init__(self, chip, tuner):
        super().__init__(RUNNER, chip=chip, tuner=tuner)
        self.launches = []

    def run(self, operation, *arguments):
        self.launches.append(operation.launch(*arguments))
        return [mx.zeros(*output) for output in self.launches[-1].outputs.values()]


def unevaluated(outputs, width, bits=4):
    scales = mx.zeros((outputs, width // 64), mx.bfloat16)
    matrix = mx.zeros((outputs, width * bits // 32), mx.uint32), scales, scales
    return matrix, {"bits": bits, "group_size": 64, "mode": "affine"}


def routes(kernels, multiply, matrix, quant, row_counts):
    found = []
    for rows in row_counts:
        kernels.launches.clear()
        multiply(mx.zeros((1, rows, 64 * matrix[1].shape[1]), mx.bfloat16), matrix, quant)
        found.append(kernels.launches[-1].name if kernels.launches else "mlx")
    return found


@pytest.mark.parametrize(
    ("chip", "two_rows"), [(M1, FEW), (M4_MAX, FEW), (M5, FEW), (Chip("cuda"), TILES)]
)
def test_the_routes_on_each_chip_where_tiles_win_every_race_that_they_enter(chip, two_rows):
    multiply = matmul.QuantizedMatmul(kernels := Recording(chip, Prefers(TILES, FEW)))
    large = routes(kernels, multiply, *unevaluated(5120, 17408), (2, 3, 16, 64, 65))
    assert large == [two_rows, TILES, TILES, TILES, "mlx"]
    router = routes(kernels, multiply, *unevaluated(264, 2048, bits=8), (1, 8, 9, 32))
    assert router == ["mlx", "mlx", TILES, TILES]
    assert routes(kernels, multiply, *unevaluated(5120, 6144, bits=6), (1, 16)) == ["mlx"] * 2


@pytest.mark.parametrize("chip", [M1, M4_MAX, M5])
def test_on_a_mac_a_thread_keeps_few_enough_sums_to_stay_in_registers(chip):
    multiply = matmul.QuantizedMatmul(kernels := Recording(chip, Prefers(TILES)))
    for shape in [(34816, 5120), (5120, 17408), (2048, 4096)]:
        multiply.expect(*unevaluated(*shape))
    multiply.warm_up()
    tiled = [launch.template for launch in kernels.launches if launch.name == TILES]
    assert max(2 * each["BLOCKS"] * each["TILES"] for each in tiled) == 16


def test_after_the_warm_up_no_row_count_or_shortlist_is_timed_or_compiled():
    multiply = matmul.QuantizedMatmul(kernels := Recording(M1, Prefers(TILES, FEW)))
    head, quant = unevaluated(248320, 5120)
    multiply.expect(head, quant)
    multiply.warm_up()
    races, variants = kernels.tuner.races, {launch.variant for launch in kernels.launches}
    assert races == 7 and len(variants) <= 6
    for matrix in (head, [array[:65536] for array in head]):
        for rows in range(1, 65):
            routes(kernels, multiply, matrix, quant, [rows])
            assert [launch.variant in variants for launch in kernels.launches] == [True]
    assert kernels.tuner.races == races


def test_a_race_takes_the_layers_matrices_in_turn():
    class RunsOurs(Autotuner):
        def fastest(self, job, x, contenders, time_building=False):
            *_, ours = contenders().values()
            kernels.launches.clear()
            for call in ours:
                call(x)
            timed[len(x)] = [launch.inputs["packed"].nbytes for launch in kernels.launches]
            firsts[len(x)] = [launch.inputs["scales"][0, 0].item() for launch in kernels.launches]
            return "mlx"

    timed, firsts = {}, {}
    multiply = matmul.QuantizedMatmul(kernels := Recording(M1, RunsOurs()))
    for layer in range(40):
        (packed, scales, offsets), quant = unevaluated(8192, 2048)
        multiply.expect(
            (packed, mx.broadcast_to(scales[0, 0] + layer, scales.shape), offsets), quant
        )
    multiply.warm_up()
    assert firsts[1] == list(range(32)) and sum(timed[1]) >= 2**28


@pytest.mark.parametrize("winner", ["mlx", FEW, TILES])
def test_a_matmul_runs_only_where_it_was_timed_as_fastest(winner, small_is_large):
    launches = []
    kernels = Kernels(lambda launch: launches.append(launch) or RUNNER(launch))
    kernels.tuner = Prefers(winner)
    multiply = matmul.QuantizedMatmul(kernels)
    x, matrix, quant = kernel_cases.few_rows(Draw(mx.float16), 65, 256, 72, 4, 64)
    for rows in (3, 4, 65):
        result = multiply(x[:, :rows], matrix, quant)
        assert_close(result, as_numpy(x[:, :rows]) @ as_numpy(mx.dequantize(*matrix)).T, 2e-2)
    whole = [launch.name for launch in launches if len(launch.inputs["packed"]) == 72]
    assert kernels.tuner.races == 1 and whole == [winner] * 2 * (winner != "mlx")


def test_a_second_load_times_nothing_and_another_size_or_type_is_timed(tmp_path, small_is_large):
    def races(dtype, *sizes):
        kernels = Recording(M1, Autotuner(tmp_path / "tuning.json"))
        matmul.QuantizedMatmul(kernels)(*kernel_cases.few_rows(Draw(dtype), *sizes))
        return kernels.tuner.races

    assert [races(mx.float16, 1, 128, 64, 4, 64) for _ in range(2)] == [1, 0]
    assert races(mx.bfloat16, 1, 128, 64, 4, 64) == 1
    for other in range(5):
        sizes = [1, 128, 64, 4, 64]
        sizes[other] *= 2
        assert races(mx.float16, *sizes) == 1


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_wrong_matmul_is_never_used(is_stored, small_is_large):
    def wrong(launch):
        return RUNNER(replace(launch, source=launch.source.replace("+ offset[o]", "")))

    x, matrix, quant = kernel_cases.few_rows(Draw(mx.float32), 2, 256, 64, 4, 64)
    tuner = Prefers(FEW)
    if is_stored:
        matmul.QuantizedMatmul(Recording(M1, tuner))(x, matrix, quant)
    multiply = matmul.QuantizedMatmul(Kernels(wrong, tuner=tuner))
    with pytest.warns(KernelFallbackWarning, match=FEW):
        assert mx.isnan(multiply(x * mx.nan, matrix, quant)).all()
    assert mx.array_equal(multiply(x, matrix, quant), matmul.mlx_matmul(x, matrix, quant))
