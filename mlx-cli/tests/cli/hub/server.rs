//! A small HTTP server on loopback, which logs its requests.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// A request's first line and headers.
pub struct Request(pub String);

impl Request {
    /// The path, also of a request to a proxy.
    pub fn path(&self) -> &str {
        let target = self.0.split(' ').nth(1).unwrap();
        target.strip_prefix("http://").map_or(target, |rest| &rest[rest.find('/').unwrap()..])
    }

    pub fn is_get(&self, ending: &str) -> bool {
        self.0.starts_with("GET ") && self.path().ends_with(ending)
    }

    pub fn range_start(&self) -> Option<usize> {
        self.0
            .lines()
            .find_map(|l| l.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok())
    }
}

#[derive(Clone)]
pub struct Reply {
    pub head: String,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let reply = Self::without_length(status, body);
        let length = reply.body.len();
        reply.with("Content-Length", length)
    }

    /// A body that ends when the connection closes.
    pub fn without_length(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { head: format!("HTTP/1.1 {status} -\r\nConnection: close\r\n"), body: body.into() }
    }

    /// Closes the connection without a word.
    pub fn hang_up() -> Self {
        Self { head: String::new(), body: Vec::new() }
    }

    /// Sends only the start of the body, and then keeps the connection open.
    pub fn stalling_after(mut self, bytes: usize) -> Self {
        self.body.truncate(bytes);
        self.with("X-Stall", bytes)
    }

    pub fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.head += &format!("{name}: {value}\r\n");
        self
    }
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<String>>,
}

impl Server {
    pub fn start(answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        Self::with_handshake(|_| {}, answer)
    }

    /// `handshake` gets each connection before its request is read.
    pub fn with_handshake(
        handshake: fn(&mut TcpStream),
        mut answer: impl FnMut(&Request) -> Reply + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(String::new()));
        let log = Arc::clone(&requests);
        thread::spawn(move || {
            let mut stalled = Vec::new();
            for mut client in listener.incoming().map(Result::unwrap) {
                handshake(&mut client);
                let lines = BufReader::new(&client).lines().map(Result::unwrap);
                let request =
                    Request(lines.take_while(|l| !l.is_empty()).map(|l| l + "\n").collect());
                log.lock().unwrap().push_str(&request.0);
                let Reply { head, body } = answer(&request);
                let body = if request.is_get("") { &body[..] } else { &[] };
                if !head.is_empty() {
                    // A client that has given up is no longer there.
                    let _ = client.write_all(&[head.as_bytes(), b"\r\n", body].concat());
                }
                stalled.extend(head.contains("X-Stall").then_some(client));
            }
        });
        Self { url, requests }
    }

    /// The requests since the last call.
    pub fn log(&self) -> String {
        std::mem::take(&mut *self.requests.lock().unwrap())
    }
}
