//! Keeps a claim while a pod holds it, and says whether it is in use.

use jiff::Timestamp;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Key, LiveList, Meta, Object, Reader, ReconcileRequest,
    Setup, Verb, Writer,
};

use super::unused_claims::{self, UNUSED_CLAIMS, change_of_use};
use super::{Step, Steps, execute, is_held, lacks, protect};
use crate::features::{FeatureGates, Gate};
use crate::storage::Claim;
use crate::views::claim::{IN_DELETION, PersistentVolumeClaim};
use crate::views::pod::Pod;
use crate::views::pod_claims::{USING_CLAIM, Volume, needs_volumes};

const CLAIM_FINALIZER: &str = "kubernetes.io/pvc-protection";
/// The deleted claims of a namespace are one key, so that they share a list of its pods.
const DELETED_CLAIMS: &str = "DeletedClaims";

pub fn claim_definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("persistentvolumeclaim-protection-controller", move |setup| {
        setup.requires::<PersistentVolumeClaim>(&[Verb::UPDATE]);
        let claims = setup.watches::<PersistentVolumeClaim>(|change, keys| {
            for claim in change.new.map(|claim| &claim.meta).into_iter() {
                keys.extend(lacks(claim, CLAIM_FINALIZER).then(|| claim.key()));
                keys.extend(
                    is_held(claim, CLAIM_FINALIZER).then(|| Key::synthetic(DELETED_CLAIMS, &claim.namespace)),
                );
            }
        });
        let pods = setup.watches::<Pod>(|change, keys| {
            let left = change.old.filter(|_| change.alters(|pod| pod.meta.grace_seconds));
            let left = left.filter(|pod| !pod.spec.volumes.is_empty());
            keys.extend(left.map(|pod| Key::synthetic(DELETED_CLAIMS, &pod.meta.namespace)));
        });
        let protection = PvcProtection { claims, pods, gates };
        protection.watch_use(setup);
        protection
    })
    .account("pvc-protection-controller")
}

#[derive(Clone)]
struct PvcProtection {
    claims: Cache<PersistentVolumeClaim>,
    pods: Cache<Pod>,
    gates: FeatureGates,
}

/// The gate of the condition `Unused`.
const REPORTS_USE: Gate = Gate::PersistentVolumeClaimUnusedSinceTime;

impl PvcProtection {
    fn watch_use(&self, setup: &mut Setup) {
        let (gates, features) = (self.gates, self.gates.live(setup));
        setup.requires_if::<PersistentVolumeClaim>(Verb::UPDATE_STATUS, move |it| {
            gates.at(it).has(REPORTS_USE)
        });
        let (pods, is_on) = (self.pods.clone(), move || features().has(REPORTS_USE));
        let is_on_now = is_on.clone();
        setup.watches::<PersistentVolumeClaim>(move |change, keys| {
            keys.extend(
                change.new.filter(|_| is_on_now()).and_then(|claim| unused_claims::key(claim, &pods)),
            );
        });
        let Self { claims, pods, .. } = self.clone();
        setup.watches::<Pod>(move |change, keys| {
            let changed = change.sides().next().filter(|pod| !pod.spec.volumes.is_empty() && is_on());
            let Some(pod) = changed.filter(|_| change.alters(needs_volumes)) else { return };
            let names = pod.spec.volumes.iter().filter_map(|volume| volume.claim_name(&pod.meta));
            let named = names.filter_map(|name| claims.get(&pod.meta.namespace, &name));
            keys.extend(named.filter_map(|claim| unused_claims::key(&claim, &pods)));
        });
    }

    /// The claims of the key that call for a live list of pods.
    fn in_doubt(&self, request: &ReconcileRequest) -> Vec<Claim> {
        match request.key.kind.as_str() {
            DELETED_CLAIMS => self.unused(&request.key),
            UNUSED_CLAIMS if self.gates.of(request).has(REPORTS_USE) => {
                let mut claims = self.claims.in_namespace(&request.key.name.as_str().into());
                claims.retain(|claim| change_of_use(claim, &self.pods) == Some(true));
                claims
            }
            _ => Vec::new(),
        }
    }

    /// The deleted claims of the key's namespace that no cached pod holds.
    fn unused(&self, key: &Key) -> Vec<Claim> {
        let mut claims = self.claims.find(&IN_DELETION, &key.name);
        claims.retain(|claim| is_held(&claim.meta, CLAIM_FINALIZER) && !self.seems_used(&claim.meta));
        claims
    }

    fn seems_used(&self, claim: &Meta) -> bool {
        let pods = self.pods.find(&USING_CLAIM, &(claim.namespace.clone(), claim.name.clone()));
        pods.iter().any(|pod| holds(pod, claim))
    }
}

fn report_use(claim: Claim, is_unused: bool, now: Timestamp) -> (Claim, Step) {
    let mut conditions = claim.status.conditions.clone();
    conditions.replace_in_place(unused_claims::condition(is_unused, now));
    (claim, Step::SetConditions(conditions))
}

/// A pod holds a claim from its scheduling until it is gone; its own ephemeral one, until it has shut down.
fn holds(pod: &Object<Pod>, claim: &Meta) -> bool {
    let shut_down = pod.meta.is_terminating() && pod.meta.grace_seconds == Some(0);
    let holds = |it: &Volume| it.uses(&pod.meta, claim) && (matches!(it, Volume::Claim(_)) || !shut_down);
    pod.spec.node_name.is_some() && pod.spec.volumes.iter().any(holds)
}

impl Controller for PvcProtection {
    /// The claims that seemed unused, and the pods of their namespace as they were after that.
    type Facts = Option<(Vec<Claim>, LiveList<Pod>)>;
    type Plan = Steps<PersistentVolumeClaim>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        let unused = self.in_doubt(request);
        if unused.is_empty() {
            return Ok(None);
        }
        Ok(Some((unused, live.list_now(&self.pods, &request.key.name.as_str().into(), "").await?)))
    }

    fn plan(&self, request: &ReconcileRequest, facts: Self::Facts) -> Result<Self::Plan, Error> {
        let Some((unused, pods)) = facts else {
            let mut steps = protect(&self.claims, &request.key, CLAIM_FINALIZER);
            let claim = self
                .claims
                .at(&request.key)
                .filter(|_| steps.is_empty() && self.gates.of(request).has(REPORTS_USE));
            let used = claim.filter(|claim| change_of_use(claim, &self.pods) == Some(false));
            steps.extend(used.map(|claim| report_use(claim, false, request.now)));
            return Ok(steps);
        };
        if request.key.kind == UNUSED_CLAIMS {
            let confirmed = unused
                .into_iter()
                .filter(|claim| pods.none(|pod| unused_claims::uses(pod, &claim.meta)).is_some());
            return Ok(confirmed.map(|claim| report_use(claim, true, request.now)).collect());
        }
        let remove = |claim: Claim| {
            let evidence = pods.none(|pod| holds(pod, &claim.meta))?;
            (!self.seems_used(&claim.meta)).then_some((claim, Step::RemoveUnused(evidence)))
        };
        Ok(unused.into_iter().filter_map(remove).collect())
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        execute(plan, CLAIM_FINALIZER, writer).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::storage::fixtures::*;
    use crate::storage::protection::tests::held;
    use crate::testing::{merged, object, time};

    #[test]
    fn a_claim_is_held_by_a_scheduled_pod_whether_or_not_the_cache_shows_it() {
        let shut_down = |pod| deleted(merged(pod, json!({"metadata": {"deletionGracePeriodSeconds": 0}})));
        let ephemeral = || spec(pod("p", Some("a")), json!({"volumes": [{"name": "data", "ephemeral": {}}]}));
        let cases = [
            (claim("c", "1"), pod("p", Some("a")), 0),
            (claim("c", "1"), phase(pod("p", Some("a")), "Succeeded"), 0),
            (claim("c", "1"), shut_down(pod("p", Some("a"))), 0),
            (claim("c", "1"), pod("p", None), 1),
            (claim("other", "1"), pod("p", Some("a")), 1),
            (owned(claim("p-data", "1"), "p"), ephemeral(), 0),
            (owned(claim("p-data", "1"), "p"), shut_down(ephemeral()), 1),
            (claim("p-data", "1"), ephemeral(), 1),
        ];
        let request = ReconcileRequest::new(Key::synthetic(DELETED_CLAIMS, "shop"), time(0));
        for (claim, pod, writes) in cases {
            for [cached, live] in [[Some(pod.clone()), None], [None, Some(pod.clone())]] {
                let claims = PvcProtection {
                    claims: cache([held(claim.clone(), CLAIM_FINALIZER)]),
                    pods: cache(cached),
                    gates: FeatureGates::default(),
                };
                let facts = (claims.unused(&request.key), LiveList::assumed(live.map(object)));
                let plan = claims.plan(&request, Some(facts)).unwrap();
                assert_eq!(plan.len(), writes, "{claim} {pod}");
            }
        }
    }

    #[test]
    fn from_1_37_a_bound_claim_says_whether_it_is_unused() {
        let marked = |status| {
            merged(bound_claim(), json!({"status": {"conditions": [{"type": "Unused", "status": status}]}}))
        };
        let (user, ended) = (Some(pod("p", None)), Some(phase(pod("p", Some("a")), "Succeeded")));
        // The version, the claim, the cached pod and the live one; then the reason that is written.
        let cases = [
            (37, bound_claim(), &None, &None, "NoPodsUsingPVC"),
            (37, marked("False"), &ended, &ended, "NoPodsUsingPVC"),
            (37, marked("False"), &None, &user, ""),
            (37, marked("True"), &None, &None, ""),
            (37, marked("True"), &user, &None, "PodUsingPVC"),
            (37, marked("False"), &user, &user, ""),
            (37, claim("c", "1"), &None, &None, ""),
            (36, bound_claim(), &None, &None, ""),
            (36, bound_claim(), &user, &user, ""),
        ];
        for (minor, claim, cached, live, expected) in cases {
            let claims =
                cache([merged(claim.clone(), json!({"metadata": {"finalizers": [CLAIM_FINALIZER]}}))]);
            let protection =
                PvcProtection { claims, pods: cache(cached.clone()), gates: FeatureGates::default() };
            let steps = unused_claims::key(&protection.claims.all()[0], &protection.pods).map(|key| {
                let request =
                    ReconcileRequest::new(key, time(0)).on(shoal_actors::KubernetesVersion::v1(minor));
                let in_doubt = Some(protection.in_doubt(&request)).filter(|claims| !claims.is_empty());
                protection
                    .plan(&request, in_doubt.map(|it| (it, LiveList::assumed(live.clone().map(object)))))
                    .unwrap()
            });
            let written = match steps.as_deref() {
                Some([(_, Step::SetConditions(conditions))]) => {
                    conditions.get("Unused").unwrap().reason.as_deref().unwrap()
                }
                _ => "",
            };
            assert_eq!(written, expected, "{minor} {claim} {cached:?} {live:?}");
        }
    }
}
