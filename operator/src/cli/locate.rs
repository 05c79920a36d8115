//! `shoal locate`: which replica reconciles an object. It reads the Leases, and needs no replica.

use anyhow::Result;
use serde::Serialize;
use shoal_shard::{Epoch, Identity, Partition};

use super::CommonArgs;
use super::object::ObjectArgs;
use crate::cli::output::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    object: ObjectArgs,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Serialize)]
struct Location {
    partition: Partition,
    /// Null while the partition is between owners.
    owner: Option<Identity>,
    epoch: Option<Epoch>,
}

pub async fn run(Args { object, common }: Args) -> Result<()> {
    let cluster = common.open().await?;
    let key = object.key(&cluster.client).await?;
    let partition = Partition::of(&key.group, &key.kind, &key.namespace, &key.name);
    let owner = cluster.ring.owner(partition);
    let location = Location {
        partition,
        owner: owner.map(|it| it.member.identity.clone()),
        epoch: owner.map(|it| it.epoch),
    };
    common.output.print(&location, |location| {
        let owner = location.owner.as_ref().map_or_else(|| "<none>".to_owned(), Identity::to_string);
        let shown = object.object.unwrap_or_else(|| key.path());
        table(
            ["KIND", "OBJECT", "PARTITION", "OWNER"],
            [[key.kind, shown, partition.index().to_string(), owner]],
        )
    })
}
