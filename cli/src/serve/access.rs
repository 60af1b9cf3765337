//! Who may call the server: the holder of its key or, without one, anything but a foreign web page.

use std::net::IpAddr;

use anyhow::{Context, ensure};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::error::{ApiError, Result};

pub struct Access {
    pub key: Option<String>,
    /// The pages that may call it, each as a browser writes its `Origin`, or `*` for all.
    pub origins: Vec<String>,
    /// The `--host` of a server on a loopback address, where other names come from DNS rebinding.
    pub loopback_name: Option<String>,
}

/// An origin as a browser writes it: in lower case, with no path, and without the scheme's own port.
pub fn origin(text: &str) -> anyhow::Result<String> {
    if text == "*" {
        return Ok(text.into());
    }
    let form = "use a scheme, a host and any port, as in http://localhost:3000";
    let uri: Uri = text.to_ascii_lowercase().parse().ok().context(form)?;
    let (scheme, authority) = uri.scheme_str().zip(uri.authority()).context(form)?;
    ensure!(uri.path() == "/" && uri.query().is_none(), form);
    let is_default_port = matches!((scheme, authority.port_u16()), ("http", Some(80)) | ("https", Some(443)));
    Ok(format!("{scheme}://{}", if is_default_port { authority.host() } else { authority.as_str() }))
}

impl Access {
    fn allows(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    }

    /// Lets the allowed pages read their answers.
    pub fn cors(&'static self) -> CorsLayer {
        let origins = AllowOrigin::predicate(|origin, _| self.allows(origin));
        let layer = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST]);
        layer.allow_headers(AllowHeaders::mirror_request())
    }

    /// Refuses a request that a foreign web page has made a browser send. With a key, such a page can do nothing.
    pub fn check_page(&self, headers: &HeaderMap) -> Result<()> {
        let refuse = |what: &str, value: &HeaderValue| {
            let message = format!("the {what} {value:?} is not allowed; start the server with --allow-origin or a key");
            Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("origin_not_allowed"))
        };
        match (headers.get(ORIGIN), headers.get(HOST)) {
            _ if self.key.is_some() => Ok(()),
            (Some(origin), _) if !self.allows(origin) => refuse("origin", origin),
            (_, Some(host)) if !self.is_own(host) => refuse("host", host),
            _ => Ok(()),
        }
    }

    /// Whether a `Host` header is one that no stranger's DNS can have pointed here.
    fn is_own(&self, host: &HeaderValue) -> bool {
        let Some(own) = &self.loopback_name else { return true };
        let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        let is_allowed =
            |origin: &String| origin == "*" || origin.parse::<Uri>().is_ok_and(|it| it.host() == Some(&name));
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.rsplit('.').next() == Some("localhost")
            || name.eq_ignore_ascii_case(own)
            || self.origins.iter().any(is_allowed)
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(key) = &self.key else { return Ok(()) };
        let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
        if given.is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case(b"bearer ") && is_key(token, key.as_bytes()))
        {
            return Ok(());
        }
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong").with_code("invalid_api_key"))
    }
}

/// Takes a time that depends on the length of `given`, and not on how much of it is right.
fn is_key(given: &[u8], key: &[u8]) -> bool {
    let pairs = given.iter().zip(key.iter().cycle());
    pairs.fold(given.len() ^ key.len(), |wrong, (a, b)| std::hint::black_box(wrong | usize::from(a ^ b))) == 0
}
