//! Discovery: which kinds the API server serves, including those that are known only at run time.
//!
//! A kind can be missing from discovery while all its objects exist: its APIService is down, or the API
//! server has not loaded its CRD yet. So nothing here treats a missing kind as deleted.

mod crds;
mod mapper;
mod watcher;

use std::collections::HashMap;

use kube::core::discovery::v2::{APIGroupDiscovery, APIResourceDiscovery};

pub(crate) use self::mapper::is_lower_case_of;
pub(crate) use self::watcher::DiscoveryWatcher;
use crate::api::Verb;
use crate::object::{Resource, Text};

/// One version of a resource, as discovery describes it.
#[derive(Clone, Debug)]
pub struct ServedResource {
    /// The resource.
    pub resource: Resource,
    pub(crate) verbs: Vec<Text>,
    subresources: Vec<Text>,
    is_custom: bool,
}

impl ServedResource {
    /// Whether the API server accepts all of these verbs for it.
    pub fn has_verbs(&self, verbs: &[Verb]) -> bool {
        verbs.iter().all(|verb| self.verbs.iter().any(|it| it == verb.name()))
    }

    /// Whether it has that subresource, such as `scale`.
    pub fn has_subresource(&self, name: &str) -> bool {
        self.subresources.iter().any(|it| it == name)
    }

    /// Whether a CRD is known to define it. If an API server then answers that it has no such resource, it has
    /// yet to load the CRD. This is known only while a controller watches [`MetadataCache`].
    pub fn is_custom(&self) -> bool {
        self.is_custom
    }

    fn new(group: &str, version: &str, found: &APIResourceDiscovery) -> Option<Self> {
        let (kind, plural) = (found.response_kind.as_ref()?.kind.as_ref()?, found.resource.as_ref()?);
        Some(Self {
            resource: Resource::new(
                group,
                version,
                kind,
                plural,
                found.scope.as_deref() == Some("Namespaced"),
            ),
            verbs: found.verbs.iter().map(|verb| verb.as_str().into()).collect(),
            subresources: found
                .subresources
                .iter()
                .filter_map(|it| Some(it.subresource.as_deref()?.into()))
                .collect(),
            is_custom: false,
        })
    }
}

/// What the API server served at one moment. A kind that is missing from it may still have objects.
#[derive(Debug, Default)]
pub struct Discovery {
    /// By group and kind, the preferred version first.
    kinds: HashMap<(Text, Text), Vec<ServedResource>>,
    failed: Vec<Text>,
}

impl Discovery {
    fn new(groups: impl IntoIterator<Item = APIGroupDiscovery>) -> Self {
        let mut discovery = Self::default();
        for group in groups {
            let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
            for version in group.versions {
                let number = version.version.unwrap_or_default();
                if version.freshness.as_deref() == Some("Stale") {
                    discovery.failed.push(format!("{name}/{number}").into());
                    continue;
                }
                for served in
                    version.resources.iter().filter_map(|it| ServedResource::new(&name, &number, it))
                {
                    let id = (served.resource.group().clone(), served.resource.kind().clone());
                    discovery.kinds.entry(id).or_default().push(served);
                }
            }
        }
        discovery.failed.sort();
        discovery
    }

    /// Adds the versions of one kind that is known to be served, unless discovery has it or reports its failure.
    fn add_missing(&mut self, versions: &[ServedResource]) {
        let Some(ServedResource { resource, .. }) = versions.first() else { return };
        if !self.failed.contains(resource.api_version()) {
            let id = (resource.group().clone(), resource.kind().clone());
            self.kinds.entry(id).or_insert_with(|| versions.to_vec());
        }
    }

    fn mark_custom(&mut self, is_custom: impl Fn(&Resource) -> bool) {
        self.kinds.values_mut().flatten().for_each(|it| it.is_custom = is_custom(&it.resource));
    }

    /// Each resource once, in its preferred version, and in no particular order.
    pub fn resources(&self) -> impl Iterator<Item = &ServedResource> {
        self.kinds.values().filter_map(|versions| versions.first())
    }

    /// Every served version of a kind, the preferred one first.
    pub fn versions(&self, group: &str, kind: &Text) -> &[ServedResource] {
        self.kinds.get(&(group.into(), kind.clone())).map_or(&[], Vec::as_slice)
    }

    /// The `group/version` of each API that could not be asked, as when an APIService is down.
    pub fn failed(&self) -> &[Text] {
        &self.failed
    }
}
