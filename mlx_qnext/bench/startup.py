"""The time from starting a process to its first token."""

import subprocess
import sys
import time
from pathlib import Path

from mlx_qnext.errors import QNextError

SMALL_MODEL_GB = 4  # Above this, start-up measures the disk.
_MARK = "first token"

OURS = f"""
import sys, mlx_qnext
next(mlx_qnext.load(sys.argv[1]).stream([{{"role": "user", "content": "Hi"}}]))
print("{_MARK}", flush=True)
"""
BASELINE = f"""
import sys, mlx_lm
model, tokenizer = mlx_lm.load(sys.argv[1])
messages = [{{"role": "user", "content": "Hi"}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
next(mlx_lm.stream_generate(model, tokenizer, prompt))
print("{_MARK}", flush=True)
"""


def seconds_to_first_token(program: str, folder: Path, runs: int) -> float:
    """The best of `runs`, after one that fills the caches."""
    return min([_time(program, folder) for _ in range(runs + 1)][1:])


def _time(program: str, folder: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-c", program, str(folder)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        line = ""
        for line in process.stdout or ():
            if line.strip() == _MARK:
                process.kill()
                return time.perf_counter() - started
    raise QNextError(f"The start-up run failed ({line.strip()}). Try again with --no-startup.")
