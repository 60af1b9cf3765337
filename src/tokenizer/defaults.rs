//! The sampling that a model's files ask for.

use serde_json::Value;

use crate::Sampling;

fn float(value: &Value) -> Option<f32> {
    value.as_f64().map(|value| value as f32)
}

/// As in transformers, a `generation_config.json` is greedy unless it says `do_sample`.
pub fn of_generation_config(config: &Value) -> Sampling {
    let (read, off) = (|key: &str| float(&config[key]), Sampling::default());
    let samples = config["do_sample"].as_bool() == Some(true);
    Sampling {
        temperature: if samples { read("temperature").unwrap_or(1.0) } else { 0.0 },
        top_k: config["top_k"].as_u64().unwrap_or(0) as usize,
        top_p: read("top_p").unwrap_or(off.top_p),
        min_p: read("min_p").unwrap_or(off.min_p),
        repetition_penalty: read("repetition_penalty").unwrap_or(off.repetition_penalty),
        presence_penalty: read("presence_penalty").unwrap_or(off.presence_penalty),
        frequency_penalty: read("frequency_penalty").unwrap_or(off.frequency_penalty),
        seed: None,
    }
}

/// A GGUF file has no `do_sample`. It samples if it names a temperature or a filter.
pub fn of_gguf(metadata: &Value) -> Sampling {
    let (read, off) = (|key: &str| float(&metadata[format!("general.sampling.{key}")]), Sampling::default());
    let filters = read("top_k").or(read("top_p")).or(read("min_p")).is_some();
    Sampling {
        temperature: read("temp").unwrap_or(if filters { 1.0 } else { 0.0 }),
        top_k: metadata["general.sampling.top_k"].as_u64().unwrap_or(0) as usize,
        top_p: read("top_p").unwrap_or(off.top_p),
        min_p: read("min_p").unwrap_or(off.min_p),
        repetition_penalty: read("penalty_repeat").unwrap_or(off.repetition_penalty),
        ..off
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_kinds_of_file_give_the_same_sampling() {
        let expected = Sampling { temperature: 0.6, top_k: 20, top_p: 0.95, ..Sampling::default() };
        let config = json!({ "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95 });
        let metadata =
            json!({ "general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95 });
        assert_eq!([of_generation_config(&config), of_gguf(&metadata)], [expected.clone(), expected]);
        assert!(of_generation_config(&json!({ "temperature": 0.6 })).is_argmax() && of_gguf(&json!({})).is_argmax());
    }
}
