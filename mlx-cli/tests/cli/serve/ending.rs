//! How a server ends: by a signal, or because its model panics.

use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use mlx_lm::{Decoder, LoadOptions, Memory, Model, Pass, Source, Tokenizer};
use mlx_rs::nn::Embedding;
use mlx_rs::prelude::*;
use mlx_serve::Server;
use serde_json::json;

use super::served::{CHAT, Client, Served, chat, endless, head, rest, tiny_model};

#[test]
fn a_signal_lets_replies_finish_and_does_not_wait_for_idle_clients() {
    for signal in [2, 15] {
        let mut server = Served::tiny("--max-rows=1 --shutdown-timeout=1000 --client-timeout=1000");
        let _idle = ["", "GET /hea"].map(|text| server.connect(text));
        let half_a_body = server.connect(&(head(100) + "{"));
        let blocker = server.begin(&endless(json!({})));
        server.wait_for("running_replies", 1.0);
        let waiting = server.begin(&chat(json!({ "stream": true })));
        server.wait_for("waiting_replies", 1.0);

        server.signal(signal);
        assert!(rest(half_a_body).starts_with("HTTP/1.1 503"));
        drop(blocker);
        assert!(rest(waiting).contains("data: [DONE]"));
        assert_eq!(server.wait().code(), Some(0));
    }
}

#[test]
fn replies_that_outlast_the_timeout_end_with_an_error() {
    let mut server = Served::tiny("--shutdown-timeout=0");
    let clients = [false, true].map(|it| server.begin(&endless(json!({ "stream": it }))));
    server.wait_for("running_replies", 2.0);
    server.signal(15);
    let [whole, stream] = clients.map(rest);
    assert!(whole.starts_with("HTTP/1.1 503"), "{whole}");
    assert!(stream.contains("shutting_down") && !stream.contains("[DONE]"), "{stream}");
    assert_eq!(server.wait().code(), Some(0));
}

#[test]
fn a_second_signal_ends_it_at_once() {
    let mut server = Served::tiny("--shutdown-timeout=1000");
    let (idle, _client) = (server.connect(""), server.begin(&endless(json!({}))));
    server.wait_for("running_replies", 1.0);
    server.signal(2);
    assert_eq!(rest(idle), "");
    server.signal(2);
    assert_eq!(server.wait().signal(), Some(2));
}

static IS_BROKEN: AtomicBool = AtomicBool::new(false);

/// The tiny model's embedding, and attention with no weights.
#[derive(Clone, Tree)]
struct Fragile {
    embed_tokens: Embedding,
}

impl Decoder for Fragile {
    fn memory(&self) -> Vec<Memory> {
        vec![Memory::Attention; 2]
    }

    fn embed(&self, tokens: &Array) -> Result<Array> {
        assert!(!IS_BROKEN.load(SeqCst), "this panic is part of the test");
        self.embed_tokens.forward(tokens)
    }

    fn layers(&self, x: Array, pass: &mut Pass<'_>) -> Result<Array> {
        let attend = |(): &(), x: &Array, pass: &mut Pass<'_>| {
            let heads = x.expand_dims(1)?;
            pass.attend(&heads, heads.clone(), heads.clone(), 1.0, ())?.reshape(x.shape())
        };
        (0..2).try_fold(x, |x, _| pass.block(&(), x, attend))
    }

    fn norm(&self, x: &Array) -> Result<Array> {
        Ok(x.clone())
    }

    fn head(&self, x: &Array) -> Result<Array> {
        self.embed_tokens.as_linear(x)
    }

    fn rename(&self, name: &str) -> Option<String> {
        name.strip_prefix("model.").filter(|name| name.starts_with("embed")).map(Into::into)
    }
}

#[test]
fn a_panic_in_the_model_fails_the_requests_and_ends_the_server() -> anyhow::Result<()> {
    let folder = tiny_model();
    let source = Source::open(folder.path())?;
    let build = |_: &_| Ok(Fragile { embed_tokens: Embedding::new(384, 64)? });
    let model = Model::load(&source, LoadOptions::new().architecture("llama", build))?;
    let tokenizer = Arc::new(Tokenizer::load(&source)?);
    let (server, listener) =
        (Server::new(&model, &tokenizer, ())?, TcpListener::bind("127.0.0.1:0")?);
    let (client, shutdown) =
        (Client { address: listener.local_addr()?.to_string() }, server.shutdown_handle());
    let talk = thread::spawn(move || {
        let stream = client.begin(&endless(json!({ "stream": true })));
        client.wait_for("running_replies", 1.0);
        client.post(CHAT, &chat(json!({}))).ok();
        IS_BROKEN.store(true, SeqCst);
        rest(stream)
    });
    // If the client's thread fails, the server must still end.
    let talk = thread::spawn(move || talk.join().inspect_err(|_| shutdown.start()));
    crate::support::assert_error(server.run(listener), &["panicked"]);
    let stream = talk.join().unwrap().unwrap();
    assert!(stream.contains("the scheduler has stopped") && !stream.contains("[DONE]"));
    Ok(())
}
