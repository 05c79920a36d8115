//! Reads that go to the API server and not to a cache.
//!
//! A controller uses them where a stale cache could do harm, such as before a deletion.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use serde::de::DeserializeOwned;
use shoal_shard::Epoch;

use super::dry_run::DryRun;
use super::expectations::{Expectation, Expectations};
use super::{ClientContext, GatedClient, HeldPartition};
use crate::api::{Failure, Pager, Representation, Request, RequestError};
use crate::cache::{Discovery, Informer, SyncTarget};
use crate::object::decode::{DecodeError, Encoded};
use crate::object::{Kind, Meta, Name, Namespace, Object, Resource, decode};
use crate::trace::SpanHandle;

/// How fresh [`Reader::catch_up`] makes the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheFreshness {
    /// They show all that the key's last owner saw. This is free, except just after the key moved.
    Predecessor,
    /// They show all that has happened so far. This can cost a list of every resource.
    Now,
    /// Each has an open watch, however far that lags, or else shows all that has happened so far. This is free
    /// while the watches work.
    Watching,
}

/// Live, consistent reads under the controller's own credentials. Each costs a request, so use one only
/// where a stale answer would do harm.
pub struct Reader {
    pub(super) context: Arc<ClientContext>,
    pub(super) held: Arc<HeldPartition>,
    pub(super) trace_span: SpanHandle,
    pub(super) dry_run: Option<DryRun>,
}

impl Reader {
    /// The epoch in which this replica got the key; `None` in a dry run.
    pub fn epoch(&self) -> Option<Epoch> {
        self.held.grant().map(|grant| grant.epoch())
    }

    /// Whether the reconcile is a [dry run](crate::ControllerDefinition::supports_dry_run), which must have no side
    /// effect.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// The object as it is now.
    pub async fn get<K: Kind>(
        &self,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Option<Object<K>>, RequestError> {
        let resource = self.served::<K>();
        self.find(Request::get(&resource, namespace, name), |json| decode::object(&resource, json)).await
    }

    /// Like [`Reader::get`], with the replica's own credentials, for a kind that the controller's role may
    /// not read. It is a list by name, as the replica may list all that it caches.
    pub async fn get_as_replica<K: Kind>(
        &self,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Option<Object<K>>, RequestError> {
        let resource = self.served::<K>();
        let request = Request::named(&resource, namespace, name);
        let response = self.send_through(&self.context.as_replica, &request).await?;
        let found = request.parse_page(&response)?.items.pop().map(|item| item.object(&resource));
        found.transpose().map_err(|error| request.malformed(error))
    }

    /// Like [`Reader::get_as_replica`], for all objects of a namespace. `K` may differ from the cache's view.
    pub async fn list_as_replica<K: Kind>(
        &self,
        namespace: &Namespace,
    ) -> Result<Vec<Object<K>>, RequestError> {
        let resource = self.served::<K>();
        let send = async |request: &Request| self.send_through(&self.context.as_replica, request).await;
        Self::pages(send, Request::list(&resource, namespace), |item| item.object(&resource)).await
    }

    /// Creates an object that is never stored, such as a SubjectAccessReview, and decodes the response.
    pub async fn review<T: DeserializeOwned>(
        &self,
        resource: &Resource,
        question: &serde_json::Value,
    ) -> Result<T, RequestError> {
        let mut request = Request::list(resource, &Namespace::default()).create(question);
        request.is_write = false;
        request.parse(&self.send(&request).await?)
    }

    /// The metadata of an object of any resource, as it is now and without annotations.
    pub async fn get_metadata(
        &self,
        resource: &Resource,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Option<Meta>, RequestError> {
        self.find(Request::get(resource, namespace, name).metadata_only(), |json| {
            decode::meta(resource, json)
        })
        .await
    }

    /// The metadata of all objects of a resource in one namespace, as they are now and without annotations.
    pub async fn list_metadata(
        &self,
        resource: &Resource,
        namespace: &Namespace,
    ) -> Result<Vec<Meta>, RequestError> {
        let list = Request::list(resource, namespace);
        Self::list_through(async |request| self.send(request).await, resource, list).await
    }

    /// The `resourceVersion` of a resource's objects as they are now.
    #[doc(hidden)]
    pub async fn list_version(&self, resource: &Resource) -> Result<String, RequestError> {
        let list = Request::list(resource, &Namespace::default()).accepting(Representation::Metadata);
        let request = list.page(1, "");
        Ok(request.parse_page(&self.send(&request).await?)?.metadata.resource_version)
    }

    /// Decodes the response to a GET of any path, given as its segments, for APIs that serve no objects.
    /// A parameter with an empty value is left out.
    pub async fn get_path<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<T, RequestError> {
        let query = query.iter().filter(|(_, value)| !value.is_empty());
        let request =
            query.fold(Request::segments(path), |request, (name, value)| request.query(name, value));
        request.parse(&self.send(&request).await?)
    }

    /// Waits until the cache of `resource` has seen every object that `namespace` holds now.
    ///
    /// It costs a list of that namespace alone, made with the caches' credentials. The cache may still show
    /// objects that are gone.
    pub async fn catch_up_in(&self, resource: &Resource, namespace: &Namespace) -> Result<(), RequestError> {
        let Some(informer) = self.informer(resource) else { return Ok(()) };
        let api = &self.context.as_replica.api;
        let list = Request::list(resource, namespace);
        let objects = Self::list_through(async |request| api.call(request).await, resource, list).await?;
        let newest = objects.iter().map(|object| object.revision).max().unwrap_or_default();
        let mut expectations = Expectations::default();
        expectations.add(informer, Expectation::Revision(newest));
        expectations.settle().await;
        Ok(())
    }

    pub(super) async fn list_through(
        send: impl AsyncFn(&Request) -> Result<Bytes, RequestError>,
        resource: &Resource,
        list: Request,
    ) -> Result<Vec<Meta>, RequestError> {
        Self::pages(send, list.accepting(Representation::Metadata), |item| item.meta(resource)).await
    }

    async fn pages<T>(
        send: impl AsyncFn(&Request) -> Result<Bytes, RequestError>,
        list: Request,
        decode: impl Fn(Encoded<'_>) -> Result<T, DecodeError>,
    ) -> Result<Vec<T>, RequestError> {
        let (mut found, mut pager, mut next) = (Vec::new(), Pager::new(), String::new());
        let send = &send;
        loop {
            let (request, response) =
                pager.fetch(&list, &next, |page| async move { send(&page).await }).await?;
            let page = request.parse_page(&response)?;
            for item in page.items {
                found.push(decode(item).map_err(|error| request.malformed(error))?);
            }
            next = page.metadata.next;
            if next.is_empty() {
                return Ok(found);
            }
        }
    }

    /// What the API server served at most `max_age` ago. Callers share the requests.
    pub async fn discover(&self, max_age: Duration) -> Result<Arc<Discovery>, RequestError> {
        let now = Instant::now();
        self.context.discovery.since(now.checked_sub(max_age).unwrap_or(now)).await
    }

    /// Waits until the caches of [`MetadataCache`](crate::MetadataCache) are fresh enough. It does not wait for
    /// a resource that cannot be listed, unless a controller has a view of it and `with` is `Now`.
    pub async fn catch_up(&self, with: CacheFreshness) -> Result<(), RequestError> {
        let (now, discovery) = (SyncTarget::now(), &self.context.discovery);
        match with {
            CacheFreshness::Watching | CacheFreshness::Predecessor => discovery.current().await?,
            CacheFreshness::Now => discovery.since(now.since).await?,
        };
        loop {
            let informers = self.context.informers().all();
            match with {
                CacheFreshness::Watching => {
                    let unwatched = informers.iter().filter(|informer| !informer.sync_state().watching);
                    join_all(unwatched.map(|informer| informer.sync_to_if_listable(now))).await;
                }
                CacheFreshness::Predecessor => self.held.barrier.wait_for(&informers).await,
                CacheFreshness::Now => {
                    // A gated kind has a view even where no controller that reads it runs.
                    let sync = async |informer: &Arc<Informer>| match informer.is_gated {
                        true => informer.sync_to_if_listable(now).await,
                        false => informer.sync_to_if_served(now).await,
                    };
                    join_all(informers.iter().map(sync)).await;
                }
            }
            // A cache that has moved to another version of its resource has yet to catch up in that one.
            let has_moved = |informer: &Arc<Informer>| {
                let successor = self.context.informers().get(&informer.resource);
                successor.is_some_and(|successor| successor.resource != informer.resource)
            };
            if !informers.iter().any(has_moved) {
                return Ok(());
            }
        }
    }

    /// The resource of `K`, in the version that its cache has found to be served.
    pub(super) fn served<K: Kind>(&self) -> Resource {
        let resource = K::resource();
        K::IS_GATED.then(|| self.informer(&resource)).flatten().map_or(resource, |informer| informer.served())
    }

    /// The informer of `resource`, if the controller reads it.
    pub(super) fn informer(&self, resource: &Resource) -> Option<Arc<Informer>> {
        self.context.reads.get(resource)
    }

    async fn find<T>(
        &self,
        request: Request,
        decode: impl FnOnce(&str) -> serde_json::Result<T>,
    ) -> Result<Option<T>, RequestError> {
        match self.send(&request).await {
            Ok(response) => request.decode(&response, decode).map(Some),
            Err(error) if error.is(Failure::NotFound) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn send(&self, request: &Request) -> Result<Bytes, RequestError> {
        self.send_through(&self.context.as_controller, request).await
    }

    pub(super) async fn send_through(
        &self,
        client: &GatedClient,
        request: &Request,
    ) -> Result<Bytes, RequestError> {
        if let Some(simulator) = &self.context.simulator {
            return simulator.send(request).await;
        }
        match &self.dry_run {
            Some(dry_run) if request.is_write => dry_run.response(request),
            _ => client.send(&self.held, &self.trace_span, request).await,
        }
    }
}
