//! The parts of Jinja and Python that chat templates use, against transformers.
//! scripts/fixtures/lm_templates.py records them.

use std::fs;

use mlx_lm::{Message, Source, TemplateOptions, Tokenizer};
use mlx_rs::Result;

use crate::fixtures::{self, Copy};
use crate::support::assert_error;

/// Renders `template` with the recorded messages, tools and variables.
pub fn render(template: &str) -> Result<String> {
    let (recorded, folder) = (fixtures::json("templates.json"), Copy::of("qwen3"));
    fs::write(folder.file("chat_template.jinja"), template)?;
    let messages: Vec<Message> = serde_json::from_value(recorded["messages"].clone()).unwrap();
    let mut options = TemplateOptions::new().tools(recorded["tools"].clone());
    for (name, value) in recorded["variables"].as_object().unwrap() {
        options = options.variable(name, value.clone());
    }
    Tokenizer::load(&Source::open(&folder)?)?.render_chat(&messages, options)
}

#[test]
fn each_feature_renders_as_in_transformers() -> Result<()> {
    let recorded = fixtures::json("templates.json");
    for case in recorded["features"].as_array().unwrap() {
        let template = case["template"].as_str().unwrap();
        assert_eq!(render(template)?, case["text"], "{template}");
    }
    for template in recorded["failures"].as_array().unwrap() {
        assert_error(render(template.as_str().unwrap()), &["chat template"]);
    }
    Ok(())
}

#[test]
fn a_value_without_end_is_an_error() {
    let circle = "{% set n = namespace() %}{% set n.a = [n] %}";
    let doubled = "{% set n = namespace(a='x' * 9999) %}\
        {% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}";
    for filter in ["", "| string", "| tojson"] {
        assert_error(render(&format!("{circle}{{{{ n {filter} }}}}")), &["nesting"]);
    }
    assert_error(render(&format!("{doubled}{{{{ n.a | tojson(indent=99999) }}}}")), &["fuel"]);
    assert_error(render("{{ [1] | tojson(indent=2**50) }}"), &["fuel"]);
}
