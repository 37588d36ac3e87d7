//! Replies held to a grammar. The server's tests check many more schemas, with Python's `jsonschema`.

use mlx_lm::{
    Constraint, FinishReason, GenerateOptions, Piece, Request, Scheduler, Source, Tokenizer,
};
use mlx_rs::Result;
use serde_json::{Value, json};

use super::{Harness, Reply, TOKENIZER, alone};
use crate::fixtures::{exactly, model, path, prompt, tokenizer};
use crate::support::assert_error;

/// Eight sampled replies of a model that knows nothing.
fn replies(tokenizer: &Tokenizer, constraint: &Constraint) -> Vec<Reply> {
    let (model, options) = (model("llama3"), GenerateOptions::new().temperature(2.0));
    let request = |seed| Request::new(prompt()).options(options.clone().seed(seed));
    let mut harness = Harness::of(Scheduler::new(&model, tokenizer, ()).unwrap());
    let replies = harness.run_all((0..8).map(|seed| request(seed).constraint(constraint.clone())));
    for reply in &replies {
        assert_eq!(reply.summary().finish_reason(), Some(FinishReason::EndOfText));
    }
    replies
}

#[test]
fn a_reply_matches_its_expression_with_every_kind_of_tokenizer() -> Result<()> {
    for name in ["llama3", "llama2", "llama2.gguf", "qwen3.gguf"] {
        let tokenizer = Tokenizer::load(&Source::open(path(name))?)?;
        let constraint = Constraint::regex(&tokenizer, " [é日][0-9]{1,5}")?;
        let texts: Vec<_> = replies(&tokenizer, &constraint).iter().map(Reply::text).collect();
        for text in &texts {
            let digits = text.strip_prefix(' ').and_then(|rest| rest.strip_prefix(['é', '日']));
            let is_number = |digits: &str| digits.len() <= 5 && digits.parse::<u32>().is_ok();
            assert!(digits.is_some_and(is_number), "{name}: {text:?}");
        }
        assert!(texts.iter().any(|text| *text != texts[0]));
    }
    Ok(())
}

#[test]
fn a_reply_is_json_that_its_schema_accepts() -> Result<()> {
    let schema = json!({
        "type": "object",
        "properties": {
            "name": { "type": "string", "maxLength": 6 },
            "sizes": { "type": "array", "items": { "$ref": "#/$defs/size" }, "minItems": 1, "maxItems": 3 },
        },
        "required": ["name", "sizes"],
        "additionalProperties": false,
        "$defs": { "size": { "type": "integer", "minimum": 10, "maximum": 42 } },
    });
    for reply in replies(&TOKENIZER, &Constraint::json_schema(&TOKENIZER, &schema)?) {
        let value: Value = serde_json::from_str(&reply.text()).unwrap();
        let sizes = value["sizes"].as_array().unwrap();
        assert!(value["name"].as_str().unwrap().chars().count() <= 6, "{value}");
        assert!((1..=3).contains(&sizes.len()) && value.as_object().unwrap().len() == 2, "{value}");
        assert!(sizes.iter().all(|size| (10..=42).contains(&size.as_i64().unwrap())), "{value}");
    }
    Ok(())
}

#[test]
fn a_required_call_names_a_tool_and_fits_its_parameters() -> Result<()> {
    let parameters = json!({
        "properties": { "unit": { "$ref": "#/$defs/unit" } },
        "required": ["unit"],
        "additionalProperties": false,
        "$defs": { "unit": { "enum": ["C", "F"] } },
    });
    let tools = [
        json!({ "type": "function", "function": { "name": "weather", "parameters": parameters } }),
        json!({ "name": "a \"odd\" \\ name" }),
    ];
    let (constraint, mut names) = (Constraint::tool_call(&TOKENIZER, &tools)?, Vec::new());
    for reply in replies(&TOKENIZER, &constraint) {
        let [Piece::ToolCall(call)] = &reply.pieces[..] else { panic!("{reply:?}") };
        let allowed = match call.name() {
            "weather" => vec![json!({ "unit": "C" }), json!({ "unit": "F" })],
            _ => vec![json!({})],
        };
        assert!(allowed.contains(call.arguments()), "{call:?}");
        names.push(call.name().to_owned());
    }
    names.sort();
    names.dedup();
    assert_eq!(names, ["a \"odd\" \\ name", "weather"]);
    // A call that is cut short is not lost.
    let cut = Request::new(prompt()).options(exactly(3)).constraint(constraint);
    assert!(alone(&model("llama3"), &cut).text().starts_with("{\"n"));
    Ok(())
}

#[test]
fn the_text_can_end_only_where_it_is_whole() -> Result<()> {
    let eager = Request::new(prompt()).logit_bias(2, 100.0).options(exactly(50));
    for (pattern, expected) in [("xyz(xyz)*", "xyz"), ("a*", ""), ("", "")] {
        let request = eager.clone().constraint(Constraint::regex(&TOKENIZER, pattern)?);
        let reply = alone(&model("llama3"), &request);
        assert_eq!(reply.text(), expected);
        assert_eq!(reply.summary().finish_reason(), Some(FinishReason::EndOfText));
    }
    Ok(())
}

#[test]
fn a_grammar_that_cannot_be_kept_is_refused() -> Result<()> {
    let lenient = json!({ "uniqueItems": true, "x-guidance": { "lenient": true } });
    for (schema, cause) in [
        (json!({ "type": "string", "minLength": 3, "maxLength": 2 }), "minLength"),
        (json!({ "not": { "type": "string" } }), "not"),
        (lenient, "uniqueItems"),
        (json!({ "$ref": "other.json" }), "other.json"),
        (json!({ "$ref": "#" }), "the schema"),
        (json!({ "items": [{ "pattern": "a?".repeat(2049) }] }), "over the limit of 4096"),
        (json!({ "patternProperties": { "a?".repeat(2049): {} } }), "over the limit of 4096"),
        (json!([]), "must be an object"),
        (json!({ "const": "x".repeat(Constraint::MAX_BYTES) }), "over the limit of 65536"),
    ] {
        assert_error(Constraint::json_schema(&TOKENIZER, &schema), &[cause]);
    }
    assert_error(Constraint::regex(&TOKENIZER, "(a"), &["regular expression", "unclosed"]);
    assert_error(Constraint::regex(&TOKENIZER, "a/\nb: /c("), &["regular expression"]);
    assert_error(Constraint::regex(&TOKENIZER, &"a?".repeat(2049)), &["over the limit of 4096"]);
    assert_error(Constraint::tool_call(&TOKENIZER, &[]), &["no tools"]);
    assert_error(Constraint::tool_call(&TOKENIZER, &[json!(3)]), &["tool 0 has no name"]);

    let (model, foreign) = (model("llama3"), Constraint::regex(&tokenizer("llama2"), "a")?);
    let request = Request::new(prompt()).constraint(foreign);
    assert_error(Scheduler::new(&model, &TOKENIZER, ())?.submit(request), &["another tokenizer"]);
    Ok(())
}

#[test]
fn the_deepest_grammars_within_the_limit_overflow_no_stack() -> Result<()> {
    let chain = |link: fn(Value) -> Value, count: usize| {
        let next =
            |index| (format!("{index}"), link(json!({ "$ref": format!("#/$defs/{}", index + 1) })));
        let mut links: serde_json::Map<_, _> = (0..count).map(next).collect();
        links.insert(count.to_string(), json!({ "const": 7 }));
        json!({ "$ref": "#/$defs/0", "$defs": links })
    };
    let model = model("llama3");
    let long = Constraint::json_schema(&TOKENIZER, &chain(|next| next, 2000))?;
    assert_eq!(alone(&model, &Request::new(prompt()).constraint(long)).text().trim(), "7");
    let hard = [
        Constraint::json_schema(&TOKENIZER, &chain(|next| json!({ "allOf": [next, {}] }), 1300)),
        Constraint::regex(&TOKENIZER, &"a?".repeat(2048)),
        Constraint::regex(&TOKENIZER, &format!("{}a{}", "(".repeat(2000), ")".repeat(2000))),
        Constraint::regex(&TOKENIZER, "((((a{1,999}){1,999}){1,999}){1,999}){1,999}b"),
    ];
    // Each is refused or served, and then the scheduler still works.
    let mut harness = Harness::new(&model, ());
    for constraint in hard.into_iter().flatten() {
        harness.run(Request::new(prompt()).options(exactly(4)).constraint(constraint));
    }
    assert_eq!(harness.run(super::greedy(&prompt(), 3)).tokens.len(), 3);
    Ok(())
}

#[test]
fn a_tokens_bytes_spell_its_text() -> Result<()> {
    for (name, expected) in [("llama3", "é日 the"), ("llama2", " é日 the")] {
        let (tokenizer, mut bytes) = (tokenizer(name), Vec::<u8>::new());
        let tokens = tokenizer.encode("é日 the")?;
        for &token in &tokens[1..] {
            bytes.extend(tokenizer.token_bytes(token)?);
        }
        assert_eq!(bytes, expected.as_bytes());
        let start = std::str::from_utf8(tokenizer.token_bytes(tokens[0])?).unwrap();
        assert_eq!(tokenizer.token_id(start), Some(tokens[0]));
        assert!(tokenizer.token_bytes(u32::MAX)?.is_empty());
    }
    Ok(())
}
