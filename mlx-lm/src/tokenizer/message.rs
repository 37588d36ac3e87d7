//! The turns of a conversation, and their JSON.

use std::fmt;

use mlx_rs::Result;
use serde::de::{self, MapAccess, SeqAccess};
use serde::ser::{self, SerializeMap, SerializeStruct};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use crate::error::{ensure, error};
use crate::files::Object;

/// Who speaks in a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Instructions that hold for the whole conversation.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a tool that the model called.
    Tool,
    /// Instructions, for a model such as gpt-oss that ranks them below the system's.
    Developer,
}

/// One turn of a conversation. Its JSON is `{"role": "user", "content": "Hello"}`.
///
/// Any other field, such as `name`, `reasoning_content`, `tool_calls` or `tool_call_id`, is kept
/// and given to the chat template. `content` may also be null or a list of parts, and a
/// message with `tool_calls` may leave it out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: Role,
    text: String,
    content: Content,
    fields: Object,
}

/// The form of `content`, which is written back as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Content {
    Text,
    Parts(Vec<Value>),
    Null,
    Missing,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, text: content.into(), content: Content::Text, fields: Object::new() }
    }

    /// A message from [`Role::System`].
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A message from [`Role::User`].
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// A message from [`Role::Assistant`].
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// Sets a field of the message's JSON, such as `tool_calls`. Only a `role` or a `content` of
    /// the wrong type is an error.
    pub fn with_field(mut self, name: impl Into<String>, value: impl Into<Value>) -> Result<Self> {
        let (name, value) = (name.into(), value.into());
        match &*name {
            "role" => {
                self.role = Role::deserialize(value)
                    .map_err(|cause| error!(InvalidArgument, "\"role\": {cause}"))?;
            }
            "content" => (self.text, self.content) = read_content(value)?,
            _ => drop(self.fields.insert(name, value)),
        }
        Ok(self)
    }

    /// Who speaks.
    pub fn role(&self) -> Role {
        self.role
    }

    /// What is said. For a list of parts, it is their texts joined. For no content, it is empty.
    pub fn content(&self) -> &str {
        &self.text
    }

    /// A field other than `role` and `content`.
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.fields.get(name)
    }

    /// What transformers gives a template: no null fields, and any reasoning under both of the
    /// names that templates read.
    pub(super) fn for_template(&self) -> Value {
        let Value::Object(mut fields) = json!(self) else { unreachable!("a message is an object") };
        fields.retain(|_, value| !value.is_null());
        let names = ["reasoning_content", "thinking", "reasoning"];
        if let Some(reasoning) = names.iter().find_map(|name| fields.get(*name)).cloned() {
            fields.entry("thinking").or_insert_with(|| reasoning.clone());
            fields.insert("reasoning_content".into(), reasoning);
        }
        fields.into()
    }

    /// The content of a message that [`new`](Self::new) made.
    pub(crate) fn content_mut(&mut self) -> &mut String {
        &mut self.text
    }
}

fn read_content(value: Value) -> Result<(String, Content)> {
    match value {
        Value::String(text) => Ok((text, Content::Text)),
        Value::Null => Ok((String::new(), Content::Null)),
        Value::Array(parts) => {
            ensure!(
                parts.iter().all(|part| part.is_object() || part.is_string()),
                InvalidArgument,
                "each part of \"content\" must be an object or a string"
            );
            let texts = parts.iter().filter_map(|part| part.get("text").unwrap_or(part).as_str());
            Ok((texts.collect(), Content::Parts(parts)))
        }
        _ => Err(error!(InvalidArgument, "\"content\" must be a string, a list of parts or null")),
    }
}

// These are written out because `serde(flatten)` would break formats that store no field names,
// in which a plain message is a pair.
impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.content == Content::Text && self.fields.is_empty() {
            let mut pair = serializer.serialize_struct("Message", 2)?;
            pair.serialize_field("role", &self.role)?;
            pair.serialize_field("content", &self.text)?;
            return pair.end();
        }
        if !serializer.is_human_readable() {
            let cause = "a message with more than a role and a text needs a format such as JSON";
            return Err(ser::Error::custom(cause));
        }
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("role", &self.role)?;
        match &self.content {
            Content::Text => map.serialize_entry("content", &self.text)?,
            Content::Parts(parts) => map.serialize_entry("content", parts)?,
            Content::Null => map.serialize_entry("content", &Value::Null)?,
            Content::Missing => {}
        }
        self.fields.iter().try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_struct("Message", &["role", "content"], MessageVisitor)
    }
}

struct MessageVisitor;

impl<'de> de::Visitor<'de> for MessageVisitor {
    type Value = Message;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a message with a role and a content")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Message, A::Error> {
        let role = pair.next_element()?.ok_or_else(|| de::Error::missing_field("role"))?;
        let text = pair.next_element::<String>()?;
        Ok(Message::new(role, text.ok_or_else(|| de::Error::missing_field("content"))?))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Message, A::Error> {
        let (mut role, mut content, mut fields) = (None, None, Object::new());
        while let Some(name) = map.next_key::<String>()? {
            let is_repeated = match &*name {
                "role" => role.replace(map.next_value()?).is_some(),
                "content" => content.replace(map.next_value()?).is_some(),
                _ => fields.insert(name.clone(), map.next_value()?).is_some(),
            };
            if is_repeated {
                return Err(de::Error::custom(format_args!("duplicate field `{name}`")));
            }
        }
        let role = role.ok_or_else(|| de::Error::missing_field("role"))?;
        let (text, content) = match content {
            Some(value) => read_content(value).map_err(de::Error::custom)?,
            None if fields.contains_key("tool_calls") => (String::new(), Content::Missing),
            // Otherwise a misspelt key would silently become an empty turn.
            None => return Err(de::Error::missing_field("content")),
        };
        Ok(Message { role, text, content, fields })
    }
}
