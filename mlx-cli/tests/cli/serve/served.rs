//! Starts a server, and talks to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::http::{HeaderMap, Request};

use crate::language::data;
use crate::run::command;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// Far more than any step needs, so that a hang is a failure.
const PATIENCE: Duration = Duration::from_secs(120);

/// With the variable `dump`, its error shows what it was given. It has Qwen's markers.
const TEMPLATE: &str = "\
{% if dump %}{{ raise_exception('<<' ~ [messages, tools, x, enable_thinking]|select('defined')|list|tojson ~ '>>') }}{% endif %}\
{% for message in messages %}<|start|>{{ message.role }}: {{ message.content }}\
{% for call in message.tool_calls or [] %}<tool_call>{{ call.function|tojson }}</tool_call>{% endfor %}\
<|end|>{% endfor %}<|start|>assistant: ";

/// A copy of a tiny model, with our template and a context that no test can fill.
pub fn tiny_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(data("llama3").join(name), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    edit(&folder, "config.json", |config| config["max_position_embeddings"] = 1_000_000.into());
    folder
}

pub fn edit(folder: &TempDir, name: &str, change: impl FnOnce(&mut Value)) {
    let path = folder.path().join(name);
    let mut value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    change(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// `base` with the fields of `extra`.
pub fn with(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

pub fn chat(extra: Value) -> Value {
    with(json!({ "messages": [{ "role": "user", "content": "Hello" }], "max_tokens": 4 }), extra)
}

/// A chat that goes on until it is cancelled.
pub fn endless(extra: Value) -> Value {
    with(chat(json!({ "max_tokens": null, "ignore_eos": true })), extra)
}

pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A running `mlx serve`, which is killed on drop.
pub struct Served {
    pub client: Client,
    child: Child,
    _stderr: BufReader<ChildStderr>,
    _model: Option<TempDir>,
}

impl Served {
    pub fn tiny(flags: &str) -> Self {
        Self::folder(tiny_model(), flags)
    }

    pub fn folder(model: TempDir, flags: &str) -> Self {
        let mut served = Self::start(Self::command(model.path(), flags).arg("--model-name=tiny"));
        served._model = Some(model);
        served
    }

    pub fn command(model: &Path, flags: &str) -> Command {
        let mut command = command(&[&"serve", &model, &"--port=0", &"--dtype=f32"]);
        command.args(flags.split_whitespace()).env_remove("MLX_API_KEY");
        command
    }

    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut log) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !log.ends_with("/v1\n") {
            assert!(stderr.read_line(&mut log).unwrap() > 0, "the server did not start: {log}");
        }
        let address = log.rsplit_once("http://").unwrap().1.trim_end_matches("/v1\n").into();
        Self { client: Client { address }, child, _stderr: stderr, _model: None }
    }

    pub fn signal(&self, signal: i32) {
        let kill = format!("kill -{signal} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the server exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl std::ops::Deref for Served {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

pub struct Client {
    pub address: String,
}

impl Client {
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |it, &(name, value)| it.header(name, value));
        let response = match method {
            "POST" => agent.run(request.body(body).unwrap()),
            _ => agent.run(request.body(()).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        let text = body.read_to_string().unwrap();
        Answer { status: head.status.as_u16(), headers: head.headers, text }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[("content-type", "application/json")], &body.to_string())
    }

    /// A connection on which `text` has been written.
    pub fn connect(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    /// Sends a chat, and reads nothing.
    pub fn begin(&self, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.connect(&(head(body.len()) + &body))
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (text, prefix) = (self.get("/metrics").text, format!("mlx_{name} "));
        text.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .map_or(0.0, |it| it.parse().unwrap())
    }

    pub fn wait_for(&self, metric: &str, value: f64) {
        wait_until(&format!("{metric} is {value}"), || self.metric(metric) == value);
    }
}

/// The headers of a chat whose body has this length.
pub fn head(length: usize) -> String {
    let headers = format!("Host: localhost\r\nConnection: close\r\nContent-Length: {length}");
    format!("POST {CHAT} HTTP/1.1\r\n{headers}\r\n\r\n")
}

/// What comes until the server closes the connection.
pub fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// The events of a stream, which must be complete.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "{}", self.text);
        let events = self.text.strip_suffix("data: [DONE]\n\n").expect(&self.text);
        let data = events.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|event| serde_json::from_str(event).unwrap()).collect()
    }

    /// The error object, which must have OpenAI's keys.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        let error = serde_json::from_str::<Value>(&self.text).unwrap()["error"].take();
        let keys = Vec::from_iter(error.as_object().unwrap().keys());
        assert_eq!(keys, ["message", "type", "param", "code"]);
        error
    }
}
