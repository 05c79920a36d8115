//! Runs several machines against a modelled API server on virtual time, and checks after every step that
//! no two may act on one partition, that none may act beside KCM, and that handover revisions hide no earlier write.

mod faults;
mod illness;
mod scenarios;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use self::store::{LeaseStore, StockKcm};
use crate::events::{Freshness, HostReport, RingEvent};
use crate::gate::{GateState, Grant};
use crate::ids::{ControllerName, Revision, RingError, RingId};
use crate::leases::{LeaseKey, LeaseReply, LeaseRequest, MemberInfo};
use crate::machine::{CallContext, Input, LeaseTiming, Output, OwnershipMachine};
use crate::membership::DEFAULT_LEASE_DURATION;
use crate::placement::PARTITIONS;
use crate::tls::Fingerprint;

const TICK: Duration = Duration::from_millis(200);
/// A host whose cache is this far behind serves no key.
const USELESS_LAG: Duration = Duration::from_secs(5);
/// A member that makes more calls in one second is in a loop, alone or with another.
const MAX_CALLS_PER_SECOND: u32 = 60;

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn fingerprint(id: usize) -> Fingerprint {
    Fingerprint::of(&id.to_le_bytes())
}

/// A broken promise.
type Violation = String;

#[derive(Clone)]
struct ReplicaConfig {
    timing: LeaseTiming,
    leader_elect: bool,
    controllers: &'static [&'static str],
    /// The value of a flag on which all members should agree.
    flag: &'static str,
    /// How fast its clock runs.
    rate: f64,
}

impl Default for ReplicaConfig {
    fn default() -> Self {
        Self {
            timing: LeaseTiming::new(DEFAULT_LEASE_DURATION),
            leader_elect: true,
            controllers: &["a"],
            flag: "usual",
            rate: 1.0,
        }
    }
}

/// A process: the machine, its gate and a model of its host. Each `_until` ends a fault.
struct SimulatedReplica {
    machine: OwnershipMachine,
    identity: String,
    config: ReplicaConfig,
    running: bool,
    gate_state: GateState,
    grants: BTreeSet<Grant>,
    serving: Option<BTreeSet<ControllerName>>,
    failure: Option<RingError>,
    rewinds: usize,
    said_ready: bool,
    drained: bool,
    unready_until: Duration,
    paused_until: Duration,
    cut_off_until: Duration,
    unwatched_until: Duration,
    host_hung_until: Duration,
    /// In this period its cache stands still.
    lagging: Range<Duration>,
    reported_at: Option<Duration>,
    /// The present second, and its calls in it.
    calls: (u64, u32),
}

impl SimulatedReplica {
    fn count_call(&mut self, now: Duration) -> u32 {
        let (second, calls) = self.calls;
        self.calls = (now.as_secs(), if second == now.as_secs() { calls + 1 } else { 1 });
        self.calls.1
    }
}

enum SimulationEvent {
    Tick(usize),
    Deliver(usize, Input),
    /// A call reaches the API server. Without a ticket, its caller has given up on it.
    Arrive(usize, Option<CallContext>, LeaseRequest),
    Kcm,
}

struct Simulation {
    rng: StdRng,
    origin: Instant,
    now: Duration,
    queue: BTreeMap<(Duration, u64), SimulationEvent>,
    scheduled: u64,
    store: LeaseStore,
    replicas: Vec<SimulatedReplica>,
    kcm: Option<StockKcm>,
    outage_until: Duration,
    /// The share of messages that are very late, and again of those that are lost.
    flakiness: f64,
    /// How long etcd takes to answer. Half of it is added to each way.
    etcd_latency: Duration,
    /// The API server refuses writes to the ring's own Leases.
    refuses_ring_writes: bool,
    peers_reachable: bool,
    /// Per partition, the last time that anyone may have written. Times stand in for handover revisions.
    written: Vec<Duration>,
    /// Per partition, how often it was granted.
    granted: Vec<usize>,
    granted_with_revisions: usize,
    /// Per partition, the last time that a host with a current cache ran the controller `a` on it.
    served: Vec<Duration>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        Self {
            rng: StdRng::seed_from_u64(seed),
            origin: Instant::now(),
            now: Duration::ZERO,
            queue: [((Duration::ZERO, 0), SimulationEvent::Kcm)].into(),
            scheduled: 0,
            store: LeaseStore::default(),
            replicas: Vec::new(),
            kcm: None,
            outage_until: Duration::ZERO,
            flakiness: 0.0,
            etcd_latency: Duration::ZERO,
            refuses_ring_writes: false,
            peers_reachable: true,
            written: vec![Duration::ZERO; PARTITIONS],
            granted: vec![0; PARTITIONS],
            granted_with_revisions: 0,
            served: vec![Duration::ZERO; PARTITIONS],
        }
    }

    fn start(&mut self, identity: &str, config: ReplicaConfig) -> usize {
        let member = MemberInfo {
            identity: identity.parse().unwrap(),
            address: ([127, 0, 0, 1], 1).into(),
            fingerprint: fingerprint(self.replicas.len()),
            leader_elect: config.leader_elect,
            controllers: config.controllers.iter().map(|&name| name.into()).collect(),
            unserved: BTreeSet::new(),
            ready: false,
            active: false,
            drained: false,
            kcm_lease: None,
            renewal: 0,
            flags: BTreeMap::new(),
            health: None,
            kubernetes: None,
            disabled: Default::default(),
        };
        let now = self.origin + self.now.mul_f64(config.rate);
        self.replicas.push(SimulatedReplica {
            machine: OwnershipMachine::new(now, self.rng.random(), RingId::default(), member, config.timing),
            identity: identity.into(),
            config,
            running: true,
            gate_state: GateState::default(),
            grants: BTreeSet::new(),
            serving: None,
            failure: None,
            rewinds: 0,
            said_ready: false,
            drained: false,
            unready_until: Duration::ZERO,
            paused_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            unwatched_until: Duration::ZERO,
            host_hung_until: Duration::ZERO,
            lagging: Duration::ZERO..Duration::ZERO,
            reported_at: None,
            calls: (0, 0),
        });
        let id = self.replicas.len() - 1;
        self.after(Duration::ZERO, SimulationEvent::Tick(id));
        id
    }

    /// Starts a process that takes `id` for dead, as one does that has got its lock.
    fn start_successor(&mut self, id: usize) -> usize {
        let SimulatedReplica { identity, config, .. } = &self.replicas[id];
        let successor = self.start(&identity.clone(), config.clone());
        self.replicas[successor].machine.predecessor = Some(fingerprint(id));
        successor
    }

    fn running(&self) -> Vec<usize> {
        (0..self.replicas.len()).filter(|&id| self.replicas[id].running).collect()
    }

    fn clock(&self, id: usize) -> Instant {
        self.origin + self.now.mul_f64(self.replicas[id].config.rate)
    }

    fn is_open(&self, id: usize) -> bool {
        self.replicas[id].running && self.replicas[id].gate_state.is_open(self.clock(id))
    }

    /// The partitions that a replica's gate passes now.
    fn passing(&self, id: usize) -> BTreeSet<usize> {
        let grants = self.replicas[id].gate_state.grants.iter().flatten();
        let grants = grants.take(if self.is_open(id) { PARTITIONS } else { 0 });
        grants.map(|grant| grant.partition().index()).collect()
    }

    fn shares(&self) -> Vec<usize> {
        self.running().into_iter().map(|id| self.passing(id).len()).collect()
    }

    fn is_balanced(&self) -> bool {
        // Drained replicas hold nothing, unless all are drained.
        let (drained, working): (Vec<_>, Vec<_>) =
            self.running().into_iter().partition(|&id| self.replicas[id].drained);
        let sharers = if working.is_empty() { drained } else { working };
        let shares: Vec<_> = sharers.into_iter().map(|id| self.passing(id).len()).collect();
        shares.iter().sum::<usize>() == PARTITIONS
            && shares
                .iter()
                .all(|&n| (PARTITIONS / shares.len()..=PARTITIONS.div_ceil(shares.len())).contains(&n))
    }

    fn drain(&mut self, id: usize, drained: bool) -> Result<(), Violation> {
        self.replicas[id].drained = drained;
        self.handle(id, Input::SetDrained(drained))
    }

    fn kcm_acts(&self) -> bool {
        self.kcm.as_ref().is_some_and(|kcm| self.now < kcm.acts_until)
    }

    fn reaches_api(&self, id: usize) -> bool {
        self.now >= self.outage_until.max(self.replicas[id].cut_off_until)
    }

    fn after(&mut self, delay: Duration, event: SimulationEvent) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), event);
    }

    fn latency(&mut self) -> Duration {
        let most = if self.rng.random_bool(self.flakiness) { 3.0 } else { 0.01 };
        seconds(self.rng.random_range(0.001..most))
    }

    fn api_latency(&mut self) -> Duration {
        self.latency() + self.etcd_latency / 2
    }

    fn send(&mut self, id: usize, input: Input) {
        let is_from_api = matches!(input, Input::Watched(_) | Input::LeaseReply(..));
        let delay = if is_from_api { self.api_latency() } else { self.latency() };
        self.after(delay, SimulationEvent::Deliver(id, input));
    }

    /// Tells the watches of a change to the store.
    fn broadcast(&mut self) {
        for id in self.running() {
            if self.reaches_api(id) && self.now >= self.replicas[id].unwatched_until {
                self.send(id, Input::Watched(self.store.snapshot()));
            }
        }
    }

    fn run(&mut self, duration: Duration) -> Result<(), Violation> {
        let end = self.now + duration;
        while let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            self.step(event)?;
            if self.kcm_acts() {
                let beside = |&id: &usize| self.replicas[id].config.leader_elect && self.is_open(id);
                if let Some(id) = (0..self.replicas.len()).find(beside) {
                    return Err(format!("at {:?}, replica {id} may act beside KCM", self.now));
                }
            }
        }
        self.now = end;
        Ok(())
    }

    /// How long it took until `done`.
    fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Result<Duration, Violation> {
        let start = self.now;
        while !done(self) {
            if self.now - start > limit {
                return Err(format!("at {:?}, not settled after {limit:?}: {:?}", self.now, self.shares()));
            }
            self.run((limit / 200).min(TICK))?;
        }
        Ok(self.now - start)
    }

    fn step(&mut self, event: SimulationEvent) -> Result<(), Violation> {
        match event {
            SimulationEvent::Tick(id) | SimulationEvent::Deliver(id, _) if !self.replicas[id].running => {}
            SimulationEvent::Tick(id) | SimulationEvent::Deliver(id, _)
                if self.now < self.replicas[id].paused_until =>
            {
                // On waking, what has piled up is handled in any order.
                let delay = self.replicas[id].paused_until - self.now + self.latency();
                self.after(delay, event);
            }
            SimulationEvent::Tick(id) => {
                self.after(TICK, SimulationEvent::Tick(id));
                if self.now < self.replicas[id].host_hung_until {
                    return self.handle(id, Input::Tick);
                }
                self.work(id)?;
                let ready = self.now >= self.replicas[id].unready_until;
                if std::mem::replace(&mut self.replicas[id].said_ready, ready) != ready {
                    self.handle(id, Input::Ready(ready))?;
                }
                return self.handle(id, Input::Heartbeat);
            }
            SimulationEvent::Deliver(id, input) => return self.handle(id, input),
            SimulationEvent::Arrive(id, call, request) => {
                let before =
                    (self.store.revision, matches!(request, LeaseRequest::Put { key: LeaseKey::Kcm, .. }));
                let is_refused =
                    self.refuses_ring_writes && matches!(request, LeaseRequest::Put { .. }) && !before.1;
                let reply = if self.reaches_api(id) && !is_refused {
                    self.store.apply(self.now, request)
                } else {
                    LeaseReply::Failed
                };
                match call {
                    Some(call) if self.rng.random_bool(self.flakiness) || self.is_too_slow(id) => {
                        self.time_out(id, call)
                    }
                    Some(call) => self.send(id, Input::LeaseReply(call, reply)),
                    None => {}
                }
                if self.store.revision != before.0 && !before.1 {
                    self.broadcast();
                }
            }
            SimulationEvent::Kcm => {
                self.after(StockKcm::PERIOD, SimulationEvent::Kcm);
                if let Some(kcm) = self.kcm.as_mut().filter(|_| self.now >= self.outage_until) {
                    kcm.try_to_lead(self.now, &mut self.store);
                }
                if self.kcm_acts() {
                    self.written.fill(self.now);
                }
            }
        }
        Ok(())
    }

    /// What a host does in one tick: it works on its partitions, and reports its lag.
    fn work(&mut self, id: usize) -> Result<(), Violation> {
        let (is_open, replica) = (self.is_open(id), &mut self.replicas[id]);
        let lag = if replica.lagging.contains(&self.now) {
            self.now - replica.lagging.start
        } else {
            Duration::ZERO
        };
        let runs = replica.config.controllers.contains(&"a")
            && replica.serving.iter().flatten().any(|name| name.as_str() == "a");
        for partition in replica.grants.iter().filter(|_| is_open).map(|grant| grant.partition().index()) {
            self.written[partition] = self.now;
            if runs && lag < USELESS_LAG {
                self.served[partition] = self.now;
            }
        }
        // A healthy host's reports are all alike, and only age its earlier lags.
        if replica.reported_at.is_some_and(|at| at > replica.lagging.end + seconds(40.0)) {
            return Ok(());
        }
        let report = HostReport {
            lags: [("pods".into(), lag)].into(),
            cannot_work: lag >= seconds(60.0),
            flags: [("--flag".into(), replica.config.flag.into())].into(),
            ..HostReport::default()
        };
        replica.reported_at = Some(self.now);
        self.handle(id, Input::Report(report))
    }

    fn is_too_slow(&self, id: usize) -> bool {
        self.etcd_latency >= self.replicas[id].config.timing.request_timeout()
    }

    fn time_out(&mut self, id: usize, call: CallContext) {
        self.after(
            self.replicas[id].config.timing.request_timeout(),
            SimulationEvent::Deliver(id, Input::LeaseReply(call, LeaseReply::Failed)),
        );
    }

    fn handle(&mut self, id: usize, input: Input) -> Result<(), Violation> {
        let (now, was_open) = (self.clock(id), self.is_open(id));
        let replica = &mut self.replicas[id];
        let outputs = replica.machine.handle(now, input);
        let old = std::mem::replace(&mut replica.gate_state, replica.machine.gate_state());
        replica.running = !replica.machine.has_stopped();
        if !was_open && old.grants.iter().flatten().any(|grant| replica.gate_state.passes(now, grant)) {
            return Err(format!("at {:?}, replica {id} revived a grant", self.now));
        }
        // Time only closes gates, so an overlap can only begin here.
        if !was_open || !Arc::ptr_eq(&old.grants, &replica.gate_state.grants) {
            let ours = self.passing(id);
            for other in self.running().into_iter().filter(|&other| other != id && !ours.is_empty()) {
                if let Some(partition) = self.passing(other).intersection(&ours).next() {
                    return Err(format!(
                        "at {:?}, two gates pass partition {partition}: {id} and {other}",
                        self.now
                    ));
                }
            }
        }
        for output in outputs {
            if matches!(output, Output::Call(..))
                && self.replicas[id].count_call(self.now) > MAX_CALLS_PER_SECOND
            {
                return Err(format!("at {:?}, replica {id} floods the API server", self.now));
            }
            match output {
                Output::Call(call, request) if self.rng.random_bool(self.flakiness) => {
                    self.time_out(id, call);
                    let very_late = seconds(self.rng.random_range(0.0..20.0));
                    self.after(very_late, SimulationEvent::Arrive(id, None, request));
                }
                Output::Call(call, request) => {
                    let delay = self.api_latency();
                    self.after(delay, SimulationEvent::Arrive(id, Some(call), request));
                }
                Output::Nudge(revision) if self.peers_reachable => {
                    self.running().into_iter().for_each(|peer| self.send(peer, Input::Nudged(revision)));
                }
                Output::Nudge(_) => {}
                Output::Event(event) => self.host(id, event)?,
            }
        }
        Ok(())
    }

    fn host(&mut self, id: usize, event: RingEvent) -> Result<(), Violation> {
        let revision = |time: Duration| Revision(time.as_micros() as u64);
        let replica = &mut self.replicas[id];
        match event {
            RingEvent::Controllers(controllers) => replica.serving = Some(controllers),
            RingEvent::Acquired { .. } if replica.serving.is_none() => return Err("no controller set".into()),
            RingEvent::Acquired { grants, freshness } => {
                for partition in grants.iter().map(|grant| grant.partition().index()) {
                    self.granted[partition] += 1;
                    if let Freshness::Marks(revisions) = &freshness {
                        self.granted_with_revisions += 1;
                        if revisions
                            .get(&"pods".into())
                            .is_none_or(|highest| *highest < revision(self.written[partition]))
                        {
                            return Err(format!(
                                "at {:?}, the handover revisions of partition {partition} hide a write",
                                self.now
                            ));
                        }
                    }
                }
                replica.grants.extend(grants);
            }
            RingEvent::Drain(grants) => {
                replica.grants.retain(|grant| grants.binary_search(grant).is_err());
                if self.now >= replica.host_hung_until {
                    self.send(
                        id,
                        Input::HandedOver(grants, Some([("pods".into(), revision(self.now))].into())),
                    );
                }
            }
            RingEvent::Lost(grants) => replica.grants.retain(|grant| !grants.contains(grant)),
            RingEvent::Rewound => {
                replica.rewinds += 1;
                replica.said_ready = false;
            }
            RingEvent::Failed(error) => replica.failure = Some(error),
        }
        Ok(())
    }

    /// Restores etcd from `backup`, which takes longer than any Lease lasts. Nothing in flight survives it.
    fn restore(&mut self, backup: LeaseStore, bump_revision: bool) -> Result<(), Violation> {
        self.outage_until = self.outage_until.max(self.now + seconds(26.0));
        self.run(seconds(25.0))?;
        self.store = LeaseStore {
            revision: if bump_revision { self.store.revision + 1000 } else { backup.revision },
            ..backup
        };
        self.written.fill(Duration::ZERO);
        Ok(())
    }
}
