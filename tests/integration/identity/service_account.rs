use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use shoal_harness::{Cluster, until};

#[tokio::test]
async fn every_namespace_keeps_a_default_account() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.namespace("shop").await?;
    let first = cluster.get::<ServiceAccount>("shop", "default").await?;
    cluster.delete::<ServiceAccount>("shop", "default").await?;
    until("a new account, made under the controller's own", async || {
        let second = cluster.get::<ServiceAccount>("shop", "default").await?;
        ensure!(second["metadata"]["uid"] != first["metadata"]["uid"], "the old one");
        let writes = cluster.writes()?.into_iter().filter(|(_, event)| {
            event.object.namespace == "shop" && event.object.resource == "serviceaccounts"
        });
        let users: Vec<_> = writes.map(|(_, event)| event.user).collect();
        ensure!(users == ["system:serviceaccount:kube-system:service-account-controller"; 2], "{users:?}");
        Ok(())
    })
    .await
}
