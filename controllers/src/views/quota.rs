//! ResourceQuotas.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Kind, Resource, SharedList, Text, Whole};

use super::quantity::Quantity;

/// Amounts by their name in a quota, such as `requests.cpu` or `count/jobs.batch`.
pub type ResourceList = BTreeMap<Text, Quantity>;

/// A ResourceQuota.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceQuota {
    /// Its spec.
    pub spec: QuotaSpec,
    /// Its status.
    pub status: QuotaStatus,
}

/// A quota's spec.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuotaSpec {
    /// The limits.
    pub hard: ResourceList,
    scopes: SharedList<Text>,
    scope_selector: Option<ScopeSelector>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ScopeSelector {
    match_expressions: SharedList<Scope>,
}

/// A test that an object must pass to be counted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scope {
    /// What is tested, such as `PriorityClass`.
    pub scope_name: Text,
    operator: Text,
    values: SharedList<Text>,
}

/// A quota's status. Admission enforces this and not the spec, and raises `used` as it admits objects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QuotaStatus {
    /// The limits in force.
    pub hard: ResourceList,
    /// The usage.
    pub used: ResourceList,
}

impl QuotaSpec {
    /// The tests of both `scopes` and `scopeSelector`.
    pub fn scopes(&self) -> Vec<Scope> {
        let plain = self.scopes.iter().map(|name| Scope {
            scope_name: name.clone(),
            operator: "Exists".into(),
            values: SharedList::default(),
        });
        let selected = self.scope_selector.iter().flat_map(|it| it.match_expressions.iter().cloned());
        plain.chain(selected).collect()
    }
}

impl Scope {
    /// Whether an object of that class, or of none, passes.
    pub fn admits(&self, class: Option<&str>) -> bool {
        let listed = || self.values.iter().any(|it| class == Some(it));
        match self.operator.as_str() {
            "In" => listed(),
            "NotIn" => !listed(),
            "Exists" => class.is_some(),
            "DoesNotExist" => class.is_none(),
            _ => false,
        }
    }
}

impl Kind for ResourceQuota {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::ResourceQuota>()
    }
}

impl HasStatus for ResourceQuota {
    type Status = QuotaStatus;

    fn status(&self) -> &QuotaStatus {
        &self.status
    }
}
