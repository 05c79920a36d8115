//! Reads that go to the API server and not to a cache.

use std::sync::Arc;

use bytes::Bytes;

use crate::api::{Failure, Request, RequestError};
use crate::object::decode;
use crate::run::{Site, Tenure};
use crate::{Kind, Meta, Name, Namespace, Object, Resource};

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// Live, consistent reads under the controller's own credentials. Each costs a request, so use one only
/// where a stale answer would do harm.
pub struct Reader {
    pub(super) site: Arc<Site>,
    pub(super) tenure: Arc<Tenure>,
}

impl Reader {
    /// The object as it is now.
    pub async fn get<K: Kind>(
        &self,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Option<Object<K>>, RequestError> {
        let resource = K::resource();
        self.find(Request::get(&resource, namespace, name), |json| decode::object(&resource, json)).await
    }

    /// The metadata of an object of any resource, as it is now and without annotations.
    pub async fn meta(
        &self,
        resource: &Resource,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Option<Meta>, RequestError> {
        let mut request = Request::get(resource, namespace, name);
        request.accept = METADATA;
        self.find(request, |json| decode::meta(resource, json)).await
    }

    async fn find<T>(
        &self,
        request: Request,
        decode: impl FnOnce(&str) -> serde_json::Result<T>,
    ) -> Result<Option<T>, RequestError> {
        match self.send(&request).await {
            Ok(answer) => request.decode(&answer, decode).map(Some),
            Err(error) if error.is(Failure::NotFound) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn send(&self, request: &Request) -> Result<Bytes, RequestError> {
        self.site.channel.send(&self.tenure, request).await
    }
}
