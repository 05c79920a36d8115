//! The writes of a [`Reconciler`](crate::sdk::Reconciler), whose plan holds objects of many types.
//!
//! An apply either names the UID of the child that was read, or can only create. So a stale cache cannot make
//! it take over an object that someone else has just created.

use std::sync::Arc;

use serde_json::Value;

use super::{HeldPartition, Writer};
use crate::api::{ApiServer, Request, RequestError};
use crate::object::{Key, Meta, Resource, decode};

impl Writer {
    pub(crate) fn held(&self) -> &Arc<HeldPartition> {
        &self.live.held
    }

    pub(crate) fn api(&self) -> &ApiServer {
        &self.live.context.as_controller.api
    }

    /// A server-side apply to the object that was `read`. Without one, it can only create.
    pub(crate) async fn apply(
        &self,
        resource: &Resource,
        key: &Key,
        read: Option<&Meta>,
        mut body: Value,
    ) -> Result<(), RequestError> {
        match read {
            Some(read) => body["metadata"]["uid"] = read.uid.as_str().into(),
            // This impossible revision makes the apply conflict if the object exists. A create ignores it.
            None => body["metadata"]["resourceVersion"] = "1".into(),
        }
        let request = Request::get(resource, &key.namespace, &key.name).query("force", true);
        let request = request.patch("application/apply-patch+yaml", &body);
        self.send_whole(resource, read, &request).await.map(drop)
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
