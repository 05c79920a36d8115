//! `shoal shards`: who holds what. It reads the Leases, and needs no replica.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use shoal_shard::{KcmHolder, MemberView, RingView};

use super::CommonArgs;
use super::connect::ClusterConnection;
use crate::cli::output::{OutputFormat, emit, plain, table};

/// Each member renews once a second, so a watch of the Leases would bring no less traffic.
const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Go on, and print the ring again whenever it changes
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    common: CommonArgs,
}

pub async fn run(Args { watch, common }: Args) -> Result<()> {
    let ClusterConnection { client, mut ring, .. } = common.open().await?;
    if !watch {
        return common.output.print(&ring, report);
    }
    let mut failing = false;
    loop {
        let text = match common.output {
            OutputFormat::Json => serde_json::to_string(&ring)?,
            OutputFormat::Table => format!("{:.0}\n{}\n", Timestamp::now(), report(&ring)),
        };
        if !emit(&text)? {
            return Ok(());
        }
        let shown = without_renewal_times(&ring);
        while without_renewal_times(&ring) == shown {
            tokio::time::sleep(POLL).await;
            let read = shoal_shard::inspect(client.clone(), &ring.ring).await;
            if let (Err(error), false) = (&read, failing) {
                eprintln!("warning: {}; trying again", plain(&error.to_string()));
            }
            failing = read.is_err();
            ring = read.unwrap_or(ring);
        }
    }
}

/// All but the times of renewal.
fn without_renewal_times(ring: &RingView) -> RingView {
    let mut ring = ring.clone();
    ring.members.iter_mut().for_each(|member| member.renewed = None);
    ring
}

fn report(ring: &RingView) -> String {
    let mut lines = vec![members(ring), String::new()];
    lines.extend(notes(ring).iter().map(|note| plain(note)));
    lines.join("\n")
}

/// The table of members.
pub fn members(ring: &RingView) -> String {
    let row = |member: &MemberView| {
        let state = match (member.ready, member.active) {
            (_, true) if member.drained => "drained, but needed",
            (_, false) if member.drained => "drained",
            (_, true) => "active",
            (true, false) => "standing by",
            (false, false) => "syncing",
        };
        let age = |at| format!("{}s ago", Timestamp::now().duration_since(at).as_secs().max(0));
        [
            member.identity.to_string(),
            state.to_owned(),
            member.partitions.len().to_string(),
            member.address.to_string(),
            member.incarnation.to_string(),
            member.renewed.map_or_else(|| "never".to_owned(), age),
        ]
    };
    table(
        ["REPLICA", "STATE", "PARTITIONS", "ADDRESS", "INCARNATION", "RENEWED"],
        ring.members.iter().map(row),
    )
}

fn notes(ring: &RingView) -> Vec<String> {
    let owned = ring.partitions - ring.unowned.len();
    let mut notes =
        vec![format!("Ring {}: {owned} of {} partitions have an owner.", ring.ring, ring.partitions)];
    match &ring.kcm {
        KcmHolder::Mesh => notes.push("It holds kube-controller-manager's Lease.".into()),
        KcmHolder::Other(holder) => {
            notes.push(format!("kube-controller-manager's Lease is held by {holder}."))
        }
        KcmHolder::Nobody | KcmHolder::Unknown => {}
    }
    let unknown = ring.members.iter().flat_map(|member| &member.kubernetes).filter(|it| !it.is_known);
    notes.extend(BTreeSet::from_iter(unknown.map(|it| {
        format!(
            "Kubernetes {} is newer than {}, the newest that shoal knows. Upgrade shoal, or run `shoal handback`.",
            it.version, it.newest_known
        )
    })));
    notes.extend(ring.members.iter().flat_map(problems));
    let unserved = ring.members.iter().flat_map(|member| &member.unserved);
    let mut unserved: Vec<_> =
        unserved.filter(|name| !ring.controllers.contains(name)).map(|name| name.as_str()).collect();
    unserved.sort_unstable();
    unserved.dedup();
    if !unserved.is_empty() {
        notes.push(format!("While the ring holds that Lease, nobody runs: {}", unserved.join(", ")));
    }
    notes
}

fn problems(member: &MemberView) -> Vec<String> {
    let name = &member.identity;
    let mut notes =
        Vec::from_iter(member.standby.iter().map(|reason| format!("{name} takes no partitions: {reason}.")));
    if !member.differs.is_empty() {
        notes.push(format!("{name} differs from other members in {}.", member.differs.join(", ")));
    }
    let mut waiting = BTreeMap::<_, Vec<_>>::new();
    for (controller, resource) in &member.waiting {
        waiting.entry(resource).or_default().push(controller.as_str());
    }
    for (resource, seconds) in member.lagging.iter().filter(|(resource, _)| !waiting.contains_key(resource)) {
        notes.push(format!("On {name}, the cache of {resource} has lately been up to {seconds}s behind."));
    }
    for (resource, controllers) in waiting {
        notes.push(format!("On {name}, these wait for the cache of {resource}: {}", controllers.join(", ")));
    }
    notes
}
