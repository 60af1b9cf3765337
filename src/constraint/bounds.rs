//! Refuses the schemas that llguidance would need unbounded stack, memory or time to compile.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::schema::assertions;

/// It follows references by recursion, so this bounds the different references in a schema times its depth.
const MAX_REFERENCE_DEPTH: usize = 8192;
/// Its time grows with the square of an object's keys.
const MAX_KEYS: usize = 1024;
/// For the schema as it holds it, with intersections multiplied out.
const MAX_EXPANDED_BYTES: u64 = 32 << 20;
/// About what it takes for one schema within another.
const NODE_BYTES: u64 = 256;
/// The most references within references that an intersection may copy.
const MAX_COPY_DEPTH: usize = 64;

type Result<T> = std::result::Result<T, String>;

pub fn check(schema: &Value) -> Result<()> {
    let mut survey = Survey::default();
    let depth = survey.depth(schema);
    if survey.references.len() * depth > MAX_REFERENCE_DEPTH {
        let count = survey.references.len();
        return Err(format!(
            "the schema's {count} references times its {depth} levels are more than {MAX_REFERENCE_DEPTH}"
        ));
    } else if survey.most_keys > MAX_KEYS {
        return Err(format!("an object has {} keys, more than {MAX_KEYS}", survey.most_keys));
    }
    let has_inner_ids = survey.ids > usize::from(schema["$id"].is_string());
    let mut expansion = Expansion { root: schema, has_inner_ids, known: HashMap::new(), copying: Vec::new() };
    if expansion.of(schema, false)?.bytes > MAX_EXPANDED_BYTES {
        return Err(format!(
            "the schema takes over {} MiB with its intersections multiplied out",
            MAX_EXPANDED_BYTES >> 20
        ));
    }
    Ok(())
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(Map::values).chain(value.as_array().into_iter().flatten())
}

#[derive(Default)]
struct Survey<'v> {
    references: HashSet<&'v str>,
    ids: usize,
    most_keys: usize,
}

impl<'v> Survey<'v> {
    /// The levels of nesting in `value`.
    fn depth(&mut self, value: &'v Value) -> usize {
        self.references.extend(value["$ref"].as_str());
        self.ids += usize::from(value["$id"].is_string());
        let keys = ["properties", "required"].map(|key| children(&value[key]).count());
        self.most_keys = keys.into_iter().fold(self.most_keys, usize::max);
        children(value).map(|child| 1 + self.depth(child)).max().unwrap_or(0)
    }
}

#[derive(Clone, Copy)]
struct Size {
    bytes: u64,
    /// The most alternatives for any one value within the schema.
    alternatives: u64,
}

impl Size {
    const NOTHING: Self = Self { bytes: 0, alternatives: 1 };

    fn beside(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), alternatives: self.alternatives.max(other.alternatives) }
    }

    fn or(self, other: Self) -> Self {
        Self { alternatives: self.alternatives.saturating_add(other.alternatives), ..self.beside(other) }
    }

    /// Each of the alternatives of one is joined with a copy of the other.
    fn and(self, other: Self) -> Self {
        let bytes =
            self.bytes.saturating_mul(other.alternatives).saturating_add(other.bytes.saturating_mul(self.alternatives));
        Self { bytes, alternatives: self.alternatives.saturating_mul(other.alternatives) }
    }
}

struct Expansion<'v> {
    root: &'v Value,
    /// Whether a reference may be relative to another schema than the root.
    has_inner_ids: bool,
    known: HashMap<&'v str, Size>,
    copying: Vec<&'v str>,
}

impl<'v> Expansion<'v> {
    /// In a schema that `is_intersected` with another, references are copies of their targets.
    fn of(&mut self, value: &'v Value, is_intersected: bool) -> Result<Size> {
        const JOINED: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];
        let Value::Object(schema) = value else {
            let own = Size { bytes: 32 + value.as_str().map_or(0, str::len) as u64, alternatives: 1 };
            return children(value).try_fold(own, |sum, child| Ok(sum.beside(self.of(child, is_intersected)?)));
        };
        let joined = JOINED.iter().filter(|&&key| key != "allOf" && schema.contains_key(key)).count();
        let has_others = assertions(schema).any(|key| !JOINED.contains(&key));
        let is_intersected = is_intersected || joined + children(&value["allOf"]).count() + usize::from(has_others) > 1;

        let mut own = Size { bytes: NODE_BYTES, alternatives: children(&value["type"]).count().max(1) as u64 };
        let mut parts = Vec::new();
        let mut definitions = Size::NOTHING;
        for (key, child) in schema {
            match (key.as_str(), child) {
                ("$ref", Value::String(reference)) if is_intersected => parts.push(self.copy(reference)?),
                ("allOf", Value::Array(all)) => {
                    all.iter().try_for_each(|part| self.of(part, is_intersected).map(|it| parts.push(it)))?
                }
                ("anyOf" | "oneOf" | "enum", Value::Array(any)) => {
                    let none = Size { alternatives: 0, ..Size::NOTHING };
                    let any =
                        any.iter().try_fold(none, |sum, one| self.of(one, is_intersected).map(|it| sum.or(it)))?;
                    parts.push(any.beside(Size::NOTHING));
                }
                ("$defs" | "definitions", _) => definitions = definitions.beside(self.of(child, false)?),
                _ => {
                    own = own
                        .beside(self.of(child, is_intersected)?)
                        .beside(Size { bytes: key.len() as u64, alternatives: 1 })
                }
            }
        }
        let whole = parts.into_iter().fold(own, Size::and);
        Ok(Size { bytes: whole.bytes.saturating_add(definitions.bytes), ..whole })
    }

    fn copy(&mut self, reference: &'v str) -> Result<Size> {
        if let Some(&size) = self.known.get(reference) {
            return Ok(size);
        }
        // llguidance refuses a cycle that it would have to copy.
        if self.copying.contains(&reference) {
            return Ok(Size::NOTHING);
        }
        let target = reference.strip_prefix('#').and_then(|path| self.root.pointer(path));
        let target = target.filter(|_| !self.has_inner_ids && self.copying.len() < MAX_COPY_DEPTH);
        let target =
            target.ok_or_else(|| format!("the reference {reference:?} cannot be joined with other keywords"))?;
        self.copying.push(reference);
        let size = self.of(target, true)?;
        self.copying.pop();
        self.known.insert(reference, size);
        Ok(size)
    }
}
