#!/usr/bin/env python3
"""Regenerate tests/data/references with the installed transformers. Needs the `oracle` extra.

With arguments, only the tiny models of those names are regenerated.
"""

import json
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import oracle, tiny, vision


def main() -> None:
    tiny.REFERENCES.mkdir(parents=True, exist_ok=True)
    names = sys.argv[1:] or list(tiny.ALL_CONFIGS)
    for name in names:
        config = tiny.ALL_CONFIGS[name]
        with tempfile.TemporaryDirectory() as scratch:
            shapes = oracle.inventory(config, Path(scratch, "saved"))
            folder = tiny.write(Path(scratch, "random"), config, tiny.tensors_of(name, shapes))
            save_file(oracle.outputs(folder, config), tiny.REFERENCES / f"{name}.safetensors")
        (tiny.REFERENCES / f"{name}.json").write_text(json.dumps(shapes) + "\n")
        print(f"{name}: {len(shapes)} tensors")
    for name in sorted({"dense", "moe", "flash_next"}.intersection(names)):
        with tempfile.TemporaryDirectory() as scratch:
            found = oracle.sights(vision.write(Path(scratch), name), name, Path(scratch))
            save_file(found, tiny.REFERENCES / f"{name}_vision.safetensors")


if __name__ == "__main__":
    main()
