//! From kubeconfig files to one cluster and one user.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use kube::config::{Context, Kubeconfig, KubeconfigError, NamedContext};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

/// A `kube::Config` has no field for the files that it came from, so they are kept among its user's unknown fields,
/// under this key.
const ORIGIN: &str = "shoal.dev/origin";

/// Kubeconfig files, and what to pick from them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Source {
    /// The files to merge. If two define the same thing, the first one wins.
    pub files: Vec<PathBuf>,
    /// Overrides the current context.
    pub context: Option<String>,
    /// Overrides the context's cluster.
    pub cluster: Option<String>,
    /// Overrides the context's user.
    pub user: Option<String>,
    /// Overrides the cluster's address.
    pub server: Option<String>,
}

/// What it takes to load a configuration again.
#[derive(Serialize, Deserialize)]
pub(crate) struct KubeconfigOrigin {
    /// With the context fixed, so that `kubectl config use-context` does not move a running replica.
    pub source: Source,
    pub authority: Option<PathBuf>,
}

impl KubeconfigOrigin {
    pub fn of(config: &kube::Config) -> Option<Self> {
        Self::deserialize(config.auth_info.other.get(ORIGIN)?).ok()
    }
}

impl Source {
    /// Reads the files. A [`Connection`](crate::Connection) made from the result follows their changes.
    pub fn load(&self) -> Result<kube::Config, Error> {
        let mut all = Kubeconfig::default();
        for file in &self.files {
            all = all.merge(read(file)?).map_err(|cause| self.unusable(cause))?;
        }
        let name = self.context.clone().or(all.current_context.take());
        let context = self.choose(&all, name.as_deref())?;
        let mut cluster =
            all.clusters.iter().find(|it| it.name == context.cluster).cloned().unwrap_or_default();
        let details = cluster.cluster.get_or_insert_default();
        let is_secure = details.certificate_authority.is_some()
            || details.certificate_authority_data.is_some()
            || details.insecure_skip_tls_verify == Some(true);
        let Some(server) = self.server.as_ref().or(details.server.as_ref()) else {
            return Err(self.unusable(format_args!("it has no server for the cluster {:?}", context.cluster)));
        };
        details.server = Some(address(server, is_secure).map_err(|cause| self.unusable(cause))?);
        // A missing user is an error, except for a server without TLS such as `kubectl proxy`, which needs none.
        let is_missing =
            |user: &&String| !user.is_empty() && all.auth_infos.iter().all(|it| it.name != **user);
        let needs_user = details.server.as_ref().is_some_and(|server| server.starts_with("https:"));
        if let Some(user) = context.user.as_ref().filter(is_missing).filter(|_| needs_user) {
            return Err(
                self.unusable(format_args!("its context names the user {user:?}, which it does not have"))
            );
        }
        let (has_proxy, authority) = (details.proxy_url.is_some(), details.certificate_authority.clone());

        let context = Some(Context { cluster: cluster.name.clone(), ..context });
        all.contexts = vec![NamedContext { context, ..Default::default() }];
        (all.clusters, all.current_context) = (vec![cluster], Some(String::new()));
        let mut config = kube::Config::try_from(all).map_err(|cause| self.unusable(cause))?;
        // As in Go, the proxy from the environment does not apply to loopback addresses.
        if !has_proxy && is_loopback(&config.cluster_url) {
            config.proxy_url = None;
        }
        let origin = KubeconfigOrigin {
            source: Self { context: name, ..self.clone() },
            authority: authority.map(Into::into),
        };
        // A pipe, as from `--kubeconfig <(...)`, can be read only once.
        let origin =
            serde_json::to_value(origin).ok().filter(|_| self.files.iter().all(|file| file.is_file()));
        config.auth_info.other.remove(ORIGIN);
        config.auth_info.other.extend(origin.map(|origin| (ORIGIN.into(), origin)));
        Ok(config)
    }

    /// The context of that name, with the cluster and the user that were asked for.
    fn choose(&self, all: &Kubeconfig, name: Option<&str>) -> Result<Context, Error> {
        let find = |what: &str, name: &String, known: Vec<&String>| {
            let place = known.iter().position(|it| *it == name);
            place.ok_or_else(|| self.unusable(format_args!("it has no {what} {name:?}, only {known:?}")))
        };
        let mut context = match name {
            Some(name) => {
                let place = find("context", &name.into(), all.contexts.iter().map(|it| &it.name).collect())?;
                all.contexts[place].context.clone().unwrap_or_default()
            }
            None if self.cluster.is_some() || self.server.is_some() => Context::default(),
            None => return Err(self.unusable("it has no current-context; set one, or pass --context")),
        };
        if let Some(cluster) = &self.cluster {
            find("cluster", cluster, all.clusters.iter().map(|it| &it.name).collect())?;
            context.cluster.clone_from(cluster);
        }
        if let Some(user) = &self.user {
            find("user", user, all.auth_infos.iter().map(|it| &it.name).collect())?;
            context.user = Some(user.clone());
        }
        context.namespace.take_if(|namespace| namespace.is_empty());
        Ok(context)
    }

    fn unusable(&self, cause: impl ToString) -> Error {
        let files: Vec<_> = self.files.iter().map(|file| file.to_string_lossy()).collect();
        Error::Unusable { files: files.join(":"), cause: cause.to_string() }
    }
}

/// Adds the scheme to a bare `host:port`. As in client-go, it is HTTPS if the cluster has TLS settings.
fn address(server: &str, is_secure: bool) -> Result<String, &'static str> {
    let scheme = if is_secure { "https" } else { "http" };
    let url = if server.contains("://") { server.to_owned() } else { format!("{scheme}://{server}") };
    let is_valid = url.parse().is_ok_and(|it: http::Uri| matches!(it.scheme_str(), Some("http" | "https")));
    is_valid.then_some(url).ok_or("the server's address is not a URL such as https://10.0.0.1:6443")
}

fn is_loopback(url: &http::Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn read(file: &Path) -> Result<Kubeconfig, Error> {
    let malformed = |place| Error::Malformed { file: file.into(), place };
    let whole = std::path::absolute(file).unwrap_or_else(|_| file.into());
    let mut kubeconfig = Kubeconfig::read_from(&whole).map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => {
            Error::Unreadable { file: file.into(), cause: cause.to_string() }
        }
        // The parser's own message quotes the lines around the fault, which may hold a key.
        KubeconfigError::Parse(cause) => {
            malformed(cause.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default())
        }
        cause => Error::Unreadable { file: file.into(), cause: cause.to_string() },
    })?;
    for text in [&mut kubeconfig.current_context, &mut kubeconfig.kind, &mut kubeconfig.api_version] {
        text.take_if(|text| text.is_empty());
    }
    // kube has made paths absolute, which turned an empty path into the kubeconfig's own directory.
    let here = whole.parent().unwrap_or(file);
    let clusters = kubeconfig.clusters.iter_mut().map(|it| normalize(&mut it.cluster, here));
    let users = kubeconfig.auth_infos.iter_mut().map(|it| normalize(&mut it.auth_info, here));
    clusters.chain(users).collect::<Result<(), _>>().map_err(|_| malformed(String::new()))?;
    Ok(kubeconfig)
}

/// Drops empty fields, which Go treats as unset, and joins base64 that is broken into lines.
fn normalize<T: Serialize + for<'de> Deserialize<'de>>(part: &mut T, here: &Path) -> serde_json::Result<()> {
    let Value::Object(mut fields) = serde_json::to_value(&*part)? else { return Ok(()) };
    fields.retain(|name, value| {
        let Value::String(text) = value else { return true };
        if name.ends_with("-data") || name == "token" {
            *text = text.lines().map(str::trim).collect();
        }
        !text.is_empty() && Path::new(text) != here
    });
    *part = serde_json::from_value(fields.into())?;
    Ok(())
}
