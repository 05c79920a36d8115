//! `shoal shards`: who holds what. It reads the Leases, and needs no replica.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use shoal_shard::{KcmHolder, MemberView, RingId, RingView};

use super::CommonArgs;
use super::connect::ClusterConnection;
use super::watch::{Query, WatchFlag};
use crate::cli::output::{plain, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    watch: WatchFlag,
    #[command(flatten)]
    common: CommonArgs,
}

pub(super) struct RingQuery {
    client: kube::Client,
    ring: RingId,
    /// What was read when the connection was made, which is the first answer.
    first: Option<RingView>,
}

pub async fn run(Args { watch, common }: Args) -> Result<()> {
    watch.print(RingQuery::from(common.open().await?), common.output).await
}

impl From<ClusterConnection> for RingQuery {
    fn from(ClusterConnection { client, ring, .. }: ClusterConnection) -> Self {
        Self { client, ring: ring.ring.clone(), first: Some(ring) }
    }
}

impl Query for RingQuery {
    type Answer = RingView;

    /// Each member renews once a second, so a watch of the Leases would bring no less traffic.
    const POLL: Duration = Duration::from_millis(500);

    async fn ask(&mut self) -> Result<RingView> {
        match self.first.take() {
            Some(ring) => Ok(ring),
            None => {
                shoal_shard::inspect(self.client.clone(), &self.ring).await.map_err(super::with_viewer_advice)
            }
        }
    }

    fn text(&self, ring: &RingView) -> String {
        let mut lines = vec![members(ring), String::new()];
        lines.extend(notes(ring).iter().map(|note| plain(note)));
        lines.join("\n")
    }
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
