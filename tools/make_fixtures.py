"""Write the tiny random checkpoints in tests/fixtures, with reference outputs from transformers.

Their recipes are in fixture_recipes.py.
"""

import argparse
import math
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from fixture_recipes import END_OF_TEXT_ID, END_OF_TURN_ID, FIXTURES
from random_checkpoints import Config, Recipe, load_model, text_config, write_json, write_model
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

FIXTURE_DIR = Path(__file__).resolve().parent.parent / "tests" / "fixtures"

END_OF_TEXT, END_OF_TURN = "<|endoftext|>", "<|im_end|>"
# Qwen3's pre-tokenizer pattern.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CORPUS = (
    "The router reads a token and sends it to the experts that score best. "
    "Each expert returns a vector, and the layer adds the vectors to the stream. "
    "The other experts rest until the router sends them another token. "
    "Attention then lets the token read the tokens that came before it."
)
PROMPT = "The router sends a token to 2 of the 128 experts, and the others rest until then."
PROMPT_TOKENS = 40
GREEDY_TOKENS = 12

# Least logit distance between the last choice taken and the first one left. Float32 noise is below 1e-4.
MIN_ROUTER_GAP = 0.02
MIN_GREEDY_GAP = 0.1
MIN_DISTINCT_GREEDY_TOKENS = 9
LOGIT_STD_RANGE = (1.7, 2.3)

# How the names of transformers' router modules end.
ROUTER_SUFFIXES = (".mlp.gate", ".block_sparse_moe.router")


class UnsuitableSeedError(Exception):
    """The weights drawn from a seed would make a fragile or weak test."""


def train_tokenizer() -> Tokenizer:
    """A byte-level BPE built like Qwen3's, with the special tokens last."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=END_OF_TEXT_ID, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_special_tokens([END_OF_TEXT, END_OF_TURN])
    assert tokenizer.encode(END_OF_TEXT + END_OF_TURN).ids == [END_OF_TEXT_ID, END_OF_TURN_ID]
    return tokenizer


def write_checkpoint(fixture: Recipe, tokenizer: Tokenizer, folder: Path) -> None:
    """Write the files that a hub repository would have."""
    write_json(
        folder / "generation_config.json",
        dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), END_OF_TEXT_ID),
    )
    write_json(
        folder / "tokenizer_config.json",
        {
            "add_bos_token": False,
            "bos_token": None,
            "clean_up_tokenization_spaces": False,
            "eos_token": END_OF_TURN,
            "pad_token": END_OF_TEXT,
            "tokenizer_class": "PreTrainedTokenizerFast",
        },
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    # Unlike numpy's newer generators, RandomState keeps its streams from release to release.
    write_model(fixture, np.random.RandomState, folder)


def smallest_gap(scores: torch.Tensor, chosen: int) -> float:
    """How close any row comes to a tie when its `chosen` best scores are taken."""
    best = scores.topk(chosen + 1).values
    return float((best[..., -2] - best[..., -1]).min())


def require(condition: bool, problem: str) -> None:
    """Reject the seed unless the condition holds."""
    if not condition:
        raise UnsuitableSeedError(problem)


def router_gap(logits: torch.Tensor, config: Config) -> float:
    """How close a router comes to a tie, between groups or between the experts that the chosen groups hold."""
    group_gap = math.inf
    if config.get("topk_method") == "group_limited_greedy":
        groups = logits.unflatten(-1, (config["n_group"], -1))
        best = groups.amax(-1, keepdim=True)
        group_gap = smallest_gap(best.squeeze(-1), config["topk_group"])
        last_kept = best.topk(config["topk_group"], dim=-2).values[..., -1:, :]
        logits = groups.masked_fill(best < last_kept, -math.inf).flatten(-2)
    return min(group_gap, smallest_gap(logits, config["num_experts_per_tok"]))


def watch_routers(model: torch.nn.Module, config: Config) -> list[float]:
    """Return a list to which every later router call adds its smallest gap."""
    gaps: list[float] = []

    def record(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        gaps.append(router_gap(inputs[0] @ router.weight.T, config))

    for name, module in model.named_modules():
        if name.endswith(ROUTER_SUFFIXES):
            module.register_forward_pre_hook(record)
    return gaps


def intermediates(model: torch.nn.Module, ids: list[int]) -> dict[str, torch.Tensor]:
    """The hidden states, the last of them after the final norm, and each router's logits before softmax."""
    output = model(input_ids=torch.tensor([ids]), use_cache=False, output_hidden_states=True, output_router_logits=True)
    router_logits = torch.stack(output.router_logits)
    assert router_logits.min() < 0, "transformers gives this model's router probabilities, not its logits"
    return {"hidden_states": torch.cat(output.hidden_states), "router_logits": router_logits}


def write_reference(fixture: Recipe, prompt_ids: list[int], folder: Path) -> str:
    """Run the checkpoint in `folder`, check that it makes a sound test, save its outputs and summarise them."""
    model = load_model(folder)
    config = text_config(fixture.config)
    router_gaps = watch_routers(model, config)

    def run(ids: list[int]) -> torch.Tensor:
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits
        require(min(router_gaps, default=math.inf) >= MIN_ROUTER_GAP, "a router's choice is nearly a tie")
        return logits

    logits = run(prompt_ids)
    assert bool(router_gaps) == ("num_experts_per_tok" in config), "ROUTER_SUFFIXES misses a router"
    std = float(logits.std())
    require(LOGIT_STD_RANGE[0] <= std <= LOGIT_STD_RANGE[1], f"the logits have standard deviation {std:.2f}")

    greedy_ids: list[int] = []
    greedy_gap = math.inf
    for _ in range(GREEDY_TOKENS):
        scores = run(prompt_ids + greedy_ids)[0, -1]
        greedy_ids.append(int(scores.argmax()))
        greedy_gap = min(greedy_gap, smallest_gap(scores, 1))
        require(greedy_gap >= MIN_GREEDY_GAP, "a greedy choice is nearly a tie")
        require(greedy_ids[-1] < END_OF_TEXT_ID, "the continuation has an end token or a row without a token")
    require(len(set(greedy_ids)) >= MIN_DISTINCT_GREEDY_TOKENS, "the continuation repeats itself")

    reference = {"input_ids": torch.tensor([prompt_ids]), "logits": logits, "greedy_ids": torch.tensor(greedy_ids)}
    if fixture.intermediates:
        reference |= intermediates(model, prompt_ids)
    save_file(reference, folder / "reference.safetensors")
    (folder / "prompt.txt").write_text(PROMPT, encoding="utf-8")
    router = f", router gap {min(router_gaps):.3f}" if router_gaps else ""
    return f"seed {fixture.seed}, logit std {std:.2f}, greedy gap {greedy_gap:.3f}{router}"


def build(fixture: Recipe, tokenizer: Tokenizer, destination: Path | None) -> str:
    """Make and check a fixture, and only then replace `destination`, if given. Returns a summary."""
    prompt_ids = tokenizer.encode(PROMPT).ids
    assert len(prompt_ids) == PROMPT_TOKENS, f"the prompt has {len(prompt_ids)} tokens"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_checkpoint(fixture, tokenizer, folder)
        summary = write_reference(fixture, prompt_ids, folder)
        if destination is not None:
            if destination.exists():
                shutil.rmtree(destination)
            destination.mkdir(parents=True)
            for file in folder.iterdir():
                shutil.copyfile(file, destination / file.name)
    return summary


def find_seed(fixture: Recipe, tokenizer: Tokenizer, attempts: int = 5000) -> str:
    """Summarise the first seed that passes every check."""
    for seed in range(attempts):
        try:
            return build(replace(fixture, seed=seed), tokenizer, None)
        except UnsuitableSeedError:
            continue
    raise UnsuitableSeedError(f"no seed below {attempts} is suitable; adjust the gains")


def main() -> None:
    """Make the fixtures named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(FIXTURES)} (default: all)")
    parser.add_argument("--find-seed", action="store_true", help="print the first suitable seed and write nothing")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in FIXTURES]:
        parser.error(f"unknown fixture: {', '.join(unknown)}")

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    tokenizer = train_tokenizer()
    for name in args.names or FIXTURES:
        fixture = FIXTURES[name]
        try:
            summary = find_seed(fixture, tokenizer) if args.find_seed else build(fixture, tokenizer, FIXTURE_DIR / name)
        except UnsuitableSeedError as error:
            raise SystemExit(f"{name}: {error}") from error
        print(f"{name}: {summary}", flush=True)


if __name__ == "__main__":
    main()
