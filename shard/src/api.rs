//! Carries out the machine's requests against the API server.

use std::{convert::Infallible, time::Duration};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{ListParams, PostParams, WatchEvent, WatchParams},
};
use shoal_connection::Connection;

use crate::{
    MeshError, Revision, RingId,
    error::causes,
    lease,
    machine::{Reply, Request},
    record::{LeaseKey, Snapshot, Stored},
};

/// A reply that comes later than this could no longer keep a gate open under the default duration.
const TIMEOUT: Duration = Duration::from_secs(5);
const WATCH_SECONDS: u32 = 240;

/// The Leases of one ring.
#[derive(Clone)]
pub(crate) struct Leases {
    connection: Connection,
    ring: RingId,
}

impl Leases {
    pub fn new(connection: impl Into<Connection>, ring: RingId) -> Self {
        Self { connection: connection.into(), ring }
    }

    fn api(&self, key: LeaseKey) -> Result<Api<Lease>, MeshError> {
        let client =
            self.connection.client().map_err(|error| MeshError::local("use the kubeconfig", error))?;
        Ok(Api::namespaced(client, key.namespace(&self.ring)))
    }

    pub async fn call(&self, request: Request) -> Result<Reply, MeshError> {
        let verb = match &request {
            Request::List => "list",
            Request::Get(_) => "get",
            Request::Put { base: None, .. } => "create",
            Request::Put { .. } => "update",
        };
        let late = |_| MeshError::Api { verb, cause: format!("no answer within {TIMEOUT:?}") };
        tokio::time::timeout(TIMEOUT, self.send(verb, request)).await.map_err(late)?
    }

    async fn send(&self, verb: &'static str, request: Request) -> Result<Reply, MeshError> {
        let (key, base, record) = match request {
            Request::List => return self.list().await.map(Reply::Listed),
            Request::Get(key) => return self.get(key).await.map(Reply::Read),
            Request::Put { key, base, record } => (key, base, record),
        };
        let base = base.as_ref().map(|base| &*base.lease);
        let lease = lease::encode(&self.ring, key, base, &record, jiff::Timestamp::now())
            .map_err(|error| MeshError::local("encode a Lease", error))?;
        let (api, params) = (self.api(key)?, PostParams::default());
        let written = match base {
            Some(_) => api.replace(&key.name(&self.ring), &params, &lease).await,
            None => api.create(&params, &lease).await,
        };
        match written {
            Ok(lease) => self.decode(key, lease).map(Reply::Written),
            Err(kube::Error::Api(status)) if status.code == 404 && base.is_none() => {
                Err(MeshError::NoNamespace(key.namespace(&self.ring).into()))
            }
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(Reply::Conflict),
            Err(error) => Err(self.explain(verb, key, error)),
        }
    }

    pub async fn get(&self, key: LeaseKey) -> Result<Option<Stored>, MeshError> {
        let lease = self.api(key)?.get_opt(&key.name(&self.ring)).await;
        lease
            .map_err(|error| self.explain("get", key, error))?
            .map(|lease| self.decode(key, lease))
            .transpose()
    }

    /// Reads the whole namespace: with a selector, removing a label would hide a live member.
    pub async fn list(&self) -> Result<Snapshot, MeshError> {
        let list = self.api(LeaseKey::Table)?.list(&ListParams::default()).await;
        let list = list.map_err(|error| self.explain("list", LeaseKey::Table, error))?;
        let revision = revision(list.metadata.resource_version.as_deref())?;
        let ours =
            list.items.into_iter().filter_map(|lease| Some((LeaseKey::of(&self.ring, &lease)?, lease)));
        let leases = ours.map(|(key, lease)| Ok((key, self.decode(key, lease)?)));
        Ok(Snapshot { revision, leases: leases.collect::<Result<_, MeshError>>()? })
    }

    /// Reports a snapshot after every change, until something fails.
    pub async fn follow(&self, report: impl Fn(Snapshot)) -> Result<Infallible, MeshError> {
        loop {
            // A connection that died silently never ends the watch by itself.
            let limit = Duration::from_secs(WATCH_SECONDS.into()) + TIMEOUT;
            tokio::time::timeout(limit, self.watch(&report)).await.unwrap_or(Ok(()))?;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn watch(&self, report: &impl Fn(Snapshot)) -> Result<(), MeshError> {
        let mut snapshot = self.list().await?;
        report(snapshot.clone());
        let explain = |error| self.explain("watch", LeaseKey::Table, error);
        let (api, params) = (self.api(LeaseKey::Table)?, WatchParams::default().timeout(WATCH_SECONDS));
        let mut events = api.watch(&params, &snapshot.revision.to_string()).await.map_err(explain)?.boxed();
        while let Some(event) = events.try_next().await.map_err(explain)? {
            let (lease, exists) = match event {
                WatchEvent::Added(lease) | WatchEvent::Modified(lease) => (lease, true),
                WatchEvent::Deleted(lease) => (lease, false),
                WatchEvent::Bookmark(_) => continue,
                WatchEvent::Error(status) if status.code == 410 => break,
                WatchEvent::Error(status) => return Err(explain(kube::Error::Api(status))),
            };
            let Some(key) = LeaseKey::of(&self.ring, &lease) else { continue };
            let stored = self.decode(key, lease)?;
            snapshot.revision = stored.revision;
            if exists {
                snapshot.leases.insert(key, stored)
            } else {
                snapshot.leases.remove(&key)
            };
            report(snapshot.clone());
        }
        Ok(())
    }

    fn decode(&self, key: LeaseKey, lease: Lease) -> Result<Stored, MeshError> {
        let revision = revision(lease.metadata.resource_version.as_deref())?;
        Ok(lease::decode(&self.ring, key, lease, revision))
    }

    fn explain(&self, verb: &'static str, key: LeaseKey, error: kube::Error) -> MeshError {
        match error {
            kube::Error::Api(status) => match status.code {
                401 => {
                    self.connection.rejected();
                    MeshError::Unauthorized
                }
                403 => MeshError::Forbidden {
                    verb,
                    namespace: key.namespace(&self.ring).into(),
                    message: status.message,
                },
                code => MeshError::Api { verb, cause: format!("status {code}: {}", status.message) },
            },
            error => MeshError::Api { verb, cause: causes(&error) },
        }
    }
}

fn revision(version: Option<&str>) -> Result<Revision, MeshError> {
    let number = version.unwrap_or_default().parse();
    number.map(Revision).map_err(|error| MeshError::local("read a resourceVersion as a number", error))
}
