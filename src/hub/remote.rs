//! Requests to the hub for one model's files.
//!
//! hf-hub's own download expects the ETag on a ranged GET. Mirrors that are made for the Python client
//! send it only in answer to HEAD, so this asks as that client does.

use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};

use super::retry::{Backoff, Failure, check_status};
use super::{CONFIG_FILE, Fallible, environment, is_plain_name};

/// The read timeout. It is long, since a mirror may be fetching the file itself.
const PATIENCE: Duration = Duration::from_secs(300);
const MAIN: &str = "main";
const COMMIT_HEADER: &str = "x-repo-commit";

pub struct Remote {
    /// The model's address.
    url: String,
    /// The branch or commit that is asked for.
    revision: String,
    /// The commit that every answer must be about, once it is chosen.
    commit: Option<String>,
    /// The client for HEAD requests. It stops at a redirect to another host, since the hub's own answer is the one
    /// that names the commit.
    asking: Client,
    fetching: Client,
    token: Option<String>,
    /// Whether the hub has answered yet. Until then, failing to connect means that there is no network.
    reached: bool,
}

/// What the hub says about a file.
pub struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

/// The error for a file that the hub does not have.
pub fn lacks(file: &str) -> String {
    format!("it is not a folder here, and the hub has no {file} for it")
}

impl Remote {
    pub fn new(name: &str) -> Fallible<Self> {
        let client = || {
            let builder = Client::builder().user_agent(concat!("burn-moe/", env!("CARGO_PKG_VERSION")));
            builder.connect_timeout(Duration::from_secs(30)).read_timeout(PATIENCE)
        };
        let same_host = Policy::custom(|next| match next.previous() {
            [first, ..] if next.previous().len() < 10 && first.origin() == next.url().origin() => next.follow(),
            _ => next.stop(),
        });
        Ok(Self {
            url: format!("{}/{name}", environment::endpoint()),
            revision: MAIN.to_owned(),
            commit: None,
            asking: client().redirect(same_host).build()?,
            fetching: client().build()?,
            token: environment::token(),
            reached: false,
        })
    }

    /// The commit to download: the `cached` one while the hub still has it, so that filling a gap does not update the
    /// model, and otherwise the newest.
    pub async fn choose_commit(&mut self, cached: Option<&str>) -> Fallible<String> {
        let mut commit = self.metadata(CONFIG_FILE).await?.ok_or_else(|| lacks(CONFIG_FILE))?.commit;
        if let Some(cached) = cached.filter(|cached| *cached != commit) {
            self.revision = cached.to_owned();
            if self.metadata(CONFIG_FILE).await?.is_some_and(|found| found.commit == cached) {
                commit = cached.to_owned();
            } else {
                self.revision = MAIN.to_owned();
            }
        }
        self.commit = Some(commit.clone());
        Ok(commit)
    }

    /// Asks the hub for a file's commit, ETag and size, with retries. `None` if the hub has no such file.
    pub async fn metadata(&mut self, file: &str) -> Fallible<Option<Metadata>> {
        let mut backoff = Backoff::default();
        loop {
            match self.head(file).await {
                Ok(metadata) => return Ok(metadata),
                Err(failure) => backoff.wait(failure)?,
            }
        }
    }

    async fn head(&mut self, file: &str) -> Result<Option<Metadata>, Failure> {
        let response = match self.request(&self.asking, Method::HEAD, file).send().await {
            Err(error) if error.is_connect() && !self.reached => return Err(Failure::Permanent(error.into())),
            sent => sent?,
        };
        self.reached = true;
        if let (Some(chosen), Some(named)) = (&self.commit, response.headers().get(COMMIT_HEADER))
            && chosen.as_bytes() != named.as_bytes()
        {
            return Err(Failure::Permanent("it changed on the hub meanwhile; try again".into()));
        }
        match response.status() {
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let cause = "the hub refused: the name is wrong, or the model needs an HF_TOKEN with access to it";
                return Err(Failure::Permanent(cause.into()));
            }
            _ => check_status(&response, file)?,
        }
        // These become file names, so they may hold nothing that could leave the cache.
        let header = |names: &[&str]| {
            let value = names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok());
            let value = value.map(|value| value.trim_start_matches("W/").trim_matches('"'));
            let plain = |value: &&str| is_plain_name(value);
            value
                .filter(plain)
                .map(str::to_owned)
                .ok_or(format!("the hub sent no usable {} for {file}", names[names.len() - 1]))
        };
        let commit = header(&[COMMIT_HEADER])?;
        let etag = header(&["x-linked-etag", "etag"])?;
        let size = header(&["x-linked-size", CONTENT_LENGTH.as_str()])?;
        let size = size.parse::<u64>().map_err(|_| format!("the hub gave {size} as the size of {file}"))?;
        Ok(Some(Metadata { commit, etag, size }))
    }

    /// Asks for a file from the byte `first` on. Unless the status is 206, the answer starts at 0 anyway.
    pub async fn get(&self, file: &str, first: u64) -> Result<Response, Failure> {
        let mut request = self.request(&self.fetching, Method::GET, file);
        if first > 0 {
            request = request.header(RANGE, format!("bytes={first}-"));
        }
        let response = request.send().await?;
        check_status(&response, file)?;
        Ok(response)
    }

    fn request(&self, client: &Client, method: Method, file: &str) -> RequestBuilder {
        let request = client.request(method, format!("{}/resolve/{}/{file}", self.url, self.revision));
        // The size and the hash are those of the file, not of a compressed form.
        self.token.iter().fold(request.header(ACCEPT_ENCODING, "identity"), RequestBuilder::bearer_auth)
    }
}
