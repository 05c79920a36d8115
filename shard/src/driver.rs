//! Runs the machine on a thread, a runtime and API connections of its own, so that no load on the host
//! delays a renewal.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use shoal_connection::Refusals;
use tokio::{
    sync::{
        mpsc::{self, UnboundedReceiver, UnboundedSender},
        watch,
    },
    task::{JoinHandle, JoinSet},
    time::MissedTickBehavior,
};

use crate::{
    Gate, MeshConfig, MeshError, MeshEvent, MeshStatus, Peering,
    api::Leases,
    machine::{Input, Machine, Output, Reply, Ticket, Timing},
    peers::Peers,
    record::Member,
};

const TICK: Duration = Duration::from_millis(50);
/// By this long after joining, a replica has used the verbs that it needs. No later fault ends it.
const PROBATION: Duration = Duration::from_secs(3);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);

/// The driver's ends of the host's channels.
pub(crate) struct Host {
    pub gate: Gate,
    /// Present if the host accepts the peers' connections itself.
    pub peering: Option<Peering>,
    pub events: UnboundedSender<MeshEvent>,
    /// Dropped when the driver ends, which is what `leave` waits for.
    pub status: watch::Sender<MeshStatus>,
}

pub(crate) fn spawn(
    config: MeshConfig,
    host: Host,
    commands: UnboundedReceiver<Input>,
) -> Result<(), MeshError> {
    let (started, outcome) = std::sync::mpsc::channel();
    let span = tracing::info_span!("mesh", identity = %config.identity);
    let main = move || {
        let _span = span.entered();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let prepared = runtime.map_err(|error| MeshError::local("start the mesh's runtime", error)).and_then(
            |runtime| {
                let driver = runtime.block_on(async { Driver::new(config, &host) })?;
                Ok((runtime, driver))
            },
        );
        started.send(prepared.as_ref().map(|_| ()).map_err(MeshError::clone)).ok();
        let Ok((runtime, driver)) = prepared else { return };
        let result = catch_unwind(AssertUnwindSafe(|| runtime.block_on(driver.run(commands))));
        host.gate.close();
        host.status.send_replace(MeshStatus::default());
        let panicked =
            MeshError::Local { action: "run the mesh", cause: "it panicked; restart this replica".into() };
        if let Err(error) = result.unwrap_or(Err(panicked)) {
            host.events.send(MeshEvent::Failed(error)).ok();
        }
        // A stuck DNS lookup must not hold up the exit.
        runtime.shutdown_background();
    };
    let failed = "start the mesh's thread";
    std::thread::Builder::new()
        .name("mesh".into())
        .spawn(main)
        .map_err(|error| MeshError::local(failed, error))?;
    outcome.recv().map_err(|error| MeshError::local(failed, error))?
}

struct Driver<'a> {
    machine: Machine,
    host: &'a Host,
    leases: Leases,
    peers: Peers,
    calls: JoinSet<(Ticket, Result<Reply, MeshError>)>,
    /// Snapshots and nudges.
    news: (UnboundedSender<Input>, UnboundedReceiver<Input>),
    joined_at: Option<Instant>,
    refusals: Refusals,
    complained_at: Option<Instant>,
    /// A complaint was logged, and no recovery since.
    troubled: bool,
}

impl<'a> Driver<'a> {
    fn new(config: MeshConfig, host: &'a Host) -> Result<Self, MeshError> {
        let mut kube = config.kube;
        // A resend would be counted from the wrong moment, and the machine has its own retries.
        kube.default_retry = false;
        let client = shoal_connection::Connection::new(kube)
            .map_err(|error| MeshError::local("use the kubeconfig", error))?;
        let peering = host.peering.clone().map_or_else(Peering::new, Ok)?;
        let member = Member {
            identity: config.identity,
            address: config.advertise,
            fingerprint: peering.0.credentials.fingerprint(),
            leader_elect: config.leader_elect,
            controllers: config.controllers,
            unserved: config.unserved,
            ready: false,
            active: false,
            drained: false,
            kcm_lease: config.ring.kcm.unusual_place(),
            renewal: 0,
        };
        let timing = Timing::new(config.lease_duration);
        let news = mpsc::unbounded_channel();
        let peers = Peers::new(peering, news.0.clone());
        if host.peering.is_none() {
            peers.serve(config.listener)?;
        }
        Ok(Self {
            machine: Machine::new(Instant::now(), rand::random(), config.ring.clone(), member, timing),
            host,
            leases: Leases::new(client, config.ring),
            peers,
            calls: JoinSet::new(),
            news,
            joined_at: None,
            refusals: Refusals::default(),
            complained_at: None,
            troubled: false,
        })
    }

    async fn run(mut self, mut commands: UnboundedReceiver<Input>) -> Result<(), MeshError> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut watcher = self.watch(Duration::ZERO);
        while !self.machine.has_stopped() {
            let input = tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => command,
                    None => break,
                },
                Some(news) = self.news.1.recv() => news,
                Some(call) = self.calls.join_next() => {
                    let (ticket, result) = call.map_err(|error| MeshError::local("call the API server", error))?;
                    Input::Reply(ticket, self.vet(result)?)
                }
                fault = &mut watcher => {
                    self.vet(Err(fault.map_err(|error| MeshError::local("watch Leases", error))?))?;
                    watcher = self.watch(Duration::from_secs(1));
                    continue;
                }
                _ = ticks.tick() => Input::Tick,
            };
            for output in self.step(input) {
                if matches!(output, Output::Event(MeshEvent::Rewound)) {
                    // The watch and its queue hold a future that no longer exists.
                    std::mem::replace(&mut watcher, self.watch(Duration::ZERO)).abort();
                    while self.news.1.try_recv().is_ok() {}
                }
                self.carry_out(output);
            }
        }
        Ok(())
    }

    fn watch(&self, delay: Duration) -> JoinHandle<MeshError> {
        let (leases, news) = (self.leases.clone(), self.news.0.clone());
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            let Err(fault) = leases.follow(|snapshot| drop(news.send(Input::Watched(snapshot)))).await;
            fault
        })
    }

    /// Runs the machine, and brings the gate up to date before anything else can happen.
    fn step(&mut self, input: Input) -> Vec<Output> {
        let brings_snapshot = matches!(input, Input::Watched(_) | Input::Reply(_, Reply::Listed(_)));
        let mut outputs = self.machine.handle(Instant::now(), input);
        while !self.host.gate.publish(self.machine.permit()) {
            outputs.extend(self.machine.handle(Instant::now(), Input::Lapsed));
        }
        let status = self.machine.status(Instant::now());
        self.host.status.send_if_modified(|last| std::mem::replace(last, status) != status);
        if status.joined {
            self.joined_at.get_or_insert_with(Instant::now);
        }
        if let Some(snapshot) = self.machine.snapshot().filter(|_| brings_snapshot) {
            self.peers.update(snapshot);
        }
        outputs
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Call(ticket, request) => {
                let leases = self.leases.clone();
                self.calls.spawn(async move { (ticket, leases.call(request).await) });
            }
            Output::Event(event) => drop(self.host.events.send(event)),
            Output::Nudge(revision) => self.peers.nudge(revision),
        }
    }

    /// Decides whether a fault is fatal, and logs those that are not without flooding.
    fn vet(&mut self, result: Result<Reply, MeshError>) -> Result<Reply, MeshError> {
        let fault = match result {
            Ok(reply) => {
                if matches!(reply, Reply::Written(_)) && std::mem::take(&mut self.troubled) {
                    tracing::info!("the API server accepts Lease writes");
                }
                return Ok(reply);
            }
            Err(fault) => fault,
        };
        let starting = self.joined_at.is_none_or(|at| at.elapsed() < PROBATION);
        match fault {
            MeshError::Api { .. } => self.refusals = Refusals::default(),
            MeshError::Forbidden { .. } | MeshError::Unauthorized => {
                if self.refusals.persist(Instant::now()) {
                    return Err(fault);
                } else if starting {
                    self.refusals.note(Instant::now());
                }
            }
            _ if starting => return Err(fault),
            _ => {}
        }
        if self.complained_at.is_none_or(|at| at.elapsed() >= COMPLAINT_INTERVAL) {
            tracing::warn!(error = %fault, "a request to the API server failed; retrying until it works");
            (self.complained_at, self.troubled) = (Some(Instant::now()), true);
        }
        Ok(Reply::Failed)
    }
}
