//! Where Python and its Jinja differ from MiniJinja.

use std::borrow::Cow;

use minijinja::value::{Rest, Tuple, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

/// A namespace can contain itself.
pub(super) const MAX_DEPTH: usize = 128;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|output, state, value| Ok(output.write_str(&text(state, value)?)?));
    environment.add_filter("string", |state: &State, value: &Value| {
        text(state, value).map(Cow::into_owned)
    });
    environment.add_filter(
        "trim",
        |state: &mut State, value: &Value, rest: Rest<ValueOrKwargs>| {
            let value = Value::from(text(state, value)?.into_owned());
            method(state, &value, "strip", &rest.into_values())
        },
    );
    // Python cannot iterate over `None`, and templates test `tools` that way.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // Jinja asks only for a length and indexing, which strings and dictionaries have too.
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Iterable | Map)
    });
}

pub(super) fn invalid(cause: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

/// Python's `repr`. Rust's switches to an exponent at the same sizes, but spells it differently.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
        None => text,
    }
}

/// Pays for text before it is made, at the engine's own rate. Lists that share their items can be
/// far larger as text than in memory.
pub(super) fn charge(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(1 + bytes as u64 / 64)
}

/// Python's `str`.
fn text<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    let mut text = String::new();
    match value.as_str() {
        Some(text) => return Ok(text.into()),
        None if value.is_undefined() => {}
        None => write_repr(state, value, 0, &mut text)?,
    }
    Ok(text.into())
}

fn write_repr(state: &State, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("a value has more than {MAX_DEPTH} levels of nesting")));
    }
    charge(state, value.as_str().map_or(0, str::len))?;
    let is_tuple = value.downcast_object_ref::<Tuple>().is_some();
    let (open, close) = match value.kind() {
        ValueKind::Map => ("{", "}"),
        ValueKind::Seq if is_tuple => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
        ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
        kind => {
            *text += &match kind {
                ValueKind::String => quoted(value.as_str().unwrap_or_default()),
                ValueKind::Number if !value.is_integer() => float(value.clone().try_into()?),
                ValueKind::Undefined => "Undefined".into(),
                _ => value.to_string(),
            };
            return Ok(());
        }
    };
    *text += open;
    for (index, item) in value.try_iter()?.enumerate() {
        *text += if index > 0 { ", " } else { "" };
        write_repr(state, &item, depth + 1, text)?;
        if value.kind() == ValueKind::Map {
            *text += ": ";
            write_repr(state, &value.get_item(&item)?, depth + 1, text)?;
        }
    }
    *text += close;
    Ok(())
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    // Rust escapes the same characters as Python, and also an accent that starts a string.
    let is_printable = |character| format!("a{character}").escape_debug().count() == 2;
    let spell = |character: char| match (character, u32::from(character)) {
        _ if character == quote => format!("\\{quote}"),
        ('\\' | '\n' | '\r' | '\t', _) => character.escape_default().to_string(),
        (' '..='~', _) => character.to_string(),
        _ if is_printable(character) => character.to_string(),
        (_, code @ ..0x100) => format!("\\x{code:02x}"),
        (_, code @ ..0x10000) => format!("\\u{code:04x}"),
        (_, code) => format!("\\U{code:08x}"),
    };
    format!("{quote}{}{quote}", text.chars().map(spell).collect::<String>())
}

/// The methods of strings that `pycompat` lacks or defines differently, and then its own.
fn method(state: &mut State, value: &Value, name: &str, rest: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return pycompat::unknown_method_callback(state, value, name, rest);
    };
    let is_space =
        |character: char| character.is_whitespace() || matches!(character, '\x1c'..='\x1f');
    let argument = || from_args::<(&str,)>(rest).map(|(argument,)| argument);
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Ok(match name {
        "strip" if rest.is_empty() => text.trim_matches(is_space).into(),
        "lstrip" if rest.is_empty() => text.trim_start_matches(is_space).into(),
        "rstrip" if rest.is_empty() => text.trim_end_matches(is_space).into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => {
            let separator = argument()?;
            triple(text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b]))
        }
        "rpartition" => {
            let separator = argument()?;
            triple(text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]))
        }
        "rsplit" => {
            let (separator, splits): (&str, Option<i64>) = from_args(rest)?;
            let splits = splits.and_then(|splits| usize::try_from(splits).ok());
            let parts = text.rsplitn(splits.map_or(usize::MAX, |splits| splits + 1), separator);
            parts.collect::<Vec<_>>().into_iter().rev().map(Value::from).collect()
        }
        _ => return pycompat::unknown_method_callback(state, value, name, rest),
    })
}
