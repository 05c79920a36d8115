//! Kills one owner of a key, and freezes the next, each in the middle of its work.

use anyhow::Result;
use futures::future::try_join_all;
use shoal_harness::Cluster;
use shoal_sandbox::Signal;

/// Twice adds `batch` objects that the synthetic key serves, and kills or freezes its owner once the first is served.
/// `served` waits until that many are. In the end the frozen replica is back in the ring.
pub async fn kill_then_freeze_owners<A, S>(
    cluster: &Cluster,
    [kind, name]: [&str; 2],
    batch: usize,
    add: impl AsyncFn(usize) -> Result<A>,
    served: impl AsyncFn(usize) -> Result<S>,
) -> Result<()> {
    for (first, signal) in [(0, Signal::Kill), (batch, Signal::Stop)] {
        let victim = cluster.owner("shoal.dev", kind, "", name).await?;
        let fail_owner = async {
            served(first + 1).await?;
            Ok(victim.signal(signal)?)
        };
        tokio::try_join!(try_join_all((first..first + batch).map(|index| add(index))), fail_owner)?;
        served(first + batch).await?;
        if matches!(signal, Signal::Stop) {
            victim.signal(Signal::Cont)?;
        }
    }
    cluster.balanced().await.map(drop)
}
