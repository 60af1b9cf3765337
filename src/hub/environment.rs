//! The environment variables of the Hugging Face clients. One that is empty counts as unset.

use std::env;
use std::path::PathBuf;

use burn_moe_checkpoint::read_text;

use super::Fallible;

fn text(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A leading `~` is the home folder, as in the Python client: no shell expands it in a Dockerfile or an `.env` file.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    Some(expanded.unwrap_or(path))
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache_folder() -> Fallible<PathBuf> {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    Ok(named.or_else(|| Some(home()?.join("hub"))).ok_or("there is no home folder for the cache; set HF_HOME")?)
}

/// The hub's address, without a last slash.
pub fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

pub fn token() -> Option<String> {
    text("HF_TOKEN").or_else(|| {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token"))).filter(|file| file.exists())?;
        // Public models need no token, so one that cannot be read is no error.
        let saved = read_text(&file).inspect_err(|error| tracing::warn!("going on without a token: {error}")).ok()?;
        Some(saved.trim().to_owned()).filter(|token| !token.is_empty())
    })
}

pub fn is_offline() -> bool {
    text("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}
