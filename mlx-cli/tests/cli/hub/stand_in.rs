//! Answers as Hugging Face does for one repository, `owner/tiny`, and runs the command against it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use mlx_rs::io::{Checkpoint, SaveOptions};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use super::server::{Reply, Request, Server};
use crate::language::data;
use crate::run::{Run, command};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const NEXT_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";
pub const INDEX: &str = "model.safetensors.index.json";
pub const SHARD: &str = "model-00002-of-00002.safetensors";
pub const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];
pub const PAGE: &str = "<!DOCTYPE html><title>Sign in to use this network</title>";
/// Every reply is cut off after this many bytes, so each file of weights has to be resumed.
pub const CUT: usize = 40_000;

pub type Files = BTreeMap<String, Vec<u8>>;
type Fault = Box<dyn FnMut(&Request) -> Option<Reply> + Send>;

pub struct State {
    pub commit: &'static str,
    pub files: Files,
    /// Whether replies have the Hub's own headers, which some mirrors leave out.
    pub has_hashes: bool,
    /// Where the weights are redirected to, if not to this server.
    pub cdn: String,
    fault: Fault,
}

impl State {
    fn answer(&mut self, request: &Request) -> Reply {
        if let Some(reply) = (self.fault)(request) {
            return reply;
        }
        let path = request.path();
        if path.starts_with("/api/models/owner/tiny/revision/") {
            let siblings: Vec<_> = self.files.keys().map(|n| json!({ "rfilename": n })).collect();
            return Reply::new(
                200,
                json!({ "sha": self.commit, "siblings": siblings }).to_string(),
            );
        }
        let resolved = path.strip_prefix(&format!("/owner/tiny/resolve/{}/", self.commit));
        let name = resolved.or(path.strip_prefix("/stored/"));
        let Some((name, bytes)) = name.and_then(|name| self.files.get_key_value(name)) else {
            return Reply::new(404, "");
        };
        if resolved.is_some() && self.has_hashes {
            let host = if is_in_lfs(name) { &*self.cdn } else { "" };
            let reply = Reply::new(if is_in_lfs(name) { 302 } else { 307 }, "Redirecting")
                .with("Location", format!("{host}/stored/{name}"))
                .with("X-Repo-Commit", self.commit)
                .with("X-Linked-ETag", format!("\"{}\"", etag(name, bytes)));
            return if is_in_lfs(name) { reply.with("X-Linked-Size", bytes.len()) } else { reply };
        }
        let mut reply = match request.range_start() {
            Some(start) if start >= bytes.len() => Reply::new(416, ""),
            Some(start) => Reply::new(206, &bytes[start..]).with(
                "Content-Range",
                format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len()),
            ),
            None => Reply::new(200, &bytes[..]),
        };
        reply.body.truncate(CUT);
        if self.has_hashes && !is_in_lfs(name) {
            return reply.with("X-Repo-Commit", self.commit);
        }
        // A CDN's own ETag can look like a hash.
        reply.with("ETag", format!("\"{}\"", "c".repeat(64)))
    }
}

fn is_in_lfs(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

pub fn etag(name: &str, bytes: &[u8]) -> String {
    let hash = if is_in_lfs(name) {
        digest(&SHA256, bytes)
    } else {
        let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &object)
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The server, and a client's cache.
pub struct Hub {
    pub server: Server,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serving(files: Files) -> Self {
        let (cdn, fault): (_, Fault) = (String::new(), Box::new(|_| None));
        let state =
            Arc::new(Mutex::new(State { commit: COMMIT, files, has_hashes: true, cdn, fault }));
        let shared = Arc::clone(&state);
        let server = Server::start(move |request| shared.lock().unwrap().answer(request));
        Self { server, home: tempfile::tempdir().unwrap(), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The same answers, for a server that plays a CDN or a proxy.
    pub fn answers(&self) -> impl FnMut(&Request) -> Reply + Send + 'static {
        let state = Arc::clone(&self.state);
        move |request| state.lock().unwrap().answer(request)
    }

    /// From now on, `fault` may answer in the Hub's place.
    pub fn fail(&self, fault: impl FnMut(&Request) -> Option<Reply> + Send + 'static) {
        self.state().fault = Box::new(fault);
    }

    /// Gives `reply` to the next `count` GET requests whose path has this ending.
    pub fn fail_times(&self, count: usize, ending: &'static str, reply: Reply) {
        let mut replies = std::iter::repeat_n(reply, count);
        self.fail(move |request| if request.is_get(ending) { replies.next() } else { None });
    }

    pub fn generate(&self, name: &str, variables: &[(&str, &str)]) -> Run {
        self.run(command(&[&"generate", &name, &"--prompt=a", &"--max-tokens=3"]), variables)
    }

    /// Runs `command` with this server and cache, and none of the user's settings.
    pub fn run(&self, mut command: Command, variables: &[(&str, &str)]) -> Run {
        for (name, _) in std::env::vars() {
            let is_the_hubs = name.starts_with("HF_") || name.starts_with("HUGGING");
            if is_the_hubs || name.to_lowercase().ends_with("_proxy") {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.server.url);
        Run::of(command.envs(variables.iter().copied()), "")
    }

    /// Asserts that `owner/tiny` writes what the same model does from a folder.
    #[track_caller]
    pub fn works(&self, variables: &[(&str, &str)]) {
        static LOCAL: std::sync::OnceLock<String> = std::sync::OnceLock::new();
        let local = || self.generate(data("llama3").to_str().unwrap(), &[]).exits(0).stdout;
        assert_eq!(
            self.generate("owner/tiny", variables).exits(0).stdout,
            *LOCAL.get_or_init(local)
        );
    }

    pub fn log(&self) -> String {
        self.server.log()
    }

    /// The files whose contents were asked for since the log was last read.
    pub fn downloads(&self) -> Vec<String> {
        let log = self.log();
        let names = log.lines().filter_map(|l| l.strip_prefix("GET /stored/")?.split(' ').next());
        let mut names: Vec<_> = names.map(String::from).collect();
        names.dedup();
        names
    }

    /// A path below the repository's folder in the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }

    pub fn put_in_cache(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.cached(path).parent().unwrap()).unwrap();
        fs::write(self.cached(path), bytes).unwrap();
    }
}

/// A model in several shards, among files that are not needed.
pub fn repository() -> Files {
    let shards = tempfile::tempdir().unwrap();
    let weights = Checkpoint::open(data("llama3"), ()).unwrap();
    weights.save(&shards, SaveOptions::new().max_shard_size(100_000)).unwrap();
    let paths = [shards.path(), &data("llama3")].map(|folder| fs::read_dir(folder).unwrap());
    let paths =
        paths.into_iter().flatten().map(|entry| entry.unwrap().path()).chain([data("llama3.gguf")]);
    let named = paths.map(|path| {
        (path.file_name().unwrap().to_str().unwrap().to_owned(), fs::read(path).unwrap())
    });
    named.filter(|(name, _)| name != "model.safetensors").collect()
}
