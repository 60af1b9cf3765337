"""Write tests/fixtures/chat/cases.json: some conversations, and what transformers renders for each.

The project's own template gets the whole text. Published templates are not ours to copy, so they get its FNV-1a hash.
"""

import argparse
import copy
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

PROPERTIES = {"where": {"type": "string"}, "days": {"type": "number", "minimum": 0.5, "enum": []}}
FUNCTION = {
    "name": "weather",
    "description": 'It\'s <hot> & "dry" in Zürich 🦀\n',
    "parameters": {"type": "object", "properties": PROPERTIES, "$defs": {}},
}
ARGUMENTS = {"where": "Zürich", "days": 2.0, "error": 1e-7, "far": 1e16, "wet": False, "at": [7, None], "by": None}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
QUESTION = {"role": "user", "content": "Is it warm?"}
ANSWER = {"role": "assistant", "content": " Yes. ", "reasoning_content": "It is July."}
CASES: dict[str, dict[str, Any]] = {
    "question": {"messages": [QUESTION]},
    "thinking": {"messages": [QUESTION], "thinking": True},
    "history": {
        "messages": [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER, QUESTION],
        "thinking": False,
    },
    "closed": {"messages": [QUESTION, ANSWER], "closed": True},
    "tools": {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL]},
            {"role": "tool", "content": "31", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
}


def render(tokenizer: Any, template: str | None, case: dict[str, Any]) -> str:
    # The cases have arguments as the OpenAI protocol sends them, and transformers takes objects.
    messages = copy.deepcopy(case["messages"])
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    text: str = tokenizer.apply_chat_template(
        messages,
        tools=case.get("tools"),
        chat_template=template,
        add_generation_prompt=not case.get("closed"),
        tokenize=False,
        **({"enable_thinking": case["thinking"]} if "thinking" in case else {}),
    )
    return text.replace(datetime.now().strftime("%B %d, %Y"), "TODAY")


def fnv1a(text: str) -> str:
    value = 0xCBF29CE484222325
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return f"{value:016x}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that BURN_MOE_DATA names")
    data = parser.parse_args().data

    small = AutoTokenizer.from_pretrained(FIXTURES / "qwen3")
    published: dict[str, tuple[Any, str | None]] = {"granite": (AutoTokenizer.from_pretrained(GRANITE), None)}
    templates = {name: data / f"text/{name}-chat-template.jinja" for name in ["qwen3", "qwen35", "deepseek"]}
    published |= {name: (small, path.read_text()) for name, path in templates.items()}
    own = (FIXTURES / "chat/template.jinja").read_text()
    lines = []
    for name, case in CASES.items():
        hashes = {model: fnv1a(render(tokenizer, template, case)) for model, (tokenizer, template) in published.items()}
        lines.append(json.dumps({"name": name, **case, "text": render(small, own, case), "hashes": hashes}))
    (FIXTURES / "chat/cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
