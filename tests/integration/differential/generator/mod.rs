//! Scenarios made of random user actions and faults of APIs. After each comes a checkpoint, and a look at the
//! objects that no action named.

mod model;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use http::Method;
use k8s_openapi::api::core::v1::{Endpoints, Pod};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use shoal_harness::{deployment, name, replica_set, until};
use shoal_sandbox::annotations::EXIT_CODE;

use self::model::{Action, Id, Kind, Step, Wish, Wishes, api_faults, steps};
use super::normalise::{items, text};
use super::{Scenario, Side, run, setting};
use crate::faults::apis::{ApiFault, Apis};
use crate::faults::bystanders::Bystanders;

const SEEDS: std::ops::Range<u64> = 0..4;
const STEPS: usize = 14;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn random_actions() -> Result<()> {
    let seeds: Vec<_> = match setting::<String>("SHOAL_SEEDS")? {
        Some(text) => {
            parse_seeds(&text).with_context(|| format!("SHOAL_SEEDS={text} is not like 7 or 0..100"))?
        }
        None => SEEDS,
    }
    .collect();
    // Objects stay behind, so a long run gets a fresh pair now and then.
    for batch in seeds.chunks(64) {
        run(batch.iter().map(|&seed| scenario(seed))).await?;
    }
    Ok(())
}

fn parse_seeds(text: &str) -> Option<std::ops::Range<u64>> {
    match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?).filter(|seeds| !seeds.is_empty()),
        None => text.parse().ok().and_then(|seed: u64| Some(seed..seed.checked_add(1)?)),
    }
}

fn scenario(seed: u64) -> Scenario {
    Scenario::new(format!("seed-{seed}"), async move |side: &Side| {
        let mut story = format!("SHOAL_SEEDS={seed}, after");
        // KCM can take the 404 of an unserved kind for its owner's, and so is no oracle under these faults. They
        // strike only shoal, in a namespace that is not compared, and must leave no difference in the other.
        let mut apis = None;
        if !side.replicas().is_empty() {
            apis = Some(Apis::start(side, &format!("{}-apis", side.ns)).await?);
        }
        let mut bystanders = Bystanders::new(side, side.ns);
        for (step, fault) in steps(seed).zip(api_faults(seed)).take(STEPS) {
            story += &format!("\n  {step}");
            story.extend(fault.map(|(fault, _)| format!(", with {fault:?}")));
            let strike = async {
                let Some((apis, (fault, seed))) = apis.as_mut().zip(fault) else { return Ok(()) };
                apis.strike(fault, seed, &[]).await
            };
            tokio::try_join!(act(side, &step), strike).with_context(|| story.clone())?;
            until("the action to take effect", async || realised(side, &step).await)
                .await
                .context(story.clone())?;
            side.checkpoint(&story).await?;
            let lost = bystanders.lost().await.with_context(|| story.clone())?;
            let is_named =
                lost.len() <= step.may_end && lost.iter().all(|object| object.app == step.id.name());
            ensure!(is_named, "{story}\nthese were deleted: {lost:?}");
            if let Some(apis) = &mut apis {
                apis.check().await.with_context(|| story.clone())?;
            }
        }
        let Some(apis) = apis else { return Ok(()) };
        apis.collected().await.context(story)?;
        apis.stop().await
    })
}

fn collection(side: &Side, kind: Kind) -> String {
    let (root, plural) = match kind {
        Kind::Deployment => ("apis/apps/v1", "deployments"),
        Kind::ReplicaSet => ("apis/apps/v1", "replicasets"),
        Kind::ReplicationController => ("api/v1", "replicationcontrollers"),
        Kind::Service => ("api/v1", "services"),
    };
    format!("/{root}/namespaces/{}/{plural}", side.ns)
}

/// The `tier` label that a Service selects; at its last version it selects both tiers.
fn selected_tier(id: Id, service: &Wish) -> Option<u32> {
    (service.version < 2).then_some((id.1 + service.version) % 2)
}

fn manifest(id: Id, wish: &Wish) -> Value {
    let name = id.name();
    let mut object = match id.0 {
        Kind::Deployment => {
            let mut object = deployment(&name, wish.replicas);
            object["spec"]["strategy"]["type"] =
                if wish.variant { "Recreate" } else { "RollingUpdate" }.into();
            object
        }
        Kind::ReplicaSet => replica_set(&name, wish.replicas),
        Kind::ReplicationController => {
            let mut spec = replica_set(&name, wish.replicas)["spec"].take();
            spec["selector"] = json!({"app": name});
            json!({"metadata": {"name": name}, "spec": spec})
        }
        Kind::Service => {
            let mut spec = json!({"selector": {"shop": "yes"}, "ports": [{"port": 80 + wish.version}]});
            if let Some(tier) = selected_tier(id, wish) {
                spec["selector"]["tier"] = tier.to_string().into();
            }
            if wish.variant {
                spec["clusterIP"] = "None".into();
            }
            return json!({"metadata": {"name": name}, "spec": spec});
        }
    };
    let template = &mut object["spec"]["template"];
    template["metadata"]["labels"] = json!({"app": name, "shop": "yes", "tier": id.1.to_string()});
    template["spec"]["containers"][0]["image"] = format!("app.example/app:{}", wish.version).into();
    object
}

async fn act(side: &Side<'_>, &Step { action, id, ref after, .. }: &Step) -> Result<()> {
    let (collection, wanted) = (collection(side, id.0), after.get(&id).map(|wish| manifest(id, wish)));
    let path = format!("{collection}/{}", id.name());
    match action {
        Action::Create => side.request(Method::POST, &collection, wanted.as_ref()).await.map(drop),
        Action::Scale | Action::Edit => {
            let mut patch = wanted.context("no such object")?;
            if id.0 == Kind::Service {
                // A merge patch removes a key only by a null.
                patch["spec"]["selector"]["tier"] = patch["spec"]["selector"]["tier"].clone();
            }
            side.request(Method::PATCH, &path, Some(&patch)).await.map(drop)
        }
        Action::Delete(cascade) => side
            .request(Method::DELETE, &format!("{path}?propagationPolicy={cascade:?}"), None)
            .await
            .map(drop),
        Action::FailPod | Action::DeletePod => {
            // Pods of one image are twins, so both sides lose the same one.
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
async fn realised(side: &Side<'_>, Step { id, after, .. }: &Step) -> Result<()> {
    let wish = after.get(id);
    let list = side.request(Method::GET, &collection(side, id.0), None).await?;
    let object = items(&list["items"]).iter().find(|object| name(object) == id.name());
    ensure!(
        object.is_some() == wish.is_some_and(|wish| !wish.orphaned),
        "{} is there or not, wrongly",
        id.name()
    );
    if let (Some(object), Some(wish), false) = (object, wish, id.0 == Kind::Service) {
        let status = &object["status"];
        let mut counts = vec!["replicas", "availableReplicas"];
        counts.extend((id.0 == Kind::Deployment).then_some("updatedReplicas"));
        let whole =
            counts.iter().all(|count| status[count].as_u64().unwrap_or(0) == u64::from(wish.replicas));
        ensure!(whole && status["observedGeneration"] == object["metadata"]["generation"], "{status}");
    }
    let pods = side.list::<Pod>(side.ns, &format!("app={}", id.name())).await?;
    let phases: Vec<_> = pods.iter().map(|pod| text(&pod["status"]["phase"])).collect();
    let live: Vec<_> = phases.iter().filter(|phase| wish.is_none() || **phase != "Failed").collect();
    ensure!(
        live == vec![&"Running"; wish.map_or(0, |wish| wish.replicas as usize)],
        "the pods are {phases:?}"
    );
    for (&id, service) in after.iter().filter(|(id, _)| id.0 == Kind::Service) {
        endpoints_realised(side, id, service, after).await?;
    }
    Ok(())
}

async fn endpoints_realised(side: &Side<'_>, id: Id, service: &Wish, all: &Wishes) -> Result<()> {
    let selected =
        all.iter().filter(|(other, _)| selected_tier(id, service).is_none_or(|tier| tier == other.1));
    let wanted: usize = selected.map(|(_, wish)| wish.replicas as usize).sum();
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
    let all: Vec<_> = SEEDS.flat_map(|seed| steps(seed).take(STEPS)).collect();
    let actions: BTreeSet<_> = all.iter().map(|step| format!("{:?}", step.action)).collect();
    assert_eq!(actions.len(), 8, "{actions:?}");
    let faults =
        BTreeSet::from_iter(SEEDS.flat_map(|seed| api_faults(seed).take(STEPS).flatten().map(|it| it.0)));
    assert_eq!(faults.len(), ApiFault::ALL.len() - 1, "{faults:?}");
    for kind in Kind::ALL {
        assert!(all.iter().any(|step| step.id.0 == kind && step.action == Action::Edit), "{kind:?}");
    }
}
