//! All that an operator's replicas must be allowed, and no more.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};
use shoal_actors::ControllerDefinition;
use shoal_actors::inspect::Rule;

use super::Installation;
use crate::webhook::{Webhooks, secret_name};

const GROUP: &str = "rbac.authorization.k8s.io";
/// What it takes to follow one object.
const FOLLOW: [&str; 3] = ["get", "list", "watch"];

impl Installation {
    /// The ServiceAccount, its roles and their bindings.
    pub fn rbac(&self, controllers: Vec<ControllerDefinition>, webhooks: &Webhooks) -> Result<Vec<Value>> {
        let (name, home) = (self.name, self.ring.namespace());
        let mut verbs = BTreeMap::<_, BTreeSet<_>>::new();
        for Rule { namespace, group, resource, verb } in ControllerDefinition::rules(controllers)? {
            verbs.entry((namespace.to_string(), group, resource)).or_default().insert(verb);
        }
        let mut by_namespace = BTreeMap::<String, Vec<_>>::new();
        for ((namespace, group, resource), verbs) in verbs {
            by_namespace.entry(namespace).or_default().push(rule(&group, &resource, verbs));
        }
        let everywhere = by_namespace.entry(String::new()).or_default();
        // The admin API asks who its callers are, and what they may do.
        everywhere.push(rule("authentication.k8s.io", "tokenreviews", ["create"]));
        everywhere.push(rule("authorization.k8s.io", "subjectaccessreviews", ["create"]));
        everywhere.push(named(rule("", "configmaps", ["get"]), "extension-apiserver-authentication"));
        for it in webhooks.configurations(&self.ring) {
            everywhere.push(named(rule(it.group, it.plural, [&FOLLOW[..], &["update"]].concat()), &it.name));
        }
        let mut at_home =
            vec![rule("coordination.k8s.io", "leases", ["create", "get", "list", "update", "watch"])];
        if !webhooks.is_empty() {
            // RBAC cannot limit a creation to one name.
            at_home.extend([
                rule("", "secrets", ["create"]),
                named(rule("", "secrets", FOLLOW), &secret_name(&self.ring)),
            ]);
        }

        let account = json!({"name": name, "namespace": home});
        let mut objects = vec![json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})];
        // Two rings of one namespace share the account, and must not replace each other's rules.
        let role =
            if self.ring.name() == name { name.to_owned() } else { format!("{name}:{}", self.ring.name()) };
        let here = json!({"name": role, "namespace": home});
        // With the namespace in its name, an installation never takes over the binding of another.
        let roles = by_namespace.into_iter().map(|(namespace, rules)| match namespace.as_str() {
            "" => ("ClusterRole", json!({"name": format!("{home}:{role}")}), rules),
            _ => ("Role", json!({"name": format!("{home}:{role}"), "namespace": namespace}), rules),
        });
        for (kind, metadata, rules) in roles.chain([("Role", here, at_home)]) {
            let version = format!("{GROUP}/v1");
            objects.push(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules}));
            objects.push(json!({
                "apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata,
                "roleRef": {"apiGroup": GROUP, "kind": kind, "name": metadata["name"]},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": home}],
            }));
        }
        Ok(objects)
    }
}

fn rule(group: &str, resource: &str, verbs: impl serde::Serialize) -> Value {
    json!({"apiGroups": [group], "resources": [resource], "verbs": verbs})
}

fn named(mut rule: Value, name: &str) -> Value {
    rule["resourceNames"] = json!([name]);
    rule
}
