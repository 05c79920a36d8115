//! Writes that someone undoes before the watch has shown them.

use anyhow::Result;
use k8s_openapi::api::core::v1::ServiceAccount;
use shoal_harness::{Cluster, until};

use super::proxied::ProxiedCluster;

#[tokio::test]
async fn an_object_that_came_and_went_between_two_lists_is_made_again() -> Result<()> {
    let cluster =
        ProxiedCluster::start(Cluster::sandbox().nodes(0), 1, &["--controllers=serviceaccount"]).await?;
    cluster.start_in(&cluster.slots[0])?;
    cluster.namespace("first").await?;
    cluster.slots[0].proxy.hold_watches("serviceaccounts");
    cluster.namespace("shop").await?;
    cluster.delete::<ServiceAccount>("shop", "default").await?;
    until("a new account", async || cluster.get::<ServiceAccount>("shop", "default").await).await.map(drop)
}
