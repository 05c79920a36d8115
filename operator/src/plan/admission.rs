//! What the API server would make of the objects that controllers create.
//!
//! One pod of each template, and one claim of each spec, go to the real server as a dry run. Quotas are counted here, since
//! the real server does not know what the simulation has made and deleted.

use serde_json::{Value, json};
use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Namespace, Resource};
use shoal_controllers::charge_quota;

use super::Forecast;
use super::remote::{Scope, Write, is_unauthorized};
use super::server::refusal;
use super::snapshot::{self, CLAIM, NAMESPACE, POD, QUOTA, SERVICE, kind_of, text};

/// The fields of a pod that admission sets, and that quotas and Services go by.
const ADMITTED: [&str; 4] = ["containers", "initContainers", "overhead", "resources"];
/// The fields of a pod that name an object without which admission refuses it.
const REFERENCES: [(&str, (&str, &str)); 4] = [
    ("serviceAccountName", ("", "ServiceAccount")),
    ("serviceAccount", ("", "ServiceAccount")),
    ("priorityClassName", ("scheduling.k8s.io", "PriorityClass")),
    ("runtimeClassName", ("node.k8s.io", "RuntimeClass")),
];
const POD_CREATORS: [(&str, &str); 4] =
    [("apps", "ReplicaSet"), ("apps", "StatefulSet"), ("apps", "DaemonSet"), ("", "ReplicationController")];
const LIMIT_RANGE: (&str, &str) = ("", "LimitRange");
const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";

impl Forecast {
    /// Whether the change itself makes the object of `key`, so that the real server does not have it.
    pub(super) fn is_new(&self, key: &Key) -> bool {
        self.snapshot.is_changed(key) && self.snapshot.original(key).is_none()
    }

    /// Edits a new pod or claim as admission would, or refuses it.
    pub(super) async fn admit(
        &mut self,
        resource: &Resource,
        key: &Key,
        object: &mut Value,
    ) -> Result<(), Value> {
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let template = match kind_of(key) {
            POD => {
                json!([metadata["ownerReferences"][0]["uid"], metadata["labels"]["controller-revision-hash"]])
            }
            CLAIM => json!([key.namespace, spec]),
            _ => return Ok(()),
        };
        if !self.admitted.contains_key(&template.to_string()) {
            let answer = self.dry_run_like(resource, key, object).await;
            self.admitted.insert(template.to_string(), answer);
        }
        let admitted = self.admitted[&template.to_string()].clone()?;
        object["status"] = json!({"phase": "Pending"});
        if kind_of(key) == POD {
            ADMITTED
                .iter()
                .filter(|it| !admitted[it].is_null())
                .for_each(|it| object["spec"][it] = admitted[it].clone());
            return Ok(());
        }
        object["metadata"]["finalizers"] = json!(["kubernetes.io/pvc-protection"]);
        if admitted.is_object() {
            object["spec"] = admitted;
        } else if object["spec"]["storageClassName"].is_null() {
            self.load_storage().await;
            let is_default = |class: &Value| class["metadata"]["annotations"][DEFAULT_CLASS] == "true";
            let default = self
                .snapshot
                .list(snapshot::CLASS, &Namespace::default())
                .map(snapshot::json)
                .find(is_default);
            object["spec"]["storageClassName"] =
                default.map_or(Value::Null, |class| class["metadata"]["name"].clone());
        }
        Ok(())
    }

    /// The spec that the real server gives an object like this one; null if it cannot tell.
    async fn dry_run_like(&mut self, resource: &Resource, key: &Key, object: &Value) -> Result<Value, Value> {
        let namespace = key.namespace.as_str();
        if self.is_new(&snapshot::key(NAMESPACE, "", namespace)) {
            self.remote.note_gap(format!("cannot ask what admission says to {resource} in namespace {namespace}, which does not exist yet"));
            return Ok(Value::Null);
        }
        let (labels, annotations) = (&object["metadata"]["labels"], &object["metadata"]["annotations"]);
        let prefix = object["metadata"]["generateName"]
            .as_str()
            .map_or_else(|| format!("{}-", key.name), str::to_owned);
        let mut probe = json!({
            "apiVersion": resource.api_version(), "kind": resource.kind(), "spec": object["spec"],
            "metadata": {"generateName": prefix, "labels": labels, "annotations": annotations},
        });
        // A policy may refuse a pod without an owner. To block the owner's deletion would take a further right.
        let owners =
            snapshot::items(&object["metadata"]["ownerReferences"]).iter().cloned().map(|mut owner| {
                owner["blockOwnerDeletion"] = false.into();
                owner
            });
        probe["metadata"]["ownerReferences"] = owners.collect();
        for (field, kind) in REFERENCES {
            let named = snapshot::key(
                kind,
                if kind.0.is_empty() { namespace } else { "" },
                text(&probe["spec"][field]),
            );
            if self.is_new(&named) {
                probe["spec"][field] = Value::Null;
            }
        }
        match self.remote.dry_run(resource, namespace, Write::Create(&probe)).await {
            Ok(mut admitted) => Ok(admitted["spec"].take()),
            Err(status) if is_unauthorized(&status) => {
                self.remote.note_gap(format!("cannot ask what admission says to {resource} in namespace {namespace}: this user may not create them"));
                Ok(Value::Null)
            }
            Err(status) if self.is_left_to_the_count(namespace, &status).await => {
                if self.has_limit_range(namespace).await {
                    self.remote.note_gap(format!("cannot learn the defaults of a LimitRange in namespace {namespace}, while a quota refuses {resource}"));
                }
                Ok(Value::Null)
            }
            Err(status) => Err(status),
        }
    }

    async fn has_limit_range(&mut self, namespace: &str) -> bool {
        self.load(LIMIT_RANGE, namespace, Scope::All).await;
        self.snapshot.list(LIMIT_RANGE, &namespace.into()).next().is_some()
    }

    /// Whether the real server refused for a quota whose state in the simulation decides. Quotas are checked last, so all else passed.
    pub(super) async fn is_left_to_the_count(&mut self, namespace: &str, status: &Value) -> bool {
        let named_after = |words| text(&status["message"]).split_once(words)?.1.split([',', ':']).next();
        let is_edited = |name| {
            let quota = snapshot::key(QUOTA, namespace, name);
            let [old, new] = [self.snapshot.original(&quota), self.snapshot.get(&quota)]
                .map(|it| it.map(|it| snapshot::json(it)["spec"].take()));
            old != new
        };
        let is_replaced = named_after("failed quota: ").is_some_and(is_edited);
        let is_full = named_after("exceeded quota: ").is_some();
        is_replaced || is_full && self.load(QUOTA, namespace, Scope::All).await
    }

    /// The quotas of an object's namespace as they would be after its change, each with its refusal of that, if any.
    async fn charged_quotas(
        &mut self,
        resource: &Resource,
        change: [Option<&Value>; 2],
    ) -> Vec<(Key, Value, Option<String>)> {
        let namespace =
            change.iter().flatten().map(|it| text(&it["metadata"]["namespace"])).next().unwrap_or_default();
        if namespace.is_empty() || resource.kind() == "Lease" {
            return Vec::new();
        }
        self.load(QUOTA, namespace, Scope::All).await;
        let (namespace, version) = (namespace.into(), self.simulation.version());
        let charged = self.snapshot.list(QUOTA, &namespace).map(|quota| {
            let mut json = snapshot::json(quota);
            let refusal = charge_quota(&mut json, resource, change, version);
            (quota.meta().key(), json["status"].take(), refusal)
        });
        charged.collect()
    }

    /// Fails as the API server would, if a quota has no room for the change.
    pub(super) async fn check_quotas(
        &mut self,
        resource: &Resource,
        old: Option<&Value>,
        new: &Value,
    ) -> Result<(), Value> {
        let refused = self
            .charged_quotas(resource, [old, Some(new)])
            .await
            .into_iter()
            .find_map(|(key, _, why)| Some((key, why?)));
        // A LimitRange would fill in what the pod does not specify.
        if refused.as_ref().is_some_and(|(_, why)| why.starts_with("failed quota"))
            && self.has_limit_range(text(&new["metadata"]["namespace"])).await
        {
            return Ok(());
        }
        refused.map_or(Ok(()), |(key, why)| {
            Err(refusal(
                403,
                "Forbidden",
                &key,
                format!("{resource} {} is forbidden: {why}", new["metadata"]["name"]),
            ))
        })
    }

    /// Brings the usage of quotas up to date with a change.
    pub(super) async fn charge(&mut self, resource: &Resource, change: [Option<&Value>; 2]) {
        if resource.kind() != QUOTA.1 {
            for (quota, status, _) in self.charged_quotas(resource, change).await {
                Box::pin(self.edit(&quota, json!({"status": status}))).await;
            }
        }
    }

    /// Queues the workloads that lack pods where a quota's room has changed, as their controllers keep trying. Says whether
    /// there were any.
    pub(super) async fn retry_refused(&mut self) -> bool {
        let room = |quota: Option<&InspectedObject>| {
            quota.map(snapshot::json).map(|mut it| [it["spec"].take(), it["status"]["used"].take()])
        };
        let quotas = self.snapshot.changed().filter(|(key, ..)| kind_of(key) == QUOTA);
        let changed = quotas.filter(|(_, old, new)| old.is_some() && room(*old) != room(*new));
        let mut is_any = false;
        for namespace in Vec::from_iter(changed.map(|(key, ..)| key.namespace.clone())) {
            if !self.reached.insert(snapshot::key(QUOTA, &namespace, "")) {
                continue;
            }
            for kind in POD_CREATORS {
                self.load(kind, &namespace, Scope::All).await;
                for workload in
                    self.snapshot.list(kind, &namespace).filter(|it| lacks_pods(&snapshot::json(it)))
                {
                    let key = workload.meta().key();
                    if !self.snapshot.is_changed(&key) {
                        self.already_stalled.extend(
                            self.snapshot
                                .workload_of(workload.meta())
                                .filter(|it| !self.snapshot.is_changed(it)),
                        );
                        self.already_stalled.insert(key);
                    }
                    self.simulation.queue(workload.meta());
                    is_any = true;
                }
            }
        }
        is_any
    }

    /// Puts the limits of a quota in force, and counts the usage anew if it has limits that were not counted before.
    pub(super) async fn enforce(&mut self, key: &Key) {
        let Some(mut quota) = self.snapshot.get(key).map(snapshot::json) else {
            return;
        };
        let names = Vec::from_iter(
            quota["spec"]["hard"].as_object().into_iter().flat_map(|hard| hard.keys().cloned()),
        );
        if names.iter().any(|name| quota["status"]["used"][name].is_null()) {
            quota["status"]["used"] = names.iter().map(|name| (name, "0")).collect();
            let counted =
                self.simulation.discovery().resources().map(|it| it.resource.clone()).filter(|resource| {
                    let plain = [POD, CLAIM, SERVICE].contains(&(resource.group(), resource.kind()));
                    resource.is_namespaced()
                        && (plain
                            || names.iter().any(|it| it.trim_start_matches("count/") == resource.to_string()))
                });
            for resource in Vec::from_iter(counted) {
                let kind = (resource.group().as_str(), resource.kind().as_str());
                self.load(kind, &key.namespace, Scope::All).await;
                for object in self.snapshot.list(kind, &key.namespace).map(snapshot::json) {
                    charge_quota(&mut quota, &resource, [None, Some(&object)], self.simulation.version());
                }
            }
        }
        self.edit(key, json!({"status": {"hard": quota["spec"]["hard"], "used": quota["status"]["used"]}}))
            .await;
    }
}

fn lacks_pods(workload: &Value) -> bool {
    let status = &workload["status"];
    let [has, wants] = match workload["spec"].get("replicas") {
        Some(replicas) => [&status["replicas"], replicas],
        None => [&status["currentNumberScheduled"], &status["desiredNumberScheduled"]],
    };
    has.as_u64().unwrap_or(0) < wants.as_u64().unwrap_or(0)
}
