//! Values outside JSON's own syntax. Some templates print them as Python does, and their models
//! have learnt to.

use std::str::Chars;

use serde_json::Value;

/// Reads JSON, or Python's spelling of the same data.
pub(super) fn read(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().or_else(|| serde_json::from_str(&to_json(text)?).ok())
}

fn to_json(mut rest: &str) -> Option<String> {
    let mut json = String::new();
    loop {
        let (bare, quoted) = rest.split_at(rest.find(['\'', '"']).unwrap_or(rest.len()));
        json += &bare.replace("True", "true").replace("False", "false").replace("None", "null");
        let mut characters = quoted.chars();
        let Some(quote) = characters.next() else { return Some(json) };
        json += &Value::from(string(&mut characters, quote)?).to_string();
        rest = characters.as_str();
    }
}

/// Reads up to the closing `quote`, with the escapes that `repr` writes.
fn string(characters: &mut Chars, quote: char) -> Option<String> {
    let code = |characters: &mut Chars, digits| {
        let add = |code: u32, _| Some(code * 16 + characters.next()?.to_digit(16)?);
        char::from_u32((0..digits).try_fold(0, add)?)
    };
    let mut text = String::new();
    loop {
        text.push(match characters.next()? {
            '\\' => match characters.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'x' => code(characters, 2)?,
                'u' => code(characters, 4)?,
                'U' => code(characters, 8)?,
                same @ ('\\' | '\'' | '"') => same,
                _ => return None,
            },
            end if end == quote => return Some(text),
            other => other,
        });
    }
}
