"""Check burn-moe's conversions against llama.cpp and transformers.

The trained model needs about 14 GB in the temporary folder.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from safetensors.torch import load_file

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ORACLES = ["qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "deepseek_v2_lite", "deepseek_v2"]
# llama.cpp ranks the full DeepSeek-V2's groups of experts by another rule.
ORACLES_FOR_LLAMA_CPP = ORACLES[:-1]

WINDOW = 512
LOGIT_TOLERANCE = 1e-3
PERPLEXITY_TOLERANCE = 0.01
KL_RATIO = 1.1

# What was measured, its value, and the most that it may be.
type Finding = tuple[str, float, float]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    """Run a program, and stop with its messages if it fails."""
    result = subprocess.run(list(map(str, command)), check=False, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result


def largest_difference(found: Any, expected: Any) -> float:
    """Compare two tensors of logits."""
    return float((found.flatten().float() - expected.flatten()).abs().max())


@dataclass(frozen=True)
class Tools:
    """The programs under test, and a folder for what they write."""

    program: Path
    llama_cpp: Path
    scratch: Path

    def convert(self, source: object, name: str, kind: str, *more: object) -> Path:
        """Convert a model with burn-moe."""
        out = self.scratch / name
        run(self.program, "convert", "--model", source, "--out", out, "--type", kind, "--device", "cpu", *more)
        return out

    def logits(self, model: object, ids: list[int], dtype: str = "f32") -> Any:
        """Return burn-moe's logits, as [tokens, vocabulary]."""
        out, joined = self.scratch / "logits.safetensors", ",".join(map(str, ids))
        run(self.program, "logits", "--model", model, "--ids", joined, "--out", out, "--dtype", dtype)
        return load_file(out)["logits"][0].clone()

    def llama_cpp_logits(self, model: Path, prompt: Path) -> tuple[list[int], Any]:
        """Return llama.cpp's ids and logits for a prompt, with its cache in float32."""
        out = self.scratch / "results.gguf"
        exact = ["-c", WINDOW, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        run(self.llama_cpp / "llama-results", "-m", model, "-f", prompt, "-o", out, *exact)
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}
        return tensors["tokens"].tolist(), torch.tensor(tensors["logits"])

    def perplexity(self, model: Path, ids: list[int], dtype: str) -> float:
        """Score what llama-perplexity does: in each separate window, the tokens after the middle one."""
        losses = []
        for start in range(0, len(ids), WINDOW):
            window = ids[start : start + WINDOW]
            logits, targets = self.logits(model, window, dtype)[WINDOW // 2 : -1], window[WINDOW // 2 + 1 :]
            losses.append(float(torch.nn.functional.cross_entropy(logits, torch.tensor(targets))))
        return math.exp(sum(losses) / len(losses))

    def llama_cpp_perplexity(self, model: Path, text: Path, windows: int) -> float:
        """Return llama.cpp's perplexity over the first windows of a text."""
        sizes = ["-c", WINDOW, "-b", WINDOW, "--chunks", windows]
        result = run(self.llama_cpp / "llama-perplexity", "-m", model, "-f", text, *sizes)
        return float(re.findall(r"Final estimate: PPL = ([0-9.]+)", result.stdout + result.stderr)[0])

    def kl(self, reference: Path, quantised: Path, text: Path) -> float:
        """Return what a quantisation costs."""
        models = ["--model", quantised, "--against", reference]
        return float(
            json.loads(run(self.program, "eval", "kl", text, *models, "--dtype", "f32", "--json").stdout)["kl"]
        )


def check_oracle(tools: Tools, folder: Path) -> Iterator[Finding]:
    """Take a small random checkpoint to llama.cpp, and through BF16 GGUF back to transformers."""
    name, reference = folder.name, load_file(folder / "reference.safetensors")
    ids, expected, prompt = reference["input_ids"].flatten().tolist(), reference["logits"], folder / "prompt.txt"
    expected = expected.reshape(len(ids), -1)
    if name in ORACLES_FOR_LLAMA_CPP:
        # llama.cpp drops a file's last line break.
        read, logits = tools.llama_cpp_logits(tools.convert(folder, f"{name}-f32.gguf", "f32"), prompt)
        yield f"{name}: llama.cpp's ids differ", read != ids[: max(len(read), len(ids) - 1)], 0
        yield f"{name}: llama.cpp's logits", largest_difference(logits, expected[: len(read)]), LOGIT_TOLERANCE
        _, logits = tools.llama_cpp_logits(tools.convert(folder, f"{name}-q4.gguf", "q4_k_m"), prompt)
        yield f"{name}: llama.cpp's logits that are not finite in q4_k_m", int((~logits.isfinite()).sum()), 0

    back = tools.convert(tools.convert(folder, f"{name}-bf16.gguf", "bf16"), name, "bf16")
    yield f"{name}: our logits after BF16 GGUF", largest_difference(tools.logits(back, ids), expected), LOGIT_TOLERANCE
    model = transformers.AutoModelForCausalLM.from_pretrained(back, dtype=torch.float32)
    logits = model(torch.tensor([ids])).logits
    yield f"{name}: transformers' logits after BF16 GGUF", largest_difference(logits, expected), LOGIT_TOLERANCE
    encoded = transformers.AutoTokenizer.from_pretrained(back).encode(prompt.read_text(encoding="utf-8"))
    yield f"{name}: transformers' ids differ after BF16 GGUF", encoded != ids, 0


def check_round_trip(tools: Tools, source: str, exact: Path, known: dict[str, Any]) -> Iterator[Finding]:
    """Take the trained model back from BF16 GGUF."""
    back, ids = tools.convert(exact, "granite", "bf16"), known["prompt_ids"]
    difference = largest_difference(tools.logits(back, ids), tools.logits(source, ids))
    yield "granite: our logits after BF16 GGUF", difference, 0
    encoded = transformers.AutoTokenizer.from_pretrained(back).encode(known["prompt"])
    yield "granite: transformers' ids differ after BF16 GGUF", encoded != ids, 0
    logits = transformers.AutoModelForCausalLM.from_pretrained(back)(torch.tensor([ids])).logits
    yield "granite: transformers' next token differs", int(logits[0, -1].argmax()) != known["greedy_ids"][0], 0
    shutil.rmtree(back)


def check_perplexity(
    tools: Tools, name: str, file: Path, text: Path, windows: int, twin: Path | None = None
) -> Iterator[Finding]:
    """Compare our perplexity on a file with llama.cpp's on it, or on a twin with the same values."""
    plain = ["--ids", "--no-escape", "--no-parse-special", "--log-disable"]
    ids = json.loads(run(tools.llama_cpp / "llama-tokenize", "-m", file, "-f", text, *plain).stdout)
    if len(ids) <= windows * WINDOW:
        sys.exit(f"{text} has {len(ids)} tokens, and needs more than {windows * WINDOW}")
    theirs = tools.llama_cpp_perplexity(twin or file, text, windows)
    for dtype in ["f32", "auto"]:
        ours = tools.perplexity(file, ids[: windows * WINDOW], dtype)
        what = f"granite {name}, {dtype}: perplexity {ours:.4f} against llama.cpp's {theirs:.4f}"
        yield what, abs(theirs / ours - 1), PERPLEXITY_TOLERANCE


def check_quantised(tools: Tools, exact: Path, text: Path, sample: Path, windows: int) -> Iterator[Finding]:
    """Run our files in llama.cpp and its files here, and compare the two quantisers."""
    for kind in ["q8_0", "q4_k_m"]:
        yield from check_perplexity(tools, kind, tools.convert(exact, f"granite-{kind}.gguf", kind), text, windows)

    matrix, reference, rival = (tools.scratch / f"{name}.gguf" for name in ["imatrix", "reference", "rival"])
    run(tools.program, "eval", "imatrix", sample, "--model", exact, "--out", matrix)
    run(tools.program, "eval", "reference", text, "--model", exact, "--out", reference, "--dtype", "f32")
    weighted = ["--imatrix", matrix]
    for kind, more in [("q4_k_m", []), ("q4_k_m", weighted), ("iq4_xs", weighted)]:
        run(tools.llama_cpp / "llama-quantize", *more, exact, rival, kind)
        own = tools.convert(exact, "own.gguf", kind, "--force", *more)
        ours, theirs = (tools.kl(reference, file, text) for file in [own, rival])
        name = f"{kind} with an importance matrix" if more else kind
        yield f"granite {name}: KL {ours:.5f} against llama-quantize's {theirs:.5f}", ours / theirs, KL_RATIO
    run(tools.llama_cpp / "llama-quantize", *weighted, exact, rival, "iq3_xxs")
    yield from check_perplexity(tools, "iq3_xxs", rival, text, windows)

    # llama.cpp multiplies these weights by 8-bit activations, which can move a short text's perplexity by 2%.
    expanded = tools.scratch / "expanded.gguf"
    run(tools.llama_cpp / "llama-quantize", *weighted, exact, rival, "iq2_xs")
    run(tools.llama_cpp / "llama-quantize", "--allow-requantize", rival, expanded, "f32")
    yield from check_perplexity(tools, "iq2_xs", rival, text, windows, expanded)


def findings(tools: Tools, arguments: argparse.Namespace) -> Iterator[Finding]:
    """Run every check."""
    for name in ORACLES:
        yield from check_oracle(tools, arguments.data / "oracles" / name)
    exact = tools.convert(arguments.model, "granite-bf16.gguf", "bf16")
    known = json.loads((arguments.data / "granite.json").read_text(encoding="utf-8"))
    yield from check_round_trip(tools, arguments.model, exact, known)
    yield from check_quantised(tools, exact, arguments.text, arguments.sample, arguments.windows)


def main() -> None:
    """Print each finding, and fail if any is over its limit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the burn-moe program")
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("data", type=Path, help="the folder that BURN_MOE_DATA names")
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("sample", type=Path, help="another, for the importance matrix")
    parser.add_argument("--model", default=GRANITE, help="where Granite is (default: the hub)")
    parser.add_argument("--windows", type=int, default=4, help=f"how many of {WINDOW} tokens to score; 2 or more")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    failures = 0
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        tools = Tools(arguments.program.resolve(), arguments.llama_cpp, Path(scratch))
        for what, value, limit in findings(tools, arguments):
            passed = value <= limit
            failures += not passed
            print(f"{'ok  ' if passed else 'FAIL'} {what}: {value:.3g} (at most {limit:g})", flush=True)
    sys.exit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
