//! The ownership protocol, without I/O: time and a seed come in, calls and events go out.
//!
//! Two gates are never open for one partition, because:
//! 1. a gate passes only what the table gives to its incarnation, and only for a term that starts when an
//!    acknowledged renewal was sent and is shorter than the Lease's duration (`session`);
//! 2. a partition changes owner, by compare-and-swap, only after the owner closed its gate and released it
//!    (`holdings`), or after the owner's seat ended (`roster`);
//! 3. another member ends a seat only by a compare-and-swap on a Lease that it has seen unchanged for a
//!    whole duration, and an ended seat can never be renewed.
//!
//! None of this needs a current view. An old snapshot only makes a compare-and-swap fail.

mod holdings;
mod io;
mod kcm;
mod roster;
mod session;
mod steward;
mod view;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};

use self::{
    holdings::{Holdings, Standing},
    io::Purpose,
    kcm::KcmHold,
    session::{Session, Verdict},
    steward::Steward,
    view::View,
};
pub(crate) use self::{
    io::{Input, Output, Reply, Request, Ticket},
    kcm::KCM_DURATION,
};
use crate::{
    ControllerName, Incarnation, MeshEvent, MeshStatus, RingId,
    gate::Permit,
    record::{LeaseKey, Member, Record, Snapshot},
    table::Table,
};

/// How long each of the two stages of leaving may take.
const LEAVE_STAGE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// How long others wait before they revoke us.
    pub duration: Duration,
    /// How long one renewal keeps the gate open. The margin absorbs clocks that run at different rates.
    pub term: Duration,
    pub kcm_term: Duration,
    pub renew: Duration,
}

impl Timing {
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
enum Stage {
    Serving,
    /// Draining and releasing, until the deadline.
    HandingOver(Instant),
    /// The gate is closed for good. Freeing our slot and KCM's Lease, until the deadline.
    Vacating(Instant),
    Stopped,
}

#[derive(Debug)]
pub(crate) struct Machine {
    ring: RingId,
    timing: Timing,
    rng: StdRng,
    member: Member,
    stage: Stage,
    last_pulse: Instant,
    ever_joined: bool,
    era: u64,
    view: View,
    session: Option<Session>,
    kcm: Option<KcmHold>,
    steward: Steward,
    holdings: Holdings,
    /// The controller set that the host was last told to serve.
    serving: Option<BTreeSet<ControllerName>>,
    /// Whether peers last heard that we take partitions.
    announced: bool,
    outputs: Vec<Output>,
}

impl Machine {
    pub fn new(now: Instant, seed: u64, ring: RingId, member: Member, timing: Timing) -> Self {
        Self {
            ring,
            timing,
            rng: StdRng::seed_from_u64(seed),
            member,
            stage: Stage::Serving,
            last_pulse: now,
            ever_joined: false,
            era: 0,
            view: View::new(now),
            session: None,
            kcm: None,
            steward: Steward::default(),
            holdings: Holdings::default(),
            serving: None,
            announced: false,
            outputs: Vec::new(),
        }
    }

    /// Takes one input. Install [`Self::permit`] in the gate before carrying out the outputs.
    pub fn handle(&mut self, now: Instant, input: Input) -> Vec<Output> {
        // First, so that a late acknowledgement cannot hide that the gate was closed.
        if self.safe_until().is_some_and(|until| now >= until) {
            self.lapse();
        }
        match input {
            _ if self.stage == Stage::Stopped => {}
            Input::Tick => {}
            Input::Pulse => self.last_pulse = now,
            Input::Ready(ready) => self.member.ready = ready,
            Input::StepAside(drained) => self.member.drained = drained,
            Input::Drained(grants, marks) => self.holdings.drained(&grants, marks.as_ref()),
            Input::Leave if self.stage == Stage::Serving => {
                self.stage = Stage::HandingOver(now + LEAVE_STAGE)
            }
            Input::Leave => {}
            Input::Lapsed => self.lapse(),
            Input::Watched(snapshot) => self.see(now, snapshot),
            Input::Nudged(revision) => self.view.expect(now, revision),
            Input::Reply(ticket, reply) if ticket.era == self.era => self.reply(now, ticket, reply),
            Input::Reply(..) => {}
        }
        if matches!(self.stage, Stage::Serving | Stage::HandingOver(_)) {
            self.serve(now);
        }
        self.leave(now);
        if self.stage != Stage::Stopped && self.view.start_list(now) {
            self.call(now, Purpose::List, Some(Request::List));
        }
        std::mem::take(&mut self.outputs)
    }

    pub fn permit(&self) -> Permit {
        self.holdings.permit(self.safe_until())
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.view.snapshot.as_ref()
    }

    pub fn has_stopped(&self) -> bool {
        self.stage == Stage::Stopped
    }

    pub fn status(&self, now: Instant) -> MeshStatus {
        let permit = self.permit();
        let session = self.session.as_ref().filter(|session| session.joined());
        MeshStatus {
            joined: session.is_some(),
            incarnation: session.map(|session| session.seat.incarnation),
            gate_open: permit.is_open(now),
            partitions: permit.grants.iter().flatten().count(),
            members: self.snapshot().map_or(0, |snapshot| snapshot.members().count()),
            waiting_for_kcm: self.kcm.as_ref().is_some_and(KcmHold::has_rival),
        }
    }

    fn safe_until(&self) -> Option<Instant> {
        if matches!(self.stage, Stage::Vacating(_) | Stage::Stopped) {
            return None;
        }
        let until = self.session.as_ref()?.safe_until()?;
        if self.member.leader_elect { Some(until.min(self.kcm.as_ref()?.safe_until()?)) } else { Some(until) }
    }

    fn tenure(&self) -> Option<Incarnation> {
        self.kcm.as_ref()?.tenure()
    }

    fn call(&mut self, now: Instant, purpose: Purpose, request: Option<Request>) {
        let ticket =
            Ticket { purpose, era: self.era, sent: now, seen: self.view.revision(), floor: self.view.floor };
        self.outputs.extend(request.map(|request| Output::Call(ticket, request)));
    }

    fn emit(&mut self, events: impl IntoIterator<Item = MeshEvent>) {
        self.outputs.extend(events.into_iter().map(Output::Event));
    }

    fn lapse(&mut self) {
        if let Some(lost) = self.holdings.lapse() {
            tracing::warn!("the gate closed because a Lease was not renewed in time; paused until it is");
            self.emit([lost]);
        }
    }

    /// Ends this incarnation for good. A slot that it still occupies is left to expire.
    fn end_session(&mut self, why: &str) {
        let Some(session) = self.session.take() else { return };
        if matches!(self.stage, Stage::Serving | Stage::HandingOver(_)) {
            if session.joined() {
                tracing::warn!(incarnation = %session.seat.incarnation, why, "no longer a member of the ring");
            }
            (self.kcm, self.announced) = (None, false);
            self.forget_calls();
        }
        let lost = self.holdings.clear();
        self.emit(lost);
    }

    fn forget_calls(&mut self) {
        self.era += 1;
        (self.view.listing, self.steward.writing) = (false, false);
    }

    fn rewind(&mut self, now: Instant) {
        self.end_session("etcd went back in time");
        self.forget_calls();
        (self.view, self.steward, self.kcm) = (View::new(now), Steward::default(), None);
        self.member.ready = false;
        self.emit([MeshEvent::Rewound]);
    }

    fn judge(&mut self, now: Instant, verdict: Option<Verdict>) {
        match verdict {
            Some(Verdict::Ended) => self.end_session("its Lease was revoked, deleted or overwritten"),
            Some(Verdict::Rewound) => self.rewind(now),
            Some(Verdict::Held) | None => {}
        }
        if let Some(session) = self.session.as_ref().filter(|session| session.joined() && !self.ever_joined) {
            tracing::info!(ring = %self.ring, incarnation = %session.seat.incarnation, "joined the ring");
            self.ever_joined = true;
        }
    }

    fn see(&mut self, now: Instant, snapshot: Snapshot) {
        let refused = self.snapshot().and_then(Snapshot::other_settings);
        if !self.view.accept(now, snapshot) {
            return;
        }
        let Some(snapshot) = &self.view.snapshot else { return };
        self.steward.roster.update(now, snapshot);
        let (table, settings) = (snapshot.table().map(|table| table.id), snapshot.other_settings());
        let session = self.session.as_mut();
        let verdict = session
            .map(|session| session.observe(now, snapshot.revision, snapshot.leases.get(&session.key())));
        self.judge(now, verdict);
        if self.session.as_ref().is_some_and(|session| Some(session.seat.table) != table) {
            self.end_session("the ring's Lease was deleted or overwritten");
        }
        if let Some(settings) = settings.filter(|_| settings != refused) {
            let error = settings.refusal(&self.ring);
            if self.ever_joined {
                tracing::error!(%error, "claiming nothing");
            } else {
                self.stage = Stage::Stopped;
                self.emit([MeshEvent::Failed(error)]);
            }
        }
    }

    fn reply(&mut self, now: Instant, ticket: Ticket, reply: Reply) {
        let reached = match &reply {
            Reply::Listed(snapshot) => Some(snapshot.revision),
            Reply::Written(stored) if ticket.purpose != Purpose::Kcm => Some(stored.revision),
            _ => None,
        };
        if let Some(reached) = reached {
            if reached < ticket.floor {
                return self.rewind(now);
            }
            self.view.floor = self.view.floor.max(reached);
        }
        match ticket.purpose {
            Purpose::List => {
                self.view.listing = false;
                match reply {
                    Reply::Listed(snapshot) => self.see(now, snapshot),
                    _ => self.view.list_failed(now),
                }
            }
            Purpose::Seat => self.seat_reply(now, reply),
            Purpose::Ring => {
                self.steward.reply(now, ticket.seen, &reply);
                self.outputs.extend(reached.map(Output::Nudge));
            }
            Purpose::Kcm => {
                let (tenure, staying) = (self.tenure(), !matches!(self.stage, Stage::Vacating(_)));
                if let Some(kcm) = &mut self.kcm {
                    kcm.reply(now, ticket.sent, reply, staying, &mut self.rng);
                }
                if self.tenure() != tenure {
                    self.lapse();
                }
            }
        }
    }

    fn seat_reply(&mut self, now: Instant, reply: Reply) {
        let Some(session) = &mut self.session else { return };
        let stored = match reply {
            Reply::Written(stored) => stored,
            Reply::Read(Some(stored)) if session.is_news(stored.revision) => stored,
            // A GET, because API Priority and Fairness protects it and not a LIST.
            Reply::Conflict => {
                let read = Request::Get(session.key());
                return self.call(now, Purpose::Seat, Some(read));
            }
            // Only a list tells a deletion, or a restore of etcd, from a reply that was overtaken.
            Reply::Read(_) => return self.view.doubt(now),
            Reply::Failed | Reply::Listed(_) => return,
        };
        let verdict = session.observe(now, stored.revision, Some(&stored));
        if verdict == Verdict::Ended {
            self.steward.wait_for(stored.revision);
        }
        self.view.expect(now, stored.revision);
        let active = stored.slot().and_then(|slot| slot.member.as_ref()).is_some_and(|member| member.active);
        if verdict == Verdict::Held && std::mem::replace(&mut self.announced, active) != active {
            self.outputs.push(Output::Nudge(stored.revision));
        }
        self.judge(now, Some(verdict));
    }

    fn serve(&mut self, now: Instant) {
        // A host that has stopped answering must lose its partitions, and must not keep KCM out.
        let alive = now.duration_since(self.last_pulse) < self.timing.duration;
        if alive && self.session.is_none() && self.stage == Stage::Serving {
            self.join(now);
        }
        let kcm_allows = !self.member.leader_elect || self.tenure().is_some();
        self.member.active =
            self.member.ready && kcm_allows && self.stage == Stage::Serving && !self.is_relieved();
        if alive {
            let renewal = self.session.as_mut().and_then(|session| session.renew(now, &self.member));
            self.call(now, Purpose::Seat, renewal);
            self.hold_kcm(now);
        }
        self.share(now);
        self.view.expect(now, self.steward.awaited());
    }

    /// Whether it was drained, and another member can do the work. So no drain leaves partitions unowned,
    /// even if two race or the last undrained member dies.
    fn is_relieved(&self) -> bool {
        let (true, Some(session), Some(snapshot)) = (self.member.drained, &self.session, self.snapshot())
        else {
            return false;
        };
        let mut others = snapshot.members().filter(|(seat, _)| **seat != session.seat);
        others.any(|(seat, member)| member.active && !member.drained && seat.table == session.seat.table)
    }

    fn join(&mut self, now: Instant) {
        let Some(snapshot) = &self.view.snapshot else { return };
        if !self.steward.may_write(now, snapshot) || snapshot.other_settings().is_some() {
            return;
        }
        let id = Incarnation::random(&mut self.rng);
        if let Some(table) = snapshot.table() {
            self.session = Session::new(id, table.id, snapshot, self.timing);
            return;
        }
        let base = snapshot.leases.get(&LeaseKey::Table).cloned();
        if base.is_some() {
            tracing::warn!(ring = %self.ring, "the ring's Lease is unreadable; replacing it");
        }
        let record = Record::Table(Table::new(id, self.member.controllers.clone()).into());
        self.steward.writing = true;
        self.call(now, Purpose::Ring, Some(Request::Put { key: LeaseKey::Table, base, record }));
    }

    fn hold_kcm(&mut self, now: Instant) {
        let (Some(session), Some(snapshot)) = (&self.session, &self.view.snapshot) else { return };
        // Until a replica could do KCM's work, it leaves the Lease to a KCM that can.
        if self.member.leader_elect && self.member.ready && session.joined() {
            self.kcm.get_or_insert_with(|| KcmHold::new(now, session.seat, self.timing));
        }
        let request = self.kcm.as_mut().and_then(|kcm| kcm.poll(now, true, snapshot, &mut self.rng));
        self.call(now, Purpose::Kcm, request);
    }

    /// Grants and drains our partitions, and makes the next change that the ring needs.
    fn share(&mut self, now: Instant) {
        let (gate_open, tenure) = (self.permit().is_open(now), self.tenure());
        let (Some(session), Some(snapshot)) = (&self.session, &self.view.snapshot) else { return };
        let published = snapshot.members().find(|(seat, _)| **seat == session.seat);
        let (Some(table), Some((_, published))) = (snapshot.table(), published) else { return };
        let mut events = Vec::new();
        if let Some(common) =
            self.steward.survey(snapshot).filter(|common| Some(common) != self.serving.as_ref())
        {
            if common != self.member.controllers {
                tracing::warn!("members run different controllers; serving only those that all of them run");
            }
            events.push(MeshEvent::Controllers(self.serving.insert(common).clone()));
        }
        let (me, active) = (session.seat.incarnation, self.member.active);
        let may_grant = gate_open && session.is_recent(published);
        let standing = Standing { me, table, targets: self.steward.targets(), active, may_grant, tenure };
        events.extend(self.holdings.align(now, &standing));

        // Until the snapshot shows whether we take partitions, its placement would move some twice.
        let mut request = None;
        if self.steward.may_write(now, snapshot) && published.active == active {
            let revocation =
                session.steady_since(now).and_then(|since| self.steward.revoke(now, since, snapshot));
            request = revocation.or_else(|| self.steward.revise(now, snapshot, &self.holdings, tenure));
            self.steward.writing = request.is_some();
        }
        self.emit(events);
        self.call(now, Purpose::Ring, request);
    }

    fn leave(&mut self, now: Instant) {
        if let Stage::HandingOver(deadline) = self.stage
            && (self.holdings.is_empty() || now >= deadline)
        {
            self.stage = Stage::Vacating(now + LEAVE_STAGE);
            let lost = self.holdings.clear();
            self.emit(lost);
            self.kcm.iter_mut().for_each(|kcm| kcm.read_now(now));
        }
        let Stage::Vacating(deadline) = self.stage else { return };
        let vacate = self.session.as_mut().and_then(|session| session.vacate(now));
        self.call(now, Purpose::Seat, vacate);
        if let (Some(kcm), Some(snapshot)) = (&mut self.kcm, &self.view.snapshot) {
            let withdraw = kcm.poll(now, false, snapshot, &mut self.rng);
            self.call(now, Purpose::Kcm, withdraw);
        }
        if self.session.is_none() && self.kcm.as_ref().is_none_or(KcmHold::has_withdrawn) {
            self.stage = Stage::Stopped;
        } else if now >= deadline {
            tracing::warn!("could not free this replica's Leases in time; they will expire");
            (self.stage, self.session) = (Stage::Stopped, None);
        }
    }
}
