use std::fmt;
use std::str::FromStr;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::python;
use crate::{Error, Result};

/// A JSON value whose objects keep the order of their keys, which a prompt shows to the model.
///
/// Make one with `parse` or serde. It prints as Python's `json.dumps` would print it.
///
/// ```
/// let json: burn_moe::chat::Json = r#"{"b":1,"a":[0.5,"é"]}"#.parse()?;
/// assert_eq!(json.to_string(), r#"{"b": 1, "a": [0.5, "é"]}"#);
/// # Ok::<(), burn_moe::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Json(pub(super) Value);

impl Json {
    pub(crate) fn to_serde(&self) -> serde_json::Value {
        serde_json::to_value(self).unwrap_or_default()
    }

    pub(crate) fn from_serde(value: &serde_json::Value) -> Self {
        Self::deserialize(value).unwrap_or(Self(Value::UNDEFINED))
    }
}

impl FromStr for Json {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|error| Error::Input(format!("unreadable JSON: {error}")))
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&python::dumps(&self.0).map_err(|_| fmt::Error)?)
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        Serialize::serialize(&self.0, serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        <Value as Deserialize>::deserialize(deserializer).map(with_numbers).map(Self)
    }
}

/// Under serde_json's `arbitrary_precision`, a float arrives as a map with its text under this key.
const NUMBER: &str = "$serde_json::private::Number";

fn with_numbers(value: Value) -> Value {
    match value.kind() {
        ValueKind::Seq => items(&value).map(with_numbers).collect(),
        ValueKind::Map => {
            let number = field(&value, NUMBER).as_str().and_then(parse_number);
            number.unwrap_or_else(|| Value::from_pairs(entries(&value).map(|(key, item)| (key, with_numbers(item)))))
        }
        _ => value,
    }
}

fn parse_number(text: &str) -> Option<Value> {
    text.parse::<i128>().ok().map(Value::from).or_else(|| text.parse::<f64>().ok().map(Value::from))
}

/// An object's value for `key`. Undefined if it has none, or is no object.
pub fn field(value: &Value, key: &str) -> Value {
    value.get_attr(key).unwrap_or_default()
}

/// A list's items, or an object's keys.
pub fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

/// An object's keys and values, in order.
pub fn entries(value: &Value) -> impl Iterator<Item = (Value, Value)> {
    items(value).map(move |key| (key.clone(), value.get_item(&key).unwrap_or_default()))
}
