//! What CustomResourceDefinitions say where discovery is silent.
//!
//! An API server that has just started answers discovery before it has loaded its CRDs. The CRDs themselves are in
//! etcd all along, so they tell a resource that is missing for a moment from one that is not served.

use std::collections::{HashMap, HashSet};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use serde::Deserialize;
use serde::de::IgnoredAny;
use shoal_shard::Revision;

use super::{Discovery, Served};
use crate::api::{Api, Page, Request, RequestError};
use crate::cache::Feeds;
use crate::{Meta, Name, Namespace, Resource, Uid};

/// This is `true` on the APIServices that the API server makes for CRDs.
const AUTOMANAGED: &str = "kube-aggregator.kubernetes.io/automanaged";
const VERBS: [&str; 8] = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];

/// The CRDs that discovery lacked, each with the version that was read and what that serves.
#[derive(Default)]
pub(super) struct Definitions(HashMap<Uid, (Revision, Vec<Served>)>);

#[derive(Deserialize)]
struct Definition {
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Spec {
    group: String,
    scope: String,
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    name: String,
    served: bool,
    subresources: Option<HashMap<String, IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    accepted_names: Names,
    conditions: Option<Vec<Condition>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    kind: String,
    plural: String,
}

#[derive(Deserialize)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
}

pub(super) fn resource() -> Resource {
    Resource::of::<CustomResourceDefinition>()
}

/// The name that the CRD of a resource has, if it has one.
pub(super) fn name_of(resource: &Resource) -> Name {
    resource.to_string().into()
}

/// How discovery describes the CRDs themselves, which every API server has.
pub(super) fn served() -> Served {
    Served {
        resource: resource(),
        verbs: VERBS.map(Into::into).into(),
        subresources: Vec::new(),
        is_custom: false,
    }
}

/// Whether the caches show a CRD for `custom`, and no APIService that sends its requests elsewhere.
pub(super) fn is_custom(feeds: &Feeds, custom: &Resource) -> bool {
    let cached = |resource: Resource, name: Name| {
        Some(feeds.get(&resource)?.store.read().get(&Namespace::default(), &name)?.meta().clone())
    };
    let api_service =
        || cached(Resource::of::<APIService>(), format!("{}.{}", custom.version(), custom.group()).into());
    cached(resource(), name_of(custom)).is_some()
        && api_service().is_none_or(|api| api.labels.get(AUTOMANAGED) == Some("true"))
}

/// Whether a live read finds a CRD of that name.
pub(super) async fn exists(api: &Api, name: &Name) -> Result<bool, RequestError> {
    Ok(read(api, name).await?.is_some())
}

async fn read(api: &Api, name: &Name) -> Result<Option<Definition>, RequestError> {
    // The caches' credentials may list everything, and get little.
    let request = Request::list(&resource(), &Namespace::default());
    let request = request.query("fieldSelector", format!("metadata.name={name}"));
    let answer = api.call(&request).await?;
    let page: Page = request.parse(&answer)?;
    page.items.unwrap_or_default().pop().map(|item| request.parse(item.get().as_bytes())).transpose()
}

impl Definitions {
    /// Adds to `discovery` what the cached CRDs serve and it lacks.
    pub async fn complete(
        &mut self,
        discovery: &mut Discovery,
        feeds: &Feeds,
        api: &Api,
    ) -> Result<(), RequestError> {
        let Some(feed) = feeds.get(&resource()) else { return Ok(()) };
        let found: HashSet<_> = discovery.resources().map(|served| name_of(&served.resource)).collect();
        let is_missing = |definition: &&Meta| !found.contains(&definition.name);
        let missing = Vec::from_iter(feed.store.read().all().map(|it| it.meta()).filter(is_missing).cloned());
        self.0.retain(|uid, (read, _)| missing.iter().any(|it| it.uid == *uid && it.revision == *read));
        for definition in missing {
            if !self.0.contains_key(&definition.uid) {
                let served = read(api, &definition.name).await?.map(Definition::served).unwrap_or_default();
                self.0.insert(definition.uid.clone(), (definition.revision, served));
            }
            let mut versions = self.0[&definition.uid].1.clone();
            versions.retain(|served| is_custom(feeds, &served.resource));
            discovery.add_missing(&versions);
        }
        Ok(())
    }
}

impl Definition {
    /// Its served versions, the preferred one first.
    fn served(self) -> Vec<Served> {
        let Self { spec: Spec { group, scope, mut versions }, status } = self;
        let established =
            |condition: &Condition| condition.kind == "Established" && condition.status == "True";
        let is_established = status.conditions.iter().flatten().any(established);
        versions.retain(|version| version.served && is_established);
        versions
            .sort_by_key(|version| std::cmp::Reverse(kube::core::Version::parse(&version.name).priority()));
        let Names { kind, plural } = &status.accepted_names;
        let served = |version: Version| Served {
            resource: Resource::new(&group, &version.name, kind, plural, scope == "Namespaced"),
            verbs: VERBS.map(Into::into).into(),
            subresources: version.subresources.into_iter().flatten().map(|(name, _)| name.into()).collect(),
            is_custom: true,
        };
        versions.into_iter().map(served).collect()
    }
}
