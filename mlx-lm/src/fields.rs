//! Typed reads from a JSON object, with errors that name the key.

use mlx_rs::{Error, Result};
use serde_json::Value;

use crate::error::error;
use crate::files::Object;

/// A key that is absent and one that is `null` both read as `None`.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Object);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn integer(self, key: &str, least: i32, most: i32) -> Result<Option<i32>> {
        self.read(key, &format!("a whole number from {least} to {most}"), |value| {
            integer(value, least, most)
        })
    }

    /// A whole number from 1 to `most`, which must be there.
    pub fn size(self, key: &str, most: i32) -> Result<i32> {
        self.integer(key, 1, most)?.ok_or_else(|| missing(key))
    }

    pub fn integers(self, key: &str, least: i32, most: i32) -> Result<Option<Vec<i32>>> {
        self.read(key, &format!("a list of whole numbers from {least} to {most}"), |list| {
            list.as_array()?.iter().map(|value| integer(value, least, most)).collect()
        })
    }

    pub fn positives(self, key: &str) -> Result<Option<Vec<f64>>> {
        self.read(key, "a list of numbers above zero", |list| {
            list.as_array()?.iter().map(positive).collect()
        })
    }

    /// Of several spellings of a key, the first that is there, or else the first.
    pub fn first_present<'k>(self, keys: &[&'k str]) -> &'k str {
        keys.iter().find(|key| self.get(key).is_some()).unwrap_or(&keys[0])
    }

    /// A number above zero that `f32` can hold.
    pub fn positive(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number above zero", positive)
    }

    /// As [`positive`](Self::positive), but it may be zero, which is also what absence means.
    pub fn zero_or_positive(self, key: &str) -> Result<f64> {
        let number = |value: &Value| if value == 0.0 { Some(0.0) } else { positive(value) };
        Ok(self.read(key, "zero or a number above it", number)?.unwrap_or(0.0))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn texts(self, key: &str) -> Result<Option<Vec<&'a str>>> {
        self.read(key, "a list of strings", |list| {
            list.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    pub fn object(self, key: &str) -> Result<Option<Self>> {
        self.read(key, "an object", |value| value.as_object().map(Self))
    }

    /// One token id or a list of them. Some files write -1 for none.
    pub fn token_ids(self, key: &str) -> Result<Vec<u32>> {
        let ids = self.read(key, "a token id or a list of them", |value| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let whole = |id: &Value| id.as_f64().filter(|id| id.fract() == 0.0).map(|id| id as i64);
            list.iter().map(whole).collect::<Option<Vec<_>>>()
        })?;
        Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
    }

    /// The error for a setting that changes the output in a way that the decoder lacks.
    pub fn unsupported(self, key: &str) -> Error {
        let value = abridge(self.0.get(key).unwrap_or(&Value::Null));
        error!(Unsupported, "the setting \"{key}\": {value} is not supported")
    }

    fn read<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let unfit = || error!(InvalidFile, "\"{key}\" must be {expected}, not {}", abridge(value));
        convert(value).map(Some).ok_or_else(unfit)
    }
}

fn integer(value: &Value, least: i32, most: i32) -> Option<i32> {
    let in_range = |n: &f64| n.fract() == 0.0 && (least.into()..=most.into()).contains(n);
    value.as_f64().filter(in_range).map(|number| number as i32)
}

fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}

pub(crate) fn missing(key: &str) -> Error {
    error!(InvalidFile, "\"{key}\" is missing")
}

fn abridge(value: &Value) -> String {
    let text = value.to_string();
    text.char_indices().nth(120).map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
}
