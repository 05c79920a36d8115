//! Finds causes in the words with which the API server refuses a controller's write.

use std::collections::BTreeMap;
use std::time::SystemTime;

use jiff::Timestamp;
use shoal_actors::{Key, inspect};
use shoal_proto::v1::Health::Stuck;
use shoal_proto::v1::{KeyState, KeyStatus};

use super::{Cluster, Diagnosis, Examined, LONG_OVERDUE};

const WEBHOOK_KINDS: [&str; 2] = ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];

/// The reconciles that keep failing, by key. Only a key's owner knows of them.
#[derive(Default)]
pub struct Failures(BTreeMap<Key, Vec<KeyStatus>>);

impl Failures {
    pub(super) fn has(&self, key: &Key) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }
}

impl FromIterator<KeyStatus> for Failures {
    fn from_iter<I: IntoIterator<Item = KeyStatus>>(statuses: I) -> Self {
        let mut failures = Self::default();
        // A first failure is tried again within milliseconds.
        let is_lasting =
            |it: &KeyStatus| it.state() == KeyState::Failing && (it.failures != 1 || it.next_run.is_none());
        for status in statuses.into_iter().filter(is_lasting) {
            let Some(key) = &status.key else { continue };
            let key = inspect::key(&key.group, &key.kind, &key.namespace, &key.name);
            failures.0.entry(key).or_default().push(status);
        }
        failures
    }
}

/// Notes why the reconciles of `key` fail.
pub fn add_failures(key: &Key, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let is_known = diagnosis.shows_refusal;
    for status in cluster.failures.0.get(key).into_iter().flatten() {
        match status.last.as_ref().map(|last| last.error.as_str()).filter(|error| !error.is_empty()) {
            Some(_) if is_known => {}
            Some(error) => add_refusal(key, error, cluster, diagnosis),
            None => {
                // Under a rate limit, hundreds of writes take minutes.
                let since = status
                    .running_since
                    .and_then(|it| Timestamp::try_from(SystemTime::try_from(it).ok()?).ok());
                let health = cluster.health_after(since.unwrap_or(cluster.now), LONG_OVERDUE);
                diagnosis.wait(health, format!("a long reconcile by {} to end", status.controller));
            }
        }
    }
}

/// Notes the refusal that a workload's own status shows, if it shows one.
pub fn add_replica_failure(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    if let Some(failure) = object.condition("ReplicaFailure", "True") {
        diagnosis.shows_refusal = true;
        add_refusal(&object.key(), &failure.message, cluster, diagnosis);
    }
}

fn add_refusal(key: &Key, message: &str, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    if add_quota(key, message, diagnosis).or_else(|| add_webhook(message, cluster, diagnosis)).is_some() {
        return;
    }
    // What comes before names the pod, which is another at each attempt.
    match message.split_once(" is forbidden: ").filter(|_| !key.namespace.is_empty()) {
        Some((_, why)) => {
            let why = format!("{why}{}", missing_reference_hint(key, why, cluster));
            let cause = format!("The API server forbids writes in namespace {}: {why}", key.namespace);
            diagnosis.wait(Stuck, format!("the API server to allow its writes: {why}")).shared(cause);
        }
        None => _ = diagnosis.wait(Stuck, format!("a fault to be mended: {message}")),
    }
}

fn add_quota(key: &Key, message: &str, diagnosis: &mut Diagnosis) -> Option<()> {
    let quota = |name| inspect::key("", "ResourceQuota", &key.namespace, name);
    let (quota, what, id, cause) = if let Some((_, rest)) = message.split_once("exceeded quota: ") {
        let (name, rest) = rest.split_once(", requested: ")?;
        let (requested, rest) = rest.split_once(", used: ")?;
        let (used, rest) = rest.split_once(", limited: ")?;
        let (quota, limit) = (quota(name), rest.split([' ', ';', ']']).next()?.trim_end_matches(','));
        let what = format!(
            "room in {quota}, which allows {limit}; {used} is in use, and it asks for {requested} more"
        );
        let cause = format!("{quota} has no room: it allows {limit}, and {used} is in use");
        (quota, what, "full", cause)
    } else if let Some((_, rest)) = message.split_once("failed quota: ") {
        let (name, demand) = rest.split_once(": ")?;
        let quota = quota(name);
        let (what, cause) = (
            format!("a template that satisfies {quota}: it {demand}"),
            format!("Under {quota}, a pod {demand}"),
        );
        (quota, what, "unmet", cause)
    } else {
        let quota = quota(message.split_once("status unknown for quota: ")?.1.split_once(',')?.0);
        let (what, cause) =
            (format!("the usage of {quota} to be counted"), format!("The usage of {quota} is not counted"));
        (quota, what, "uncounted", cause)
    };
    diagnosis.wait(Stuck, what).shared_as(format!("{quota} {id}"), cause);
    diagnosis.relate(quota);
    Some(())
}

fn add_webhook(message: &str, cluster: &Cluster, diagnosis: &mut Diagnosis) -> Option<()> {
    let quoted_after = |start: &str| message.split_once(start)?.1.split_once('"');
    if let Some((name, error)) = quoted_after("failed calling webhook \"") {
        let error = error.trim_start_matches(": ").trim_start_matches("failed to call webhook: ");
        let webhook = describe_webhook(name, cluster);
        let cause = format!("The {webhook} cannot be called: {error}");
        diagnosis.wait(Stuck, format!("the {webhook} to answer: {error}")).shared_as(webhook, cause);
    } else {
        let (name, why) = quoted_after("admission webhook \"")?;
        let why = why.trim_start_matches(" denied the request").trim_start_matches(':').trim();
        let webhook = describe_webhook(name, cluster);
        let cause = format!("The {webhook} denies writes, as in: {why}");
        // Its message may name the pod, which is another at each attempt.
        let id = format!("{webhook} denies");
        diagnosis.wait(Stuck, format!("the {webhook} to allow its writes: {why}")).shared_as(id, cause);
    }
    Some(())
}

/// The API server names only the webhook, while it is the configuration that one can edit or delete.
fn describe_webhook(name: &str, cluster: &Cluster) -> String {
    let mut known = cluster.webhooks.borrow_mut();
    let describe = || {
        let all = WEBHOOK_KINDS.map(|kind| cluster.list(("admissionregistration.k8s.io", kind), &"".into()));
        let holders = all.into_iter().flatten().map(Examined::from);
        let holders = holders.filter(|it| it.webhooks.iter().any(|webhook| webhook.name == name));
        match Vec::from_iter(holders.map(|it| it.key().to_string())).join(" or ") {
            holders if holders.is_empty() => format!("webhook {name}"),
            holders => format!("webhook {name} of {holders}"),
        }
    };
    known.entry(name.into()).or_insert_with(describe).clone()
}

/// Offers another name, if `message` says that something which a pod names is not found.
pub fn missing_reference_hint(key: &Key, message: &str, cluster: &Cluster) -> String {
    let hint = |kind: &str| {
        let (name, rest) = message.split_once(&format!("{} \"", kind.to_lowercase()))?.1.split_once('"')?;
        let missing = inspect::key("", kind, &key.namespace, name);
        rest.starts_with(" not found").then(|| cluster.namesake_hint(&missing))
    };
    ["ConfigMap", "Secret", "ServiceAccount"].into_iter().find_map(hint).unwrap_or_default()
}
