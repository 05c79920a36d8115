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

use super::{Discovery, ServedResource};
use crate::api::{ApiServer, Request, RequestError};
use crate::cache::Informers;
use crate::object::{Meta, Name, Namespace, Resource, Uid};

/// This is `true` on the APIServices that the API server makes for CRDs.
const AUTOMANAGED: &str = "kube-aggregator.kubernetes.io/automanaged";
const VERBS: [&str; 8] = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];

/// The CRDs that discovery lacked, each with the revision that was read and the resources that it defines.
#[derive(Default)]
pub(super) struct UndiscoveredCrds(HashMap<Uid, (Revision, Vec<ServedResource>)>);

#[derive(Deserialize)]
struct Crd {
    spec: CrdSpec,
    #[serde(default)]
    status: CrdStatus,
}

#[derive(Deserialize)]
struct CrdSpec {
    group: String,
    scope: String,
    versions: Vec<CrdVersion>,
}

#[derive(Deserialize)]
struct CrdVersion {
    name: String,
    served: bool,
    subresources: Option<HashMap<String, IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CrdStatus {
    accepted_names: CrdNames,
    conditions: Option<Vec<CrdCondition>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CrdNames {
    kind: String,
    plural: String,
}

#[derive(Deserialize)]
struct CrdCondition {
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
pub(super) fn served() -> ServedResource {
    ServedResource {
        resource: resource(),
        verbs: VERBS.map(Into::into).into(),
        subresources: Vec::new(),
        is_custom: false,
    }
}

/// Whether the caches show a CRD for `custom`, and no APIService that sends its requests elsewhere.
pub(super) fn is_custom(informers: &Informers, custom: &Resource) -> bool {
    let cached = |resource: Resource, name: Name| {
        Some(informers.get(&resource)?.store.read().get(&Namespace::default(), &name)?.meta().clone())
    };
    let api_service =
        || cached(Resource::of::<APIService>(), format!("{}.{}", custom.version(), custom.group()).into());
    cached(resource(), name_of(custom)).is_some()
        && api_service().is_none_or(|api| api.labels.get(AUTOMANAGED) == Some("true"))
}

/// Whether a live read finds a CRD of that name.
pub(super) async fn exists(api: &ApiServer, name: &Name) -> Result<bool, RequestError> {
    Ok(read(api, name).await?.is_some())
}

async fn read(api: &ApiServer, name: &Name) -> Result<Option<Crd>, RequestError> {
    #[derive(Deserialize)]
    struct CrdList {
        #[serde(deserialize_with = "Option::deserialize")]
        items: Option<Vec<Crd>>,
    }
    // The replica's role has `list` on everything but not `get`, so this lists by name.
    let request = Request::named(&resource(), &Namespace::default(), name);
    let response = api.call(&request).await?;
    Ok(request.parse::<CrdList>(&response)?.items.and_then(|mut items| items.pop()))
}

impl UndiscoveredCrds {
    /// Adds to `discovery` what the cached CRDs serve and it lacks.
    pub async fn complete(
        &mut self,
        discovery: &mut Discovery,
        informers: &Informers,
        api: &ApiServer,
    ) -> Result<(), RequestError> {
        let Some(informer) = informers.get(&resource()) else { return Ok(()) };
        let found: HashSet<_> = discovery.resources().map(|served| name_of(&served.resource)).collect();
        let is_missing = |crd: &&Meta| !found.contains(&crd.name);
        let missing =
            Vec::from_iter(informer.store.read().all().map(|it| it.meta()).filter(is_missing).cloned());
        self.0.retain(|uid, (read, _)| missing.iter().any(|it| it.uid == *uid && it.revision == *read));
        for crd in missing {
            if !self.0.contains_key(&crd.uid) {
                let served = read(api, &crd.name).await?.map(Crd::served).unwrap_or_default();
                self.0.insert(crd.uid.clone(), (crd.revision, served));
            }
            let mut versions = self.0[&crd.uid].1.clone();
            versions.retain(|served| is_custom(informers, &served.resource));
            discovery.add_missing(&versions);
        }
        Ok(())
    }
}

impl Crd {
    /// Its served versions, the preferred one first.
    fn served(self) -> Vec<ServedResource> {
        let Self { spec: CrdSpec { group, scope, mut versions }, status } = self;
        let established =
            |condition: &CrdCondition| condition.kind == "Established" && condition.status == "True";
        let is_established = status.conditions.iter().flatten().any(established);
        versions.retain(|version| version.served && is_established);
        versions
            .sort_by_key(|version| std::cmp::Reverse(kube::core::Version::parse(&version.name).priority()));
        let CrdNames { kind, plural } = &status.accepted_names;
        let served = |version: CrdVersion| ServedResource {
            resource: Resource::new(&group, &version.name, kind, plural, scope == "Namespaced"),
            verbs: VERBS.map(Into::into).into(),
            subresources: version.subresources.into_iter().flatten().map(|(name, _)| name.into()).collect(),
            is_custom: true,
        };
        versions.into_iter().map(served).collect()
    }
}
