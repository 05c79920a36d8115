//! `shoal shards`: who holds what.

use anyhow::Result;
use jiff::Timestamp;
use shoal_shard::{KcmHolder, MemberView, RingView};

use crate::kubeconfig::Target;
use crate::output::{Format, plain, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

pub async fn run(args: Args) -> Result<()> {
    let ring = shoal_shard::inspect(args.target.client().await?, &args.target.ring()?).await?;
    args.output.print(&ring, |ring| {
        let mut lines = vec![members(ring), String::new()];
        lines.extend(notes(ring).iter().map(|note| plain(note)));
        lines.join("\n")
    })
}

/// The table of members.
pub fn members(ring: &RingView) -> String {
    let row = |member: &MemberView| {
        let state = match (member.ready, member.active) {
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
    // Only what all members run is served, so what any one of them lacks is unserved.
    let mut unserved: Vec<_> =
        ring.members.iter().flat_map(|it| &it.unserved).map(|name| name.as_str()).collect();
    unserved.sort_unstable();
    unserved.dedup();
    if !unserved.is_empty() {
        notes.push(format!("While the ring holds that Lease, nobody runs: {}", unserved.join(", ")));
    }
    notes
}
