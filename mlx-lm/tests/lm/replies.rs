//! Replies split into reasoning, text and calls. Each is written here from its format's rules.

use std::fs;

use mlx_lm::ReplyFormat::{self, Gemma4, GptOss, Llama3, Mistral, Plain, Qwen};
use mlx_lm::{FinishReason, GenerateOptions, Piece, ReplyParser, Source, Tokenizer};
use mlx_rs::Result;
use serde_json::{Value, json};

use crate::fixtures::Copy;
use crate::text::reciter;

/// A [`Piece`] that a test can make.
#[derive(Clone, Debug, PartialEq)]
enum Part {
    Reasoning(String),
    Text(String),
    Call(String, Value, Option<String>),
}

fn thought(text: &str) -> Part {
    Part::Reasoning(text.into())
}

fn text(text: &str) -> Part {
    Part::Text(text.into())
}

fn call(name: &str, arguments: Value) -> Part {
    Part::Call(name.into(), arguments, None)
}

fn tide(town: &str) -> Part {
    call("tide", json!({"town": town}))
}

fn tools() -> Value {
    let properties = json!({
        "town": {"type": "string"},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
        "hours": {"type": "array"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "pier": {"type": ["string", "integer"]},
        "code": {"$ref": "#/$defs/code"},
        "circle": {"anyOf": [{"$ref": "#/properties/circle"}, {"$ref": "#/properties/circle"}]},
    });
    let schema = json!({"properties": properties, "$defs": {"code": {"enum": ["1", "2"]}}});
    json!([{"type": "function", "function": {"name": "tide", "parameters": schema}}, {"name": "now"}])
}

/// What the parser makes of `chunks`, with neighbours of one kind joined.
fn parse<'a>(mut parser: ReplyParser, chunks: impl IntoIterator<Item = &'a str>) -> Vec<Part> {
    let mut pieces: Vec<_> = chunks.into_iter().flat_map(|chunk| parser.push(chunk)).collect();
    pieces.extend(parser.finish());
    assert_eq!(parser.finish(), []);
    let mut parts = Vec::new();
    for piece in pieces {
        assert!(!matches!(&piece, Piece::Reasoning(more) | Piece::Text(more) if more.is_empty()));
        match (piece, parts.last_mut()) {
            (Piece::Reasoning(more), Some(Part::Reasoning(all)))
            | (Piece::Text(more), Some(Part::Text(all))) => *all += &more,
            (Piece::Reasoning(more), _) => parts.push(Part::Reasoning(more)),
            (Piece::Text(more), _) => parts.push(Part::Text(more)),
            (Piece::ToolCall(call), _) => {
                let id = call.id().map(Into::into);
                parts.push(Part::Call(call.name().into(), call.arguments().clone(), id));
            }
            (other, _) => panic!("{other:?}"),
        }
    }
    parts
}

fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

#[track_caller]
fn check_with(parser: ReplyParser, reply: &str, expected: &[Part]) {
    assert_eq!(parse(parser.clone(), [reply]), expected, "{reply}");
    assert_eq!(parse(parser, characters(reply)), expected, "{reply}");
}

#[track_caller]
fn check(format: ReplyFormat, reply: &str, expected: &[Part]) {
    check_with(ReplyParser::new(format, "", &tools()), reply, expected);
}

/// One call of `tide` in each syntax.
fn calls(town: &str) -> [(ReplyFormat, String); 9] {
    let arguments = json!({"town": town});
    let object = format!(r#"{{"name": "tide", "arguments": {arguments}}}"#);
    let llama = format!(r#"{{"name": "tide", "parameters": {arguments}}}"#);
    let tags = format!("<function=tide>\n<parameter=town>\n{town}\n</parameter>\n</function>");
    let header = "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>";
    [
        (Qwen, format!("<tool_call>\n{object}\n</tool_call>")),
        (Qwen, format!("<tool_call>\n{tags}\n</tool_call>")),
        (Llama3, format!("<|python_tag|>{llama}")),
        (Llama3, llama),
        (Mistral, format!("[TOOL_CALLS][{object}]")),
        (Mistral, format!("[TOOL_CALLS]tide[ARGS]{arguments}")),
        (Gemma4, format!(r#"<|tool_call>call:tide{{town:<|"|>{town}<|"|>}}<tool_call|>"#)),
        (GptOss, format!("{header}{arguments}")),
        (GptOss, format!(" to=functions.tide<|channel|>commentary json<|message|>{arguments}")),
    ]
}

#[test]
fn a_string_argument_may_hold_anything() {
    let markers = "</tool_call></parameter>.<tool_call|>[TOOL_CALLS][ARGS]<|end|></think>";
    for town in ["Ré", "", "12", "\n  a\n\n", "}]\"\\", "\\\"{, None, b: [", markers] {
        for (format, reply) in calls(town) {
            check(format, &reply, &[tide(town)]);
        }
    }
}

#[test]
fn a_call_comes_out_as_soon_as_it_is_whole() {
    for (format, reply) in calls("Ré") {
        let mut parser = ReplyParser::new(format, "", &tools());
        let (most, last) = reply.split_at(reply.len() - 1);
        assert_eq!(parser.push(most), [], "{reply}");
        assert!(matches!(parser.push(last)[..], [Piece::ToolCall(_)]), "{reply}");
    }
}

#[test]
fn text_comes_out_as_soon_as_it_is_certain() {
    for format in [Plain, Qwen, Llama3, Mistral, Gemma4, GptOss] {
        let mut parser = ReplyParser::new(format, "<|channel|>final<|message|>", &tools());
        for chunk in ["a", " ", "<b", "[1]", " {"] {
            assert_eq!(parser.push(chunk), [Piece::Text(chunk.into())], "{format:?}");
        }
    }
    let mut parser = ReplyParser::new(Qwen, "", &tools());
    assert_eq!(parser.push("<tool_call> is"), [Piece::Text("<tool_call> is".into())]);
}

#[test]
fn a_call_that_is_cut_off_is_text() {
    for (format, reply) in calls("Ré") {
        // Until its recipient begins, a gpt-oss header is like any other.
        let first = reply.find("to=").map_or(1, |at| at + 3);
        for end in (first..reply.len()).filter(|&end| reply.is_char_boundary(end)) {
            check(format, &reply[..end], &[text(&reply[..end])]);
        }
    }
}

#[test]
fn a_malformed_call_is_text_and_spares_the_next() {
    let tags = |inner| format!("<tool_call>\n<function=tide>\n{inner}\n</tool_call>");
    let malformed = [
        (Qwen, "Look:\n<tool_call>\n{\"name\": \"tide\",}\n</tool_call>".into()),
        (Qwen, "<tool_call>\n{\"name\": \"tide}\n</tool_call>".into()),
        (Qwen, r#"<tool_call>{"name": "tide", "town": "Ré"}</tool_call>"#.into()),
        (Qwen, r#"<tool_call>{"name": "tide", "arguments": [1]}</tool_call>"#.into()),
        (Qwen, r#"<tool_call>{"name": ""}</tool_call>"#.into()),
        (Qwen, r#"<tool_call>{"name": "now"}"#.into()),
        (Qwen, tags("<parameter=town>\nRé\n<parameter=days>\n2\n</parameter>\n</function>")),
        (Qwen, tags("<parameter=town>\nRé\n</parameter>")),
        (Llama3, r#"<|python_tag|>search.call(query="tides")"#.into()),
        (Mistral, "[TOOL_CALLS][]".into()),
        (Mistral, "[TOOL_CALLS]tide[ARGS][1]".into()),
        (Mistral, "[TOOL_CALLS] is a token, and {} is not".into()),
        (Gemma4, "<|tool_call>call:tide{town:Ré}<tool_call|>".into()),
        (Gemma4, "<|tool_call>call:tide{days:2".into()),
        (GptOss, "<|channel|>analysis to=python code<|message|>print(1)".into()),
    ];
    for (format, reply) in malformed {
        let (_, good) = calls("Ré").into_iter().find(|(other, _)| *other == format).unwrap();
        check(format, &format!("{reply}{good}"), &[text(&reply), tide("Ré")]);
    }
}

#[test]
fn without_tools_only_a_recipient_makes_a_call() {
    for (format, reply) in calls("Ré") {
        for none in [Value::Null, json!([])] {
            let expected = if format == GptOss { tide("Ré") } else { text(&reply) };
            check_with(ReplyParser::new(format, "", &none), &reply, &[expected]);
        }
    }
}

#[test]
fn only_the_end_of_a_prompt_opens_reasoning() {
    let formats = [
        (Qwen, "<think>\n", "\n</think>\n\n", "<|im_end|>\n<|im_start|>assistant\n", ""),
        (Mistral, "[THINK]", "[/THINK]", "[/INST]", ""),
        (Gemma4, "<|channel>thought\n", "\n<channel|>", "<turn|>\n<|turn>model\n", ""),
        (
            GptOss,
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|end|><|start|>assistant",
            "<|channel|>final<|message|>",
        ),
    ];
    for (format, open, close, next_turn, header) in formats {
        let after = |prompt: &str| ReplyParser::new(format, prompt, &Value::Null);
        let both = [thought(" a\n\nb"), text("  c\n")];
        check_with(after(open), &format!(" a\n\nb{close}  c\n"), &both);
        check_with(after(open), &format!("{open} a\n\nb{close}  c\n"), &both);
        check_with(after(next_turn), &format!("{open} a\n\nb{close}  c\n"), &both);
        check_with(after(next_turn), &format!("{open}{close}c"), &[text("c")]);
        check_with(after(open), "a\n", &[thought("a\n")]);
        check_with(after(&format!("{open}{close}")), "c", &[text("c")]);
        check_with(after(&format!("{open}{next_turn}")), &format!("{header}c"), &[text("c")]);
    }
}

#[test]
fn qwen() {
    let [(_, json), (_, tags), ..] = calls("Ré");
    check(
        Qwen,
        &format!("\n<think>\nMaybe {json}\n</think>\n\nWait.\n\n{json}\n{tags}\n"),
        &[thought(&format!("Maybe {json}")), text("Wait."), tide("Ré"), tide("Ré")],
    );
    check(Qwen, &format!("{json}\nDone."), &[tide("Ré"), text("\nDone.")]);
    check(Qwen, "\n Use <think>\n</think>.\n", &[text("\n Use <think>\n</think>.\n")]);
    let quoted = r#"<tool_call>{"arguments": "{\"town\": \"Ré\"}", "name": "tide"}</tool_call>"#;
    check(Qwen, quoted, &[tide("Ré")]);
    check(Qwen, "<tool_call><function=now></function></tool_call>", &[call("now", json!({}))]);
}

#[test]
fn the_schema_types_qwens_parameters() {
    let cases = [
        ("town", "true", json!("true")),
        ("town", "\"Ré\"", json!("\"Ré\"")),
        ("days", "2", json!(2)),
        ("days", "two", json!("two")),
        ("metric", "True", json!(true)),
        ("metric", "false", json!(false)),
        ("hours", "[6, {\"m\": 1.5}]", json!([6, {"m": 1.5}])),
        (
            "hours",
            r#"[{'a': None}, "it's True", '\'"\n\xa0']"#,
            json!([{"a": null}, "it's True", "'\"\n\u{a0}"]),
        ),
        ("hours", "['\\Uffffffff']", json!("['\\Uffffffff']")),
        ("note", "None", json!(null)),
        ("note", "7", json!("7")),
        ("pier", "7", json!(7)),
        ("pier", "7.10", json!("7.10")),
        ("code", "1", json!("1")),
        ("circle", "1", json!(1)),
        ("unlisted", "Ré", json!("Ré")),
    ];
    for (key, written, value) in cases {
        let parameter = format!("<parameter={key}>\n{written}\n</parameter>");
        let reply = format!("<tool_call>\n<function=tide>\n{parameter}\n</function>\n</tool_call>");
        check(Qwen, &reply, &[call("tide", json!({key: value}))]);
    }
}

#[test]
fn llama() {
    let one = r#"{"type": "function", "name": "tide", "parameters": {"town": "Ré"}}"#;
    for two in [format!("\n{one}; {one}\n"), format!("{one}\n{one}"), format!("[{one}, {one}]")] {
        check(Llama3, &two, &[tide("Ré"), tide("Ré")]);
    }
    let unknown = r#"{"name": "Ann", "parameters": {}}"#;
    for answer in [unknown, r#" {"tide": 6}"#, "[a link](b)", &format!("Write {one}")] {
        check(Llama3, answer, &[text(answer)]);
    }
    check(Llama3, &format!("<|python_tag|>{unknown}"), &[call("Ann", json!({}))]);
}

#[test]
fn mistral() {
    let now = |id: &str| Part::Call("now".into(), json!({}), Some(id.into()));
    let list = r#"[{"name": "now", "arguments": {}, "id": "a"}, {"name": "now", "id": "b"}]"#;
    check(Mistral, &format!("[TOOL_CALLS] {list}"), &[now("a"), now("b")]);
    check(
        Mistral,
        "[THINK]Hm.[/THINK]Wait. [TOOL_CALLS]now[CALL_ID]a[ARGS]{}[TOOL_CALLS]now[ARGS]{}",
        &[thought("Hm."), text("Wait. "), now("a"), call("now", json!({}))],
    );
}

#[test]
fn gemma() {
    let wrap = |inner: &str| format!("<|tool_call>call:{inner}<tool_call|>");
    let nested = wrap(r#"tide{a:[1,-2.5e-07,{b c:true, <|"|>d:<|"|>:null}],e:None,f:{}}"#);
    let arguments = json!({"a": [1, -2.5e-7, {"b c": true, "d:": null}], "e": null, "f": {}});
    check(
        Gemma4,
        &format!("<|channel>thought\nHm.\n<channel|>{nested}{}", wrap("now{}")),
        &[thought("Hm."), call("tide", arguments), call("now", json!({}))],
    );
    check(Gemma4, &wrap(r#"tide{"town": "a, None, b"}"#), &[tide("a, None, b")]);
}

#[test]
fn gpt_oss() {
    let next = "<|end|><|start|>assistant";
    check(
        GptOss,
        &format!(
            "<|channel|>analysis<|message|>Hm.{next}<|channel|>commentary<|message|>Wait.{next} \
             to=functions.now<|channel|>commentary <|constrain|>json<|message|>{{}}{next}\
             <|channel|>analysis to=browser.open<|message|>{{}}"
        ),
        &[thought("Hm."), text("Wait."), call("now", json!({})), call("browser.open", json!({}))],
    );
    check(GptOss, "<|channel|>final <|constrain|>json<|message|>{}", &[text("{}")]);
    check(GptOss, &format!("<|channel|>analysis<|message|>a{next}<|channel|>fi"), &[thought("a")]);
    for answer in ["a", &"No header. ".repeat(99)] {
        check(GptOss, answer, &[text(answer)]);
    }
}

const FRAGMENTS: &str = "<think>~</think>~<tool_call>~</tool_call>~<function=~</function>~\
    <parameter=~</parameter>~<|python_tag|>~[THINK]~[/THINK]~[TOOL_CALLS]~[CALL_ID]~[ARGS]~\
    <|channel>~thought~<channel|>~<|tool_call>~<tool_call|>~<|\"|>~call:~<|start|>~<|channel|>~\
    <|message|>~<|end|>~analysis~final~ to=~tide~{~}~[~]~\"~\\~:~,~;~>~<~<|~\n~ ~é~🦀~1";

#[test]
fn cuts_change_nothing() {
    let fragments: Vec<_> = FRAGMENTS.split('~').collect();
    let (mut random, tools, calls) = (fastrand::Rng::with_seed(1), tools(), calls("é"));
    let mut found = 0;
    for _ in 0..3000 {
        let (format, call) = random.choice(&calls).unwrap();
        let mut reply = String::new();
        for _ in 0..random.usize(..12) {
            reply += match random.u8(..8) {
                0 | 1 => call,
                2 => call.get(..random.usize(..call.len())).unwrap_or_default(),
                _ => random.choice(&fragments).unwrap(),
            };
        }
        let parser = ReplyParser::new(*format, "", &tools);
        let whole = parse(parser.clone(), [&*reply]);
        let chunks = reply.split_inclusive(|_| random.u8(..4) == 0);
        assert_eq!(parse(parser, chunks), whole, "{reply}");
        check_with(
            ReplyParser::new(Plain, "", &tools),
            &format!("{reply}."),
            &[text(&(reply + "."))],
        );
        found += usize::from(whole.contains(&tide("é")));
    }
    assert!(found > 1000, "only {found} replies had a call");
}

#[test]
fn deep_nesting_is_text() {
    let deep = "[".repeat(50_000) + &"]".repeat(50_000);
    for (format, reply) in calls("X") {
        // In Qwen's tags there are no quotes, and this is a string.
        let reply = reply.replace("\"X\"", &deep).replace("<|\"|>X<|\"|>", &deep);
        if !reply.contains('X') {
            check(format, &reply, &[text(&reply)]);
        }
    }
}

#[test]
fn waiting_for_a_tool_ends_generation_although_no_file_says_so() -> Result<()> {
    for (format, template, end, reason) in [
        (Llama3, "<|start_header_id|>ipython", "<|eom_id|>", FinishReason::EndOfText),
        (Gemma4, "<|tool_call>", "<|tool_response>", FinishReason::EndOfText),
        (GptOss, "<|channel|>final<|message|>", "<|call|>", FinishReason::EndOfText),
        (Qwen, "<tool_call>", "<|call|>", FinishReason::MaxTokens),
    ] {
        let folder = Copy::of("llama3")
            .edit_json("tokenizer.json", |file| file["added_tokens"][3]["content"] = end.into());
        fs::write(folder.file("chat_template.jinja"), template)?;
        let tokenizer = Tokenizer::load(&Source::open(&folder)?)?;
        assert_eq!(tokenizer.reply_format(), format);

        let script = ["Q", "a", end, "b", "c"].map(|token| tokenizer.token_id(token).unwrap());
        let (model, options) = (reciter(&script)?, GenerateOptions::new().max_tokens(3));
        let mut text = model.generate(&script[..1], options)?.text(&tokenizer);
        text.by_ref().collect::<Result<String>>()?;
        assert_eq!(text.summary().finish_reason(), Some(reason), "{format:?}");
    }
    Ok(())
}
