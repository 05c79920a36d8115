//! All that RBAC grants one user across the cluster, asked for in one request.
//!
//! This only saves requests: a permission that it does not show is checked by a review of its own.

use k8s_openapi::api::authorization::v1::{ResourceRule, SelfSubjectRulesReview};
use serde_json::json;

use super::setup::Permission;
use crate::api::Request;
use crate::object::{Namespace, Resource};

/// What is surely allowed. Anything else may be allowed too, by another authorizer.
#[derive(Default)]
pub(super) struct GrantedRules(Vec<ResourceRule>);

impl GrantedRules {
    pub fn request() -> Request {
        // No namespace can have this name, so only cluster-wide bindings count.
        let question = json!({"spec": {"namespace": "no.such.namespace"}});
        Request::list(&Resource::of::<SelfSubjectRulesReview>(), &Namespace::default()).create(&question)
    }

    /// An incomplete review means that a webhook authorizer may deny what RBAC grants.
    pub fn of(review: SelfSubjectRulesReview) -> Self {
        Self(review.status.filter(|it| !it.incomplete).map(|it| it.resource_rules).unwrap_or_default())
    }

    pub fn grant(&self, Permission { verb, resource, .. }: &Permission) -> bool {
        let (verb, subresource) = (verb.name(), verb.subresource());
        let has = |listed: &[String], wanted: &str| listed.iter().any(|it| it == "*" || it == wanted);
        let path = |plural: &str| format!("{plural}/{subresource}").trim_end_matches('/').to_owned();
        let paths = [path(resource.plural()), path("*")];
        self.0.iter().any(|rule| {
            has(&rule.verbs, verb)
                && has(rule.api_groups.as_deref().unwrap_or_default(), resource.group())
                && paths.iter().any(|path| has(rule.resources.as_deref().unwrap_or_default(), path))
                && rule.resource_names.as_ref().is_none_or(Vec::is_empty)
        })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;

    use super::*;
    use crate::api::Verb;

    #[test]
    fn a_rule_grants_only_what_it_names() {
        let rule = json!({"verbs": ["update"], "apiGroups": ["apps"], "resources": ["deployments"]});
        for (change, subresource, incomplete, expected) in [
            (json!({}), "", false, true),
            (json!({}), "", true, false),
            (json!({}), "status", false, false),
            (json!({"resources": ["deployments/status"]}), "", false, false),
            (json!({"resources": ["deployments/status"]}), "status", false, true),
            (json!({"resources": ["*/scale"]}), "scale", false, true),
            (json!({"resources": ["*/scale"]}), "", false, false),
            (json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]}), "status", false, true),
            (json!({"verbs": ["get"]}), "", false, false),
            (json!({"apiGroups": [""]}), "", false, false),
            (json!({"resourceNames": ["web"]}), "", false, false),
        ] {
            let mut rule = rule.clone();
            rule.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
            let status = json!({"incomplete": incomplete, "resourceRules": [rule], "nonResourceRules": []});
            let rules =
                GrantedRules::of(serde_json::from_value(json!({"spec": {}, "status": status})).unwrap());
            let wanted = Permission::everywhere(Verb::UPDATE.on(subresource), Resource::of::<Deployment>());
            assert_eq!(rules.grant(&wanted), expected, "{change} {subresource:?} {incomplete}");
        }
    }
}
