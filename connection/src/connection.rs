//! Clients whose credentials are renewed behind their backs.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use thread_local::ThreadLocal;
use tracing::{info, warn};

use crate::Error;
use crate::client::client;
use crate::credentials::{Resolved, files};
use crate::source::Origin;

const TICK: Duration = Duration::from_secs(1);
/// The least time between two renewals that follow a failure or a refusal.
const PAUSE: Duration = Duration::from_secs(10);

/// The way to an API server. It follows its token, certificate and kubeconfig files, and asks its plugin again
/// in time. That happens on a thread of its own, so a request never waits for it.
#[derive(Clone)]
pub struct Connection(Kind);

#[derive(Clone)]
enum Kind {
    Renewed(Arc<Shared>),
    Fixed(kube::Client),
}

struct Shared {
    current: RwLock<Arc<Generation>>,
    rejected: AtomicBool,
}

struct Generation {
    config: kube::Config,
    /// A client's tasks run on the thread that made it, so a shared one would wake two threads a request.
    clients: ThreadLocal<kube::Client>,
}

impl From<kube::Config> for Generation {
    fn from(config: kube::Config) -> Self {
        Self { config, clients: ThreadLocal::new() }
    }
}

/// A client that is used as it is.
impl From<kube::Client> for Connection {
    fn from(client: kube::Client) -> Self {
        Self(Kind::Fixed(client))
    }
}

impl Connection {
    /// Connects as the configuration's user. It blocks while a plugin runs.
    pub fn new(config: kube::Config) -> Result<Self, Error> {
        Self::start(Renewal::new(config, false))
    }

    /// Connects as nobody, for requests that bring a token of their own.
    pub fn anonymous(config: kube::Config) -> Result<Self, Error> {
        Self::start(Renewal::new(config, true))
    }

    fn start(mut renewal: Renewal) -> Result<Self, Error> {
        // kube takes the one that is installed.
        crate::provider();
        let current = RwLock::new(Arc::new(renewal.resolve()?.config.into()));
        let shared = Arc::new(Shared { current, rejected: AtomicBool::new(false) });
        if !renewal.watched.is_empty() || renewal.config.auth_info.exec.is_some() {
            let shared = Arc::downgrade(&shared);
            let thread = std::thread::Builder::new().name("credentials".into());
            thread
                .spawn(move || renewal.keep_current(&shared))
                .map_err(|it| Error::Client(it.to_string()))?;
        }
        Ok(Self(Kind::Renewed(shared)))
    }

    /// This thread's client, with the newest credentials. Ask again for each request.
    pub fn client(&self) -> Result<kube::Client, kube::Error> {
        match &self.0 {
            Kind::Fixed(client) => Ok(client.clone()),
            Kind::Renewed(shared) => {
                let current = shared.current.read().clone();
                current.clients.get_or_try(|| client(&current.config)).cloned()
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

    /// Notes that the API server turned the credentials down, so that a plugin is asked for others.
    pub fn rejected(&self) {
        if let Kind::Renewed(shared) = &self.0 {
            shared.rejected.store(true, Ordering::Relaxed);
        }
    }

    #[cfg(test)]
    pub(crate) fn user(&self) -> serde_json::Value {
        let Kind::Renewed(shared) = &self.0 else { return serde_json::Value::Null };
        serde_json::json!(shared.current.read().config.auth_info)
    }
}

struct Renewal {
    config: kube::Config,
    anonymous: bool,
    /// The files that the credentials came from, and what they held.
    watched: Vec<(PathBuf, Option<Vec<u8>>)>,
    renew_at: Option<Instant>,
    tried_at: Instant,
}

impl Renewal {
    fn new(config: kube::Config, anonymous: bool) -> Self {
        Self { config, anonymous, watched: Vec::new(), renew_at: None, tried_at: Instant::now() }
    }

    fn keep_current(mut self, shared: &Weak<Shared>) {
        loop {
            std::thread::sleep(TICK);
            let Some(shared) = shared.upgrade() else { return };
            let rejected = self.tried_at.elapsed() > PAUSE && shared.rejected.swap(false, Ordering::Relaxed);
            let changed = self.watched.iter().any(|(file, content)| std::fs::read(file).ok() != *content);
            if !rejected && !changed && self.renew_at.is_none_or(|at| Instant::now() < at) {
                continue;
            }
            match self.resolve() {
                Ok(resolved) if resolved.equals(&shared.current.read().config) => {}
                Ok(resolved) => {
                    *shared.current.write() = Arc::new(resolved.config.into());
                    info!("switched to new credentials for the API server");
                }
                Err(error) => {
                    warn!(%error, "cannot renew the credentials for the API server; keeping the old ones");
                    self.renew_at = Some(Instant::now() + PAUSE);
                }
            }
        }
    }

    fn resolve(&mut self) -> Result<Resolved, Error> {
        // The contents are noted first, so that a change in between is seen at the next tick.
        let note = |file: &PathBuf| (file.clone(), std::fs::read(file).ok());
        self.watched = files(&self.config).iter().map(note).collect();
        self.tried_at = Instant::now();
        if let Some(Origin { source, .. }) = Origin::of(&self.config) {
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
        let resolved = Resolved::new(config)?;
        self.renew_at = resolved.renew_at;
        Ok(resolved)
    }
}
