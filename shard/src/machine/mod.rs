//! The ownership protocol, without I/O: time and a seed come in, calls and events go out.
//!
//! Two gates are never open for one partition, because:
//! 1. a gate passes only what the table gives to its incarnation, and only for a term that starts when an
//!    acknowledged renewal was sent and is shorter than the Lease's duration (`session`);
//! 2. a partition changes owner, by compare-and-swap, only after the owner closed its gate and released it
//!    (`owned`), or after the owner's slot ended (`failure_detector`);
//! 3. another member ends a slot only by a compare-and-swap on a Lease that it has seen unchanged for a
//!    whole duration, or whose process has provably ended; and an ended slot can never be renewed.
//!
//! None of this needs a current view. An old snapshot only makes a compare-and-swap fail.

mod failure_detector;
mod io;
mod kcm;
mod lease_cache;
mod owned;
mod rebalancer;
mod session;
mod standby;
mod steps;
mod timing;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};

pub(crate) use self::io::{CallContext, Input, Output};
pub(crate) use self::timing::LeaseTiming;
use self::{
    io::CallPurpose,
    kcm::KcmElector,
    lease_cache::LeaseCache,
    owned::OwnedPartitions,
    rebalancer::Rebalancer,
    session::{MemberSession, SessionState},
    standby::StandbyPolicy,
};
use crate::events::{MemberProblems, MembershipStatus, RingEvent};
use crate::gate::GateState;
use crate::ids::{ControllerName, Incarnation, Revision, RingId};
use crate::leases::{LeaseReply, LeaseRequest, LeaseSnapshot, MemberInfo, Standby};
use crate::tls::Fingerprint;

/// How long each of the two stages of leaving may take.
const LEAVE_STEP_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Lifecycle {
    Serving,
    /// Draining and releasing, until the deadline.
    HandingOver(Instant),
    /// The gate is closed for good. Freeing our slot and KCM's Lease, until the deadline.
    ReleasingLeases(Instant),
    Stopped,
}

/// One member's side of the protocol.
#[derive(Debug)]
pub(crate) struct OwnershipMachine {
    ring: RingId,
    timing: LeaseTiming,
    rng: StdRng,
    member: MemberInfo,
    /// A process that has provably ended, so that its Lease need not expire first.
    pub predecessor: Option<Fingerprint>,
    lifecycle: Lifecycle,
    last_heartbeat: Instant,
    ever_joined: bool,
    /// Another took the member Lease that this one last tried for.
    has_lost_race: bool,
    /// When the last acknowledged renewal of any of its incarnations runs out.
    gate_lapses_at: Option<Instant>,
    call_generation: u64,
    cache: LeaseCache,
    session: Option<MemberSession>,
    kcm: Option<KcmElector>,
    rebalancer: Rebalancer,
    standby: StandbyPolicy,
    /// The snapshot and the incarnation for which `standby` last compared this member with the others.
    compared: Option<(Revision, Incarnation)>,
    owned: OwnedPartitions,
    /// The controller set that the host was last told to serve.
    serving: Option<BTreeSet<ControllerName>>,
    /// Whether peers last heard that we take partitions.
    announced: bool,
    outputs: Vec<Output>,
}

impl OwnershipMachine {
    pub fn new(now: Instant, seed: u64, ring: RingId, member: MemberInfo, timing: LeaseTiming) -> Self {
        Self {
            ring,
            timing,
            rng: StdRng::seed_from_u64(seed),
            member,
            predecessor: None,
            lifecycle: Lifecycle::Serving,
            last_heartbeat: now,
            ever_joined: false,
            has_lost_race: false,
            gate_lapses_at: None,
            standby: StandbyPolicy::default(),
            compared: None,
            call_generation: 0,
            cache: LeaseCache::new(now),
            session: None,
            kcm: None,
            rebalancer: Rebalancer::default(),
            owned: OwnedPartitions::default(),
            serving: None,
            announced: false,
            outputs: Vec::new(),
        }
    }

    /// Takes one input. Install [`Self::gate_state`] in the gate before carrying out the outputs.
    pub fn handle(&mut self, now: Instant, input: Input) -> Vec<Output> {
        // First, so that a late acknowledgement cannot hide that the gate was closed.
        if self.safe_until().is_some_and(|until| now >= until) {
            self.revoke_grants();
        }
        match input {
            _ if self.lifecycle == Lifecycle::Stopped => {}
            Input::Tick => {}
            Input::Heartbeat => self.last_heartbeat = now,
            Input::Report(report) => {
                let member = &mut self.member;
                let controllers = report.controllers.as_ref().unwrap_or(&member.controllers);
                if (&member.flags, &member.controllers) != (&report.flags, controllers) {
                    (member.flags, member.controllers) = (report.flags.clone(), controllers.clone());
                    self.compared = None;
                }
                report.unserved.iter().for_each(|unserved| member.unserved.clone_from(unserved));
                member.disabled.clone_from(&report.disabled);
                member.kubernetes.clone_from(&report.kubernetes);
                self.standby.on_report(now, report);
            }
            Input::Ready(ready) => self.member.ready = ready,
            Input::SetDrained(drained) => self.member.drained = drained,
            Input::HandedOver(grants, revisions) => self.owned.finish_handover(&grants, revisions.as_ref()),
            Input::Leave if self.lifecycle == Lifecycle::Serving => {
                self.lifecycle = Lifecycle::HandingOver(now + LEAVE_STEP_TIMEOUT)
            }
            Input::Leave => {}
            Input::Lapsed => self.revoke_grants(),
            Input::Watched(snapshot) => self.accept_snapshot(now, snapshot),
            Input::Nudged(revision) => self.cache.expect(now, revision),
            Input::LeaseReply(call, reply) if call.call_generation == self.call_generation => {
                self.reply(now, call, reply)
            }
            Input::LeaseReply(..) => {}
        }
        if matches!(self.lifecycle, Lifecycle::Serving | Lifecycle::HandingOver(_)) {
            self.serve(now);
        }
        self.leave(now);
        if self.lifecycle != Lifecycle::Stopped && self.cache.start_list(now) {
            self.call(now, CallPurpose::List, Some(LeaseRequest::List));
        }
        std::mem::take(&mut self.outputs)
    }

    pub fn gate_state(&self) -> GateState {
        self.owned.gate_state(self.safe_until())
    }

    pub fn snapshot(&self) -> Option<&LeaseSnapshot> {
        self.cache.snapshot.as_ref()
    }

    pub fn has_stopped(&self) -> bool {
        self.lifecycle == Lifecycle::Stopped
    }

    pub fn status(&self, now: Instant) -> MembershipStatus {
        let gate_state = self.gate_state();
        let session = self.session.as_ref().filter(|session| session.joined());
        MembershipStatus {
            joined: session.is_some(),
            incarnation: session.map(|session| session.slot.incarnation),
            gate_open: gate_state.is_open(now),
            renewing: session.and_then(MemberSession::safe_until).is_some_and(|until| now < until),
            steady: session.is_some_and(|session| session.steady_since(now).is_some()),
            partitions: gate_state.grants.iter().flatten().count(),
            members: self.snapshot().map_or(0, |snapshot| snapshot.members().count()),
            waiting_for_kcm: self.kcm.as_ref().is_some_and(KcmElector::is_held_by_another),
        }
    }

    pub fn problems(&self) -> MemberProblems {
        let present = self.member.standby().filter(|_| !self.member.active);
        let standby = Standby::NAMED.map(|(name, reason)| (name, present == Some(reason))).into();
        MemberProblems {
            standby,
            disputed_flags: self.standby.disputed_flags().to_vec(),
            peer_versions: self.standby.peer_versions().clone(),
            renewal_error: None,
        }
    }

    fn safe_until(&self) -> Option<Instant> {
        if matches!(self.lifecycle, Lifecycle::ReleasingLeases(_) | Lifecycle::Stopped) {
            return None;
        }
        let until = self.session.as_ref()?.safe_until()?;
        if self.member.leader_elect { Some(until.min(self.kcm.as_ref()?.safe_until()?)) } else { Some(until) }
    }

    fn kcm_hold(&self) -> Option<Incarnation> {
        self.kcm.as_ref()?.kcm_hold()
    }

    fn call(&mut self, now: Instant, purpose: CallPurpose, request: Option<LeaseRequest>) {
        let call = CallContext {
            purpose,
            call_generation: self.call_generation,
            sent: now,
            seen: self.cache.revision(),
            min_revision: self.cache.min_revision,
        };
        self.outputs.extend(request.map(|request| Output::Call(call, request)));
    }

    fn emit(&mut self, events: impl IntoIterator<Item = RingEvent>) {
        self.outputs.extend(events.into_iter().map(Output::Event));
    }

    fn revoke_grants(&mut self) {
        if let Some(lost) = self.owned.revoke_grants() {
            tracing::warn!("the gate closed because a Lease was not renewed in time; paused until it is");
            self.emit([lost]);
        }
    }

    /// Ends this incarnation for good. A slot that it still occupies is left to expire.
    fn end_session(&mut self, why: &str) {
        let Some(session) = self.session.take() else { return };
        self.has_lost_race = !session.joined();
        if matches!(self.lifecycle, Lifecycle::Serving | Lifecycle::HandingOver(_)) {
            if session.joined() {
                tracing::warn!(incarnation = %session.slot.incarnation, why, "no longer a member of the ring");
            }
            (self.kcm, self.announced) = (None, false);
            self.forget_calls();
        }
        let lost = self.owned.clear();
        self.emit(lost);
    }

    fn forget_calls(&mut self) {
        self.call_generation += 1;
        (self.cache.listing, self.rebalancer.writing) = (false, false);
    }

    fn on_etcd_restore(&mut self, now: Instant) {
        self.end_session("etcd went back in time");
        self.forget_calls();
        (self.cache, self.rebalancer, self.kcm) = (LeaseCache::new(now), Rebalancer::default(), None);
        self.member.ready = false;
        self.emit([RingEvent::Rewound]);
    }

    fn apply_session_state(&mut self, now: Instant, state: Option<SessionState>) {
        match state {
            Some(SessionState::Ended) => self.end_session("its Lease was revoked, deleted or overwritten"),
            Some(SessionState::Rewound) => self.on_etcd_restore(now),
            Some(SessionState::Held) | None => {}
        }
        if let Some(session) = self.session.as_ref().filter(|session| session.joined() && !self.ever_joined) {
            tracing::info!(ring = %self.ring, incarnation = %session.slot.incarnation, "joined the ring");
            self.ever_joined = true;
        }
    }

    fn accept_snapshot(&mut self, now: Instant, snapshot: LeaseSnapshot) {
        let refused = self.snapshot().and_then(LeaseSnapshot::other_settings);
        if !self.cache.accept(now, snapshot) {
            return;
        }
        let Some(snapshot) = &self.cache.snapshot else { return };
        self.rebalancer.failure_detector.update(now, snapshot);
        let (table, settings) = (snapshot.table().map(|table| table.id), snapshot.other_settings());
        let session = self.session.as_mut();
        let state = session
            .map(|session| session.observe(now, snapshot.revision, snapshot.leases.get(&session.key())));
        self.apply_session_state(now, state);
        if self.session.as_ref().is_some_and(|session| Some(session.slot.table) != table) {
            self.end_session("the ring's Lease was deleted or overwritten");
        }
        if let Some(settings) = settings.filter(|_| settings != refused) {
            let error = settings.to_error(&self.ring);
            if self.ever_joined {
                tracing::error!(%error, "claiming nothing");
            } else {
                self.lifecycle = Lifecycle::Stopped;
                self.emit([RingEvent::Failed(error)]);
            }
        }
    }

    fn reply(&mut self, now: Instant, call: CallContext, reply: LeaseReply) {
        let reached = match &reply {
            LeaseReply::Listed(snapshot) => Some(snapshot.revision),
            LeaseReply::Written(stored) if call.purpose != CallPurpose::KcmWrite => Some(stored.revision),
            _ => None,
        };
        if let Some(reached) = reached {
            if reached < call.min_revision {
                return self.on_etcd_restore(now);
            }
            self.cache.min_revision = self.cache.min_revision.max(reached);
        }
        match call.purpose {
            CallPurpose::List => {
                self.cache.list_ended(now, call.sent);
                match reply {
                    LeaseReply::Listed(snapshot) => self.accept_snapshot(now, snapshot),
                    _ => self.cache.list_failed(now),
                }
            }
            CallPurpose::OwnSlot => self.own_slot_reply(now, reply),
            CallPurpose::Ring => {
                self.rebalancer.reply(now, call.seen, &reply);
                self.outputs.extend(reached.map(Output::Nudge));
            }
            CallPurpose::KcmRead | CallPurpose::KcmWrite => {
                let kcm_hold = self.kcm_hold();
                if let Some(kcm) = &mut self.kcm {
                    kcm.reply(now, call.sent, call.purpose == CallPurpose::KcmWrite, reply, &mut self.rng);
                }
                if self.kcm_hold() != kcm_hold {
                    self.revoke_grants();
                }
            }
        }
    }

    fn own_slot_reply(&mut self, now: Instant, reply: LeaseReply) {
        let Some(session) = &mut self.session else { return };
        let stored = match reply {
            LeaseReply::Written(stored) => stored,
            LeaseReply::Read(Some(stored)) if session.is_newer(stored.revision) => stored,
            // A GET, because API Priority and Fairness protects it and not a LIST.
            LeaseReply::Conflict => {
                let read = LeaseRequest::Get(session.key());
                return self.call(now, CallPurpose::OwnSlot, Some(read));
            }
            // Only a list tells a deletion, or a restore of etcd, from a reply that is merely out of date.
            LeaseReply::Read(_) => return self.cache.force_list(now),
            LeaseReply::Failed | LeaseReply::Listed(_) => return,
        };
        let state = session.observe(now, stored.revision, Some(&stored));
        if state == SessionState::Ended {
            self.rebalancer.wait_for(stored.revision);
        }
        self.cache.latency = session.latency.typical();
        self.cache.expect(now, stored.revision);
        let active = stored
            .member_lease()
            .and_then(|member_lease| member_lease.member.as_ref())
            .is_some_and(|member| member.active);
        if state == SessionState::Held && std::mem::replace(&mut self.announced, active) != active {
            self.outputs.push(Output::Nudge(stored.revision));
        }
        self.apply_session_state(now, Some(state));
    }
}
