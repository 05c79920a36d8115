//! What a member does after each input: join, renew, hold KCM's Lease, rebalance, or leave.

use std::time::{Duration, Instant};

use rand::RngExt;

use super::io::CallPurpose;
use super::kcm::{KcmElector, KcmIntent};
use super::owned::GrantInputs;
use super::rebalancer::revocation;
use super::session::MemberSession;
use super::{LEAVE_STEP_TIMEOUT, Lifecycle, OwnershipMachine};
use crate::events::RingEvent;
use crate::ids::Incarnation;
use crate::leases::{LeaseContent, LeaseKey, LeaseRequest, LeaseSnapshot, OwnershipTable, Standby};

/// A member whose gate has been closed for this long stops keeping KCM out.
const KCM_PATIENCE: Duration = Duration::from_secs(5);
/// After a lost race for a member Lease, the next try picks one of this many free ones at random.
const SLOT_CHOICES: usize = 16;

impl OwnershipMachine {
    pub(super) fn serve(&mut self, now: Instant) {
        // A host that has stopped answering must lose its partitions, and must not keep KCM out.
        let alive = now.duration_since(self.last_heartbeat) < self.timing.duration;
        let mut is_shortening = false;
        if alive && self.lifecycle == Lifecycle::Serving {
            match self.session {
                None => self.join(now),
                Some(_) => is_shortening = self.adapt_duration(now),
            }
        }
        self.decide_activity(now, is_shortening);
        if alive {
            let renewal = self.session.as_mut().and_then(|session| session.renew(now, &self.member));
            self.call(now, CallPurpose::OwnSlot, renewal);
            self.hold_kcm(now);
        }
        self.rebalance(now);
        self.cache.expect(now, self.rebalancer.awaited());
    }

    fn decide_activity(&mut self, now: Instant, is_shortening: bool) {
        let (Some(session), Some(snapshot)) = (&self.session, &self.cache.snapshot) else { return };
        let compared = Some((self.cache.changed_at, session.slot.incarnation));
        if std::mem::replace(&mut self.compared, compared) != compared {
            self.standby.compare(now, &self.member, session, snapshot);
        }
        let is_steady = session.steady_since(now).is_some_and(|since| now >= since + self.timing.duration);
        let (standby, active) = match self.standby.decide(now, self.member.drained, is_steady) {
            _ if !self.member.ready || self.lifecycle != Lifecycle::Serving || is_shortening => (None, false),
            _ if self.member.leader_elect && !self.kcm.as_ref().is_some_and(KcmElector::may_act) => {
                (Some(Standby::WaitingForKcm), false)
            }
            decided => decided,
        };
        if standby != self.member.standby() && !active && self.member.active {
            standby.inspect(|reason| tracing::warn!(?reason, "standing by; `shoal shards` says more"));
        }
        self.standby.set_active(now, active);
        (self.member.active, self.member.health) = (active, Some(self.standby.health(standby)));
    }

    /// Goes on as a new incarnation if another duration suits the API server's latency. Returns whether it has to
    /// hand its partitions over first: only a longer Lease is urgent.
    fn adapt_duration(&mut self, now: Instant) -> bool {
        let Some(session) = &mut self.session else { return false };
        let timing = session.latency.suitable(now, session.slot.number, self.timing, session.timing);
        let is_shorter = timing.duration < session.timing.duration;
        if timing == session.timing || is_shorter && !self.owned.is_empty() {
            return is_shorter;
        }
        let Some(successor) = session.successor(Incarnation::random(&mut self.rng), timing) else {
            return is_shorter;
        };
        let (latency, duration) = (session.latency.typical(), timing.duration);
        tracing::warn!(
            ?latency,
            ?duration,
            "changing the member Lease's duration to suit the API server's latency"
        );
        self.kcm.iter_mut().for_each(|kcm| kcm.change_slot(successor.slot));
        (self.session, self.announced) = (Some(successor), false);
        let lost = self.owned.clear();
        self.emit(lost);
        false
    }

    fn join(&mut self, now: Instant) {
        let Some(snapshot) = &self.cache.snapshot else { return };
        if !self.rebalancer.may_write(now, snapshot) || snapshot.other_settings().is_some() {
            return;
        }
        let ended =
            snapshot.members().find(|(_, member)| Some(&member.fingerprint) == self.predecessor.as_ref());
        if let Some(request) =
            ended.and_then(|(slot, _)| revocation(*slot, snapshot, "its process has ended"))
        {
            self.rebalancer.writing = true;
            return self.call(now, CallPurpose::Ring, Some(request));
        }
        let id = Incarnation::random(&mut self.rng);
        if let Some(table) = snapshot.table() {
            let skipped = if self.has_lost_race { self.rng.random_range(0..SLOT_CHOICES) } else { 0 };
            let number = self.free_slot(snapshot, skipped);
            self.session =
                number.map(|number| MemberSession::new(id, number, table.id, snapshot, self.timing));
            self.standby.on_join(now);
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

    /// The pods of a StatefulSet prefer the slots of their ordinals, so that they can all join at once.
    fn free_slot(&self, snapshot: &LeaseSnapshot, skipped: usize) -> Option<u16> {
        let is_free =
            |number: &u16| snapshot.member_lease(*number).is_none_or(|lease| lease.member.is_none());
        let ordinal = self.member.identity.as_str().rsplit('-').next().and_then(|end| end.parse::<u8>().ok());
        ordinal.map(u16::from).into_iter().chain(0..=u16::MAX).filter(is_free).nth(skipped)
    }

    fn hold_kcm(&mut self, now: Instant) {
        let Some(session) = &self.session else { return };
        // Until a replica could do KCM's work, it leaves the Lease to a KCM that can.
        if self.member.leader_elect && self.member.ready && session.joined() {
            self.kcm.get_or_insert_with(|| KcmElector::new(now, session.slot, self.timing.kcm_term));
        }
        self.gate_lapses_at = session.safe_until().or(self.gate_lapses_at);
        let is_renewing = self.gate_lapses_at.is_some_and(|at| now < at + KCM_PATIENCE);
        let can_work = is_renewing && !self.standby.offers_kcm_lease(now);
        self.poll_kcm(now, if can_work { KcmIntent::Hold } else { KcmIntent::LetExpire });
    }

    fn poll_kcm(&mut self, now: Instant, intent: KcmIntent) {
        let (Some(kcm), Some(snapshot)) = (&mut self.kcm, &self.cache.snapshot) else { return };
        let request = kcm.poll(now, intent, snapshot, &mut self.rng);
        let is_write = matches!(request, Some(LeaseRequest::Put { .. }));
        self.call(now, if is_write { CallPurpose::KcmWrite } else { CallPurpose::KcmRead }, request);
    }

    /// Grants and drains our partitions, and makes the next change that the ring needs.
    fn rebalance(&mut self, now: Instant) {
        let (gate_open, kcm_hold) = (self.gate_state().is_open(now), self.kcm_hold());
        let (Some(session), Some(snapshot)) = (&self.session, &self.cache.snapshot) else { return };
        let published = snapshot.members().find(|(slot, _)| **slot == session.slot);
        let (Some(table), Some((_, published))) = (snapshot.table(), published) else { return };
        let mut events = Vec::new();
        if let Some(common) = self
            .rebalancer
            .update_targets(now, snapshot, self.cache.changed_at)
            .filter(|common| Some(common) != self.serving.as_ref())
        {
            // During an upgrade of Kubernetes, members enable a controller one after another.
            let is_disabled = |name| snapshot.members().any(|(_, member)| member.disabled.contains(name));
            if !self.member.controllers.difference(&common).all(is_disabled) {
                tracing::warn!("members run different controllers; serving those that all active ones run");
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
            let is_stable = self.standby.is_stable(now);
            request = revocation.or_else(|| {
                self.rebalancer.next_table(now, snapshot, &self.owned, kcm_hold, &self.member, is_stable)
            });
            self.rebalancer.writing = request.is_some();
        }
        self.emit(events);
        self.call(now, CallPurpose::Ring, request);
    }

    pub(super) fn leave(&mut self, now: Instant) {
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
        self.poll_kcm(now, KcmIntent::Withdraw);
        if self.session.is_none() && self.kcm.as_ref().is_none_or(KcmElector::has_withdrawn) {
            self.lifecycle = Lifecycle::Stopped;
        } else if now >= deadline {
            tracing::warn!("could not free this replica's Leases in time; they will expire");
            (self.lifecycle, self.session) = (Lifecycle::Stopped, None);
        }
    }
}
