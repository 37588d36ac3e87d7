//! The `tojson` filter, which in transformers is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, State, Value};

use super::python::{MAX_DEPTH, charge, float, invalid};

pub(super) fn tojson(
    state: &State,
    value: &Value,
    arguments: Rest<ValueOrKwargs>,
) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    if positional.len() > 4 {
        return Err(invalid("tojson takes at most 4 arguments"));
    }
    let argument = |index: usize, name| match positional.get(index) {
        Some(value) => Ok(Some(value.clone()).filter(|value| !value.is_none())),
        None => named.get::<Option<Value>>(name),
    };
    let indent = match argument(1, "indent")? {
        None => None,
        Some(text) if text.as_str().is_some() => Some(text.to_string()),
        Some(width) => {
            let width = usize::try_from(i64::try_from(width)?).unwrap_or(0);
            charge(state, width)?;
            Some(" ".repeat(width))
        }
    };
    let (comma, colon) = match argument(2, "separators")? {
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
        Some(pair) if pair.len() == Some(2) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        Some(_) => return Err(invalid("the separators of tojson must be a pair")),
    };
    let ensure_ascii = argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true());
    let sort_keys = argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true());
    named.assert_all_used()?;

    let mut writer =
        Writer { state, text: String::new(), ensure_ascii, indent, comma, colon, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text: String,
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("tojson takes at most {MAX_DEPTH} levels of nesting")));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth),
            _ => {
                self.text += &scalar(value)?;
                Ok(())
            }
        }
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        charge(self.state, value.len().unwrap_or(0).saturating_mul(size_of::<Value>()))?;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            charge(self.state, self.comma.len() + self.colon.len())?;
            if index > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1)?;
            if is_map {
                match item.as_str() {
                    Some(key) => self.string(key)?,
                    None => self.string(&scalar(item)?)?,
                }
                self.text += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        charge(self.state, text.len())?;
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(self.text, "\\u{unit:04x}")?;
                }
            } else {
                self.text.push(character);
            }
        }
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = &self.indent {
            charge(self.state, indent.len().saturating_mul(depth))?;
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => {
            float(value.clone().try_into()?).replace("nan", "NaN").replace("inf", "Infinity")
        }
        kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    })
}
