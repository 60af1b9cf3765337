"""Replay a model's real routes, token by token, through a cache of experts.

    expert_hit_rate.py MODEL TEXT_FILE [TOKENS]

The routes come from transformers. The cache is the one of decoding: all layers share it, and the expert that was used
longest ago leaves first. The fixed set holds the experts that the text's first half used most. Both are judged on the
second half.
"""

import sys
from collections import Counter, OrderedDict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Expert = tuple[int, int]


def routes(name: str, text: str, tokens: int) -> tuple[list[list[Expert]], int]:
    """The experts of each layer of each token, in the order of decoding, and the number of experts in the model."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    experts, top_k = model.config.num_local_experts, model.config.num_experts_per_tok
    chosen: list[list[list[int]]] = []

    def record(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        logits = inputs[0].flatten(0, -2) @ next(router.parameters()).T
        chosen.append(logits.topk(top_k).indices.tolist())

    for path, module in model.named_modules():
        if path.endswith(".router"):
            module.register_forward_pre_hook(record)
    with torch.no_grad():
        model.model(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :tokens])
    steps = [[(layer, id) for id in ids] for token in zip(*chosen, strict=True) for layer, ids in enumerate(token)]
    return steps, len(chosen) * experts


def hits_by_recent_use(steps: list[list[Expert]], slots: int) -> list[int]:
    cache: OrderedDict[Expert, None] = OrderedDict()
    hits = []
    for step in steps:
        hits.append(sum(expert in cache for expert in step))
        for expert in step:
            cache[expert] = None
            cache.move_to_end(expert)
        while len(cache) > slots:
            cache.popitem(last=False)
    return hits


def main() -> None:
    name, text, *tokens = sys.argv[1:]
    steps, total = routes(name, Path(text).read_text(), int(tokens[0]) if tokens else 2048)
    half = len(steps) // 2
    earlier, later = ([expert for step in part for expert in step] for part in (steps[:half], steps[half:]))
    for slots in (total // 4, total // 2):
        cached = sum(hits_by_recent_use(steps, slots)[half:]) / len(later)
        fixed = {expert for expert, _ in Counter(earlier).most_common(slots)}
        share = sum(expert in fixed for expert in later) / len(later)
        print(f"{slots} of {total} experts: the cache hits {cached:.1%}, a fixed set {share:.1%}")


if __name__ == "__main__":
    main()
