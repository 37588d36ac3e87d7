//! What a bad request gets.

use std::io::Write;

use serde_json::{Value, json};

use super::served::{CHAT, COMPLETIONS, Served, chat, head, rest, tiny_model, with};
use crate::language::data;
use crate::run::Run;

fn assert_blames(server: &Served, path: &str, base: Value, cases: Value) {
    server.post(path, &base).ok();
    for case in cases.as_array().unwrap() {
        let answer = server.post(path, &with(base.clone(), case[1].clone()));
        assert_eq!(answer.status, 400, "{case}");
        let (error, param) = (answer.error(400), case[0].as_str().unwrap());
        assert_eq!([&error["param"], &error["type"]], [param, "invalid_request_error"], "{error}");
        assert!(error["message"].as_str().unwrap().starts_with(param), "{error}");
    }
    // No refusal has kept a place.
    server.post(path, &with(base, json!({ "n": 4 }))).ok();
}

fn small_server() -> Served {
    Served::tiny("--max-rows=2 --max-queue=2 --context-length=100")
}

fn schema(schema: Value) -> Value {
    json!({ "response_format": { "type": "json_schema", "json_schema": { "schema": schema } } })
}

#[test]
fn a_bad_shared_field_is_named() {
    let server = small_server();
    let file = format!("file://{}", data("llama3/config.json").display());
    let cases = json!([
        ["temperature", { "temperature": 2.5 }],
        ["temperature", { "temperature": "hot" }],
        ["top_p", { "top_p": -0.1 }],
        ["top_k", { "top_k": -2 }],
        ["min_p", { "min_p": 2 }],
        ["repetition_penalty", { "repetition_penalty": 0 }],
        ["presence_penalty", { "presence_penalty": 3 }],
        ["frequency_penalty", { "frequency_penalty": -3 }],
        ["max_tokens", { "max_tokens": -1 }],
        ["max_tokens", { "max_tokens": 100 }],
        ["max_tokens", { "max_tokens": u64::MAX }],
        ["n", { "n": 0 }],
        ["n", { "n": 5 }],
        ["seed", { "seed": 0.5 }],
        ["model", { "model": 1 }],
        ["stop", { "stop": "" }],
        ["stop", { "stop": "x".repeat(257) }],
        ["stop", { "stop": vec!["x"; 17] }],
        ["stop[1]", { "stop": ["x", 1] }],
        ["stream", { "stream": "yes" }],
        ["stream_options.include_usage", { "stream_options": { "include_usage": 1 } }],
        ["logit_bias.384", { "logit_bias": { "384": 1 } }],
        ["logit_bias.a", { "logit_bias": { "a": 1 } }],
        ["logit_bias.1", { "logit_bias": { "1": 101 } }],
        ["regex", { "regex": "(", "stream": true }],
        ["regex", { "regex": "a", "response_format": { "type": "json_object" } }],
        ["response_format.type", { "response_format": { "type": "yaml" } }],
        ["response_format.schema", { "response_format": { "type": "json_object", "schema": {} } }],
        ["response_format.json_schema", { "response_format": { "type": "json_schema" } }],
        ["response_format", schema(json!({ "type": "nothing" }))],
        ["response_format", schema(json!({ "$ref": file }))],
        ["response_format", schema(json!({ "title": "x".repeat(mlx_lm::Constraint::MAX_BYTES) }))],
        ["temprature", { "temprature": 0 }],
        ["adapters", { "adapters": data("llama3-adapter") }],
    ]);
    assert_blames(&server, CHAT, chat(json!({})), cases.clone());
    assert_blames(&server, COMPLETIONS, json!({ "prompt": "Hello" }), cases);
}

#[test]
fn a_bad_field_of_a_chat_is_named() {
    let tool = |name: &str| json!({ "type": "function", "function": { "name": name } });
    let one = |message: Value| json!({ "messages": [message] });
    let image = json!([{ "type": "image_url", "image_url": { "url": "cat.png" } }]);
    let call = json!([{ "id": "a", "function": { "name": "f", "arguments": "{" } }]);
    let cases = json!([
        ["messages", { "messages": null }],
        ["messages", { "messages": [] }],
        ["messages[0]", { "messages": ["Hello"] }],
        ["messages[0].role", one(json!({ "role": "robot", "content": "" }))],
        ["messages[0].content", one(json!({ "role": "user" }))],
        ["messages[0].content", one(json!({ "role": "user", "content": 1 }))],
        ["messages[0].content[0].type", one(json!({ "role": "user", "content": image }))],
        ["messages[0].tool_call_id", one(json!({ "role": "tool", "content": "" }))],
        [
            "messages[0].tool_calls[0].function.arguments",
            one(json!({ "role": "assistant", "tool_calls": call })),
        ],
        ["messages", one(json!({ "role": "user", "content": "1 ".repeat(100) }))],
        ["max_completion_tokens", { "max_completion_tokens": 0 }],
        ["top_logprobs", { "top_logprobs": 2 }],
        ["top_logprobs", { "logprobs": true, "top_logprobs": 21 }],
        ["tools[0].type", { "tools": [{ "type": "custom" }] }],
        ["tools[0].function.name", { "tools": [tool("a b")] }],
        ["tools[1].function.name", { "tools": [tool("f"), tool("f")] }],
        ["tool_choice", { "tool_choice": "required" }],
        ["tool_choice", { "tool_choice": "sometimes" }],
        ["tool_choice.function.name", { "tools": [tool("f")], "tool_choice": tool("g") }],
        ["response_format", with(schema(json!({})), json!({ "tools": [tool("f")] }))],
        ["chat_template_kwargs.messages", { "chat_template_kwargs": { "messages": [] } }],
        ["chat_template_kwargs.tools", { "chat_template_kwargs": { "tools": [] } }],
        ["reasoning_effort", { "reasoning_effort": "some" }],
        ["modalities", { "modalities": ["audio"] }],
        ["functions", { "functions": [] }],
    ]);
    assert_blames(&small_server(), CHAT, chat(json!({})), cases);
}

#[test]
fn a_bad_field_of_a_completion_is_named() {
    let cases = json!([
        ["prompt", { "prompt": null }],
        ["prompt", { "prompt": [] }],
        ["prompt", { "prompt": [384] }],
        ["prompt", { "prompt": vec!["a"; 5] }],
        ["prompt", { "prompt": vec![5; 100] }],
        ["prompt[1]", { "prompt": ["a", 1] }],
        ["prompt[0][1]", { "prompt": [[1, -1]] }],
        ["logprobs", { "logprobs": 21 }],
        ["echo", { "echo": true, "logprobs": 1 }],
        ["suffix", { "suffix": "end" }],
        ["best_of", { "best_of": 2 }],
    ]);
    assert_blames(&small_server(), COMPLETIONS, json!({ "prompt": "Hello" }), cases);
}

#[test]
fn only_the_start_of_a_huge_prompt_is_tokenized() {
    let (server, text) = (small_server(), "語 ".repeat(500_000));
    let messages = json!({ "messages": [{ "role": "user", "content": text }] });
    for (path, body) in [(CHAT, messages), (COMPLETIONS, json!({ "prompt": text }))] {
        let error = server.post(path, &body).error(400);
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(error["message"].as_str().unwrap().contains("has over 1"), "{error}");
    }
}

#[test]
fn other_models_paths_and_bodies_get_errors_of_the_same_shape() {
    let server = Served::tiny("");
    for name in [json!("gpt-4"), json!(data("qwen2"))] {
        let error = server.post(CHAT, &chat(json!({ "model": name }))).error(404);
        assert_eq!(error["code"], "model_not_found");
    }
    server.get("/v1/models/other").error(404);
    server.get("/v1/embeddings").error(404);
    server.get(CHAT).error(405);
    let long_header = format!("GET /health HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(64 << 10));
    assert!(rest(server.connect(&long_header)).starts_with("HTTP/1.1 431"));
    for body in ["", "{", "[]", "null", &format!("{{\"a\":{}", "[".repeat(100_000))] {
        server.send("POST", CHAT, &[], body).error(400);
    }
    server.send("POST", CHAT, &[], &format!("\u{feff}{}\r\n", chat(json!({})))).ok();
    assert_eq!(server.metric("http_responses_total{status=\"400\"}"), 5.0);
}

#[test]
fn a_large_body_is_refused_before_it_has_arrived() {
    let server = Served::tiny("--max-body-size=1kB");
    let padded = |length| format!("{:length$}", chat(json!({})).to_string());
    server.send("POST", CHAT, &[], &padded(1000)).ok();
    server.send("POST", CHAT, &[], &padded(1001)).error(413);
    server.send("POST", CHAT, &[], &" ".repeat(8 << 20)).error(413);
    assert!(rest(server.connect(&head(1001))).starts_with("HTTP/1.1 413"));

    let mut chunked =
        server.connect(&head(0).replace("Content-Length: 0", "Transfer-Encoding: chunked"));
    write!(chunked, "3e9\r\n{}\r\n", padded(1001)).unwrap();
    assert!(rest(chunked).starts_with("HTTP/1.1 413"));
}

#[test]
fn a_bad_flag_or_a_port_in_use_stops_the_command() {
    let model = tiny_model();
    let run = |flags: &str| Run::of(&mut Served::command(model.path(), flags), "");
    run("--api-key=").fails_with(&["API key"]);
    run("--allow-origin=example.com").fails_with(&["example.com", "not an origin"]);
    run("--allow-host=example.com:80").fails_with(&["example.com:80"]);
    run("--client-timeout=0").fails_with(&["timeout"]);
    run("--max-rows=0").fails_with(&["row"]);

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    crate::run::mlx(&[&"serve", &model.path(), &"--port", &port]).fails_with(&["listen", &port]);
}
