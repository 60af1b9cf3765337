"""Check `burn-moe serve` with its real clients: openai, LangChain, openai-agents and lm-evaluation-harness.

It starts the program on a free loopback port, in float32. The harness's log-likelihoods through the server must be
within 1e-2 of its own hf backend's. It needs
`pip install openai langchain-openai openai-agents 'lm-eval[api,hf]'`.
"""

import argparse
import asyncio
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import pydantic

TOLERANCE = 1e-2
CLIENTS = 16
LISTENING = "listening on "
ITEMS = [
    {"context": "The capital of France is", "choices": ["Paris", "Lyon", "a city in Spain"], "answer": 0},
    {"context": "Two plus three equals", "choices": ["four", "five", "twenty-three"], "answer": 1},
    {"context": "Water freezes at zero degrees", "choices": ["Kelvin", "Fahrenheit", "Celsius"], "answer": 2},
    # Longer than one pass of the server's, with characters that span tokens.
    {"context": "A crab 🦀 walks sideways. " * 36 + "A crab", "choices": ["🦀 walks", "flies", "sings"], "answer": 0},
]
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
CAPITAL = "What is the capital of France? Answer in JSON, with the keys city and country."
Place = pydantic.create_model("Place", __doc__="A city and its country", city=(str, ...), country=(str, ...))


def check(passed: bool, claim: str) -> None:
    if not passed:
        raise SystemExit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


@contextmanager
def serve(program: Path, model: str, device: str, key: str) -> Iterator[str]:
    """The address of a server that runs for as long as the block does."""
    command = [str(program), "serve", "--model", model, "--device", device, "--dtype", "f32"]
    command += ["--port", "0", "--context", "1024", "--alias", model]
    environment = os.environ | {"BURN_MOE_API_KEY": key}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stderr is not None
            for line in server.stderr:
                if line.startswith(LISTENING):
                    threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
                    yield line.removeprefix(LISTENING).strip()
                    return
                sys.stderr.write(line)
            raise SystemExit("the server ended before it listened")
        finally:
            server.kill()


def refusal(client: Any, **request: Any) -> Any:
    try:
        client.completions.create(model="any", prompt="a", **request)
    except openai.APIStatusError as error:
        return error
    raise SystemExit(f"FAILED: {request} was not refused")


def check_chat(client: Any, question: str, **more: Any) -> None:
    messages = [{"role": "user", "content": question}]
    request = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 48, **more}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def summary(reply: Any) -> Any:
        message = reply.choices[0].message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
        return message.content or "", calls, reply.choices[0].finish_reason, reply.usage.total_tokens

    check(summary(whole) == summary(streamed), f"streamed and whole, the reply is {summary(whole)}")
    if calls := whole.choices[0].message.tool_calls:
        results = [{"role": "tool", "tool_call_id": call.id, "content": "21 degrees"} for call in calls]
        after = client.chat.completions.create(
            **request | {"messages": [*messages, whole.choices[0].message, *results]}
        )
        check(after.usage.prompt_tokens > whole.usage.prompt_tokens, "a tool's result goes back to the model")


def check_client(address: str, key: str, model: str) -> None:
    client = openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)
    check([entry.id for entry in client.models.list()] == [model], "the model is listed")
    check(refusal(client.with_options(api_key="wrong")).status_code == 401, "a wrong key is refused")
    check(refusal(client, suffix="b").param == "suffix", "an unsupported parameter is refused by name")
    check_chat(client, "Name the three primary colors.")
    check_chat(client, "What is the weather in Boston?", tools=[TOOL])

    def complete(number: int, **more: Any) -> Any:
        return client.completions.create(model=model, prompt=f"After {number} comes", max_tokens=6, seed=1, **more)

    alone = [complete(number).choices[0].text for number in range(CLIENTS)]
    check("".join(chunk.choices[0].text for chunk in complete(0, stream=True)) == alone[0], "a completion streams")
    with ThreadPoolExecutor(CLIENTS) as pool:
        together = [reply.choices[0].text for reply in pool.map(complete, range(CLIENTS))]
    check(together == alone, f"{CLIENTS} clients at once get what each gets alone")


def is_paris(place: Any) -> bool:
    return bool(place.city == "Paris" and place.country == "France")


def check_structured(address: str, key: str) -> None:
    client = openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)
    request: dict[str, Any] = {"model": "any", "temperature": 0}
    messages: Any = [{"role": "user", "content": CAPITAL}]
    parsed = client.chat.completions.parse(messages=messages, response_format=Place, **request)
    check(is_paris(parsed.choices[0].message.parsed), "a chat completion is parsed")
    response = client.responses.parse(input=CAPITAL, text_format=Place, **request)
    check(is_paris(response.output_parsed), "a response is parsed")
    with client.responses.stream(input=CAPITAL, text_format=Place, **request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    check("".join(deltas) == streamed.output_text == response.output_text, "a response streams")


def check_langchain(address: str, key: str) -> None:
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any", base_url=f"{address}/v1", api_key=key, temperature=0, max_retries=0)
    for method in ["json_schema", "function_calling", "json_mode"]:
        check(is_paris(model.with_structured_output(Place, method=method).invoke(CAPITAL)), f"LangChain's {method}")


async def check_agents(address: str, key: str) -> None:
    import agents

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)
    agents.set_default_openai_client(client, use_for_tracing=False)
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return f"It is 21 degrees in {city}."

    settings = agents.ModelSettings(temperature=0, max_tokens=100)
    agent = agents.Agent("Weather", model="any", tools=[agents.function_tool(get_weather)], model_settings=settings)
    question = "What is the weather in Boston?"
    whole = await agents.Runner.run(agent, question)
    check(cities == ["Boston"] and "21" in whole.final_output, f"an agent calls its tool: {whole.final_output!r}")
    streamed = agents.Runner.run_streamed(agent, question)
    events = [event async for event in streamed.stream_events()]
    check(bool(events) and streamed.final_output == whole.final_output, "the agent's loop streams")


def log_likelihoods(backend: str, arguments: dict[str, Any]) -> list[tuple[float, bool]]:
    """For each choice of each item, its log-likelihood and whether it is the greedy text."""
    # The task is a local file. The datasets package reads this when it is imported.
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import lm_eval
    from lm_eval.tasks import TaskManager

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
        task = {
            "task": "local_choice",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "cache")},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "context",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }
        # JSON is YAML.
        (folder / "task.yaml").write_text(json.dumps(task))
        results = lm_eval.simple_evaluate(
            model=backend,
            model_args=arguments,
            tasks=["local_choice"],
            task_manager=TaskManager(include_path=name, include_defaults=False),
            batch_size=4,
            device="cpu",
            bootstrap_iters=0,
        )
    samples = sorted(results["samples"]["local_choice"], key=lambda sample: sample["doc_id"])
    return [(float(score), bool(greedy)) for sample in samples for score, greedy in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the burn-moe executable")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub name")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    key = os.environ["OPENAI_API_KEY"] = secrets.token_hex()
    with serve(options.program.resolve(), options.model, options.device, key) as address:
        check_client(address, key, options.model)
        check_structured(address, key)
        check_langchain(address, key)
        asyncio.run(check_agents(address, key))
        remote = {"model": options.model, "base_url": f"{address}/v1/completions", "tokenizer_backend": "huggingface"}
        ours = log_likelihoods("local-completions", remote)
    theirs = log_likelihoods("hf", {"pretrained": options.model, "dtype": "float32"})
    error = max(abs(a - b) for (a, _), (b, _) in zip(ours, theirs, strict=True))
    check(error < TOLERANCE, f"{len(ours)} log-likelihoods are within {error:.1e} of the hf backend's")
    check([greedy for _, greedy in ours] == [greedy for _, greedy in theirs], "the same choices are greedy")


if __name__ == "__main__":
    main()
