#!/usr/bin/env python3
"""Drive a running `mlx serve` with OpenAI's own package. The `cli` tests start the servers and run this."""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jsonschema
import openai
import pydantic
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

HELLO = [{"role": "user", "content": "Hello"}]


def record(**properties: Any) -> dict[str, Any]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def items(schema: Any, least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": schema, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
# All are bounded, so that even a model with random weights comes to an end.
SCHEMAS: list[dict[str, Any]] = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}),
    record(ok={"type": "boolean"}, nothing={"type": "null"}, kind={"const": "fixed"}),
    record(outer=record(inner=record(leaf=DIGIT))),
    record(tags=items({"enum": ["red", "grün", "青", 'a "quote"']}, 1, 4)),
    record(people=items(record(name=WORD, rank=DIGIT), 0, 3)),
    record(value={"anyOf": [WORD, DIGIT, {"type": "null"}]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(address={"type": "string", "format": "ipv4"}),
    record(text={"type": "string", "minLength": 3, "maxLength": 5}),
    record(cold={"type": "integer", "exclusiveMinimum": -40, "exclusiveMaximum": -3}),
    record(step={"type": "integer", "minimum": 0, "maximum": 100, "multipleOf": 5}),
    record(maybe={"type": ["string", "null"], "maxLength": 4}),
    record(a=DIGIT, b=WORD, c=DIGIT) | {"required": ["b"]},
    record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=DIGIT, y=DIGIT)}},
    record(both={"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 12}]}),
    {"type": "array", "prefixItems": [WORD, DIGIT, {"type": "boolean"}], "items": False, "minItems": 3},
    items(items(DIGIT, 2, 2), 1, 3),
    {"enum": [1.5, "one", None, [1, 2], {"a": True}]},
    {"oneOf": [record(kind={"const": "a"}, a=DIGIT), record(kind={"const": "b"}, b=WORD)]},
]


def strictly(shape: Any, reply: Any) -> Any:
    """The package checks nothing as it reads a response, so this does."""
    return shape.model_validate(reply.to_dict(), strict=True)


def raises(kind: Any, call: Callable[[], object]) -> Any:
    try:
        call()
    except kind as error:
        ErrorObject.model_validate(error.body, strict=True)
        return error
    raise AssertionError(f"expected {kind}")


def shapes(client: Any, model: str) -> None:
    assert strictly(Model, client.models.retrieve(model)).id == model

    shared = {"model": model, "max_tokens": 6, "seed": 5, "n": 2, "extra_body": {"ignore_eos": True}}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    request = shared | {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
    whole = strictly(ChatCompletion, client.chat.completions.create(**request))
    stream = client.chat.completions.create(**request, **streamed)
    *chunks, last = (strictly(ChatCompletionChunk, chunk) for chunk in stream)
    assert last.choices == [] and last.usage.completion_tokens == whole.usage.completion_tokens == 12
    assert all(chunk.id == last.id != whole.id and chunk.usage is None for chunk in chunks)
    assert [choice.index for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        tokens = [entry.bytes for part in own for entry in part.logprobs.content]
        assert tokens == [entry.bytes for entry in choice.logprobs.content]
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 6

    request = shared | {"prompt": "Hello", "logprobs": 2}
    whole = strictly(Completion, client.completions.create(**request))
    *chunks, last = client.completions.create(**request, **streamed)
    assert strictly(Completion, last).usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [at for part in own for at in part.logprobs.text_offset] == choice.logprobs.text_offset


def errors(client: Any, model: str) -> None:
    def ask(client: Any = client, **fields: Any) -> Any:
        return client.chat.completions.create(**{"model": model, "messages": HELLO} | fields)

    assert raises(openai.BadRequestError, lambda: ask(temperature=9)).param == "temperature"
    assert raises(openai.BadRequestError, lambda: ask(stream=True, n=0)).param == "n"
    assert raises(openai.NotFoundError, lambda: ask(model="other")).code == "model_not_found"
    raises(openai.AuthenticationError, lambda: ask(client.with_options(api_key="wrong")))
    assert raises(openai.APIStatusError, lambda: ask(user="x" * 2**23)).status_code == 413
    with ask(stream=True, extra_body={"ignore_eos": True}):
        raises(openai.RateLimitError, ask)


def schemas(client: Any, model: str) -> None:
    def sample(seed: int) -> str:
        schema = SCHEMAS[seed % len(SCHEMAS)]
        form = {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}
        (choice,) = client.chat.completions.create(
            model=model, messages=HELLO, response_format=form, seed=seed, temperature=1, max_tokens=1000
        ).choices
        assert choice.finish_reason == "stop", (seed, choice)
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        jsonschema.validate(json.loads(choice.message.content), schema, format_checker=checker)
        return choice.message.content

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(sample, range(200)))
    assert len(set(replies)) > 100, "the replies were not sampled"


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool


def conversation(client: Any, model: str) -> None:
    chat, greedy = client.chat.completions, {"model": model, "temperature": 0, "max_tokens": 60}
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = chat.create(messages=question, **greedy).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop", choice
    (choice,) = chat.parse(messages=question, response_format=City, **greedy).choices
    assert choice.message.parsed.name == "Paris", choice
    (choice,) = chat.create(messages=question, response_format={"type": "json_object"}, **greedy).choices
    assert choice.message.content.lstrip().startswith("{"), choice

    parameters = {"get_time": record(hour=DIGIT), "get_weather": record(city={"enum": ["Paris", "Rome"]})}
    tools = [{"type": "function", "function": {"name": k, "parameters": v}} for k, v in parameters.items()]
    messages: list[Any] = [{"role": "user", "content": "How many degrees is it in Paris?"}]
    with chat.stream(messages=messages, tools=tools, tool_choice="required", **greedy) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), parameters[call.function.name])

    named = {"type": "function", "function": {"name": "get_weather"}}
    first = chat.create(messages=messages, tools=tools, tool_choice=named, **greedy)
    (choice,) = strictly(ChatCompletion, first).choices
    assert choice.finish_reason == "tool_calls" and choice.message.content is None, choice
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    answered = greedy | {"messages": [*messages, choice.message, result], "tools": tools}
    second = chat.create(**answered)
    assert second.choices[0].message.content and not second.choices[0].message.tool_calls, second
    assert second.usage.prompt_tokens_details.cached_tokens > 0, second
    # This model was not trained on tools, so it needs a pattern to show that it has read the result.
    third = chat.create(**answered, tool_choice="none", extra_body={"regex": "It is [0-9]{2} degrees"})
    assert third.choices[0].message.content == "It is 23 degrees", third


def main() -> None:
    checks = {check.__name__: check for check in (shapes, errors, schemas, conversation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("check", choices=checks)
    args = parser.parse_args()
    # A proxy in the environment must not get requests for loopback.
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=args.url, api_key="sesame", max_retries=0, http_client=direct)
    (model,) = client.models.list()
    checks[args.check](client, strictly(Model, model).id)
    print(f"{args.check}: passed")


if __name__ == "__main__":
    main()
