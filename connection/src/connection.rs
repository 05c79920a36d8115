//! Clients whose credentials are renewed in the background.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use thread_local::ThreadLocal;
use tracing::{info, warn};

use crate::client::client;
use crate::credentials::{ResolvedConfig, files};
use crate::pool::Pool;
use crate::source::KubeconfigOrigin;
use crate::{Error, PreferredServer};

/// Threads take these in turn. Each has its own connections, so this bounds their number.
const POOLS: usize = 4;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The shortest time between two renewals after a failure or a `401`.
const MIN_RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// A connection to an API server. It reloads its token, certificate and kubeconfig files when they change, and reruns
/// its exec plugin before the credentials expire. That happens on a thread of its own, so a request never waits for it.
#[derive(Clone)]
pub struct Connection(ClientSource);

#[derive(Clone)]
enum ClientSource {
    Renewed(Arc<SharedState>),
    Fixed(kube::Client),
}

struct SharedState {
    current: RwLock<Arc<ThreadClients>>,
    rejected: AtomicBool,
}

struct ThreadClients {
    config: kube::Config,
    /// One client per thread. A client's tasks run on the thread that made it, so sharing one would wake two threads
    /// for each request.
    clients: ThreadLocal<kube::Client>,
    pools: [Pool; POOLS],
    next_pool: AtomicUsize,
}

impl From<ResolvedConfig> for ThreadClients {
    fn from(ResolvedConfig { config, connectors, .. }: ResolvedConfig) -> Self {
        let pools = std::array::from_fn(|_| Pool::new(connectors.clone()));
        Self { config, clients: ThreadLocal::new(), pools, next_pool: AtomicUsize::new(0) }
    }
}

/// A client that is used as it is.
impl From<kube::Client> for Connection {
    fn from(client: kube::Client) -> Self {
        Self(ClientSource::Fixed(client))
    }
}

impl Connection {
    /// Connects as the configuration's user. It blocks while a plugin runs.
    pub fn new(config: kube::Config) -> Result<Self, Error> {
        Self::start(CredentialRenewer::new(config, false))
    }

    /// Connects without credentials, for requests that carry a token of their own.
    pub fn anonymous(config: kube::Config) -> Result<Self, Error> {
        Self::start(CredentialRenewer::new(config, true))
    }

    fn start(mut renewer: CredentialRenewer) -> Result<Self, Error> {
        // kube uses the process's default crypto provider, so install ours first.
        crate::provider();
        let current = RwLock::new(Arc::new(renewer.resolve()?.into()));
        let shared = Arc::new(SharedState { current, rejected: AtomicBool::new(false) });
        if !renewer.watched.is_empty() || renewer.config.auth_info.exec.is_some() {
            let shared = Arc::downgrade(&shared);
            let thread = std::thread::Builder::new().name("credentials".into());
            thread
                .spawn(move || renewer.keep_current(&shared))
                .map_err(|it| Error::Client(it.to_string()))?;
        }
        Ok(Self(ClientSource::Renewed(shared)))
    }

    /// This thread's client, with the newest credentials. Ask again for each request.
    pub fn client(&self) -> Result<kube::Client, kube::Error> {
        match &self.0 {
            ClientSource::Fixed(client) => Ok(client.clone()),
            ClientSource::Renewed(shared) => {
                let current = shared.current.read().clone();
                let pool =
                    || current.pools[current.next_pool.fetch_add(1, Ordering::Relaxed) % POOLS].clone();
                current.clients.get_or_try(|| client(&current.config, pool())).cloned()
            }
        }
    }

    /// One client that always has the newest credentials, at the cost of a further hop for each request.
    pub fn into_client(self) -> Result<kube::Client, kube::Error> {
        let namespace = self.client()?.default_namespace().to_owned();
        let forward = move |request: http::Request<kube::client::Body>| {
            let connection = self.clone();
            async move {
                let answer = connection.client()?.send(request).await?;
                if answer.status() == http::StatusCode::UNAUTHORIZED {
                    connection.rejected();
                }
                Ok::<_, kube::Error>(answer)
            }
        };
        Ok(kube::Client::new(tower::service_fn(forward), namespace))
    }

    /// Reports that the API server rejected the credentials, so that the exec plugin is run again.
    pub fn rejected(&self) {
        if let ClientSource::Renewed(shared) = &self.0 {
            shared.rejected.store(true, Ordering::Relaxed);
        }
    }

    /// Replaces the HTTP/2 connections, which behind a balancer may lead to another server. Requests finish on the
    /// old ones, and watches end.
    #[doc(hidden)]
    pub fn reconnect(&self) {
        if let ClientSource::Renewed(shared) = &self.0 {
            shared.current.read().pools.iter().for_each(Pool::reconnect);
        }
    }

    #[cfg(test)]
    pub(crate) fn user(&self) -> serde_json::Value {
        let ClientSource::Renewed(shared) = &self.0 else { return serde_json::Value::Null };
        serde_json::json!(shared.current.read().config.auth_info)
    }
}

struct CredentialRenewer {
    config: kube::Config,
    anonymous: bool,
    preferred: Option<PreferredServer>,
    /// The files that the credentials came from, and what they held.
    watched: Vec<(PathBuf, Option<Vec<u8>>)>,
    renew_at: Option<Instant>,
    tried_at: Instant,
}

impl CredentialRenewer {
    fn new(config: kube::Config, anonymous: bool) -> Self {
        let preferred = PreferredServer::of(&config);
        Self { config, anonymous, preferred, watched: Vec::new(), renew_at: None, tried_at: Instant::now() }
    }

    fn keep_current(mut self, shared: &Weak<SharedState>) {
        loop {
            std::thread::sleep(POLL_INTERVAL);
            let Some(shared) = shared.upgrade() else { return };
            let rejected = self.tried_at.elapsed() > MIN_RETRY_INTERVAL
                && shared.rejected.swap(false, Ordering::Relaxed);
            let changed = self.watched.iter().any(|(file, content)| std::fs::read(file).ok() != *content);
            if !rejected && !changed && self.renew_at.is_none_or(|at| Instant::now() < at) {
                continue;
            }
            match self.resolve() {
                Ok(resolved) if resolved.equals(&shared.current.read().config) => {}
                Ok(resolved) => {
                    *shared.current.write() = Arc::new(resolved.into());
                    info!("switched to new credentials for the API server");
                }
                Err(error) => {
                    warn!(%error, "cannot renew the credentials for the API server; keeping the old ones");
                    self.renew_at = Some(Instant::now() + MIN_RETRY_INTERVAL);
                }
            }
        }
    }

    fn resolve(&mut self) -> Result<ResolvedConfig, Error> {
        // Remember the contents before using them, so that a change in between is seen at the next poll.
        let note = |file: &PathBuf| (file.clone(), std::fs::read(file).ok());
        self.watched = files(&self.config).iter().map(note).collect();
        self.tried_at = Instant::now();
        if let Some(KubeconfigOrigin { source, .. }) = KubeconfigOrigin::of(&self.config) {
            let fresh = source.load()?;
            if fresh.cluster_url != self.config.cluster_url {
                return Err(Error::Client(
                    "the kubeconfig now names another server; restart to use it".into(),
                ));
            }
            (self.config.auth_info, self.config.root_cert) = (fresh.auth_info, fresh.root_cert);
        }
        // The kubeconfig may now name other files.
        let is_new = |file: &PathBuf| self.watched.iter().all(|(known, _)| known != file);
        let added: Vec<_> = files(&self.config).into_iter().filter(is_new).collect();
        self.watched.extend(added.iter().map(note));
        let mut config = self.config.clone();
        if self.anonymous {
            config.auth_info = Default::default();
        }
        self.preferred.iter().for_each(|server| server.apply_to(&mut config));
        let resolved = ResolvedConfig::new(config)?;
        self.renew_at = resolved.renew_at;
        Ok(resolved)
    }
}
