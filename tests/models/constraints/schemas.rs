//! Seeded schemas of objects.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};

pub fn schema(seed: u64) -> Value {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut root = object(random, 2);
    let next = json!({ "anyOf": [{ "$ref": "#/$defs/Link" }, { "type": "null" }] });
    let pet =
        |kind| json!({ "type": "object", "properties": { "kind": { "const": kind } }, "additionalProperties": false });
    root["$defs"] = json!({
        "Cat": pet("cat"),
        "Dog": pet("dog"),
        "Year": { "type": "string", "enum": ["2023", "None", "1.10"] },
        "Link": { "type": "object", "properties": { "next": next }, "additionalProperties": false },
    });
    root
}

fn object(random: &mut StdRng, depth: usize) -> Value {
    let keys = &["a", "two words", "é/\"", "name"][..random.random_range(2..=4)];
    let properties: Map<String, Value> = keys.iter().map(|&key| (key.into(), value(random, depth))).collect();
    let required: Vec<&str> = keys.iter().copied().filter(|_| random.random_bool(0.7)).collect();
    json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
}

fn value(random: &mut StdRng, depth: usize) -> Value {
    match random.random_range(0..if depth == 0 { 14 } else { 19 }) {
        0 => json!({ "type": "string" }),
        1 => json!({ "type": ["string", "null"], "minLength": 2, "maxLength": 5 }),
        2 => json!({ "type": "string", "pattern": r"^[a-c]{2}/\d$" }),
        3 => json!({ "type": "string", "format": (["date", "date-time", "uuid"][random.random_range(0..3)]) }),
        4 => json!({ "type": "integer", "minimum": -7, "exclusiveMaximum": 300 }),
        5 => json!({ "type": "boolean" }),
        6 => json!({ "enum": ["red", "12", 3, null, true] }),
        7 => json!({ "const": "a \"b\"\n\\c" }),
        8 => json!({ "$ref": "#/$defs/Year", "description": "When" }),
        9 => json!({ "$ref": "#/$defs/Link" }),
        10 => json!({ "type": "number", "minimum": 0.5, "maximum": 2 }),
        11 => json!({ "oneOf": [{ "$ref": "#/$defs/Cat" }, { "$ref": "#/$defs/Dog" }], "discriminator": {} }),
        12 => json!({ "oneOf": [{ "const": "a" }, { "const": "b" }] }),
        13 => json!({ "type": "string", "format": "path", "maxLength": 3 }),
        14 | 15 => object(random, depth - 1),
        16 | 17 => json!({ "type": "array", "items": value(random, depth - 1), "minItems": 1, "maxItems": 3 }),
        _ => json!({ "anyOf": [value(random, depth - 1), value(random, depth - 1)] }),
    }
}
