//! The `rbac` command: all that an operator's replicas must be allowed, and no more.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};
use shoal_actors::{ControllerDefinition, RingId};

#[derive(clap::Args)]
pub struct Args {
    /// The ring's name
    #[arg(long, value_name = "NAME", required = false)]
    ring: String,
    /// The namespace of the ring's Leases and of the ServiceAccount; it must exist
    #[arg(long, value_name = "NAMESPACE", required = false)]
    ring_namespace: String,
}

impl Args {
    pub fn ring(&self) -> Result<RingId> {
        Ok(RingId::new(&self.ring, &self.ring_namespace)?)
    }
}

pub fn objects(name: &str, ring: &RingId, controllers: Vec<ControllerDefinition>) -> Result<Vec<Value>> {
    super::check_ring(ring)?;
    let namespace = ring.namespace();

    let mut verbs: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for [group, resource, verb] in controllers.into_iter().flat_map(ControllerDefinition::rules) {
        verbs.entry((group, resource)).or_default().insert(verb);
    }
    let mut rules: Vec<_> =
        verbs.iter().map(|((group, resource), verbs)| rule(group, resource, verbs)).collect();
    // The admin API asks who its callers are, and what they may do.
    rules.push(rule("authentication.k8s.io", "tokenreviews", ["create"]));
    rules.push(rule("authorization.k8s.io", "subjectaccessreviews", ["create"]));
    let mut client_ca = rule("", "configmaps", ["get"]);
    client_ca["resourceNames"] = json!(["extension-apiserver-authentication"]);
    rules.push(client_ca);
    let leases = rule("coordination.k8s.io", "leases", ["create", "get", "list", "update", "watch"]);

    let here = json!({"name": name, "namespace": namespace});
    // With the namespace in its name, an installation never takes over the binding of another.
    let everywhere = json!({"name": format!("{namespace}:{name}")});
    let mut objects = vec![json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": here})];
    for (kind, metadata, rules) in [("ClusterRole", everywhere, rules), ("Role", here, vec![leases])] {
        const GROUP: &str = "rbac.authorization.k8s.io";
        let version = format!("{GROUP}/v1");
        objects.push(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules}));
        objects.push(json!({
            "apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": GROUP, "kind": kind, "name": metadata["name"]},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        }));
    }
    Ok(objects)
}

fn rule(group: &str, resource: &str, verbs: impl serde::Serialize) -> Value {
    json!({"apiGroups": [group], "resources": [resource], "verbs": verbs})
}
