//! Sends the state machine's requests to the API server, and watches the ring's Leases.

use std::{convert::Infallible, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{ListParams, PostParams, WatchEvent, WatchParams},
};
use shoal_connection::Connection;

use super::{LeaseKey, LeaseReply, LeaseRequest, LeaseSnapshot, StoredLease, codec};
use crate::ids::{Revision, RingError, RingId, causes};

const WATCH_SECONDS: u32 = 240;
const MAX_BATCH: usize = 256;

/// A client for the Leases of one ring.
#[derive(Clone)]
pub(crate) struct LeaseClient {
    connection: Connection,
    ring: RingId,
}

impl LeaseClient {
    pub fn new(connection: impl Into<Connection>, ring: RingId) -> Self {
        Self { connection: connection.into(), ring }
    }

    fn api(&self, key: LeaseKey) -> Result<Api<Lease>, RingError> {
        let client =
            self.connection.client().map_err(|error| RingError::local("use the kubeconfig", error))?;
        Ok(Api::namespaced(client, key.namespace(&self.ring)))
    }

    pub async fn call(&self, request: LeaseRequest, limit: Duration) -> Result<LeaseReply, RingError> {
        let verb = match &request {
            LeaseRequest::List => "list",
            LeaseRequest::Get(_) => "get",
            LeaseRequest::Put { base: None, .. } => "create",
            LeaseRequest::Put { .. } => "update",
        };
        let late = |_| RingError::Api { verb, cause: format!("no answer within {limit:.0?}") };
        tokio::time::timeout(limit, self.send(verb, request)).await.map_err(late)?
    }

    async fn send(&self, verb: &'static str, request: LeaseRequest) -> Result<LeaseReply, RingError> {
        let (key, base, content) = match request {
            LeaseRequest::List => return self.list().await.map(LeaseReply::Listed),
            LeaseRequest::Get(key) => return self.get(key).await.map(LeaseReply::Read),
            LeaseRequest::Put { key, base, content } => (key, base, content),
        };
        let base = base.as_ref().map(|base| &*base.lease);
        let lease = codec::encode(&self.ring, key, base, &content, jiff::Timestamp::now())
            .map_err(|error| RingError::local("encode a Lease", error))?;
        let (api, params) = (self.api(key)?, PostParams::default());
        let written = match base {
            Some(_) => api.replace(&key.name(&self.ring), &params, &lease).await,
            None => api.create(&params, &lease).await,
        };
        match written {
            Ok(lease) => self.decode(key, lease).map(LeaseReply::Written),
            Err(kube::Error::Api(status)) if status.code == 404 && base.is_none() => {
                Err(RingError::NoNamespace(key.namespace(&self.ring).into()))
            }
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(LeaseReply::Conflict),
            Err(error) => Err(self.to_ring_error(verb, key, error)),
        }
    }

    pub async fn get(&self, key: LeaseKey) -> Result<Option<StoredLease>, RingError> {
        let lease = self.api(key)?.get_opt(&key.name(&self.ring)).await;
        lease
            .map_err(|error| self.to_ring_error("get", key, error))?
            .map(|lease| self.decode(key, lease))
            .transpose()
    }

    /// Reads the whole namespace: with a selector, removing a label would hide a live member.
    pub async fn list(&self) -> Result<LeaseSnapshot, RingError> {
        let list = self.api(LeaseKey::Table)?.list(&ListParams::default()).await;
        let list = list.map_err(|error| self.to_ring_error("list", LeaseKey::Table, error))?;
        let revision = revision(list.metadata.resource_version.as_deref())?;
        let ours =
            list.items.into_iter().filter_map(|lease| Some((LeaseKey::of(&self.ring, &lease)?, lease)));
        let leases = ours.map(|(key, lease)| Ok((key, self.decode(key, lease)?)));
        Ok(LeaseSnapshot { revision, leases: leases.collect::<Result<_, RingError>>()? })
    }

    /// Reports a snapshot after each batch of changes, until something fails.
    pub async fn list_and_watch(&self, report: impl Fn(LeaseSnapshot)) -> Result<Infallible, RingError> {
        loop {
            // A connection that died silently never ends the watch by itself.
            let limit = Duration::from_secs(u64::from(WATCH_SECONDS) + 5);
            tokio::time::timeout(limit, self.watch(&report)).await.unwrap_or(Ok(()))?;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn watch(&self, report: &impl Fn(LeaseSnapshot)) -> Result<(), RingError> {
        let mut snapshot = self.list().await?;
        report(snapshot.clone());
        loop {
            let before = snapshot.revision;
            // Connections break when the control plane is in trouble, and on a slow etcd the lists of all members
            // would hold their renewals up. If the server is gone, the next attempt fails, and a list follows after all.
            match self.follow(&mut snapshot, report).await {
                Err(RingError::Api { .. }) if snapshot.revision != before => {}
                ended => return ended,
            }
        }
    }

    /// Applies the events of one watch to `snapshot`.
    async fn follow(
        &self,
        snapshot: &mut LeaseSnapshot,
        report: &impl Fn(LeaseSnapshot),
    ) -> Result<(), RingError> {
        let to_ring_error = |error| self.to_ring_error("watch", LeaseKey::Table, error);
        let (api, params) = (self.api(LeaseKey::Table)?, WatchParams::default().timeout(WATCH_SECONDS));
        let events = api.watch(&params, &snapshot.revision.to_string()).await.map_err(to_ring_error)?;
        // A member that has fallen behind decides only on the newest of the snapshots that wait.
        let mut batches = events.boxed().ready_chunks(MAX_BATCH);
        while let Some(batch) = batches.next().await {
            let before = snapshot.revision;
            for event in batch {
                let (lease, exists) = match event.map_err(to_ring_error)? {
                    WatchEvent::Added(lease) | WatchEvent::Modified(lease) => (lease, true),
                    WatchEvent::Deleted(lease) => (lease, false),
                    WatchEvent::Bookmark(_) => continue,
                    WatchEvent::Error(status) if status.code == 410 => return Ok(()),
                    WatchEvent::Error(status) => return Err(to_ring_error(kube::Error::Api(status))),
                };
                let Some(key) = LeaseKey::of(&self.ring, &lease) else { continue };
                let stored = self.decode(key, lease)?;
                snapshot.revision = stored.revision;
                if exists {
                    snapshot.leases.insert(key, stored)
                } else {
                    snapshot.leases.remove(&key)
                };
            }
            if snapshot.revision != before {
                report(snapshot.clone());
            }
        }
        Ok(())
    }

    fn decode(&self, key: LeaseKey, lease: Lease) -> Result<StoredLease, RingError> {
        let revision = revision(lease.metadata.resource_version.as_deref())?;
        Ok(codec::decode(&self.ring, key, lease, revision))
    }

    fn to_ring_error(&self, verb: &'static str, key: LeaseKey, error: kube::Error) -> RingError {
        match error {
            kube::Error::Api(status) => match status.code {
                401 => {
                    self.connection.rejected();
                    RingError::Unauthorized
                }
                403 => RingError::Forbidden {
                    verb,
                    namespace: key.namespace(&self.ring).into(),
                    message: status.message,
                },
                code => RingError::Api { verb, cause: format!("status {code}: {}", status.message) },
            },
            error => RingError::Api { verb, cause: causes(&error) },
        }
    }
}

fn revision(version: Option<&str>) -> Result<Revision, RingError> {
    let number = version.unwrap_or_default().parse();
    number.map(Revision).map_err(|error| RingError::local("read a resourceVersion as a number", error))
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::sync::Arc;

    use http_body_util::StreamBody;
    use hyper::body::{Bytes, Frame};
    use parking_lot::Mutex;
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_watch_that_breaks_is_resumed_without_a_list_for_as_long_as_it_delivers() {
        let (ring, requests) = (RingId::default(), Arc::new(Mutex::new(Vec::new())));
        let frame = |json: serde_json::Value| Ok(Frame::data(Bytes::from(format!("{json}\n"))));
        let broken = || Err(io::Error::other("the connection was closed"));
        let table = json!({"metadata": {"name": LeaseKey::Table.name(&ring), "resourceVersion": "7"}});
        let mut bodies = [
            vec![frame(json!({"metadata": {"resourceVersion": "5"}, "items": []}))],
            vec![frame(json!({"type": "ADDED", "object": table})), broken()],
            vec![broken()],
        ]
        .into_iter();
        let seen = requests.clone();
        let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let mut query = request.uri().query().unwrap_or_default().split('&');
            let version = query.find_map(|pair| pair.strip_prefix("resourceVersion="));
            seen.lock().push(version.map_or("list".into(), |version| format!("watch from {version}")));
            let body = StreamBody::new(futures::stream::iter(bodies.next().unwrap()));
            std::future::ready(Ok::<_, Infallible>(http::Response::new(body)))
        });
        let client = LeaseClient::new(kube::Client::new(server, "default"), ring);
        assert!(matches!(client.list_and_watch(drop).await, Err(RingError::Api { verb: "watch", .. })));
        assert_eq!(*requests.lock(), ["list", "watch from 5", "watch from 7"]);
    }
}
