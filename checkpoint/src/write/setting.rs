use serde_json::Value;

/// A value in a GGUF file's metadata. llama.cpp requires each key to have one particular type.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Setting {
    /// A `u32`.
    Count(u32),
    /// An `i32`.
    Integer(i32),
    /// An `f32`.
    Number(f32),
    /// A `bool`.
    Flag(bool),
    /// A string.
    Text(String),
    /// An array of `i32`.
    Integers(Vec<i32>),
    /// An array of `bool`.
    Flags(Vec<bool>),
    /// An array of strings.
    Texts(Vec<String>),
}

impl Setting {
    /// A value from a GGUF file's [`config`](crate::Checkpoint::config), in the type that is usual for such a one.
    pub fn from_json(value: &Value) -> Option<Self> {
        let integer = |value: &Value| value.as_i64().and_then(|number| i32::try_from(number).ok());
        let text = |value: &Value| value.as_str().map(str::to_owned);
        match value {
            Value::Bool(flag) => Some(Self::Flag(*flag)),
            Value::String(text) => Some(Self::Text(text.clone())),
            Value::Number(number) => {
                let count = number.as_u64().and_then(|count| u32::try_from(count).ok()).map(Self::Count);
                count.or(integer(value).map(Self::Integer)).or(number.as_f64().map(|it| Self::Number(it as f32)))
            }
            Value::Array(items) => {
                let texts = items.iter().map(text).collect::<Option<Vec<_>>>().map(Self::Texts);
                texts.or_else(|| items.iter().map(integer).collect::<Option<Vec<_>>>().map(Self::Integers))
            }
            Value::Null | Value::Object(_) => None,
        }
    }
}

/// Saturates, since no setting of a model comes near 2³².
impl From<usize> for Setting {
    fn from(count: usize) -> Self {
        Self::Count(count.try_into().unwrap_or(u32::MAX))
    }
}

impl From<f32> for Setting {
    fn from(number: f32) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Setting {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<&str> for Setting {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}
