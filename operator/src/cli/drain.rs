//! `shoal drain` and `shoal undrain`: take a replica out of work, and put it back.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shoal_proto::v1::{DrainRequest, UndrainRequest};
use shoal_shard::{MemberView, RingView};

use super::connect::failure;
use super::{CommonArgs, shards};

#[derive(clap::Args)]
pub struct Args {
    /// The replica, as `shards` names it
    replica: String,
    /// How long to wait for the partitions to move; 0 not to wait
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = crate::config::duration::duration)]
    timeout: Duration,
    #[command(flatten)]
    common: CommonArgs,
}

pub async fn run(Args { replica, timeout, common }: Args, drain: bool) -> Result<()> {
    let cluster = common.open().await?;
    let (mut admin, identity) = (cluster.connect().await?.admin, replica.clone());
    match drain {
        true => admin.drain(DrainRequest { identity }).await.map(drop).map_err(failure)?,
        false => admin.undrain(UndrainRequest { identity }).await.map(drop).map_err(failure)?,
    }
    let started = Instant::now();
    loop {
        let ring = shoal_shard::inspect(cluster.client.clone(), &cluster.ring.ring).await?;
        if timeout.is_zero() || has_settled(&ring, &replica, drain) {
            return common.output.print(&ring, shards::members);
        }
        ensure!(
            started.elapsed() < timeout,
            "the partitions have not moved after {timeout:?}; see `shards --watch`"
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn has_settled(ring: &RingView, replica: &str, drained: bool) -> bool {
    let active = ring.members.iter().filter(|it| it.active).count();
    let is_fair =
        |it: &MemberView| it.partitions.len() <= if it.active { ring.partitions.div_ceil(active) } else { 0 };
    let has_applied =
        |it: &MemberView| it.drained == drained && (active == 0 || it.active == (it.ready && !drained));
    let mut named = ring.members.iter().filter(|it| it.identity.as_str() == replica);
    named.all(has_applied) && (active == 0 || ring.unowned.is_empty() && ring.members.iter().all(is_fair))
}
