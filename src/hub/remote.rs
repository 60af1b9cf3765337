//! Requests to the hub for one model's files.
//!
//! hf-hub's own download expects the ETag on a ranged GET. Mirrors that are made for the Python client
//! send it only in answer to HEAD, so this asks as that client does.

use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};

use super::listing::Listing;
use super::name::Name;
use super::retry::{Failure, check_status, retried};
use super::{CONFIG_FILE, Fallible, environment, is_plain_name};

/// The read timeout. It is long, since a mirror may be fetching the file itself.
const PATIENCE: Duration = Duration::from_secs(300);
/// Far more than the listing of a repository with thousands of files.
const MAX_LISTING_BYTES: usize = 64 << 20;
const COMMIT_HEADER: &str = "x-repo-commit";

pub struct Remote {
    endpoint: Url,
    repository: String,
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

/// A file that the hub does not have.
#[derive(Debug, thiserror::Error)]
#[error("it is not a folder here, and the hub has no {0} for it")]
pub struct Lacks(pub String);

impl Remote {
    pub fn new(name: &Name) -> Fallible<Self> {
        let client = || {
            let builder = Client::builder().user_agent(concat!("burn-moe/", env!("CARGO_PKG_VERSION")));
            builder.connect_timeout(Duration::from_secs(30)).read_timeout(PATIENCE)
        };
        let same_host = Policy::custom(|next| match next.previous() {
            [first, ..] if next.previous().len() < 10 && first.origin() == next.url().origin() => next.follow(),
            _ => next.stop(),
        });
        Ok(Self {
            endpoint: environment::endpoint().parse().map_err(|error| format!("HF_ENDPOINT is no address: {error}"))?,
            repository: name.repository.to_owned(),
            revision: name.revision.to_owned(),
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
        let mut commit = self.metadata(CONFIG_FILE).await?.ok_or_else(|| Lacks(CONFIG_FILE.into()))?.commit;
        if let Some(cached) = cached.filter(|cached| *cached != commit) {
            let named = std::mem::replace(&mut self.revision, cached.to_owned());
            if self.metadata(CONFIG_FILE).await?.is_some_and(|found| found.commit == cached) {
                commit = cached.to_owned();
            } else {
                self.revision = named;
            }
        }
        self.commit = Some(commit.clone());
        Ok(commit)
    }

    /// Chooses a commit as [`choose_commit`](Self::choose_commit) does, and gives its files.
    pub async fn choose_listing(&mut self, cached: Option<&str>) -> Fallible<Listing> {
        let revision = self.revision.clone();
        let absent = || format!("the hub has no such model, or no revision {revision} of it");
        let mut listing = self.listing(&revision).await?.ok_or_else(absent)?;
        if let Some(cached) = cached.filter(|cached| *cached != listing.commit)
            && let Some(older) = self.listing(cached).await?.filter(|older| older.commit == cached)
        {
            self.revision = cached.to_owned();
            listing = older;
        }
        self.commit = Some(listing.commit.clone());
        Ok(listing)
    }

    async fn listing(&mut self, revision: &str) -> Fallible<Option<Listing>> {
        retried(async || self.list(revision).await).await
    }

    async fn list(&mut self, revision: &str) -> Result<Option<Listing>, Failure> {
        let path = ["api", "models"].into_iter().chain(self.repository.split('/')).chain(["revision", revision]);
        let request = self.to(&self.fetching, Method::GET, path).query(&[("blobs", "true")]);
        let response = self.send(request).await?;
        let Some(mut response) = found(response, "the list of files")? else { return Ok(None) };
        let mut body = Vec::new();
        while body.len() <= MAX_LISTING_BYTES
            && let Some(bytes) = response.chunk().await?
        {
            body.extend_from_slice(&bytes);
        }
        // The commit becomes a folder's name.
        let listing = serde_json::from_slice::<Listing>(&body).ok().filter(|listing| is_plain_name(&listing.commit));
        Ok(Some(listing.ok_or_else(|| "the hub sent no usable list of files".to_owned())?))
    }

    /// Asks the hub for a file's commit, ETag and size, with retries. `None` if the hub has no such file.
    pub async fn metadata(&mut self, file: &str) -> Fallible<Option<Metadata>> {
        retried(async || self.head(file).await).await
    }

    async fn head(&mut self, file: &str) -> Result<Option<Metadata>, Failure> {
        let response = self.send(self.request(&self.asking, Method::HEAD, file)).await?;
        if let (Some(chosen), Some(named)) = (&self.commit, response.headers().get(COMMIT_HEADER))
            && chosen.as_bytes() != named.as_bytes()
        {
            return Err(Failure::Permanent("it changed on the hub meanwhile; try again".into()));
        }
        let Some(response) = found(response, file)? else { return Ok(None) };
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

    async fn send(&mut self, request: RequestBuilder) -> Result<Response, Failure> {
        let response = match request.send().await {
            Err(error) if error.is_connect() && !self.reached => return Err(Failure::Permanent(error.into())),
            sent => sent?,
        };
        self.reached = true;
        Ok(response)
    }

    fn request(&self, client: &Client, method: Method, file: &str) -> RequestBuilder {
        self.to(client, method, self.repository.split('/').chain(["resolve", &self.revision]).chain(file.split('/')))
    }

    fn to<'p>(&self, client: &Client, method: Method, path: impl Iterator<Item = &'p str>) -> RequestBuilder {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        // The size and the hash are those of the file, not of a compressed form.
        let request = client.request(method, url).header(ACCEPT_ENCODING, "identity");
        self.token.iter().fold(request, RequestBuilder::bearer_auth)
    }
}

/// The answer about `subject`, unless the hub has no such thing.
fn found(response: Response, subject: &str) -> Result<Option<Response>, Failure> {
    match response.status() {
        StatusCode::NOT_FOUND => Ok(None),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            let cause = "the hub refused: the name is wrong, or the model needs an HF_TOKEN with access to it";
            Err(Failure::Permanent(cause.into()))
        }
        _ => check_status(&response, subject).map(|()| Some(response)),
    }
}
