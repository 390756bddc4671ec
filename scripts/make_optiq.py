"""Write tests/data/optiq: the files that the installed mlx-optiq adds to a quantized tiny model."""

import shutil
import sys
import tempfile
from pathlib import Path

from optiq.runtime.mtp_convert import preserve_mtp
from optiq.vlm.sidecar import build_vision_sidecar

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import tiny
from tests.support.paths import DATA


def main():
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    with tempfile.TemporaryDirectory() as scratch:
        base = tiny.write(Path(scratch, "base"), tiny.CONFIGS["dense"], tiny.tensors_of("dense"))
        model, config = quantize_model(*load_model(base), group_size=64, bits=4)
        save_model(pack := Path(scratch, "pack"), model)
        save_config(config, pack / "config.json")
        preserve_mtp(str(base), str(pack))
        build_vision_sidecar(str(base), pack)
        config = pack / "config.json"
        config.write_text(config.read_text().replace(str(base), "tiny"))
        shutil.copytree(pack, DATA / "optiq", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
