//! Continues a text with GPT-2, which mlx-lm does not have built in.
//!
//! ```sh
//! cargo run --release --example gpt2 -- "The meaning of life is"
//! ```

pub mod model;

use std::env;

use mlx_lm::{GenerateOptions, LoadOptions, Model, Source, Tokenizer};
use mlx_rs::Result;

pub const MODEL: &str = "openai-community/gpt2";

/// With these, `Model::load` and `quantize` know the architecture.
pub fn options() -> LoadOptions<'static> {
    LoadOptions::new().architecture("gpt2", model::Gpt2::new)
}

fn main() -> Result<()> {
    let prompt = env::args().nth(1).unwrap_or_else(|| "The meaning of life is".into());
    let source = Source::open_any(MODEL)?;
    let (model, tokenizer) = (Model::load(&source, options())?, Tokenizer::load(&source)?);
    let sampling = GenerateOptions::new().max_tokens(40).top_k(40);
    print!("{prompt}");
    for piece in model.generate(&tokenizer.encode(&prompt)?, sampling)?.text(&tokenizer) {
        // The model can spell any byte, and a terminal would obey some.
        print!("{}", piece?.replace(|c: char| c.is_control() && c != '\n', " "));
    }
    println!();
    Ok(())
}
