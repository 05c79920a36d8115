//! What a resource is called, and where the API serves it.

use std::fmt;

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use shoal_shard::ResourceName;

use super::text::{Shared, Text};

/// One version of one resource, such as `apps/v1` `deployments`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Resource(Shared<ResourceInfo>);

#[derive(PartialEq, Eq, Hash)]
struct ResourceInfo {
    group: Text,
    version: Text,
    api_version: Text,
    kind: Text,
    plural: Text,
    namespaced: bool,
}

/// The two scopes that a top-level resource can have.
pub trait Scope {
    /// Whether objects live in namespaces.
    const NAMESPACED: bool;
}

impl Scope for NamespaceResourceScope {
    const NAMESPACED: bool = true;
}

impl Scope for ClusterResourceScope {
    const NAMESPACED: bool = false;
}

impl Resource {
    /// The resource of a `k8s-openapi` type or of a `kube` custom resource.
    pub fn of<T: kube::Resource<DynamicType = (), Scope: Scope>>() -> Self {
        Self::new(&T::group(&()), &T::version(&()), &T::kind(&()), &T::plural(&()), T::Scope::NAMESPACED)
    }

    /// A resource for which there is no type.
    #[doc(hidden)]
    pub fn new(group: &str, version: &str, kind: &str, plural: &str, namespaced: bool) -> Self {
        let api_version = if group.is_empty() { version.into() } else { format!("{group}/{version}").into() };
        let [group, version, kind, plural] = [group, version, kind, plural].map(Text::from);
        Self(ResourceInfo { group, version, api_version, kind, plural, namespaced }.into())
    }

    /// The same resource in another version of its group.
    #[doc(hidden)]
    pub fn in_version(&self, version: &str) -> Self {
        Self::new(self.group(), version, self.kind(), self.plural(), self.is_namespaced())
    }

    /// The API group; empty for the core group.
    pub fn group(&self) -> &Text {
        &self.0.group
    }

    /// The version within the group.
    pub fn version(&self) -> &Text {
        &self.0.version
    }

    /// The `apiVersion` of its objects.
    pub fn api_version(&self) -> &Text {
        &self.0.api_version
    }

    /// The `kind` of its objects.
    pub fn kind(&self) -> &Text {
        &self.0.kind
    }

    /// Its name in URLs and RBAC rules.
    pub fn plural(&self) -> &Text {
        &self.0.plural
    }

    /// Whether its objects live in namespaces.
    pub fn is_namespaced(&self) -> bool {
        self.0.namespaced
    }

    /// Its name across versions, such as `deployments.apps`.
    pub(crate) fn name(&self) -> ResourceName {
        self.to_string().into()
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group().as_str() {
            "" => write!(f, "{}", self.plural()),
            group => write!(f, "{}.{group}", self.plural()),
        }
    }
}

impl fmt::Debug for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
