//! Clients that are many, slow or gone.

use std::thread;

use serde_json::json;

use super::served::{CHAT, Served, chat, endless, head, rest, tiny_model, wait_until};

const CANCELLED: &str = "replies_total{outcome=\"cancelled\"}";

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let server = Served::tiny("--max-rows=1 --max-queue=1");
    let running = server.begin(&endless(json!({ "stream": true })));
    server.wait_for("running_replies", 1.0);
    server.post(CHAT, &chat(json!({ "n": 2 }))).error(429);
    let waiting = server.begin(&endless(json!({})));
    server.wait_for("waiting_replies", 1.0);

    let answer = server.post(CHAT, &chat(json!({})));
    assert_eq!(answer.error(429)["code"], "rate_limit_exceeded");
    assert_eq!(answer.headers["retry-after"], "1");
    server.get("/health").ok();

    drop(waiting);
    server.wait_for("waiting_replies", 0.0);
    drop(running);
    server.wait_for("running_replies", 0.0);
    assert_eq!(server.metric(CANCELLED), 2.0);
    server.post(CHAT, &chat(json!({ "n": 2 }))).ok();
}

#[test]
fn a_client_that_leaves_frees_all_of_its_rows() {
    let server = Served::tiny("");
    for is_stream in [false, true] {
        let client = server.begin(&endless(json!({ "n": 3, "stream": is_stream })));
        server.wait_for("running_replies", 3.0);
        drop(client);
        server.wait_for("running_replies", 0.0);
    }
    assert_eq!(server.metric(CANCELLED), 6.0);
}

#[test]
fn clients_that_fill_the_queue_exactly_get_their_own_replies() {
    let server = Served::tiny("--max-rows=5 --max-queue=3");
    let ask = |client: usize, round| {
        let text = format!("{client}-{round}").repeat(1 + client);
        let reply = server.post(CHAT, &chat(json!({ "regex": text, "max_tokens": 50 }))).ok();
        assert_eq!(reply["choices"][0]["message"]["content"], text);
    };
    thread::scope(|scope| {
        for client in 0..8 {
            scope.spawn(move || (0..10).for_each(|round| ask(client, round)));
        }
    });
}

#[test]
fn an_unfinished_request_holds_no_place_and_times_out() {
    let server = Served::tiny("--max-rows=1 --max-queue=0 --client-timeout=2");
    let silent = ["", "POST /v1/completions HTTP/1.1\r\nHost: local"].map(|it| server.connect(it));
    let half_a_body = server.connect(&(head(100) + "{"));
    server.post(CHAT, &chat(json!({}))).ok();
    assert_eq!(silent.map(rest), ["", ""]);
    assert!(rest(half_a_body).starts_with("HTTP/1.1 408"));
}

#[test]
fn a_client_that_never_reads_stalls_nobody_and_is_dropped() {
    // Every event repeats the model's name, so a long one soon fills the socket's buffers.
    let (model, name) = (tiny_model(), "x".repeat(50_000));
    let start = |timeout| {
        let flags = format!("--model-name={name} --client-timeout={timeout}");
        let server = Served::start(&mut Served::command(model.path(), &flags));
        let client = server.begin(&endless(json!({ "stream": true })));
        (server, client)
    };
    let (server, _client) = start(1000);
    wait_until("the buffers are full", || server.metric("generated_tokens_total") > 1000.0);
    server.post(CHAT, &chat(json!({}))).ok();
    assert_eq!(server.metric("running_replies"), 1.0);
    drop(server);

    let (server, _client) = start(1);
    server.wait_for(CANCELLED, 1.0);
}
