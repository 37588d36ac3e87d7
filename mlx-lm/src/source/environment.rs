//! The environment variables that we share with Python's huggingface_hub.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use mlx_rs::Result;
use ureq::Proxy;
use url::Url;

use crate::error::error;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
}

/// No shell has expanded the `~` of a variable that comes from a Dockerfile or a `.env` file.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache() -> Result<PathBuf> {
    let cache = path("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
    cache.ok_or_else(|| error!(NotFound, "there is no home folder; set HF_HOME"))
}

pub(super) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

pub(super) fn allows_symlinks() -> bool {
    !is_on("HF_HUB_DISABLE_SYMLINKS")
}

pub(super) fn endpoint() -> Result<Url> {
    let text = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let url = Url::parse(&format!("{}/", text.trim_end_matches('/'))).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| error!(InvalidArgument, "HF_ENDPOINT is not an http:// or https:// URL"))
}

pub(super) fn timeout() -> Duration {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
    Duration::from_secs(seconds.unwrap_or(60).max(1).into())
}

pub(super) fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let clean = |text: String| {
        let token = text.trim_start_matches('\u{feff}').trim();
        (!token.is_empty()).then(|| token.to_owned())
    };
    let saved = || {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        clean(fs::read_to_string(file).ok()?)
    };
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    given.and_then(clean).or_else(saved)
}

/// The proxy that Python would use for `url`. ureq's own choice differs: it prefers `all_proxy`,
/// ignores the URL's scheme, and does not apply `no_proxy` to subdomains.
pub(super) fn proxy(url: &Url) -> Result<Option<Proxy>> {
    let setting = |prefix: &str| {
        let name = format!("{prefix}_proxy");
        Some((variable(&name).or_else(|| variable(&name.to_uppercase()))?, name))
    };
    if setting("no").is_some_and(|(list, _)| list.split(',').any(|entry| exempts(entry, url))) {
        return Ok(None);
    }
    let Some((address, name)) = setting(url.scheme()).or_else(|| setting("all")) else {
        return Ok(None);
    };
    // Python has a SOCKS proxy resolve names, which the local DNS often cannot.
    let proxy = Proxy::new(&address.replacen("socks5://", "socks5h://", 1));
    // The address is left out because it may hold a password.
    proxy.map(Some).map_err(|_| error!(InvalidArgument, "{name} is not an HTTP or SOCKS URL"))
}

/// Whether an entry of `no_proxy` covers `url`.
fn exempts(entry: &str, url: &Url) -> bool {
    let (entry, host) = (entry.trim().to_lowercase(), url.host_str().unwrap_or_default());
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let suffix = format!(".{}", entry.trim_start_matches(['*', '.']));
    let names = [host.trim_matches(['[', ']']), host, &with_port];
    entry == "*" || names.iter().any(|name| *name == entry || name.ends_with(&suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_a_host_and_its_subdomains() {
        let url = Url::parse("https://hub.corp.example/a").unwrap();
        for entry in ["*", " HUB.corp.example", "corp.example", ".corp.example", "corp.example:443"]
        {
            assert!(exempts(entry, &url), "{entry}");
        }
        for entry in ["", "orp.example", "hub.corp", ".hub.corp.example", "corp.example:80"] {
            assert!(!exempts(entry, &url), "{entry}");
        }
        assert!(exempts("::1", &Url::parse("http://[::1]:8080").unwrap()));
    }
}
