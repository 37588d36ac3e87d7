//! The bytes that each token stands for, and the index of them that a grammar walks.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
use mlx_rs::{Error, ErrorKind, Result};

use super::{Tokenizer, guarded};

/// Each part takes a moment to build, and most programs need neither.
#[derive(Default)]
pub(super) struct Vocabulary {
    /// A special token's bytes start with [`TokTrie::SPECIAL_TOKEN_MARKER`].
    bytes: OnceLock<Result<Vec<Vec<u8>>, String>>,
    grammars: AssertUnwindSafe<OnceLock<Result<ParserFactory, String>>>,
}

impl Tokenizer {
    /// The bytes that a token adds to a text, which may be part of a character. For a special token
    /// they are its name, and for an id without a token there are none.
    ///
    /// It is an error for a tokenizer that cannot write every byte, such as BERT's.
    pub fn token_bytes(&self, token: u32) -> Result<&[u8]> {
        Ok(match self.all_bytes()?.get(token as usize).map_or(&[][..], Vec::as_slice) {
            [TokTrie::SPECIAL_TOKEN_MARKER, name @ ..] if !name.is_empty() => name,
            bytes => bytes,
        })
    }

    /// What compiles grammars for this vocabulary. Its own end-of-text token is one past the last.
    pub(crate) fn grammars(&self) -> Result<&ParserFactory> {
        let bytes = self.all_bytes()?;
        built(&self.vocabulary.grammars, || {
            let end = [&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat();
            let (words, count) = ([bytes, &[end]].concat(), bytes.len() as u32);
            let trie = TokTrie::from(&TokRxInfo::new(count + 1, count), &words);
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            let mut factory = ParserFactory::new_simple(&environment)?;
            factory.quiet().limits_mut().verbose_errors = false;
            Ok(factory)
        })
    }

    fn all_bytes(&self) -> Result<&[Vec<u8>]> {
        let read = || Ok(token_bytes_from_tokenizer_json(&serde_json::to_value(&self.inner)?)?);
        built(&self.vocabulary.bytes, read).map(Vec::as_slice)
    }
}

fn built<T>(
    cell: &OnceLock<Result<T, String>>,
    build: impl FnOnce() -> tokenizers::Result<T>,
) -> Result<&T> {
    let kind = ErrorKind::Unsupported;
    let result = cell.get_or_init(|| guarded(kind, build).map_err(|error| error.to_string()));
    result
        .as_ref()
        .map_err(|cause| Error::new(kind, cause).context("the tokens' bytes are unknown"))
}
