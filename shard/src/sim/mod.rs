//! Runs several machines against a modelled API server on virtual time, and checks after every step that
//! no two may act on one partition, that none may act beside KCM, and that marks hide no earlier write.

mod faults;
mod scenarios;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use self::store::{StockKcm, Store};
use crate::{
    ControllerName, DEFAULT_LEASE_DURATION, Freshness, Grant, MeshError, MeshEvent, PARTITIONS, Revision,
    RingId,
    gate::Permit,
    machine::{Input, Machine, Output, Reply, Request, Ticket, Timing},
    record::{LeaseKey, Member},
    tls::Fingerprint,
};

const TICK: Duration = Duration::from_millis(200);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// A broken promise.
type Violation = String;

#[derive(Clone)]
struct Setup {
    timing: Timing,
    leader_elect: bool,
    controllers: &'static [&'static str],
    /// How fast its clock runs.
    rate: f64,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            timing: Timing::new(DEFAULT_LEASE_DURATION),
            leader_elect: true,
            controllers: &["a"],
            rate: 1.0,
        }
    }
}

/// A process: the machine, its gate and a model of its host. Each `_until` ends a fault.
struct Replica {
    machine: Machine,
    setup: Setup,
    running: bool,
    permit: Permit,
    grants: BTreeSet<Grant>,
    serving: Option<BTreeSet<ControllerName>>,
    failure: Option<MeshError>,
    rewinds: usize,
    said_ready: bool,
    drained: bool,
    unready_until: Duration,
    paused_until: Duration,
    cut_off_until: Duration,
    unwatched_until: Duration,
    host_hung_until: Duration,
}

enum Event {
    Tick(usize),
    Deliver(usize, Input),
    /// A call reaches the API server. Without a ticket, its caller has given up on it.
    Arrive(usize, Option<Ticket>, Request),
    Kcm,
}

struct World {
    rng: StdRng,
    origin: Instant,
    now: Duration,
    queue: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    store: Store,
    replicas: Vec<Replica>,
    kcm: Option<StockKcm>,
    outage_until: Duration,
    /// The share of messages that are very late, and again of those that are lost.
    flakiness: f64,
    peers_reachable: bool,
    /// Per partition, the last time that anyone may have written. Times stand in for revisions in marks.
    written: Vec<Duration>,
    /// Per partition, how often it was granted.
    granted: Vec<usize>,
    granted_with_marks: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            rng: StdRng::seed_from_u64(seed),
            origin: Instant::now(),
            now: Duration::ZERO,
            queue: [((Duration::ZERO, 0), Event::Kcm)].into(),
            scheduled: 0,
            store: Store::default(),
            replicas: Vec::new(),
            kcm: None,
            outage_until: Duration::ZERO,
            flakiness: 0.0,
            peers_reachable: true,
            written: vec![Duration::ZERO; PARTITIONS],
            granted: vec![0; PARTITIONS],
            granted_with_marks: 0,
        }
    }

    fn start(&mut self, identity: &str, setup: Setup) -> usize {
        let member = Member {
            identity: identity.parse().unwrap(),
            address: ([127, 0, 0, 1], 1).into(),
            fingerprint: Fingerprint::of(identity.as_bytes()),
            leader_elect: setup.leader_elect,
            controllers: setup.controllers.iter().map(|&name| name.into()).collect(),
            unserved: BTreeSet::new(),
            ready: false,
            active: false,
            drained: false,
            kcm_lease: None,
            renewal: 0,
        };
        let now = self.origin + self.now.mul_f64(setup.rate);
        self.replicas.push(Replica {
            machine: Machine::new(now, self.rng.random(), RingId::default(), member, setup.timing),
            setup,
            running: true,
            permit: Permit::default(),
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
        });
        let id = self.replicas.len() - 1;
        self.after(Duration::ZERO, Event::Tick(id));
        id
    }

    fn running(&self) -> Vec<usize> {
        (0..self.replicas.len()).filter(|&id| self.replicas[id].running).collect()
    }

    fn clock(&self, id: usize) -> Instant {
        self.origin + self.now.mul_f64(self.replicas[id].setup.rate)
    }

    fn is_open(&self, id: usize) -> bool {
        self.replicas[id].running && self.replicas[id].permit.is_open(self.clock(id))
    }

    /// The partitions that a replica's gate passes now.
    fn passing(&self, id: usize) -> BTreeSet<usize> {
        let grants = self.replicas[id].permit.grants.iter().flatten();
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
            && shares.iter().all(|&n| n <= PARTITIONS.div_ceil(shares.len()))
    }

    fn drain(&mut self, id: usize, drained: bool) -> Result<(), Violation> {
        self.replicas[id].drained = drained;
        self.handle(id, Input::StepAside(drained))
    }

    fn kcm_acts(&self) -> bool {
        self.kcm.as_ref().is_some_and(|kcm| self.now < kcm.acts_until)
    }

    fn reaches_api(&self, id: usize) -> bool {
        self.now >= self.outage_until.max(self.replicas[id].cut_off_until)
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), event);
    }

    fn latency(&mut self) -> Duration {
        let most = if self.rng.random_bool(self.flakiness) { 3.0 } else { 0.01 };
        seconds(self.rng.random_range(0.001..most))
    }

    fn send(&mut self, id: usize, input: Input) {
        let delay = self.latency();
        self.after(delay, Event::Deliver(id, input));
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
                let beside = |&id: &usize| self.replicas[id].setup.leader_elect && self.is_open(id);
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

    fn step(&mut self, event: Event) -> Result<(), Violation> {
        match event {
            Event::Tick(id) | Event::Deliver(id, _) if !self.replicas[id].running => {}
            Event::Tick(id) | Event::Deliver(id, _) if self.now < self.replicas[id].paused_until => {
                // On waking, what has piled up is handled in any order.
                let delay = self.replicas[id].paused_until - self.now + self.latency();
                self.after(delay, event);
            }
            Event::Tick(id) => {
                self.after(TICK, Event::Tick(id));
                if self.now < self.replicas[id].host_hung_until {
                    return self.handle(id, Input::Tick);
                }
                if self.is_open(id) {
                    self.replicas[id]
                        .grants
                        .iter()
                        .for_each(|g| self.written[g.partition().index()] = self.now);
                }
                let ready = self.now >= self.replicas[id].unready_until;
                if std::mem::replace(&mut self.replicas[id].said_ready, ready) != ready {
                    self.handle(id, Input::Ready(ready))?;
                }
                return self.handle(id, Input::Pulse);
            }
            Event::Deliver(id, input) => return self.handle(id, input),
            Event::Arrive(id, ticket, request) => {
                let before =
                    (self.store.revision, matches!(request, Request::Put { key: LeaseKey::Kcm, .. }));
                let reply =
                    if self.reaches_api(id) { self.store.apply(self.now, request) } else { Reply::Failed };
                match ticket {
                    Some(ticket) if self.rng.random_bool(self.flakiness) => self.time_out(id, ticket),
                    Some(ticket) => self.send(id, Input::Reply(ticket, reply)),
                    None => {}
                }
                if self.store.revision != before.0 && !before.1 {
                    self.broadcast();
                }
            }
            Event::Kcm => {
                self.after(StockKcm::PERIOD, Event::Kcm);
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

    fn time_out(&mut self, id: usize, ticket: Ticket) {
        self.after(CALL_TIMEOUT, Event::Deliver(id, Input::Reply(ticket, Reply::Failed)));
    }

    fn handle(&mut self, id: usize, input: Input) -> Result<(), Violation> {
        let (now, was_open) = (self.clock(id), self.is_open(id));
        let replica = &mut self.replicas[id];
        let outputs = replica.machine.handle(now, input);
        let old = std::mem::replace(&mut replica.permit, replica.machine.permit());
        replica.running = !replica.machine.has_stopped();
        if !was_open && old.grants.iter().flatten().any(|grant| replica.permit.passes(now, grant)) {
            return Err(format!("at {:?}, replica {id} revived a grant", self.now));
        }
        // Time only closes gates, so an overlap can only begin here.
        if !was_open || !Arc::ptr_eq(&old.grants, &replica.permit.grants) {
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
            match output {
                Output::Call(ticket, request) if self.rng.random_bool(self.flakiness) => {
                    self.time_out(id, ticket);
                    let very_late = seconds(self.rng.random_range(0.0..20.0));
                    self.after(very_late, Event::Arrive(id, None, request));
                }
                Output::Call(ticket, request) => {
                    let delay = self.latency();
                    self.after(delay, Event::Arrive(id, Some(ticket), request));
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

    fn host(&mut self, id: usize, event: MeshEvent) -> Result<(), Violation> {
        let revision = |time: Duration| Revision(time.as_micros() as u64);
        let replica = &mut self.replicas[id];
        match event {
            MeshEvent::Controllers(controllers) => replica.serving = Some(controllers),
            MeshEvent::Acquired { .. } if replica.serving.is_none() => return Err("no controller set".into()),
            MeshEvent::Acquired { grants, freshness } => {
                for partition in grants.iter().map(|grant| grant.partition().index()) {
                    self.granted[partition] += 1;
                    if let Freshness::Marks(marks) = &freshness {
                        self.granted_with_marks += 1;
                        if marks
                            .get(&"pods".into())
                            .is_none_or(|mark| *mark < revision(self.written[partition]))
                        {
                            return Err(format!(
                                "at {:?}, the marks of partition {partition} hide a write",
                                self.now
                            ));
                        }
                    }
                }
                replica.grants.extend(grants);
            }
            MeshEvent::Drain(grants) => {
                replica.grants.retain(|grant| grants.binary_search(grant).is_err());
                if self.now >= replica.host_hung_until {
                    self.send(id, Input::Drained(grants, Some([("pods".into(), revision(self.now))].into())));
                }
            }
            MeshEvent::Lost(grants) => replica.grants.retain(|grant| !grants.contains(grant)),
            MeshEvent::Rewound => {
                replica.rewinds += 1;
                replica.said_ready = false;
            }
            MeshEvent::Failed(error) => replica.failure = Some(error),
        }
        Ok(())
    }

    /// Restores etcd from `backup`, which takes longer than any Lease lasts. Nothing in flight survives it.
    fn restore(&mut self, backup: Store, bump_revision: bool) -> Result<(), Violation> {
        self.outage_until = self.outage_until.max(self.now + seconds(26.0));
        self.run(seconds(25.0))?;
        self.store = Store {
            revision: if bump_revision { self.store.revision + 1000 } else { backup.revision },
            ..backup
        };
        self.written.fill(Duration::ZERO);
        Ok(())
    }
}
