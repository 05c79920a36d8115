//! Scenarios made of random user actions and faults of APIs. After each comes a checkpoint, and a look at the
//! objects that no action named.

pub mod inventory;
mod manifests;
mod model;
mod planned;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use http::Method;
use k8s_openapi::api::core::v1::{Endpoints, Pod};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::json;
use shoal_harness::{name, until};
use shoal_sandbox::annotations::EXIT_CODE;

use self::manifests::{collection, manifest, selected_tier};
use self::model::{Action, DesiredObjects, DesiredState, ObjectId, ObjectKind, Step, api_faults, steps};
use super::normalise::{items, text};
use super::{Scenario, Side, run, setting};
use crate::faults::apis::{ApiFault, UnstableApis};
use crate::faults::bystanders::Bystanders;

const SEEDS: std::ops::Range<u64> = 0..4;
const STEPS: usize = 14;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn random_actions() -> Result<()> {
    // Objects stay behind, so a long run gets a fresh pair now and then.
    for batch in Vec::from_iter(seeds(SEEDS)?).chunks(64) {
        run(batch.iter().map(|&seed| scenario(seed))).await?;
    }
    Ok(())
}

/// Those that `SHOAL_SEEDS` names, or else the `usual` ones.
fn seeds(usual: std::ops::Range<u64>) -> Result<std::ops::Range<u64>> {
    let Some(text) = setting::<String>("SHOAL_SEEDS")? else { return Ok(usual) };
    parse_seeds(&text).with_context(|| format!("SHOAL_SEEDS={text} is not like 7 or 0..100"))
}

fn parse_seeds(text: &str) -> Option<std::ops::Range<u64>> {
    match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?).filter(|seeds| !seeds.is_empty()),
        None => text.parse().ok().and_then(|seed: u64| Some(seed..seed.checked_add(1)?)),
    }
}

fn scenario(seed: u64) -> Scenario {
    Scenario::new(format!("seed-{seed}"), async move |side: &Side| {
        let mut history = format!("SHOAL_SEEDS={seed}, after");
        // KCM can take the 404 of an unserved kind for its owner's, and so is no oracle under these faults. They are
        // injected only under shoal, in a namespace that is not compared, and must leave no difference in the other.
        let mut apis = None;
        if !side.replicas().is_empty() {
            apis = Some(UnstableApis::start(side, &format!("{}-apis", side.ns)).await?);
        }
        let mut bystanders = Bystanders::new(side, side.ns);
        for (step, fault) in steps(seed, &ObjectKind::COMPARABLE).zip(api_faults(seed)).take(STEPS) {
            history += &format!("\n  {step}");
            history.extend(fault.map(|(fault, _)| format!(", with {fault:?}")));
            let inject = async {
                let Some((apis, (fault, seed))) = apis.as_mut().zip(fault) else { return Ok(()) };
                apis.inject(fault, seed, &[]).await
            };
            tokio::try_join!(act(side, &step), inject).with_context(|| history.clone())?;
            until("the action to take effect", async || check_converged(side, &step).await)
                .await
                .context(history.clone())?;
            side.checkpoint(&history).await?;
            let lost = bystanders.lost().await.with_context(|| history.clone())?;
            let is_named =
                lost.len() <= step.may_end && lost.iter().all(|object| object.app == step.id.name());
            ensure!(is_named, "{history}\nthese were deleted: {lost:?}");
            if let Some(apis) = &mut apis {
                apis.check().await.with_context(|| history.clone())?;
            }
        }
        let Some(apis) = apis else { return Ok(()) };
        apis.collected().await.context(history)?;
        apis.stop().await
    })
}

async fn act(side: &Side<'_>, &Step { action, id, ref after, .. }: &Step) -> Result<()> {
    let (collection, wanted) =
        (collection(side.ns, id.0), after.get(&id).map(|desired| manifest(id, desired)));
    let path = format!("{collection}/{}", id.name());
    match action {
        Action::Create => side.request(Method::POST, &collection, wanted.as_ref()).await.map(drop),
        Action::Scale | Action::Edit => {
            let mut patch = wanted.context("no such object")?;
            if id.0 == ObjectKind::Service {
                // A merge patch removes a key only by a null.
                patch["spec"]["selector"]["tier"] = patch["spec"]["selector"]["tier"].clone();
            }
            side.request(Method::PATCH, &path, Some(&patch)).await.map(drop)
        }
        Action::Delete(cascade) => side
            .request(Method::DELETE, &format!("{path}?propagationPolicy={cascade:?}"), None)
            .await
            .map(drop),
        Action::Drain => anyhow::bail!("the seeds of this test share their nodes"),
        Action::FailPod | Action::DeletePod => {
            // Pods of one image are interchangeable, so both sides lose an equivalent one.
            let pods = side.list::<Pod>(side.ns, &format!("app={}", id.name())).await?;
            let running = pods.iter().filter(|pod| pod["status"]["phase"] == "Running");
            let pod =
                running.min_by_key(|pod| text(&pod["spec"]["containers"][0]["image"])).context("no pod")?;
            if action == Action::DeletePod {
                side.delete::<Pod>(side.ns, name(pod)).await?;
                return side.wait_gone::<Pod>(side.ns, name(pod)).await;
            }
            side.patch::<Pod>(side.ns, name(pod), &json!({"metadata": {"annotations": {EXIT_CODE: "1"}}}))
                .await?;
            side.wait_for::<Pod>(side.ns, name(pod), "/status/phase", "Failed").await.map(drop)
        }
    }
}

/// Checks a side against the model, so that a checkpoint never compares two managers that have yet to react.
async fn check_converged(side: &Side<'_>, Step { id, after, .. }: &Step) -> Result<()> {
    let desired = after.get(id);
    let list = side.request(Method::GET, &collection(side.ns, id.0), None).await?;
    let object = items(&list["items"]).iter().find(|object| name(object) == id.name());
    ensure!(
        object.is_some() == desired.is_some_and(|desired| !desired.orphaned),
        "{} is there or not, wrongly",
        id.name()
    );
    if let (Some(object), Some(desired), false) = (object, desired, id.0 == ObjectKind::Service) {
        let status = &object["status"];
        let mut counts = vec!["replicas", "availableReplicas"];
        counts.extend((id.0 == ObjectKind::Deployment).then_some("updatedReplicas"));
        let whole =
            counts.iter().all(|count| status[count].as_u64().unwrap_or(0) == u64::from(desired.replicas));
        ensure!(whole && status["observedGeneration"] == object["metadata"]["generation"], "{status}");
    }
    let pods = side.list::<Pod>(side.ns, &format!("app={}", id.name())).await?;
    let phases: Vec<_> = pods.iter().map(|pod| text(&pod["status"]["phase"])).collect();
    let live: Vec<_> = phases.iter().filter(|phase| desired.is_none() || **phase != "Failed").collect();
    ensure!(
        live == vec![&"Running"; desired.map_or(0, |desired| desired.replicas as usize)],
        "the pods are {phases:?}"
    );
    for (&id, service) in after.iter().filter(|(id, _)| id.0 == ObjectKind::Service) {
        check_endpoints(side, id, service, after).await?;
    }
    Ok(())
}

async fn check_endpoints(
    side: &Side<'_>,
    id: ObjectId,
    service: &DesiredState,
    all: &DesiredObjects,
) -> Result<()> {
    let selected =
        all.iter().filter(|(other, _)| selected_tier(id, service).is_none_or(|tier| tier == other.1));
    let wanted: usize = selected.map(|(_, desired)| desired.replicas as usize).sum();
    let endpoints = side.get::<Endpoints>(side.ns, &id.name()).await?;
    let addresses = items(&endpoints["subsets"][0]["addresses"]).len();
    let slices =
        side.list::<EndpointSlice>(side.ns, &format!("kubernetes.io/service-name={}", id.name())).await?;
    let sliced: usize = slices.iter().map(|slice| items(&slice["endpoints"]).len()).sum();
    let whole = !slices.is_empty() && [addresses, sliced] == [wanted; 2];
    ensure!(whole, "{} has {addresses} addresses and {sliced} in slices, not {wanted}", id.name());
    Ok(())
}

#[test]
fn the_usual_seeds_use_every_action_and_kind() {
    let all: Vec<_> = SEEDS.flat_map(|seed| steps(seed, &ObjectKind::COMPARABLE).take(STEPS)).collect();
    let actions: BTreeSet<_> = all.iter().map(|step| format!("{:?}", step.action)).collect();
    assert_eq!(actions.len(), 8, "{actions:?}");
    let faults =
        BTreeSet::from_iter(SEEDS.flat_map(|seed| api_faults(seed).take(STEPS).flatten().map(|it| it.0)));
    assert_eq!(faults.len(), ApiFault::ALL.len() - 1, "{faults:?}");
    for kind in ObjectKind::COMPARABLE {
        assert!(all.iter().any(|step| step.id.0 == kind && step.action == Action::Edit), "{kind:?}");
    }
}
