//! Two API servers behind a TCP balancer, of which one fails without closing a connection; and a slow etcd.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use shoal_harness::{Canaries, Cluster, replica_set};
use shoal_sandbox::faults::{Balancer, ExtraApiServer};
use shoal_sandbox::{Builder, Process, Signal};

use crate::setup::{EVENTUALLY, KCM_LIMIT, report, secs, start_leading_kcm, start_ring};

const ETCD_ROUND_TRIP: Duration = Duration::from_millis(1600);

/// How a test's balancer is set up. The two are hard in different ways.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Balancing {
    /// Every connection is on the server that fails, and new ones avoid it once its health check has failed.
    HealthCheck,
    /// A replica may have connections to both servers, and every other new one goes to the one that has failed.
    RoundRobin,
}

/// The sandbox's own API server stays healthy, and the test looks through it.
struct TwoServers {
    balancer: Balancer,
    failing: ExtraApiServer,
    cluster: Cluster,
}

impl TwoServers {
    /// At first the balancer uses only the server that will fail.
    async fn start() -> Result<Self> {
        Self::in_sandbox(Cluster::sandbox()).await
    }

    async fn in_sandbox(sandbox: Builder) -> Result<Self> {
        let cluster = Cluster::bare(sandbox).await?;
        let failing = ExtraApiServer::start(&cluster).await?;
        Ok(Self { balancer: Balancer::start(&[failing.address()]).await?, failing, cluster })
    }

    async fn balanced_by(balancing: Balancing) -> Result<Self> {
        let mut servers = Self::start().await?;
        match balancing {
            Balancing::HealthCheck => {
                servers.balancer.check_health(&servers.cluster, servers.failing.address())?
            }
            Balancing::RoundRobin => servers.use_both(),
        }
        Ok(servers)
    }

    fn use_both(&self) {
        self.balancer.set_servers(&[self.failing.address(), self.cluster.api_server_address()]);
    }

    async fn start_ring(&self) -> Result<Canaries<'_>> {
        let canaries =
            start_ring(&self.cluster, |_| vec![format!("--server={}", self.balancer.url())]).await?;
        ensure!(self.balancer.connections(self.failing.address()) > 0, "the fault would hit no connection");
        Ok(canaries)
    }

    /// A leader on the server that will fail, and a standby on the other.
    async fn start_kcms(&self) -> Result<([Process; 2], Canaries<'_>)> {
        let (leader, canaries) = start_leading_kcm(&self.cluster, &[&self.master_flag()]).await?;
        self.use_both();
        Ok(([leader, self.cluster.start_standby_kcm(&[]).await?], canaries))
    }

    fn master_flag(&self) -> String {
        format!("--master={}", self.balancer.url())
    }
}

async fn lose_etcd(balancing: Balancing) -> Result<()> {
    let servers = TwoServers::balanced_by(balancing).await?;
    let canaries = servers.start_ring().await?;
    servers.use_both();
    servers.failing.etcd_link().set_silent(true);
    let waits = canaries.probe(secs(15)).await?;
    report(&format!("one API server loses etcd ({balancing:?})"), "shoal", &waits);
    waits.longest()?;
    // The failed server stays behind the balancer, so a replica could come back to it.
    canaries.always_served_within(secs(15), secs(15)).await?;
    servers.failing.etcd_link().set_silent(false);
    canaries.served_within(secs(15)).await.map(drop)
}

#[tokio::test]
async fn keys_are_served_when_a_server_loses_etcd_behind_a_health_check() -> Result<()> {
    lose_etcd(Balancing::HealthCheck).await
}

#[tokio::test]
async fn keys_are_served_when_a_server_loses_etcd_behind_round_robin() -> Result<()> {
    lose_etcd(Balancing::RoundRobin).await
}

#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_when_a_server_loses_etcd() -> Result<()> {
    let servers = TwoServers::balanced_by(Balancing::HealthCheck).await?;
    let (_kcms, canaries) = servers.start_kcms().await?;
    servers.failing.etcd_link().set_silent(true);
    let waits = canaries.probe(KCM_LIMIT).await?;
    report("one API server loses etcd (HealthCheck)", "KCM", &waits);
    waits.longest().map(drop)
}

/// The machine has an API server and a replica.
async fn lose_power(balancing: Balancing) -> Result<()> {
    let servers = TwoServers::balanced_by(balancing).await?;
    let canaries = servers.start_ring().await?;
    servers.use_both();
    let lost = servers.cluster.replicas().remove(0);
    lost.signal(Signal::Stop)?;
    servers.failing.lose_power()?;
    let waits = canaries.probe(secs(45)).await?;
    let survivors = waits.in_shares(|share| share != lost.identity);
    report(&format!("a machine loses power ({balancing:?}): the survivors' keys"), "shoal", &survivors);
    report(&format!("a machine loses power ({balancing:?}): all keys"), "shoal", &waits);
    ensure!(survivors.longest()? <= secs(10), "the survivors' own keys waited {survivors}");
    // The survivors can count the lost member's 6 s of silence only once their own renewals succeed.
    ensure!(waits.longest()? <= secs(20), "the lost member's keys waited {waits}");
    canaries.always_served_within(secs(10), secs(15)).await.map(drop)
}

#[tokio::test]
async fn keys_are_served_when_a_machine_loses_power_behind_a_health_check() -> Result<()> {
    lose_power(Balancing::HealthCheck).await
}

#[tokio::test]
async fn keys_are_served_when_a_machine_loses_power_behind_round_robin() -> Result<()> {
    lose_power(Balancing::RoundRobin).await
}

#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_when_a_machine_loses_power() -> Result<()> {
    let servers = TwoServers::balanced_by(Balancing::HealthCheck).await?;
    let (_kcms, canaries) = servers.start_kcms().await?;
    servers.failing.lose_power()?;
    let waits = canaries.probe(KCM_LIMIT).await?;
    report("a machine loses power (HealthCheck): all keys", "KCM", &waits);
    waits.longest().map(drop)
}

#[tokio::test]
async fn a_killed_replica_is_replaced_while_etcd_is_slow() -> Result<()> {
    let servers = TwoServers::start().await?;
    let canaries = servers.start_ring().await?;
    servers.failing.etcd_link().set_round_trip(ETCD_ROUND_TRIP);
    let waits = canaries.probe(secs(35)).await?;
    report("etcd takes 1.6 s", "shoal", &waits);

    servers.cluster.replicas()[0].stop(Signal::Kill).await?;
    let after_kill = canaries.probe(secs(35)).await?;
    report("etcd takes 1.6 s, and a replica is killed", "shoal", &after_kill);
    ensure!(waits.longest()? > ETCD_ROUND_TRIP, "the delay had no effect");
    after_kill.longest().map(drop)
}

/// The API server's flow control lets about 40 KB of each resource a second cross so slow a link. So the lists and table
/// writes that follow a change of the Leases' duration slow the renewals down further, and must not lead to ever
/// more lists and handovers.
#[tokio::test]
async fn a_replica_is_killed_as_etcd_of_a_busier_cluster_slows_down() -> Result<()> {
    let servers = TwoServers::in_sandbox(Cluster::sandbox().nodes(6).heartbeat(secs(1))).await?;
    let cluster = &servers.cluster;
    for index in 0..12 {
        let metadata = json!({"name": format!("other-{index}"), "annotations": {"text": "x".repeat(3000)}});
        cluster.create::<Lease>("kube-system", &json!({"metadata": metadata})).await?;
    }
    cluster.start_replica("shoal-3", &[&format!("--server={}", servers.balancer.url())])?;
    let canaries = servers.start_ring().await?;
    cluster.create::<ReplicaSet>("default", &replica_set("web", 40)).await?;
    cluster.wait_for::<ReplicaSet>("default", "web", "/status/replicas", json!(40)).await?;
    servers.failing.etcd_link().set_round_trip(ETCD_ROUND_TRIP);
    cluster.replicas()[0].stop(Signal::Kill).await?;
    let waits = canaries.probe(secs(60)).await?;
    report("etcd of a busier cluster slows to 1.6 s as a replica is killed", "shoal", &waits);
    waits.longest().map(drop)
}

#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_when_its_leader_is_killed_while_etcd_is_slow() -> Result<()> {
    let servers = TwoServers::start().await?;
    let (leader, canaries) = start_leading_kcm(&servers.cluster, &[&servers.master_flag()]).await?;
    let standby = servers.cluster.start_standby_kcm(&[&servers.master_flag()]).await?;
    servers.failing.etcd_link().set_round_trip(ETCD_ROUND_TRIP);
    report("etcd takes 1.6 s", "KCM", canaries.probe(KCM_LIMIT).await?);

    leader.stop(Signal::Kill).await?;
    report("etcd takes 1.6 s, and a replica is killed", "KCM", canaries.probe(KCM_LIMIT).await?);
    ensure!(standby.exit_status()?.is_none(), "the standby has ended:\n{}", standby.log_tail(5));
    servers.failing.etcd_link().set_round_trip(Duration::ZERO);
    canaries.served_within(EVENTUALLY).await.map(drop)
}
