//! Finds the version in which the API server serves a [gated](crate::Kind::IS_GATED) kind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;

use super::Reflector;
use crate::api::{Representation, Request};
use crate::object::Resource;

impl Reflector {
    /// The most stable version that serves the resource, other than the one that was just found not to.
    pub(super) async fn find_served_version(&self) -> Option<Resource> {
        let unserved = self.informer.served();
        let request = Request::segments(&["apis", unserved.group()]);
        let group: APIGroup = request.parse(&self.api.call(&request).await.ok()?).ok()?;
        for version in group.versions.iter().filter(|it| *unserved.version() != *it.version) {
            let candidate = unserved.in_version(&version.version);
            let list = Request::list(&candidate, &Default::default()).accepting(Representation::Metadata);
            if self.api.call(&list.page(1, "")).await.is_ok() {
                return Some(candidate);
            }
        }
        None
    }
}
