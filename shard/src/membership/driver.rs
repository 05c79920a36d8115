//! Runs the state machine on a thread, a runtime and API connections of its own, so that no load on the host
//! delays a renewal.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use shoal_connection::Refusals;
use tokio::{
    sync::{
        mpsc::{self, UnboundedReceiver, UnboundedSender},
        watch,
    },
    task::{JoinHandle, JoinSet},
    time::MissedTickBehavior,
};

use super::MembershipConfig;
use crate::events::{MemberProblems, MembershipStatus, RingEvent};
use crate::gate::Gate;
use crate::ids::RingError;
use crate::leases::{LeaseClient, LeaseReply, MemberInfo};
use crate::machine::{CallContext, Input, LeaseTiming, Output, OwnershipMachine};
use crate::peers::{PeerClients, Peering};

const TICK: Duration = Duration::from_millis(50);
/// By this long after joining, a replica has used all the verbs that it needs. No later error is fatal.
const STARTUP_PERIOD: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// The driver's ends of the host's channels.
pub(crate) struct HostChannels {
    pub gate: Gate,
    /// Present if the host accepts the peers' connections itself.
    pub peering: Option<Peering>,
    pub problems: Arc<Mutex<MemberProblems>>,
    pub events: UnboundedSender<RingEvent>,
    /// Dropped when the driver ends, which is what `leave` waits for.
    pub status: watch::Sender<MembershipStatus>,
}

pub(crate) fn spawn(
    config: MembershipConfig,
    host: HostChannels,
    commands: UnboundedReceiver<Input>,
) -> Result<(), RingError> {
    let (started, outcome) = std::sync::mpsc::channel();
    let span = tracing::info_span!("ring", identity = %config.identity);
    let main = move || {
        let _span = span.entered();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let prepared = runtime.map_err(|error| RingError::local("start the ring's runtime", error)).and_then(
            |runtime| {
                let driver = runtime.block_on(async { MachineDriver::new(config, &host) })?;
                Ok((runtime, driver))
            },
        );
        started.send(prepared.as_ref().map(|_| ()).map_err(RingError::clone)).ok();
        let Ok((runtime, driver)) = prepared else { return };
        let result = catch_unwind(AssertUnwindSafe(|| runtime.block_on(driver.run(commands))));
        host.gate.close();
        host.status.send_replace(MembershipStatus::default());
        let panicked = RingError::Local {
            action: "take part in the ring",
            cause: "it panicked; restart this replica".into(),
        };
        if let Err(error) = result.unwrap_or(Err(panicked)) {
            host.events.send(RingEvent::Failed(error)).ok();
        }
        // A stuck DNS lookup must not hold up the exit.
        runtime.shutdown_background();
    };
    let failed = "start the ring's thread";
    std::thread::Builder::new()
        .name("ring".into())
        .spawn(main)
        .map_err(|error| RingError::local(failed, error))?;
    outcome.recv().map_err(|error| RingError::local(failed, error))?
}

struct MachineDriver<'a> {
    machine: OwnershipMachine,
    host: &'a HostChannels,
    leases: LeaseClient,
    request_timeout: Duration,
    peers: PeerClients,
    calls: JoinSet<(CallContext, Result<LeaseReply, RingError>)>,
    /// Snapshots and nudges.
    peer_inputs: (UnboundedSender<Input>, UnboundedReceiver<Input>),
    joined_at: Option<Instant>,
    refusals: Refusals,
    warned_at: Option<Instant>,
    /// A warning was logged, and no recovery since.
    has_warned: bool,
}

impl<'a> MachineDriver<'a> {
    fn new(config: MembershipConfig, host: &'a HostChannels) -> Result<Self, RingError> {
        let mut kube = config.kube;
        // A resend would be counted from the wrong moment, and the machine has its own retries.
        kube.default_retry = false;
        let client = shoal_connection::Connection::new(kube)
            .map_err(|error| RingError::local("use the kubeconfig", error))?;
        let peering = host.peering.clone().map_or_else(Peering::new, Ok)?;
        let member = MemberInfo {
            identity: config.identity,
            address: config.advertise,
            fingerprint: peering.0.credentials.fingerprint(),
            leader_elect: config.leader_elect,
            controllers: config.controllers,
            unserved: config.unserved,
            ready: false,
            active: false,
            drained: false,
            kcm_lease: config.ring.kcm.custom_location(),
            renewal: 0,
            flags: Default::default(),
            health: None,
            kubernetes: None,
            disabled: Default::default(),
        };
        let timing = LeaseTiming::new(config.lease_duration);
        let mut machine =
            OwnershipMachine::new(Instant::now(), rand::random(), config.ring.clone(), member, timing);
        machine.predecessor = peering.0.predecessor.get().cloned();
        let peer_inputs = mpsc::unbounded_channel();
        let peers = PeerClients::new(peering, peer_inputs.0.clone());
        if host.peering.is_none() {
            peers.serve(config.listener)?;
        }
        Ok(Self {
            machine,
            host,
            leases: LeaseClient::new(client, config.ring),
            request_timeout: timing.request_timeout(),
            peers,
            calls: JoinSet::new(),
            peer_inputs,
            joined_at: None,
            refusals: Refusals::default(),
            warned_at: None,
            has_warned: false,
        })
    }

    async fn run(mut self, mut commands: UnboundedReceiver<Input>) -> Result<(), RingError> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut watcher = self.watch(Duration::ZERO);
        while !self.machine.has_stopped() {
            let input = tokio::select! {
                command = commands.recv() => match command {
                    Some(command) => command,
                    None => break,
                },
                Some(peer_inputs) = self.peer_inputs.1.recv() => peer_inputs,
                Some(call) = self.calls.join_next() => {
                    let (call, result) = call.map_err(|error| RingError::local("call the API server", error))?;
                    if call.is_about_own_lease() || !self.host.status.borrow().joined {
                        self.note_renewal(&result);
                    }
                    Input::LeaseReply(call, self.check_result(result)?)
                }
                error = &mut watcher => {
                    self.check_result(Err(error.map_err(|error| RingError::local("watch Leases", error))?))?;
                    watcher = self.watch(Duration::from_secs(1));
                    continue;
                }
                _ = ticks.tick() => Input::Tick,
            };
            for output in self.step(input) {
                if matches!(output, Output::Event(RingEvent::Rewound)) {
                    // The watch and its queue hold revisions from before the restore.
                    std::mem::replace(&mut watcher, self.watch(Duration::ZERO)).abort();
                    while self.peer_inputs.1.try_recv().is_ok() {}
                }
                self.execute(output);
            }
        }
        Ok(())
    }

    fn watch(&self, delay: Duration) -> JoinHandle<RingError> {
        let (leases, peer_inputs) = (self.leases.clone(), self.peer_inputs.0.clone());
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            let Err(error) =
                leases.list_and_watch(|snapshot| drop(peer_inputs.send(Input::Watched(snapshot)))).await;
            error
        })
    }

    /// Runs the machine, and brings the gate up to date before anything else can happen.
    fn step(&mut self, input: Input) -> Vec<Output> {
        let is_tick = matches!(input, Input::Tick);
        let brings_snapshot =
            matches!(input, Input::Watched(_) | Input::LeaseReply(_, LeaseReply::Listed(_)));
        let mut outputs = self.machine.handle(Instant::now(), input);
        while !self.host.gate.publish(self.machine.gate_state()) {
            outputs.extend(self.machine.handle(Instant::now(), Input::Lapsed));
        }
        let status = self.machine.status(Instant::now());
        self.host.status.send_if_modified(|last| std::mem::replace(last, status) != status);
        if is_tick {
            let mut problems = self.host.problems.lock();
            *problems =
                MemberProblems { renewal_error: problems.renewal_error.take(), ..self.machine.problems() };
        }
        if status.joined {
            self.joined_at.get_or_insert_with(Instant::now);
        }
        if let Some(snapshot) = self.machine.snapshot().filter(|_| brings_snapshot) {
            self.peers.update(snapshot);
        }
        outputs
    }

    fn execute(&mut self, output: Output) {
        match output {
            Output::Call(call, request) => {
                let (leases, limit) = (self.leases.clone(), self.request_timeout);
                self.calls.spawn(async move { (call, leases.call(request, limit).await) });
            }
            Output::Event(event) => drop(self.host.events.send(event)),
            Output::Nudge(revision) => self.peers.nudge(revision),
        }
    }

    fn note_renewal(&self, result: &Result<LeaseReply, RingError>) {
        if matches!(result, Ok(LeaseReply::Written(_)) | Err(_)) {
            self.host.problems.lock().renewal_error = result.as_ref().err().map(RingError::to_string);
        }
    }

    /// Decides whether an error is fatal, and logs those that are not without flooding.
    fn check_result(&mut self, result: Result<LeaseReply, RingError>) -> Result<LeaseReply, RingError> {
        let error = match result {
            Ok(reply) => {
                if matches!(reply, LeaseReply::Written(_)) && std::mem::take(&mut self.has_warned) {
                    tracing::info!("the API server accepts Lease writes");
                }
                return Ok(reply);
            }
            Err(error) => error,
        };
        let starting = self.joined_at.is_none_or(|at| at.elapsed() < STARTUP_PERIOD);
        match error {
            RingError::Api { .. } => self.refusals = Refusals::default(),
            RingError::Forbidden { .. } | RingError::Unauthorized => {
                if self.refusals.persist(Instant::now()) {
                    return Err(error);
                } else if starting {
                    self.refusals.note(Instant::now());
                }
            }
            _ if starting => return Err(error),
            _ => {}
        }
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            tracing::warn!(error = %error, "a request to the API server failed; retrying until it works");
            (self.warned_at, self.has_warned) = (Some(Instant::now()), true);
        }
        Ok(LeaseReply::Failed)
    }
}
