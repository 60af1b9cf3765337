//! `/tokenize` and `/detokenize`, with the parameters of both vLLM and llama.cpp.

use serde::Serialize;
use serde_json::json;

use super::error::{ApiError, Result};
use super::parameters::Parameters;
use super::{Server, chat};

/// Written straight to text, since a JSON value takes many times an id's size.
#[derive(Serialize)]
struct Tokens {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
}

pub(super) fn tokenize(server: &Server, mut parameters: Parameters) -> Result<String> {
    let tokenizer = server.engine.tokenizer();
    let add_special = parameters.take::<bool>("add_special_tokens")?.or(parameters.take::<bool>("add_special")?);
    // Each spelling has its own server's default.
    let ids = if let Some(text) = parameters.take::<String>("content")? {
        tokenizer.encode(&text, add_special.unwrap_or(false))?
    } else if parameters.has("messages") {
        let (messages, options, _) = chat::conversation(&mut parameters)?;
        server.engine.template()?.render_ids(&messages, &options, tokenizer)?
    } else {
        tokenizer.encode(&parameters.require::<String>("prompt")?, add_special.unwrap_or(true))?
    };
    parameters.finish()?;
    let tokens = Tokens { count: ids.len(), max_model_len: server.engine.size().context, tokens: ids };
    serde_json::to_string(&tokens).map_err(ApiError::internal)
}

pub(super) fn detokenize(server: &Server, mut parameters: Parameters) -> Result<String> {
    let ids = parameters.require::<Vec<u32>>("tokens")?;
    parameters.finish()?;
    let context = server.engine.size().context;
    if ids.len() > context {
        return Err(ApiError::invalid("tokens", format!("{} are more than the context of {context}", ids.len())));
    }
    if let Some(id) = ids.iter().find(|&&id| id as usize >= server.vocab_size) {
        return Err(ApiError::invalid("tokens", format!("{id} is outside the vocabulary of {}", server.vocab_size)));
    }
    let text = server.engine.tokenizer().decode(&ids)?;
    Ok(json!({ "prompt": text, "content": text }).to_string())
}
