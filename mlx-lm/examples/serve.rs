//! Serves a language model from tokio, on one thread. Each line that a client sends is a prompt, and
//! the reply is one line.
//!
//! ```sh
//! cargo run --release -p mlx-lm --example serve -- HuggingFaceTB/SmolLM2-135M-Instruct
//! echo "What is the capital of France?" | nc -N 127.0.0.1 7878
//! ```

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlx_lm::{Message, Model, Source, Tokenizer};
use mlx_rs::{Array, Event};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

const MAX_LINE_BYTES: u64 = 8192;

struct Server {
    model: Model,
    tokenizer: Tokenizer,
    max_tokens: usize,
}

impl Server {
    fn load(name: &str, max_tokens: usize) -> Result<Self> {
        let source = Source::open(name)?;
        let (model, tokenizer) = (Model::load(&source, ())?, Tokenizer::load(&source)?);
        Ok(Self { model, tokenizer, max_tokens })
    }

    /// The likeliest continuation. Other clients are served whenever this one awaits the device.
    async fn answer(&self, prompt: &str) -> Result<String> {
        let mut input = self.tokenizer.encode_chat(&[Message::user(prompt)], ())?;
        let (mut cache, mut reply) = (self.model.new_cache(), Vec::new());
        while reply.len() < self.max_tokens {
            let tokens = Array::from_slice(&input, [1, input.len()])?;
            let next = self.model.forward(&tokens, Some(&mut cache))?.get((0, -1))?.argmax(0)?;
            Event::start(&next)?.await?;
            let token = next.item()?;
            if self.model.config().eos_tokens().contains(&token) {
                break;
            }
            reply.push(token);
            input = vec![token];
        }
        Ok(self.tokenizer.decode(&reply)?)
    }

    async fn converse(self: Arc<Self>, client: TcpStream) -> Result<()> {
        let (mut client, mut line) = (BufReader::new(client), String::new());
        while (&mut client).take(MAX_LINE_BYTES).read_line(&mut line).await? > 0 {
            ensure!((line.len() as u64) < MAX_LINE_BYTES, "the line is too long");
            let reply = self.answer(line.trim()).await.unwrap_or_else(|error| error.to_string());
            client.write_all(format!("{reply:?}\n").as_bytes()).await?;
            line.clear();
        }
        Ok(())
    }

    async fn listen(self: Arc<Self>, listener: TcpListener) -> Result<()> {
        loop {
            tokio::spawn(self.clone().converse(listener.accept().await?.0));
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let name = std::env::args().nth(1).context("usage: serve MODEL")?;
    let server = Arc::new(Server::load(&name, 128)?);
    let listener = TcpListener::bind("127.0.0.1:7878").await?;
    println!("Listening on {}", listener.local_addr()?);
    server.listen(listener).await
}

#[tokio::test]
async fn two_clients_get_what_generate_gives() -> Result<()> {
    let server = Arc::new(Server::load("../tests/data/lm/llama3", 8)?);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(server.clone().listen(listener));
    let ask = async |prompt: &str| {
        let (mut stream, mut reply) =
            (BufReader::new(TcpStream::connect(address).await?), String::new());
        stream.write_all(format!("{prompt}\n").as_bytes()).await?;
        stream.read_line(&mut reply).await?;
        let ids = server.tokenizer.encode_chat(&[Message::user(prompt)], ())?;
        let tokens = server.model.generate(&ids, mlx_lm::GenerateOptions::new().max_tokens(8))?;
        let mut tokens = tokens.collect::<mlx_rs::Result<Vec<_>>>()?;
        tokens.retain(|token| !server.model.config().eos_tokens().contains(token));
        assert_eq!(reply.trim_end(), format!("{:?}", server.tokenizer.decode(&tokens)?));
        anyhow::Ok(())
    };
    tokio::try_join!(ask("Who?"), ask("Where is it?")).map(drop)
}
