//! A cluster in which all traffic of each replica, to the API server and from its peers, goes through proxies that
//! can inject faults.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use shoal_harness::{Cluster, Replica, shoal};
use shoal_sandbox::faults::{Proxy, TcpProxy};
use shoal_sandbox::{Builder, Port, Signal, free_port};

use super::oracles::{AuditedWrite, WriteHistory};

/// The identity, port and proxies of one replica. They outlast its process, so a slot may be empty.
pub struct ReplicaSlot {
    pub identity: String,
    pub proxy: Proxy,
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
        let (cluster, mut made) = (Cluster::bare(sandbox).await?, Vec::new());
        for index in 0..slots {
            let (grpc, proxy) = (free_port()?, Proxy::start(&cluster).await?);
            let (identity, peers) = (format!("shoal-{index}"), TcpProxy::to(grpc.addr()).await?);
            made.push(ReplicaSlot { identity, proxy, peers, grpc, replica: RefCell::default() });
        }
        let dir = cluster.dir().to_string_lossy();
        let flags = cluster.key_flags().into_iter().chain(flags.iter().map(|it| it.replace("{dir}", &dir)));
        let (flags, (failpoint, history, audit_read, timeline)) =
            (RefCell::new(flags.collect()), Default::default());
        Ok(Self { slots: made, flags, failpoint, history, audit_read, timeline, cluster })
    }

    /// Starts a replica in an empty slot, and does not wait for it.
    pub fn start_in(&self, slot: &ReplicaSlot) -> Result<()> {
        let mut flags = self.flags.borrow().clone();
        flags.extend([
            format!("--kubeconfig={}", slot.proxy.kubeconfig().display()),
            format!("--grpc-bind={}", slot.grpc),
            format!("--advertise-address={}", slot.peers.address()),
        ]);
        let mut command = shoal();
        command.env("SHOAL_FAILPOINTS", format!("Stamp,{}", self.failpoint.get()));
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        slot.replica.replace(Some(self.start_replica_from(command, &slot.identity, &flags)?));
        Ok(())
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
