//! Which failures are worth another try, and how long to wait before it.

use std::time::{Duration, SystemTime};

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

use super::{Cause, Fallible, with_causes};

const RETRIES: u32 = 5;
/// The wait before the first retry. It doubles with each one after that.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The longest `Retry-After` that is waited for. The hub's rate limits last five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Why one try failed.
pub enum Failure {
    /// Another try may succeed, after the time that the server asked for, if it did.
    Transient(Cause, Option<Duration>),
    Permanent(Cause),
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self::Permanent(cause.into())
    }
}

/// A connection that could not be made, fell silent or was dropped.
impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() || error.is_redirect() {
            Self::Permanent(error.into())
        } else {
            Self::Transient(error.into(), None)
        }
    }
}

/// Fails if the status of the answer about `file` is an error.
pub fn check_status(response: &Response, file: &str) -> Result<(), Failure> {
    let status = response.status();
    let cause = format!("the hub answered {status} for {file}");
    if status.is_server_error() || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT) {
        Err(Failure::Transient(cause.into(), retry_after(response)))
    } else if status.is_client_error() {
        Err(cause.into())
    } else {
        Ok(())
    }
}

/// The wait that a response's `Retry-After` asks for. The header is a number of seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Tries `request` until it succeeds, or fails for good.
pub async fn retried<T>(mut request: impl AsyncFnMut() -> Result<T, Failure>) -> Fallible<T> {
    let mut backoff = Backoff::default();
    loop {
        match request().await {
            Ok(answer) => return Ok(answer),
            Err(failure) => backoff.wait(failure)?,
        }
    }
}

/// Counts the tries that have failed in a row.
#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Sleeps until the next try, or fails if there is to be none.
    pub fn wait(&mut self, failure: Failure) -> Fallible<()> {
        let (cause, asked) = match failure {
            Failure::Transient(cause, asked) if self.retries < RETRIES => (with_causes(&*cause), asked),
            Failure::Transient(cause, _) | Failure::Permanent(cause) => return Err(cause),
        };
        let wait = asked.unwrap_or(FIRST_WAIT * 2u32.pow(self.retries));
        if wait > LONGEST_WAIT {
            return Err(format!("{cause}, and asks to wait {} s", wait.as_secs()).into());
        }
        tracing::warn!("{cause}; trying again in {:.1} s", wait.as_secs_f64());
        // The download has its thread to itself.
        std::thread::sleep(wait);
        self.retries += 1;
        Ok(())
    }
}
