//! A cluster in which all traffic of each replica, to the API server and from its peers, goes through proxies that
//! can inject faults.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::Deref;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use shoal_harness::{Cluster, Replica, shoal_with_file_limit, until};
use shoal_sandbox::faults::{Balancer, ExtraApiServer, Proxy, TcpProxy};
use shoal_sandbox::{Builder, Port, Signal, free_port};
use shoal_shard::PARTITIONS;

use super::oracles::{AuditedWrite, WriteHistory};

/// The soft limit that most systems give a service.
const OPEN_FILES: u32 = 1024;

/// With two API servers, what is in front of a replica's proxy.
pub struct Front {
    pub balancer: Balancer,
    /// What the balancer connects to for each server.
    pub servers: [SocketAddr; 2],
    /// The way to the second. The proxy answers handshakes and pings by itself, which a dead machine would not.
    pub second_link: TcpProxy,
}

/// The identity, port and proxies of one replica. They outlast its process, so a slot may be empty.
pub struct ReplicaSlot {
    pub identity: String,
    pub proxy: Proxy,
    pub front: Option<Front>,
    pub peers: TcpProxy,
    grpc: Port,
    replica: RefCell<Option<Arc<Replica>>>,
}

impl ReplicaSlot {
    pub fn replica(&self) -> Option<Arc<Replica>> {
        self.replica.borrow().clone()
    }

    /// Ends its replica, if it has one.
    pub async fn stop_replica(&self, signal: Signal) -> Result<()> {
        if let Some(replica) = self.replica.take() {
            replica.stop(signal).await?;
        }
        Ok(())
    }
}

/// A [`Cluster`], to which it dereferences, with slots for replicas and the history of their writes.
pub struct ProxiedCluster {
    pub slots: Vec<ReplicaSlot>,
    /// The flags of the replicas that start from now on.
    pub flags: RefCell<Vec<String>>,
    /// The failpoint that switches a safeguard off in those replicas, as a word of `SHOAL_FAILPOINTS`. It may be empty.
    pub failpoint: Cell<&'static str>,
    pub history: RefCell<WriteHistory>,
    pub second_server: Option<ExtraApiServer>,
    audit_read: Cell<u64>,
    timeline: RefCell<Vec<String>>,
    cluster: Cluster,
}

impl Deref for ProxiedCluster {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl ProxiedCluster {
    /// Starts the sandbox and the proxies, but no replica.
    pub async fn start(sandbox: Builder, slots: usize, flags: &[&str]) -> Result<Self> {
        Self::assemble(Cluster::bare(sandbox).await?, None, slots, flags).await
    }

    /// The same as production runs: over HTTP/2, through a balancer with two API servers behind it.
    pub async fn start_with_two_servers(sandbox: Builder, slots: usize, flags: &[&str]) -> Result<Self> {
        let cluster = Cluster::bare(sandbox).await?;
        let second = ExtraApiServer::start(&cluster).await?;
        Self::assemble(cluster, Some(second), slots, flags).await
    }

    async fn assemble(
        cluster: Cluster,
        second_server: Option<ExtraApiServer>,
        slots: usize,
        flags: &[&str],
    ) -> Result<Self> {
        let mut made = Vec::new();
        for index in 0..slots {
            let (proxy, front) = match &second_server {
                None => (Proxy::start(&cluster).await?, None),
                Some(second) => {
                    let proxy =
                        Proxy::start_tls(&cluster, &[cluster.api_server_address(), second.address()]).await?;
                    let second_link = TcpProxy::to(proxy.addresses()[1]).await?;
                    let servers = [proxy.addresses()[0], second_link.address()];
                    (proxy, Some(Front { balancer: Balancer::start(&servers).await?, servers, second_link }))
                }
            };
            let grpc = free_port()?;
            let (identity, peers) = (format!("shoal-{index}"), TcpProxy::to(grpc.addr()).await?);
            made.push(ReplicaSlot { identity, proxy, front, peers, grpc, replica: RefCell::default() });
        }
        let dir = cluster.dir().to_string_lossy();
        let flags = cluster.key_flags().into_iter().chain(flags.iter().map(|it| it.replace("{dir}", &dir)));
        let (flags, (failpoint, history, audit_read, timeline)) =
            (RefCell::new(flags.collect()), Default::default());
        Ok(Self { slots: made, flags, failpoint, history, second_server, audit_read, timeline, cluster })
    }

    /// Starts a replica in an empty slot, and does not wait for it.
    pub fn start_in(&self, slot: &ReplicaSlot) -> Result<()> {
        let mut flags = self.flags.borrow().clone();
        flags.extend([
            format!("--kubeconfig={}", slot.proxy.kubeconfig().display()),
            format!("--grpc-bind={}", slot.grpc),
            format!("--advertise-address={}", slot.peers.address()),
        ]);
        flags.extend(slot.front.iter().map(|front| format!("--server={}", front.balancer.url())));
        let command = stamping_shoal(self.failpoint.get());
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        slot.replica.replace(Some(self.start_replica_from(command, &slot.identity, &flags)?));
        Ok(())
    }

    /// Starts a replica that has no slot and no proxy. A flag in `changed` replaces the usual one of that name.
    pub fn start_guest(&self, identity: &str, changed: &[&str], failpoint: &str) -> Result<Arc<Replica>> {
        let usual = self.flags.borrow();
        let is_kept = |flag: &&str| changed.iter().all(|it| it.split('=').next() != flag.split('=').next());
        let flags =
            Vec::from_iter(usual.iter().map(String::as_str).filter(is_kept).chain(changed.iter().copied()));
        self.start_replica_from(stamping_shoal(failpoint), identity, &flags)
    }

    /// Like [`Cluster::balanced`], but a member may hold nothing if it says why, as one that crashed often does.
    pub async fn settled(&self) -> Result<()> {
        until("the ring to settle", async || {
            let ring = self.ring().await?;
            let mut running = Vec::from_iter(self.replicas().iter().map(|it| it.identity.clone()));
            running.sort();
            let members = Vec::from_iter(ring.members.iter().map(|it| it.identity.to_string()));
            ensure!(members == running, "the members are {members:?}, and not {running:?}");
            ensure!(ring.unowned.is_empty(), "{} partitions have no owner", ring.unowned.len());
            let most = PARTITIONS.div_ceil(ring.members.iter().filter(|it| it.active).count().max(1));
            for member in &ring.members {
                let (share, standby) =
                    (member.partitions.len(), serde_json::to_value(member)?["standby"].take());
                let is_settled = match member.active {
                    true => (1..=most).contains(&share),
                    false => share == 0 && member.ready && standby.is_string(),
                };
                ensure!(is_settled, "{} holds {share}, and stands by for {standby}", member.identity);
            }
            Ok(())
        })
        .await
    }

    pub fn note(&self, event: impl Display) {
        let line = format!("{:.3} {event}", Timestamp::now());
        eprintln!("{line}");
        self.timeline.borrow_mut().push(line);
    }

    /// The last lines that [`Self::note`] recorded.
    pub fn timeline(&self) -> String {
        let lines = self.timeline.borrow();
        lines[lines.len().saturating_sub(80)..].join("\n")
    }

    /// Adds what the API server has logged meanwhile to the history.
    pub fn read_audit(&self) -> Result<()> {
        let (events, end) = self.audit_from(self.audit_read.get())?;
        self.audit_read.set(end);
        self.history.borrow_mut().extend(events.into_iter().filter_map(AuditedWrite::of));
        Ok(())
    }

    pub fn nobody_has_exited(&self) -> Result<()> {
        for replica in self.slots.iter().filter_map(ReplicaSlot::replica) {
            if let Some(status) = replica.exit_status().context("a replica's state")? {
                bail!("{} ended by itself, with {status}:\n{}", replica.identity, replica.log_tail(5));
            }
        }
        Ok(())
    }
}

/// A replica whose requests tell the oracles when they passed the write gate.
fn stamping_shoal(failpoint: &str) -> Command {
    let mut command = shoal_with_file_limit(OPEN_FILES);
    command.env("SHOAL_FAILPOINTS", format!("Stamp,{failpoint}"));
    command
}
