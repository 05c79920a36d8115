//! The ownership protocol, without I/O: time and a seed come in, calls and events go out.
//!
//! Two gates are never open for one partition, because:
//! 1. a gate passes only what the table gives to its incarnation, and only for a term that starts when an
//!    acknowledged renewal was sent and is shorter than the Lease's duration (`session`);
//! 2. a partition changes owner, by compare-and-swap, only after the owner closed its gate and released it
//!    (`owned`), or after the owner's slot ended (`failure_detector`);
//! 3. another member ends a slot only by a compare-and-swap on a Lease that it has seen unchanged for a
//!    whole duration, and an ended slot can never be renewed.
//!
//! None of this needs a current view. An old snapshot only makes a compare-and-swap fail.

mod failure_detector;
mod io;
mod kcm;
mod lease_cache;
mod owned;
mod rebalancer;
mod session;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};

pub(crate) use self::io::{CallContext, Input, Output};
use self::{
    io::CallPurpose,
    kcm::KcmElector,
    lease_cache::LeaseCache,
    owned::{GrantInputs, OwnedPartitions},
    rebalancer::Rebalancer,
    session::{MemberSession, SessionState},
};
use crate::events::{MembershipStatus, RingEvent};
use crate::gate::GateState;
use crate::ids::{ControllerName, Incarnation, KCM_DURATION, RingId};
use crate::leases::{
    LeaseContent, LeaseKey, LeaseReply, LeaseRequest, LeaseSnapshot, MemberInfo, OwnershipTable,
};

/// How long each of the two stages of leaving may take.
const LEAVE_STEP_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub(crate) struct LeaseTiming {
    /// How long others wait before they revoke us.
    pub duration: Duration,
    /// How long one renewal keeps the gate open. The margin absorbs clocks that run at different rates.
    pub term: Duration,
    pub kcm_term: Duration,
    pub renew: Duration,
}

impl LeaseTiming {
    pub fn new(duration: Duration) -> Self {
        let renew = (duration / 6).min(Duration::from_secs(1));
        Self { duration, term: duration * 5 / 6, kcm_term: KCM_DURATION * 4 / 5, renew }
    }

    /// A longer pause between our own renewals may be an outage, which others have suffered too.
    fn gap(&self) -> Duration {
        self.renew * 3
    }
}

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
    lifecycle: Lifecycle,
    last_heartbeat: Instant,
    ever_joined: bool,
    call_generation: u64,
    cache: LeaseCache,
    session: Option<MemberSession>,
    kcm: Option<KcmElector>,
    rebalancer: Rebalancer,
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
            lifecycle: Lifecycle::Serving,
            last_heartbeat: now,
            ever_joined: false,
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
            partitions: gate_state.grants.iter().flatten().count(),
            members: self.snapshot().map_or(0, |snapshot| snapshot.members().count()),
            waiting_for_kcm: self.kcm.as_ref().is_some_and(KcmElector::is_held_by_another),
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
            LeaseReply::Written(stored) if call.purpose != CallPurpose::Kcm => Some(stored.revision),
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
                self.cache.listing = false;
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
            CallPurpose::Kcm => {
                let (kcm_hold, staying) =
                    (self.kcm_hold(), !matches!(self.lifecycle, Lifecycle::ReleasingLeases(_)));
                if let Some(kcm) = &mut self.kcm {
                    kcm.reply(now, call.sent, reply, staying, &mut self.rng);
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

    fn serve(&mut self, now: Instant) {
        // A host that has stopped answering must lose its partitions, and must not keep KCM out.
        let alive = now.duration_since(self.last_heartbeat) < self.timing.duration;
        if alive && self.session.is_none() && self.lifecycle == Lifecycle::Serving {
            self.join(now);
        }
        let may_act = !self.member.leader_elect || self.kcm_hold().is_some();
        self.member.active =
            self.member.ready && may_act && self.lifecycle == Lifecycle::Serving && !self.can_stand_by();
        if alive {
            let renewal = self.session.as_mut().and_then(|session| session.renew(now, &self.member));
            self.call(now, CallPurpose::OwnSlot, renewal);
            self.hold_kcm(now);
        }
        self.rebalance(now);
        self.cache.expect(now, self.rebalancer.awaited());
    }

    /// Whether it was drained and another member can do the work. So no drain leaves partitions without an
    /// owner, even if two drains race or the last undrained member dies.
    fn can_stand_by(&self) -> bool {
        let (true, Some(session), Some(snapshot)) = (self.member.drained, &self.session, self.snapshot())
        else {
            return false;
        };
        let mut others = snapshot.members().filter(|(slot, _)| **slot != session.slot);
        others.any(|(slot, member)| member.active && !member.drained && slot.table == session.slot.table)
    }

    fn join(&mut self, now: Instant) {
        let Some(snapshot) = &self.cache.snapshot else { return };
        if !self.rebalancer.may_write(now, snapshot) || snapshot.other_settings().is_some() {
            return;
        }
        let id = Incarnation::random(&mut self.rng);
        if let Some(table) = snapshot.table() {
            self.session = MemberSession::new(id, table.id, snapshot, self.timing);
            return;
        }
        let base = snapshot.leases.get(&LeaseKey::Table).cloned();
        if base.is_some() {
            tracing::warn!(ring = %self.ring, "the ring's Lease is unreadable; replacing it");
        }
        let content = LeaseContent::Table(OwnershipTable::new(id, self.member.controllers.clone()).into());
        self.rebalancer.writing = true;
        self.call(now, CallPurpose::Ring, Some(LeaseRequest::Put { key: LeaseKey::Table, base, content }));
    }

    fn hold_kcm(&mut self, now: Instant) {
        let (Some(session), Some(snapshot)) = (&self.session, &self.cache.snapshot) else { return };
        // Until a replica could do KCM's work, it leaves the Lease to a KCM that can.
        if self.member.leader_elect && self.member.ready && session.joined() {
            self.kcm.get_or_insert_with(|| KcmElector::new(now, session.slot, self.timing));
        }
        let request = self.kcm.as_mut().and_then(|kcm| kcm.poll(now, true, snapshot, &mut self.rng));
        self.call(now, CallPurpose::Kcm, request);
    }

    /// Grants and drains our partitions, and makes the next change that the ring needs.
    fn rebalance(&mut self, now: Instant) {
        let (gate_open, kcm_hold) = (self.gate_state().is_open(now), self.kcm_hold());
        let (Some(session), Some(snapshot)) = (&self.session, &self.cache.snapshot) else { return };
        let published = snapshot.members().find(|(slot, _)| **slot == session.slot);
        let (Some(table), Some((_, published))) = (snapshot.table(), published) else { return };
        let mut events = Vec::new();
        if let Some(common) =
            self.rebalancer.update_targets(snapshot).filter(|common| Some(common) != self.serving.as_ref())
        {
            if common != self.member.controllers {
                tracing::warn!("members run different controllers; serving only those that all of them run");
            }
            events.push(RingEvent::Controllers(self.serving.insert(common).clone()));
        }
        let (me, active) = (session.slot.incarnation, self.member.active);
        let may_grant = gate_open && session.is_recent(published);
        let state =
            GrantInputs { me, table, targets: self.rebalancer.targets(), active, may_grant, kcm_hold };
        events.extend(self.owned.advance(now, &state));

        // Until the snapshot shows whether we take partitions, its placement would move some twice.
        let mut request = None;
        if self.rebalancer.may_write(now, snapshot) && published.active == active {
            let revocation =
                session.steady_since(now).and_then(|since| self.rebalancer.revoke(now, since, snapshot));
            request = revocation.or_else(|| self.rebalancer.next_table(now, snapshot, &self.owned, kcm_hold));
            self.rebalancer.writing = request.is_some();
        }
        self.emit(events);
        self.call(now, CallPurpose::Ring, request);
    }

    fn leave(&mut self, now: Instant) {
        if let Lifecycle::HandingOver(deadline) = self.lifecycle
            && (self.owned.is_empty() || now >= deadline)
        {
            self.lifecycle = Lifecycle::ReleasingLeases(now + LEAVE_STEP_TIMEOUT);
            let lost = self.owned.clear();
            self.emit(lost);
            self.kcm.iter_mut().for_each(|kcm| kcm.read_now(now));
        }
        let Lifecycle::ReleasingLeases(deadline) = self.lifecycle else { return };
        let release = self.session.as_mut().and_then(|session| session.release(now));
        self.call(now, CallPurpose::OwnSlot, release);
        if let (Some(kcm), Some(snapshot)) = (&mut self.kcm, &self.cache.snapshot) {
            let withdraw = kcm.poll(now, false, snapshot, &mut self.rng);
            self.call(now, CallPurpose::Kcm, withdraw);
        }
        if self.session.is_none() && self.kcm.as_ref().is_none_or(KcmElector::has_withdrawn) {
            self.lifecycle = Lifecycle::Stopped;
        } else if now >= deadline {
            tracing::warn!("could not free this replica's Leases in time; they will expire");
            (self.lifecycle, self.session) = (Lifecycle::Stopped, None);
        }
    }
}
