"""Chips and autotuners to give `Kernels`, so that a CPU takes the branches of a GPU."""

from mlx_qnext.kernels.autotune import Autotuner
from mlx_qnext.kernels.chip import Chip

M1 = Chip("metal", "Apple M1", "applegpu_g13g", (14, 7))
M4_MAX = Chip("metal", "Apple M4 Max", "applegpu_g16s", (15, 6))
M5 = Chip("metal", "Apple M5", "applegpu_g17g", (26, 2))
A18_PRO = Chip("metal", "Apple A18 Pro", "applegpu_g17p", (26, 3))


class Prefers(Autotuner):
    """Picks the first of `names` that competes, or else MLX's own, and times nothing."""

    def __init__(self, *names):
        super().__init__()
        self.names = names

    def fastest(self, job, x, contenders, time_building=False):
        if self.recall(job) is None:
            self.races += 1
            offered = list(contenders())
            self.remember(job, next((name for name in self.names if name in offered), offered[0]))
        return self.recall(job)
