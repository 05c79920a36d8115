//! A cluster whose replicas each reach the API server, and are reached by peers, through something that can fail.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use shoal_harness::{Cluster, Replica, shoal};
use shoal_sandbox::faults::{Line, Proxy};
use shoal_sandbox::{Builder, Port, Signal, free_port};

use super::oracles::{History, Write};

/// The place of one replica, which may be empty.
pub struct Seat {
    pub identity: String,
    pub proxy: Proxy,
    pub peers: Line,
    grpc: Port,
    replica: RefCell<Option<Arc<Replica>>>,
}

impl Seat {
    pub fn replica(&self) -> Option<Arc<Replica>> {
        self.replica.borrow().clone()
    }

    /// Ends its replica, if it has one.
    pub async fn vacate(&self, signal: Signal) -> Result<()> {
        if let Some(replica) = self.replica.take() {
            replica.stop(signal).await?;
        }
        Ok(())
    }
}

/// It dereferences to its cluster.
pub struct Rig {
    pub seats: Vec<Seat>,
    /// For replicas that start from now on.
    pub flags: RefCell<Vec<String>>,
    /// The safeguard that those do without; see `actors/src/rig.rs`.
    pub sabotage: Cell<&'static str>,
    pub history: RefCell<History>,
    audit_read: Cell<u64>,
    timeline: RefCell<Vec<String>>,
    cluster: Cluster,
}

impl Deref for Rig {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Rig {
    /// All seats are empty.
    pub async fn start(sandbox: Builder, seats: usize, flags: &[&str]) -> Result<Self> {
        let (cluster, mut made) = (Cluster::bare(sandbox).await?, Vec::new());
        for index in 0..seats {
            let (grpc, proxy) = (free_port()?, Proxy::start(&cluster).await?);
            let (identity, peers) = (format!("shoal-{index}"), Line::to(grpc.addr()).await?);
            made.push(Seat { identity, proxy, peers, grpc, replica: RefCell::default() });
        }
        let dir = cluster.dir().to_string_lossy();
        let flags = cluster.key_flags().into_iter().chain(flags.iter().map(|it| it.replace("{dir}", &dir)));
        let (flags, (sabotage, history, audit_read, timeline)) =
            (RefCell::new(flags.collect()), Default::default());
        Ok(Self { seats: made, flags, sabotage, history, audit_read, timeline, cluster })
    }

    /// Starts a replica in an empty seat, and does not wait for it.
    pub fn fill(&self, seat: &Seat) -> Result<()> {
        let mut flags = self.flags.borrow().clone();
        flags.extend([
            format!("--kubeconfig={}", seat.proxy.kubeconfig().display()),
            format!("--grpc-bind={}", seat.grpc),
            format!("--advertise-address={}", seat.peers.address()),
        ]);
        let mut command = shoal();
        command.env("SHOAL_TEST_RIG", format!("Stamp,{}", self.sabotage.get()));
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        seat.replica.replace(Some(self.start_replica_from(command, &seat.identity, &flags)?));
        Ok(())
    }

    pub fn note(&self, event: impl Display) {
        let line = format!("{:.3} {event}", Timestamp::now());
        eprintln!("{line}");
        self.timeline.borrow_mut().push(line);
    }

    /// The end of what was noted.
    pub fn timeline(&self) -> String {
        let lines = self.timeline.borrow();
        lines[lines.len().saturating_sub(80)..].join("\n")
    }

    /// Adds what the API server has logged meanwhile to the history.
    pub fn read_audit(&self) -> Result<()> {
        let (events, end) = self.audit_from(self.audit_read.get())?;
        self.audit_read.set(end);
        self.history.borrow_mut().extend(events.into_iter().filter_map(Write::of));
        Ok(())
    }

    pub fn nobody_has_exited(&self) -> Result<()> {
        for replica in self.seats.iter().filter_map(Seat::replica) {
            if let Some(status) = replica.exit_status().context("a replica's state")? {
                bail!("{} ended by itself, with {status}:\n{}", replica.identity, replica.log_tail(5));
            }
        }
        Ok(())
    }
}
