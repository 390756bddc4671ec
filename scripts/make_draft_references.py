#!/usr/bin/env python3
"""Regenerate the block drafters' references in tests/data/references.

Needs the `oracle` extra, and `pip install --no-deps dflash specforge`.
"""

import json
import sys
from pathlib import Path

from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import draft_oracle, drafters


def main() -> None:
    shapes, references = draft_oracle.everything()
    drafters.REFERENCES.with_suffix(".json").write_text(json.dumps(shapes) + "\n")
    save_file(references, drafters.REFERENCES)


if __name__ == "__main__":
    main()
