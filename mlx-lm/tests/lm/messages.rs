//! Messages with more than a role and a text. scripts/fixtures/lm_templates.py records them.

use mlx_lm::{Message, Role};
use mlx_rs::Result;
use serde_json::{Value, json};

use crate::fixtures;
use crate::support::assert_error;
use crate::templates::render;

#[test]
fn a_template_sees_every_field_and_the_tools() -> Result<()> {
    let recorded = fixtures::json("templates.json");
    let messages: Vec<Message> = serde_json::from_value(recorded["messages"].clone()).unwrap();
    assert_eq!(json!(messages), recorded["messages"]);
    assert_eq!([messages[1].content(), messages[2].content()], ["When is high tide?", ""]);
    assert_eq!(messages[5].field("weight"), Some(&json!(0)));

    let text = render(recorded["fields"]["template"].as_str().unwrap())?;
    assert_eq!(text, recorded["fields"]["text"]);
    Ok(())
}

#[test]
fn fields_are_set_one_at_a_time() -> Result<()> {
    let result = Message::new(Role::Tool, "6:10").with_field("tool_call_id", "c1")?;
    assert_eq!(json!(result), json!({ "role": "tool", "content": "6:10", "tool_call_id": "c1" }));
    let silent = Message::assistant("a").with_field("content", Value::Null)?;
    assert_eq!(json!(silent), json!({ "role": "assistant", "content": null }));
    assert_error(Message::user("").with_field("content", 1), &["content", "string"]);
    assert_error(Message::user("").with_field("role", "narrator"), &["narrator"]);
    Ok(())
}

#[test]
fn a_plain_message_is_also_a_pair_and_a_mistake_is_named() {
    let parse = serde_json::from_str::<Message>;
    assert_eq!(parse(r#"["user", "Hello"]"#).unwrap(), Message::user("Hello"));
    for (text, cause) in [
        (r#"{"role": "user", "contents": "a"}"#, "missing field `content`"),
        (r#"{"content": "a"}"#, "missing field `role`"),
        (r#"{"role": "user", "content": "a", "content": "b"}"#, "duplicate field `content`"),
        (r#"{"role": "user", "content": [1]}"#, "each part"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}
