//! A crash just before and just after each write of a play, compared with the undisturbed play.
//!
//! Each crash point has a copy of the play, with a tag of its own. From its point on, the proxy lets nothing
//! of a copy through. When all have come that far the owner is killed, and its successor finishes them.

mod chores;
mod plays;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use http::Method;
use shoal_harness::{agent_field, until};
use shoal_sandbox::Signal;
use shoal_sandbox::faults::{Call, Fate};

use self::plays::Play;
use super::portrait::{at_rest, converges};
use super::rig::Rig;
use super::soak::full_rig;
use crate::differential::snapshot::Camera;
use crate::differential::{matches, setting};

/// Copies that play at once, and so share a kill.
const BATCH: usize = 24;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "it is long; docs/guarantees.md has its command"]
async fn a_crash_at_any_write_leaves_no_trace() -> Result<()> {
    let wanted = setting::<String>("SHOAL_CRASH_PLAYS")?.unwrap_or("*".into());
    let is_wanted = |play: &&Play| wanted.split(',').any(|pattern| matches(pattern, play.name));
    let (plays, chores) = (plays::all(), chores::all());
    let all = || plays.iter().chain(&chores);
    for pattern in wanted.split(',') {
        ensure!(all().any(|it| matches(pattern, it.name)), "SHOAL_CRASH_PLAYS: there is no {pattern:?}");
    }
    let covered = BTreeSet::from_iter(all().flat_map(|it| it.controllers).copied());
    let [plays, chores] = [&plays, &chores].map(|list| Vec::from_iter(list.iter().filter(is_wanted)));
    if !plays.is_empty() {
        stage(&full_rig(1, &["--leader-elect=false"]).await?, &plays, &covered).await?;
    }
    if !chores.is_empty() {
        stage(&chores::rig().await?, &chores, &covered).await?;
    }
    Ok(())
}

/// It has the form of a bootstrap token's ID.
fn tag(copy: usize) -> String {
    format!("cp{copy:04}")
}

async fn stage(rig: &Rig, plays: &[&Play], covered: &BTreeSet<&str>) -> Result<()> {
    rig.fill(&rig.seats[0])?;
    let served = rig.balanced().await?.controllers;
    let forgotten = Vec::from_iter(
        served.iter().filter(|it| !covered.contains(it.as_str().trim_end_matches("-controller"))),
    );
    ensure!(forgotten.is_empty(), "no play has {forgotten:?}");

    let (mut failures, mut copies) = (Vec::new(), 0..);
    let mut next_tag = || tag(copies.next().unwrap_or_default());
    for play in plays {
        if let Err(error) = crash_everywhere(rig, play, &mut next_tag).await {
            rig.note(format_args!("{}: {error:#}", play.name));
            failures.push(play.name);
        }
    }
    ensure!(failures.is_empty(), "{failures:?} failed:\n{}", rig.timeline());
    Ok(())
}

/// What the proxy does to one copy.
#[derive(Default)]
struct Trap {
    /// The write that springs it, counted from 1, and whether that write is applied.
    point: Option<(usize, bool)>,
    writes: usize,
    sprung_by: Option<String>,
    ended: bool,
}

type Traps = Arc<Mutex<HashMap<String, Trap>>>;

fn rule(traps: Traps, alone: bool) -> impl FnMut(&Call) -> Fate {
    move |call| {
        let is_write = call.method != Method::GET && agent_field(call.user_agent, "partition").is_some();
        let mut traps = traps.lock().unwrap();
        let concerns =
            |(tag, _): &(&String, &mut Trap)| alone || call.path.contains(*tag) || call.body.contains(*tag);
        let Some((_, trap)) = traps.iter_mut().find(concerns).filter(|_| is_write) else { return Fate::Pass };
        if trap.sprung_by.is_some() {
            return Fate::Drop;
        }
        if call.path.contains("/events") {
            return Fate::Pass;
        }
        trap.writes += 1;
        let Some((_, applied)) = trap.point.filter(|(at, _)| *at == trap.writes) else { return Fate::Pass };
        trap.sprung_by =
            Some(format!("{} {} {}", if applied { "after" } else { "before" }, call.method, call.path));
        if applied { Fate::LoseReply } else { Fate::Drop }
    }
}

async fn crash_everywhere(rig: &Rig, play: &Play, tag: &mut impl FnMut() -> String) -> Result<()> {
    let (traps, calm, mut camera) = (Traps::default(), tag(), Camera::new(rig)?);
    let seat = &rig.seats[0];
    let perform = async |tag: &str, point| {
        (play.set_up)(rig, tag).await?;
        traps.lock().unwrap().insert(tag.into(), Trap { point, ..Trap::default() });
        (play.act)(rig, tag).await
    };
    seat.proxy.set_rule(rule(traps.clone(), play.alone));
    perform(&calm, None).await.context("undisturbed")?;
    let expected = at_rest(&mut camera, &calm).await?;
    let (writes, pods) = (traps.lock().unwrap()[&calm].writes, rig.created("pods", &calm)?);
    ensure!(writes > 0, "it writes nothing");

    let points = Vec::from_iter((1..=writes).flat_map(|at| [(at, false), (at, true)]));
    let (mut failures, mut crashes) = (Vec::new(), 0);
    for batch in points.chunks(if play.alone { 1 } else { BATCH }) {
        traps.lock().unwrap().clear();
        seat.proxy.set_rule(rule(traps.clone(), play.alone));
        let tags = Vec::from_iter(batch.iter().map(|_| tag()));
        let copies = join_all(tags.iter().zip(batch).map(async |(tag, point)| {
            let outcome = perform(tag, Some(*point)).await;
            traps.lock().unwrap().entry(tag.clone()).or_default().ended = true;
            outcome
        }));
        let crash = async {
            // A copy may need fewer writes than the undisturbed play.
            until("each copy to reach its point or its end", async || {
                let traps = traps.lock().unwrap();
                ensure!(traps.values().filter(|it| it.ended || it.sprung_by.is_some()).count() == tags.len());
                Ok(())
            })
            .await?;
            seat.vacate(Signal::Kill).await?;
            seat.proxy.idle().await;
            seat.proxy.heal();
            rig.fill(seat)
        };
        let (outcomes, crashed) = tokio::join!(copies, crash);
        crashed?;
        let point = |tag: &str| traps.lock().unwrap()[tag].sprung_by.clone();
        let mut played = Vec::new();
        for (tag, outcome) in tags.iter().zip(outcomes) {
            crashes += usize::from(point(tag).is_some());
            // Each failure takes long to establish, and most have one cause.
            let outcome = if outcome.is_ok() && failures.is_empty() {
                converges(&mut camera, tag, &expected, &[]).await
            } else {
                outcome
            };
            match outcome {
                Ok(()) => played.push(tag),
                Err(error) => failures.push(format!("crash {:?}: {error:#}", point(tag))),
            }
        }
        let audit = rig.audit()?;
        for tag in played {
            let made = audit.iter().filter(|it| it.object.namespace == *tag && it.creates("pods")).count();
            failures.extend(
                (made != pods).then(|| format!("crash {:?}: {made} pods were made, not {pods}", point(tag))),
            );
        }
        join_all(tags.iter().map(|tag| plays::clean_up(rig, tag)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
    }
    plays::clean_up(rig, &calm).await?;
    rig.note(format_args!("{}: {writes} writes, {crashes} crashes, {} failures", play.name, failures.len()));
    ensure!(failures.is_empty() && crashes > 0, "{}", failures.join("\n"));
    Ok(())
}
