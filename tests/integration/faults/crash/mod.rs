//! A crash just before and just after each write of a scenario, compared with an undisturbed run.
//!
//! Each crash point gets its own copy of the scenario, named by a tag. From that point on, the proxy drops the copy's
//! writes. When all copies have reached their points the replica is killed, and its successor must finish them.

mod cloud_and_cleaners;
mod scenarios;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use http::Method;
use shoal_harness::{agent_field, until};
use shoal_sandbox::Signal;
use shoal_sandbox::faults::{ProxiedRequest, ProxyAction};

use self::scenarios::CrashScenario;
use super::end_state::{stable_state, wait_for_state};
use super::proxied::ProxiedCluster;
use super::soak::full_cluster;
use crate::differential::snapshot::SnapshotReader;
use crate::differential::{matches, setting};

/// How many copies run at once, and so share one kill of the replica.
const BATCH: usize = 24;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "it is long; docs/guarantees.md has its command"]
async fn a_crash_at_any_write_leaves_no_trace() -> Result<()> {
    // The variable's former name still works.
    let former = setting("SHOAL_CRASH_PLAYS")?;
    let wanted = setting::<String>("SHOAL_CRASH_SCENARIOS")?.or(former).unwrap_or("*".into());
    let is_wanted =
        |scenario: &&CrashScenario| wanted.split(',').any(|pattern| matches(pattern, scenario.name));
    let (common, dedicated) = (scenarios::all(), cloud_and_cleaners::all());
    let all = || common.iter().chain(&dedicated);
    for pattern in wanted.split(',') {
        ensure!(all().any(|it| matches(pattern, it.name)), "SHOAL_CRASH_SCENARIOS: there is no {pattern:?}");
    }
    let covered = BTreeSet::from_iter(all().flat_map(|it| it.controllers).copied());
    let [common, dedicated] = [&common, &dedicated].map(|list| Vec::from_iter(list.iter().filter(is_wanted)));
    if !common.is_empty() {
        run_scenarios(&full_cluster(1, &["--leader-elect=false"]).await?, &common, &covered).await?;
    }
    if !dedicated.is_empty() {
        run_scenarios(&cloud_and_cleaners::start_cluster().await?, &dedicated, &covered).await?;
    }
    Ok(())
}

/// The name of a copy. It has the form of a bootstrap token's ID, which one scenario needs.
fn tag(copy: usize) -> String {
    format!("cp{copy:04}")
}

async fn run_scenarios(
    cluster: &ProxiedCluster,
    scenarios: &[&CrashScenario],
    covered: &BTreeSet<&str>,
) -> Result<()> {
    cluster.start_in(&cluster.slots[0])?;
    let served = cluster.balanced().await?.controllers;
    let forgotten = Vec::from_iter(
        served.iter().filter(|it| !covered.contains(it.as_str().trim_end_matches("-controller"))),
    );
    ensure!(forgotten.is_empty(), "no scenario has {forgotten:?}");

    let (mut failures, mut copies) = (Vec::new(), 0..);
    let mut next_tag = || tag(copies.next().unwrap_or_default());
    for scenario in scenarios {
        if let Err(error) = crash_everywhere(cluster, scenario, &mut next_tag).await {
            cluster.note(format_args!("{}: {error:#}", scenario.name));
            failures.push(scenario.name);
        }
    }
    ensure!(failures.is_empty(), "{failures:?} failed:\n{}", cluster.timeline());
    Ok(())
}

/// Where the proxy cuts one copy off, and how far that copy has come.
#[derive(Default)]
struct CrashPoint {
    /// The write at which the copy is cut off, counted from 1, and whether that write is applied.
    point: Option<(usize, bool)>,
    writes: usize,
    hit_by: Option<String>,
    ended: bool,
}

type CrashPoints = Arc<Mutex<HashMap<String, CrashPoint>>>;

fn rule(crash_points: CrashPoints, alone: bool) -> impl FnMut(&ProxiedRequest) -> ProxyAction {
    move |call| {
        let is_write = call.method != Method::GET && agent_field(call.user_agent, "partition").is_some();
        let mut crash_points = crash_points.lock().unwrap();
        let concerns = |(tag, _): &(&String, &mut CrashPoint)| {
            alone || call.path.contains(*tag) || call.body.contains(*tag)
        };
        let Some((_, crash_point)) = crash_points.iter_mut().find(concerns).filter(|_| is_write) else {
            return ProxyAction::Pass;
        };
        if crash_point.hit_by.is_some() {
            return ProxyAction::Drop;
        }
        if call.path.contains("/events") {
            return ProxyAction::Pass;
        }
        crash_point.writes += 1;
        let Some((_, applied)) = crash_point.point.filter(|(at, _)| *at == crash_point.writes) else {
            return ProxyAction::Pass;
        };
        crash_point.hit_by =
            Some(format!("{} {} {}", if applied { "after" } else { "before" }, call.method, call.path));
        if applied { ProxyAction::LoseReply } else { ProxyAction::Drop }
    }
}

async fn crash_everywhere(
    cluster: &ProxiedCluster,
    scenario: &CrashScenario,
    tag: &mut impl FnMut() -> String,
) -> Result<()> {
    let (crash_points, baseline, mut reader) = (CrashPoints::default(), tag(), SnapshotReader::new(cluster)?);
    let slot = &cluster.slots[0];
    let perform = async |tag: &str, point| {
        (scenario.set_up)(cluster, tag).await?;
        crash_points.lock().unwrap().insert(tag.into(), CrashPoint { point, ..CrashPoint::default() });
        (scenario.act)(cluster, tag).await
    };
    slot.proxy.set_rule(rule(crash_points.clone(), scenario.alone));
    perform(&baseline, None).await.context("undisturbed")?;
    let expected = stable_state(&mut reader, &baseline).await?;
    let (writes, pods) =
        (crash_points.lock().unwrap()[&baseline].writes, cluster.created("pods", &baseline)?);
    ensure!(writes > 0, "it writes nothing");

    let points = Vec::from_iter((1..=writes).flat_map(|at| [(at, false), (at, true)]));
    let (mut failures, mut crashes) = (Vec::new(), 0);
    for batch in points.chunks(if scenario.alone { 1 } else { BATCH }) {
        crash_points.lock().unwrap().clear();
        slot.proxy.set_rule(rule(crash_points.clone(), scenario.alone));
        let tags = Vec::from_iter(batch.iter().map(|_| tag()));
        let copies = join_all(tags.iter().zip(batch).map(async |(tag, point)| {
            let outcome = perform(tag, Some(*point)).await;
            crash_points.lock().unwrap().entry(tag.clone()).or_default().ended = true;
            outcome
        }));
        let crash = async {
            // A copy may need fewer writes than the undisturbed run.
            until("each copy to reach its point or its end", async || {
                let crash_points = crash_points.lock().unwrap();
                ensure!(
                    crash_points.values().filter(|it| it.ended || it.hit_by.is_some()).count() == tags.len()
                );
                Ok(())
            })
            .await?;
            slot.stop_replica(Signal::Kill).await?;
            slot.proxy.idle().await;
            slot.proxy.heal();
            cluster.start_in(slot)
        };
        let (outcomes, crashed) = tokio::join!(copies, crash);
        crashed?;
        let point = |tag: &str| crash_points.lock().unwrap()[tag].hit_by.clone();
        let mut passed = Vec::new();
        for (tag, outcome) in tags.iter().zip(outcomes) {
            crashes += usize::from(point(tag).is_some());
            // After one failure the other copies are not compared: each would wait for a timeout, mostly for the same
            // cause.
            let outcome = if outcome.is_ok() && failures.is_empty() {
                wait_for_state(&mut reader, tag, &expected, &[]).await
            } else {
                outcome
            };
            match outcome {
                Ok(()) => passed.push(tag),
                Err(error) => failures.push(format!("crash {:?}: {error:#}", point(tag))),
            }
        }
        let audit = cluster.audit()?;
        for tag in passed {
            let made = audit.iter().filter(|it| it.object.namespace == *tag && it.creates("pods")).count();
            failures.extend(
                (made != pods).then(|| format!("crash {:?}: {made} pods were made, not {pods}", point(tag))),
            );
        }
        join_all(tags.iter().map(|tag| scenarios::clean_up(cluster, tag)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
    }
    scenarios::clean_up(cluster, &baseline).await?;
    cluster.note(format_args!(
        "{}: {writes} writes, {crashes} crashes, {} failures",
        scenario.name,
        failures.len()
    ));
    ensure!(failures.is_empty() && crashes > 0, "{}", failures.join("\n"));
    Ok(())
}
