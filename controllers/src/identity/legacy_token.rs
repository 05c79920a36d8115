//! Invalidates generated token Secrets that have long gone unused, and later deletes them.
//!
//! The counterpart of KCM's `legacy-serviceaccount-token-cleaner-controller`. Unlike KCM, which sweeps daily, it
//! also looks when a token changes, and it lists the namespace's pods live before it acts.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_actors::{
    Absent, Cache, Controller, ControllerDefinition, Deletion, Error, Kind, Meta, Object, Patch, Reader,
    ReconcileRequest, Resource, Slim, Verb, Writer,
};

use super::{after, before};
use crate::Settings;
use crate::views::config_map::{ConfigMap, TOKEN_TRACKING};
use crate::views::secret::{Secret, account_name, belongs_to};
use crate::views::service_account::ServiceAccount;

pub(super) const LAST_USED: &str = "kubernetes.io/legacy-token-last-used";
pub(super) const INVALID_SINCE: &str = "kubernetes.io/legacy-token-invalid-since";
const DAY: Duration = Duration::from_hours(24);

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let period = settings.identity.legacy_token_period;
    ControllerDefinition::new("legacy-serviceaccount-token-cleaner-controller", move |setup| {
        setup.requires::<Secret>(&[Verb::PATCH, Verb::DELETE]);
        let secrets = setup.watches::<Secret>(|change, keys| {
            keys.extend(change.new.filter(|it| it.is_token()).map(|it| it.meta.key()));
        });
        LegacyTokenCleaner { secrets, accounts: setup.reads(), maps: setup.reads(), period }
    })
    .account("legacy-service-account-token-cleaner")
}

/// The names of the Secrets that a pod uses.
#[derive(Debug, Deserialize)]
#[serde(from = "Value")]
pub(super) struct PodSecrets(pub Vec<String>);

impl From<Value> for PodSecrets {
    fn from(pod: Value) -> Self {
        const REFERENCES: [&str; 5] =
            ["imagePullSecrets", "nodePublishSecretRef", "secret", "secretKeyRef", "secretRef"];
        let (mut names, mut open) = (Vec::new(), vec![("", &pod["spec"])]);
        while let Some((field, value)) = open.pop() {
            match value {
                Value::String(name) if field == "secretName" => names.push(name.clone()),
                Value::Array(items) => open.extend(items.iter().map(|item| (field, item))),
                Value::Object(fields) => {
                    names.extend(
                        value["name"].as_str().filter(|_| REFERENCES.contains(&field)).map(Into::into),
                    );
                    open.extend(fields.iter().map(|(field, value)| (field.as_str(), value)));
                }
                _ => {}
            }
        }
        Self(names)
    }
}

impl Kind for PodSecrets {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<core::Pod>()
    }
}

pub(super) struct LegacyTokenCleaner {
    pub secrets: Cache<Secret>,
    pub accounts: Cache<ServiceAccount>,
    pub maps: Cache<ConfigMap>,
    pub period: Duration,
}

/// `E` is the evidence that no pod uses the token.
#[derive(Debug)]
pub(super) enum Step<E = Absent> {
    Wait(Timestamp),
    Invalidate(Meta, String, E),
    Delete(Meta, E),
}

/// The end of a day that is written as `2030-01-31`.
fn end_of(day: &str) -> Option<Timestamp> {
    let start = format!("{day}T00:00:00Z").parse().ok().filter(|_| day.len() == 10)?;
    Some(after(start, DAY))
}

impl LegacyTokenCleaner {
    /// What becomes of the token if no pod uses it.
    fn step_if_unused(&self, request: &ReconcileRequest) -> Option<Step<()>> {
        let secret = self.secrets.at(&request.key).filter(|it| it.is_token() && !it.meta.is_terminating())?;
        let token = &secret.meta;
        let cutoff = before(request.now, self.period);
        if token.created > cutoff {
            return Some(Step::Wait(after(token.created, self.period)));
        }
        // Only a token that its account lists was generated.
        let account = self.accounts.get(&token.namespace, &account_name(token).into())?;
        let tracking = self.maps.get(&"kube-system".into(), &TOKEN_TRACKING.into())?.json().ok()?;
        let long_ago = |day: &str| end_of(day).is_some_and(|end| end <= cutoff);
        let unused =
            long_ago(tracking["data"]["since"].as_str()?) && token.labels.get(LAST_USED).is_none_or(long_ago);
        if !(unused && belongs_to(token, &account.meta) && account.lists(&token.name)) {
            return None;
        }
        match token.labels.get(INVALID_SINCE).and_then(end_of) {
            None => Some(Step::Invalidate(token.clone(), request.now.strftime("%Y-%m-%d").to_string(), ())),
            Some(end) => (end <= cutoff).then(|| Step::Delete(token.clone(), ())),
        }
    }
}

impl Controller for LegacyTokenCleaner {
    /// The evidence that no pod uses the token, if it is due.
    type Facts = Option<Absent>;
    type Plan = Option<Step>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Option<Absent>, Error> {
        if matches!(self.step_if_unused(request), None | Some(Step::Wait(_))) {
            return Ok(None);
        }
        let uses = |pod: &Object<PodSecrets>| pod.0.iter().any(|name| name == request.key.name.as_str());
        let pods = live.list_as_replica::<PodSecrets>(&request.key.namespace).await?;
        if pods.iter().any(uses) {
            return Ok(None);
        }
        // `list_now` fetches each object that its cache lacks. No informer has this view of pods, so pass it the pods
        // just read.
        Ok(live.list_now(&Cache::from_iter(pods), &request.key.namespace, "").await?.none(uses))
    }

    fn plan(&self, request: &ReconcileRequest, unused: Option<Absent>) -> Result<Self::Plan, Error> {
        Ok(self.step_if_unused(request).and_then(|step| match step {
            Step::Wait(time) => Some(Step::Wait(time)),
            Step::Invalidate(token, today, ()) => Some(Step::Invalidate(token, today, unused?)),
            Step::Delete(token, ()) => Some(Step::Delete(token, unused?)),
        }))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Some(Step::Wait(time)) => writer.requeue_at(time),
            Some(Step::Invalidate(token, today, evidence)) => {
                let label = Patch::merge(json!({"metadata": {"labels": {INVALID_SINCE: today}}}));
                writer
                    .destroying_because(format!("it has long gone unused, and is now invalid: {evidence}"))
                    .patch(&token, label.if_unchanged())
                    .await?;
            }
            Some(Step::Delete(token, evidence)) => {
                _ = writer
                    .because(format!("it has long been invalid: {evidence}"))
                    .delete(&token, Deletion::default().if_unchanged())
                    .await?
            }
            // The resync, twice a day, checks again.
            None => {}
        }
        Ok(())
    }
}
