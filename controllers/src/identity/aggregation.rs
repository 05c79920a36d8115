//! Gives each aggregated ClusterRole the rules of the roles that it selects.
//!
//! The counterpart of KCM's `clusterrole-aggregation-controller`, with no deliberate difference.

use std::collections::HashSet;

use k8s_openapi::api::rbac::v1 as rbac;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Index, Kind, Meta, Namespace, Object, Patch,
    ReconcileRequest, Resource, Selector, SharedList, Slim, Terms, Text, Verb, Writer,
};

/// Also its field manager.
const NAME: &str = "clusterrole-aggregation-controller";
const AGGREGATED: Index<()> = Index::new("aggregated");

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ClusterRole {
    aggregation_rule: Option<Aggregation>,
    rules: SharedList<Rule>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Aggregation {
    cluster_role_selectors: SharedList<Selector>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Rule {
    verbs: SharedList<Text>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    api_groups: SharedList<Text>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    resources: SharedList<Text>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    resource_names: SharedList<Text>,
    #[serde(rename = "nonResourceURLs", skip_serializing_if = "<[_]>::is_empty")]
    urls: SharedList<Text>,
}

impl ClusterRole {
    fn selectors(&self) -> impl Iterator<Item = &Selector> {
        self.aggregation_rule.iter().flat_map(|it| it.cluster_role_selectors.iter())
    }
}

impl Kind for ClusterRole {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<rbac::ClusterRole>()
    }

    fn index(role: &Object<Self>, terms: &mut Terms) {
        if role.aggregation_rule.is_some() {
            terms.add(&AGGREGATED, &());
        }
    }
}

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new(NAME, |setup| {
        setup.requires::<ClusterRole>(&[Verb::PATCH, Verb::custom("escalate")]);
        let roles = setup.reads::<ClusterRole>();
        ClusterRoleAggregator(setup.watches::<ClusterRole>(move |change, keys| {
            let concerned = |whole: &Object<ClusterRole>| {
                change.sides().any(|part| {
                    part.meta.name == whole.meta.name
                        || whole.selectors().any(|it| it.matches(&part.meta.labels))
                })
            };
            keys.extend(
                roles.find(&AGGREGATED, &()).iter().filter(|it| concerned(it)).map(|it| it.meta.key()),
            );
        }))
    })
}

pub(super) struct ClusterRoleAggregator(pub Cache<ClusterRole>);

impl Controller for ClusterRoleAggregator {
    type Facts = ();
    type Plan = Option<(Meta, Vec<Rule>)>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let Some(role) = self.0.at(&request.key).filter(|it| it.aggregation_rule.is_some()) else {
            return Ok(None);
        };
        let selected = role.selectors().flat_map(|selector| self.0.select(&Namespace::default(), selector));
        let parts: Vec<_> = selected.filter(|part| part.meta.name != role.meta.name).collect();
        let mut seen = HashSet::new();
        let rules: Vec<_> = parts
            .iter()
            .flat_map(|part| part.rules.iter())
            .filter(|rule| seen.insert(*rule))
            .cloned()
            .collect();
        Ok((rules[..] != role.rules[..]).then(|| (role.meta.clone(), rules)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((role, rules)) = plan else { return Ok(()) };
        let mut body = json!({"apiVersion": role.resource.api_version(), "kind": role.resource.kind(), "metadata": {"name": role.name}});
        if !rules.is_empty() {
            body["rules"] = json!(rules);
        }
        writer
            .because("its rules must be those of the ClusterRoles that it selects")
            .patch(&role, Patch::apply(NAME, body).if_unchanged())
            .await?;
        Ok(())
    }
}
