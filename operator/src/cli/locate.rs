//! `shoal locate`: which replica reconciles an object. It reads the Leases, and needs no replica.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use shoal_proto::v1::Key;
use shoal_shard::{Epoch, Identity, Partition};

use super::ObjectQueryArgs;
use super::object::PerObject;
use super::shards::RingQuery;
use super::watch::Query;
use crate::cli::output::table;

#[derive(Serialize)]
struct Location {
    partition: Partition,
    /// Null while the partition is between owners.
    owner: Option<Identity>,
    epoch: Option<Epoch>,
}

struct LocateQuery {
    ring: RingQuery,
    keys: PerObject<Key>,
}

pub async fn run(ObjectQueryArgs { objects, watch, common }: ObjectQueryArgs) -> Result<()> {
    let cluster = common.open().await?;
    let keys = objects.keys(&cluster.client).await?;
    watch.print(LocateQuery { ring: cluster.into(), keys }, common.output).await
}

impl Query for LocateQuery {
    type Answer = PerObject<Location>;

    const POLL: Duration = RingQuery::POLL;

    async fn ask(&mut self) -> Result<Self::Answer> {
        let ring = self.ring.ask().await?;
        let locate = |key: &Key| {
            let partition = Partition::of(&key.group, &key.kind, &key.namespace, &key.name);
            let owner = ring.owner(partition);
            Location {
                partition,
                owner: owner.map(|it| it.member.identity.clone()),
                epoch: owner.map(|it| it.epoch),
            }
        };
        Ok(self.keys.answered_by(self.keys.items.iter().map(locate).collect()))
    }

    fn text(&self, locations: &Self::Answer) -> String {
        let row = |(key, location): (&Key, &Location)| {
            let owner = location.owner.as_ref().map_or_else(|| "<none>".to_owned(), Identity::to_string);
            [key.kind.clone(), key.path(), location.partition.index().to_string(), owner]
        };
        table(["KIND", "OBJECT", "PARTITION", "OWNER"], self.keys.items.iter().zip(&locations.items).map(row))
    }
}
