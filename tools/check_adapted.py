"""Compare burn-moe's logits with those of transformers, for a folder that burn-moe wrote.

    check_adapted.py BURN_MOE MODEL_FOLDER [ADAPTER_FOLDER]

With an adapter, PEFT applies it on one side, and `--lora` on the other.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

LIMIT = 1e-3
IDS = list(range(5, 245, 6))


def main() -> None:
    program, folder, *adapter = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "logits.safetensors")
        command = [program, "logits", "--device", "cpu", "--dtype", "f32", "--model", folder, "--out", str(out)]
        subprocess.run([*command, "--ids", ",".join(map(str, IDS)), *(f"--lora={it}" for it in adapter)], check=True)
        ours = load_file(out)["logits"]

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        theirs = model(torch.tensor([IDS])).logits
        if adapter:
            plain, theirs = theirs, PeftModel.from_pretrained(model, adapter[0])(torch.tensor([IDS])).logits
            print(f"the adapter moves a logit by up to {(theirs - plain).abs().max():.1e}")
    difference = float((ours - theirs).abs().max())
    print(f"the two programs differ by up to {difference:.1e}")
    sys.exit(0 if difference < LIMIT else 1)


if __name__ == "__main__":
    main()
