//! Reads a JSON object field by field, so that every error has the field's path.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result, require};

/// The fields that have not been read yet. A null one counts as absent.
pub struct Fields {
    path: String,
    rest: Map<String, Value>,
    body_bytes: usize,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        // Windows editors start a file with a byte order mark.
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let rest = serde_json::from_slice(body).map_err(|error| {
            let message = format!("the body is not a JSON object in UTF-8: {error}");
            ApiError::new(StatusCode::BAD_REQUEST, message)
        })?;
        Ok(Self { body_bytes: body.len(), ..Self::new(String::new(), Value::Object(rest))? })
    }

    fn new(path: String, value: Value) -> Result<Self> {
        let Value::Object(mut rest) = value else {
            return Err(ApiError::invalid(path, "it must be an object"));
        };
        rest.retain(|_, value| !value.is_null());
        Ok(Self { path, rest, body_bytes: 0 })
    }

    /// The size of the body that [`parse`](Self::parse) read.
    pub fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    pub fn path(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.rest.get(name)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.rest.swap_remove(name)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.value(name).map(|value| convert(&self.path(name), value)).transpose()
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let value = self.take(name)?;
        value.ok_or_else(|| self.missing(name))
    }

    pub fn missing(&self, name: &str) -> ApiError {
        ApiError::invalid(self.path(name), "it is required").code("missing_required_parameter")
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let value = self.take(name)?;
        value.iter().try_for_each(|value| check_range(&self.path(name), value, &range))?;
        Ok(value)
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.value(name).map(|value| Self::new(self.path(name), value)).transpose()
    }

    pub fn required_object(&mut self, name: &str) -> Result<Self> {
        self.object(name)?.ok_or_else(|| self.missing(name))
    }

    /// A list of objects, which is empty if the field is absent.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let (path, list) = (self.path(name), self.take::<Vec<Value>>(name)?);
        let items = list.into_iter().flatten().enumerate();
        items.map(|(index, item)| Self::new(format!("{path}[{index}]"), item)).collect()
    }

    /// Accepts a field only with the value that changes nothing.
    pub fn only(&mut self, name: &str, neutral: impl Into<Value>) -> Result<()> {
        let neutral = neutral.into();
        match self.value(name) {
            Some(value) if value != neutral => {
                let message = format!("only {neutral} is supported, not {value}");
                Err(ApiError::invalid(self.path(name), message).code("unsupported_value"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses any field that is left, since ignoring it might give a reply that was not asked for.
    pub fn finish(self) -> Result<()> {
        let Some(name) = self.rest.keys().next() else { return Ok(()) };
        let error = ApiError::invalid(self.path(name), "this field is unknown or not supported");
        Err(error.code("unsupported_parameter"))
    }

    pub fn into_rest(self) -> Map<String, Value> {
        self.rest
    }
}

pub fn convert<T: DeserializeOwned>(path: &str, value: Value) -> Result<T> {
    // Some languages have only floats, and write 12 as 12.0.
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    let value = value.as_f64().filter(is_whole).map_or(value, |number| (number as i64).into());
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = match error.path().to_string() {
            inner if inner == "." => path.into(),
            inner if inner.starts_with('[') => format!("{path}{inner}"),
            inner => format!("{path}.{inner}"),
        };
        ApiError::invalid(path, error.inner())
    })
}

pub fn check_range<T>(path: &str, value: &T, range: &RangeInclusive<T>) -> Result<()>
where
    T: PartialOrd + Display,
{
    let (least, most) = (range.start(), range.end());
    require!(range.contains(value), path, "it is {value}, not from {least} to {most}");
    Ok(())
}
