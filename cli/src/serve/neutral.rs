//! Parameters that the server does not apply, and the values with which they would change nothing.

use serde_json::Value;

use super::error::{ApiError, Result};

/// These cannot change the answer. A server has one model, whatever it is called.
const HINTS: &[&str] = &[
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_prompt",
    "keep_alive",
    "verbosity",
    "prediction",
    "priority",
    "request_id",
    // These only tune a sampler that must itself be off.
    "mirostat_tau",
    "mirostat_eta",
    "xtc_threshold",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
];

/// Parameters of OpenAI's, vLLM's and llama.cpp's, each with its neutral values as JSON.
const NEUTRAL: &[(&str, &[&str])] = &[
    ("best_of", &["1"]),
    ("modalities", &[r#"["text"]"#]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("background", &["false"]),
    ("truncation", &[r#""disabled""#]),
    ("top_logprobs", &["0"]),
    ("echo", &["false"]),
    ("use_beam_search", &["false"]),
    ("length_penalty", &["1"]),
    ("include_stop_str_in_output", &["false"]),
    ("skip_special_tokens", &["false"]),
    ("return_token_ids", &["false"]),
    ("n_probs", &["0"]),
    ("min_keep", &["0", "1"]),
    ("typical_p", &["1"]),
    ("tfs_z", &["1"]),
    ("top_a", &["0"]),
    ("top_n_sigma", &["-1", "0"]),
    ("mirostat", &["0"]),
    ("xtc_probability", &["0"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("repeat_last_n", &["-1"]),
];

/// Refuses a parameter that nothing has taken, unless it would change nothing.
pub fn check(name: &str, value: &Value) -> Result<()> {
    let neutral = NEUTRAL.iter().find(|&&(known, _)| known == name).map_or(&[][..], |(_, values)| values);
    let is = |text: &&str| {
        serde_json::from_str::<Value>(text)
            .is_ok_and(|other| other == *value || other.is_number() && other.as_f64() == value.as_f64())
    };
    if HINTS.contains(&name) || ["null", r#""""#, "[]", "{}"].iter().chain(neutral).any(is) {
        return Ok(());
    }
    Err(match neutral.first() {
        Some(neutral) => ApiError::unsupported(name, format!("only {neutral} is supported")),
        None => ApiError::unsupported(name, "this parameter is not supported"),
    })
}
