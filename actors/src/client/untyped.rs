//! The writes of a [`Reconciler`](crate::sdk::Reconciler), whose plan holds objects of many types.
//!
//! An apply either names the version of the child that was read, or can only create. So a stale cache cannot make
//! it take over an object that someone else has just created, or one that has just been orphaned.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{HeldPartition, Writer};
use crate::api::{ApiServer, Request, RequestError, Verb};
use crate::object::{Key, Meta, Resource, decode};

impl Writer {
    pub(crate) fn held(&self) -> &Arc<HeldPartition> {
        &self.live.held
    }

    pub(crate) fn api(&self) -> &ApiServer {
        &self.live.context.as_controller.api
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.live.context.simulator.is_some()
    }

    /// Tells a simulation of work that it leaves out.
    pub(crate) fn note_gap(&self, gap: String) {
        self.live.context.simulator.as_ref().inspect(|simulator| simulator.gaps.lock().push(gap));
    }

    /// A server-side apply to the version that was `read`. Without one, it can only create. Returns what was stored.
    pub(crate) async fn apply(
        &self,
        resource: &Resource,
        key: &Key,
        read: Option<&Meta>,
        mut body: Value,
    ) -> Result<Value, RequestError> {
        read.inspect(|read| body["metadata"]["uid"] = read.uid.as_str().into());
        // The impossible revision 1 makes the apply conflict if the object exists. A create ignores it.
        body["metadata"]["resourceVersion"] = read.map_or(1, |read| read.revision.0).to_string().into();
        let request = Request::get(resource, &key.namespace, &key.name).query("force", true);
        let mut request = request.patch("application/apply-patch+yaml", &body);
        // The history, a dry run and an error then say what it does.
        if read.is_none() {
            request.verb = Verb::CREATE;
        }
        Ok(self.send_whole(resource, read, &request).await?.1)
    }

    /// A POST, which takes no verb but `create`.
    pub(crate) async fn create_named(
        &self,
        resource: &Resource,
        key: &Key,
        body: &Value,
    ) -> Result<(), RequestError> {
        self.send_whole(resource, None, &Request::list(resource, &key.namespace).create(body)).await.map(drop)
    }

    /// The metadata of an object as it is now, with some of its `annotations`. It is a list by name, which any cache of
    /// the kind has the right to.
    pub(crate) async fn live_metadata(
        &self,
        resource: &Resource,
        key: &Key,
        annotations: &[&str],
    ) -> Result<Option<Meta>, RequestError> {
        #[derive(Deserialize)]
        struct List {
            items: Option<Vec<Box<RawValue>>>,
        }
        let request = Request::named(resource, &key.namespace, &key.name).metadata_only();
        let list: List = request.parse(&self.live.send(&request).await?)?;
        let found =
            list.items.iter().flatten().map(|it| decode::annotated_meta(resource, it.get(), annotations));
        let found = found.collect::<Result<Vec<_>, _>>().map_err(|error| request.malformed(error))?;
        Ok(found.into_iter().find(|it| it.name == key.name))
    }

    /// A PUT of `after`, which was made from `before`, the whole JSON of the object that was `read`.
    pub(crate) async fn replace(
        &self,
        read: &Meta,
        subresource: Option<&str>,
        before: Value,
        after: &Value,
    ) -> Result<(Meta, Value), RequestError> {
        let mut request = Request::for_object(read).subresource(subresource).update(after);
        request.before = self.live.is_dry_run().then(|| before.into());
        self.send_whole(&read.resource, Some(read), &request).await
    }

    async fn send_whole(
        &self,
        resource: &Resource,
        read: Option<&Meta>,
        request: &Request,
    ) -> Result<(Meta, Value), RequestError> {
        let response = self.send(resource, read, request).await?;
        let meta = request.decode(&response, |json| decode::meta(resource, json));
        self.note_response(resource, read, request, meta.as_ref().ok());
        Ok((meta?, request.parse(&response)?))
    }
}
