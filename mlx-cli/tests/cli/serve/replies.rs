//! What a good request gets.

use anyhow::Result;
use mlx_lm::{Source, Tokenizer};
use serde_json::{Value, json};

use super::served::{CHAT, COMPLETIONS, Served, chat, edit, tiny_model, with};
use crate::language::data;

/// PyTorch's results for one prompt.
struct Reference {
    prompt: Vec<i32>,
    text: String,
    new_tokens: usize,
    logits: Vec<f32>,
}

fn reference() -> Result<Reference> {
    let tensors = mlx_rs::io::load_weights(data("llama3.safetensors"), ())?;
    let greedy = tensors["greedy_tokens"].to_vec::<i32>()?;
    let tokens = Vec::from_iter(greedy.iter().map(|&token| token as u32));
    Ok(Reference {
        prompt: tensors["input_ids"].to_vec()?,
        text: Tokenizer::load(&Source::open(data("llama3"))?)?.decode(&tokens)?,
        new_tokens: tokens.len(),
        logits: tensors["last_logits"].to_vec()?,
    })
}

/// The strings at `pointer` in the events for one choice, joined.
fn joined(events: &[Value], index: usize, pointer: &str) -> String {
    let choices = events.iter().map(|event| &event["choices"][0]);
    let own = choices.filter(|choice| choice["index"] == index);
    own.filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_greedy_completion_is_pytorchs_with_any_speculation() -> Result<()> {
    let Reference { prompt, text, new_tokens, .. } = reference()?;
    let body = json!({ "prompt": prompt, "max_tokens": new_tokens, "temperature": 0 });
    let draft = format!("--draft={} --draft-tokens=3", data("llama3").display());
    for flags in ["--prefill-chunk=7", "--prompt-lookup", &draft] {
        let server = Served::tiny(flags);
        let reply = server.post(COMPLETIONS, &body).ok();
        let choice =
            json!({ "index": 0, "text": text, "logprobs": null, "finish_reason": "length" });
        assert_eq!(reply["choices"], json!([choice]), "{flags}");
        let usage = json!({
            "prompt_tokens": prompt.len(),
            "completion_tokens": new_tokens,
            "total_tokens": prompt.len() + new_tokens,
            "prompt_tokens_details": { "cached_tokens": 0 },
        });
        assert_eq!(reply["usage"], usage);
        assert_eq!(server.metric("generated_tokens_total"), new_tokens as f64);
        assert_eq!(server.metric("prompt_tokens_total"), prompt.len() as f64);
        assert_eq!(server.metric("time_to_first_token_seconds_count"), 1.0);
        assert!(flags != draft || server.metric("accepted_tokens_total") > 0.0);

        let events =
            server.post(COMPLETIONS, &with(body.clone(), json!({ "stream": true }))).events();
        assert_eq!(joined(&events, 0, "/text"), text);
        assert_eq!(joined(&events, 0, "/finish_reason"), "length");
        assert!(events.iter().all(|event| event.get("usage").is_none()));
    }
    Ok(())
}

#[test]
fn logprobs_are_pytorchs() -> Result<()> {
    let Reference { prompt, mut logits, .. } = reference()?;
    logits.sort_by(|a, b| b.total_cmp(a));
    let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    let body = json!({ "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 5 });
    let reply = Served::tiny("").post(COMPLETIONS, &body).ok();
    let logprobs = &reply["choices"][0]["logprobs"];
    let top = logprobs["top_logprobs"][0].as_object().unwrap();
    assert_eq!(top.len(), 5);
    for (actual, &logit) in top.values().zip(&logits) {
        assert!((actual.as_f64().unwrap() - (f64::from(logit) - total)).abs() < 1e-3, "{logprobs}");
    }
    assert_eq!(top[logprobs["tokens"][0].as_str().unwrap()], logprobs["token_logprobs"][0]);
    Ok(())
}

#[test]
fn the_bytes_and_offsets_of_logprobs_spell_the_text() {
    let (server, extra) = (Served::tiny(""), json!({ "regex": "a語b", "max_tokens": 20 }));
    let reply = server.post(CHAT, &chat(with(extra.clone(), json!({ "logprobs": true })))).ok();
    let entries = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let bytes = entries.iter().flat_map(|entry| entry["bytes"].as_array().unwrap());
    assert_eq!(Value::from_iter(bytes.cloned()), json!("a語b".as_bytes()));

    let reply =
        server.post(COMPLETIONS, &with(extra, json!({ "prompt": "x", "logprobs": 0 }))).ok();
    let logprobs = &reply["choices"][0]["logprobs"];
    assert_eq!(logprobs["tokens"], json!(["a", "bytes:\\xe8", "bytes:\\xaa", "bytes:\\x9e", "b"]));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 2, 2, 2]));
}

#[test]
fn each_choice_is_the_reply_to_its_own_prompt_and_seed() {
    let (server, prompts) = (Served::tiny("--max-rows=3"), ["One day", "Two"]);
    let ask = |extra| server.post(COMPLETIONS, &with(json!({ "ignore_eos": true }), extra));
    let all = json!({ "prompt": prompts, "n": 2, "seed": -1, "echo": true });
    let (whole, events) =
        (ask(all.clone()).ok(), ask(with(all, json!({ "stream": true }))).events());
    let (mut texts, mut prompt_tokens) = (Vec::new(), 0);
    for index in 0..4 {
        let (prompt, seed) = (prompts[index / 2], index as i32 % 2 - 1);
        let alone = ask(json!({ "prompt": prompt, "seed": seed })).ok();
        let text = format!("{prompt}{}", alone["choices"][0]["text"].as_str().unwrap());
        assert_eq!(whole["choices"][index]["text"], text);
        assert_eq!(joined(&events, index, "/text"), text);
        assert!(!texts.contains(&text));
        texts.push(text);
        prompt_tokens += alone["usage"]["prompt_tokens"].as_u64().unwrap();
    }
    assert_eq!(whole["usage"]["prompt_tokens"], prompt_tokens / 2);
    assert_eq!(whole["usage"]["completion_tokens"], 4 * 16);
}

#[test]
fn each_sampling_field_has_its_effect() {
    let server = Served::tiny("");
    let text = |extra| {
        let body = with(json!({ "prompt": "One", "max_tokens": 60, "ignore_eos": true }), extra);
        server.post(COMPLETIONS, &body).ok()["choices"][0]["text"].take()
    };
    let greedy = text(json!({ "temperature": 0 }));
    assert_ne!(text(json!({})), text(json!({})));
    for filter in [json!({ "top_k": 1 }), json!({ "top_p": 0 }), json!({ "min_p": 1 })] {
        assert_eq!(text(filter), greedy);
    }
    let neutral =
        json!({ "seed": 1.0, "top_k": -1, "top_p": 1, "min_p": 0, "stop": null, "user": "a" });
    assert_eq!(text(neutral), text(json!({ "seed": 1 })));
    let penalties = [("presence", -2.0), ("frequency", -2.0), ("repetition", 0.5)];
    for (name, value) in penalties {
        assert_ne!(text(json!({ "temperature": 0, format!("{name}_penalty"): value })), greedy);
    }
    assert_eq!(text(json!({ "max_tokens": 0 })), "");
    assert_eq!(text(json!({ "logit_bias": { "3": 100 } })), "!".repeat(60));

    let body = chat(json!({ "regex": "one two three", "stop": ["x", "o t"], "max_tokens": 30 }));
    let choice = &server.post(CHAT, &body).ok()["choices"][0];
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["one tw", "stop"]);
}

#[test]
fn a_repeated_prompt_is_cached_and_a_full_context_ends_a_reply() {
    let server = Served::tiny("--context-length=400");
    let messages = json!([{ "role": "user", "content": "1 2 3 4 ".repeat(40) }]);
    let body = json!({ "messages": messages, "ignore_eos": true, "n": 2 });
    let [first, second] = [(); 2].map(|()| server.post(CHAT, &body).ok());
    let cached = |reply: &Value| reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
    assert_eq!(cached(&first), Some(0));
    assert!(cached(&second) >= Some(256), "{second}");
    assert_eq!(first["choices"][1]["finish_reason"], "length");
}

/// What the template is given, if the server sets its variable `dump`.
fn given(server: &Served, body: Value) -> Value {
    let error = server.post(CHAT, &body).error(400);
    let (_, rest) = error["message"].as_str().unwrap().split_once("<<").unwrap();
    serde_json::from_str(rest.rsplit_once(">>").unwrap().0).unwrap()
}

#[test]
fn gpt_oss_gets_one_call_a_turn_with_its_result() -> Result<()> {
    let model = tiny_model();
    let path = model.path().join("chat_template.jinja");
    std::fs::write(&path, std::fs::read_to_string(&path)? + "<|channel|>final<|message|>")?;
    let server = Served::folder(model, "--template-var=dump=true");
    let call =
        |id| json!({ "id": id, "type": "function", "function": { "name": "f", "arguments": {} } });
    let turn =
        |content, calls| json!({ "role": "assistant", "content": content, "tool_calls": calls });
    let result = |id| json!({ "role": "tool", "content": id, "tool_call_id": id });
    let both = with(turn("Wait", vec![call("a"), call("b")]), json!({ "reasoning_content": "Hm" }));
    let tool = |function| json!([{ "type": "function", "function": function }]);
    let body = json!({ "messages": [both, result("b"), result("a")], "tools": tool(json!({ "name": "f" })) });
    let messages =
        [turn("Hm\nWait", vec![call("a")]), result("a"), turn("", vec![call("b")]), result("b")];
    assert_eq!(
        given(&server, body),
        json!([messages, tool(json!({ "name": "f", "description": "" }))])
    );
    Ok(())
}

#[test]
fn the_template_gets_what_transformers_would_give_it() {
    let server = Served::tiny("--template-var=x=1 --template-var=dump=true");
    let call = |arguments: Value| json!([{ "id": "c", "type": "function", "function": { "name": "f", "arguments": arguments } }]);
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    let tools = ["f", "g"].map(|name| json!({ "type": "function", "function": { "name": name } }));
    let sent = json!([
        { "role": "developer", "content": parts, "name": "me" },
        { "role": "assistant", "content": null, "tool_calls": call(r#"{"k": 1}"#.into()) },
        { "role": "tool", "content": "2", "tool_call_id": "c" },
        { "role": "assistant", "content": "c", "tool_calls": [], "audio": null },
    ]);
    let messages = json!([
        { "role": "system", "content": "ab", "name": "me" },
        { "role": "assistant", "content": "", "tool_calls": call(json!({ "k": 1 })) },
        { "role": "tool", "content": "2", "tool_call_id": "c" },
        { "role": "assistant", "content": "c" },
    ]);
    let ask = |extra| given(&server, with(json!({ "messages": sent, "tools": tools }), extra));
    assert_eq!(ask(json!({})), json!([messages, tools, 1]));
    let extra = json!({ "tool_choice": "none", "chat_template_kwargs": { "x": 2 }, "reasoning_effort": "none" });
    assert_eq!(ask(extra), json!([messages, null, 2, false]));
    let allowed = json!({ "mode": "auto", "tools": [tools[1]] });
    let extra = json!({ "tool_choice": { "type": "allowed_tools", "allowed_tools": allowed } });
    assert_eq!(ask(extra), json!([messages, [tools[1]], 1]));
}

/// A server whose model says `script` when a request gives it the returned fields.
fn scripted(script: &str) -> (Served, Value) {
    let model = tiny_model();
    edit(&model, "tokenizer.json", |tokenizer| {
        tokenizer["added_tokens"][3]["content"] = format!("{script}END").into();
    });
    (Served::folder(model, ""), json!({ "logit_bias": { "383": 100 }, "stop": "END" }))
}

#[test]
fn reasoning_text_and_calls_come_apart() {
    let call = |k| format!(r#"<tool_call>{{"name": "f", "arguments": {{"k": {k}}}}}</tool_call>"#);
    let (server, fields) = scripted(&format!("<think>Hm</think>Wait{}{}", call(1), call(2)));
    let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
    let body = chat(with(fields, json!({ "tools": tools })));

    let choice = &server.post(CHAT, &body).ok()["choices"][0];
    let (message, calls) = (&choice["message"], &choice["message"]["tool_calls"]);
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm", "Wait"]);
    assert_eq!(choice["finish_reason"], "tool_calls");
    assert_eq!(calls[1]["function"], json!({ "name": "f", "arguments": r#"{"k":2}"# }));
    assert_ne!(calls[0]["id"], calls[1]["id"]);
    let id = calls[0]["id"].as_str().unwrap();
    assert!(id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()));

    for (is_parallel, indices) in [(true, json!([0, 1])), (false, json!([0]))] {
        let extra = json!({ "stream": true, "parallel_tool_calls": is_parallel });
        let events = server.post(CHAT, &with(body.clone(), extra)).events();
        assert_eq!(joined(&events, 0, "/delta/reasoning_content"), "Hm");
        assert_eq!(joined(&events, 0, "/delta/content"), "Wait");
        assert_eq!(joined(&events, 0, "/finish_reason"), "tool_calls");
        let calls =
            events.iter().filter_map(|it| it["choices"][0]["delta"]["tool_calls"].as_array());
        assert_eq!(Value::from_iter(calls.flatten().map(|call| call["index"].clone())), indices);
    }
}
