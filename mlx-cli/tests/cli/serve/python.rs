//! OpenAI's own Python package as the client. The checks are in `scripts/check_with_openai.py`.

use std::process::Command;

use super::served::Served;
use crate::run::Run;
use crate::smollm::SMOLLM;
use crate::support::{data, skip};

fn check(name: &str, start: impl FnOnce() -> Served) {
    let environment = data("../../target/test-python");
    if !environment.join("requirements.txt").exists() {
        return skip("it needs the Python packages that `scripts/setup --tests` installs");
    }
    let server = start();
    let mut python = Command::new(environment.join("bin/python"));
    python.arg(data("../../scripts/check_with_openai.py"));
    python.args([&format!("http://{}/v1", server.address), name]);
    assert_eq!(Run::of(&mut python, "").exits(0).stdout, format!("{name}: passed\n"));
}

#[test]
fn responses_have_openais_shapes() {
    check("shapes", || Served::tiny("--api-key=sesame"));
}

#[test]
fn errors_become_openais_exceptions() {
    check("errors", || Served::tiny("--api-key=sesame --max-rows=1 --max-queue=0"));
}

#[test]
fn two_hundred_sampled_replies_fit_their_schemas() {
    check("schemas", || Served::tiny(""));
}

#[test]
fn a_real_model_answers_and_calls_a_tool() {
    check("conversation", || Served::start(&mut Served::command(SMOLLM.as_ref(), "")));
}
