//! Decides whether this member should leave the partitions to others.
//!
//! A member stands by only in favour of a peer that can do better. Each rule compares it with its peers, and
//! none holds for the best member, so the rules never leave the ring without an owner. None of this is needed
//! for safety: a member that stands by hands its partitions over as one that leaves does.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::session::MemberSession;
use crate::events::HostReport;
use crate::ids::ResourceName;
use crate::leases::{Agreement, LeaseSnapshot, MemberHealth, MemberInfo, Standby};

/// A member whose cache is this many seconds behind hands over to a peer that does better.
const MAX_LAG_SECONDS: u32 = 8;
/// Lags are capped at this, so that two caches that have never been filled are alike.
const LAG_CAP_SECONDS: u32 = 3600;
/// Peers are told the greatest lag of this period. Otherwise one that had just listed anew would look better.
const PEAK_PERIOD: Duration = Duration::from_secs(30);
const FIRST_WAIT: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// A member that has worked for this long no longer counts as flapping.
const STABLE_AFTER: Duration = Duration::from_secs(600);
/// While no member can work, KCM's Lease is left to expire once in each period, for a standby KCM to take.
const KCM_OFFER_PERIOD: Duration = Duration::from_secs(150);
const KCM_OFFER: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct StandbyPolicy {
    report: HostReport,
    peak_lags: BTreeMap<ResourceName, (u32, Instant)>,
    /// What the last snapshot says of this member.
    comparison: Comparison,
    is_lagging: bool,
    /// It has handed over for its lag, and has not yet worked for a whole period since.
    is_unproven: bool,
    /// How often it has handed over for its lag, since it was last stable.
    lag_handovers: u32,
    /// When it joined, or last caught up.
    recovered_at: Option<Instant>,
    active_since: Option<Instant>,
    nobody_works_since: Option<Instant>,
}

#[derive(Debug, Default)]
struct Comparison {
    /// `LacksControllers` or `OtherFlags`, if a peer is closer to the rest of the ring.
    odd: Option<Standby>,
    /// The lags of each peer that could take over.
    peer_lags: Vec<BTreeMap<ResourceName, u32>>,
    /// The lags of each peer that is drained or flapping, and works only while no steadier member does.
    reluctant_peer_lags: Vec<BTreeMap<ResourceName, u32>>,
    /// The least reluctance among the active peers.
    least_reluctance: Option<u8>,
    revocations: u32,
    disputed_flags: Vec<String>,
    peer_versions: BTreeSet<String>,
}

/// Of members that would all rather stand by, those with the least of this work.
fn reluctance(standby: Option<Standby>, drained: bool) -> u8 {
    match standby {
        Some(Standby::CannotWork) => 3,
        _ if drained => 2,
        Some(Standby::Flapping) => 1,
        _ => 0,
    }
}

fn whole_seconds(lag: Duration) -> u32 {
    u32::try_from(lag.as_secs()).unwrap_or(u32::MAX).min(LAG_CAP_SECONDS)
}

impl StandbyPolicy {
    pub fn on_report(&mut self, now: Instant, report: HostReport) {
        self.peak_lags.retain(|_, (_, at)| now.duration_since(*at) < PEAK_PERIOD);
        for (resource, lag) in &report.lags {
            let seconds = whole_seconds(*lag);
            if seconds >= self.peak_lags.get(resource).map_or(2, |(peak, _)| *peak) {
                self.peak_lags.insert(resource.clone(), (seconds, now));
            }
        }
        self.report = report;
    }

    pub fn on_join(&mut self, now: Instant) {
        self.recovered_at = Some(now);
    }

    /// Compares this member with the others. It is due whenever the snapshot, or `me`, has changed.
    pub fn compare(
        &mut self,
        now: Instant,
        me: &MemberInfo,
        session: &MemberSession,
        snapshot: &LeaseSnapshot,
    ) {
        let (agreement, own) = (Agreement::of(snapshot), session.slot);
        let difference = agreement.difference(me);
        let mut comparison = Comparison {
            revocations: snapshot.revocations(&me.identity, own.incarnation),
            disputed_flags: agreement.disputed_flags(me),
            ..Comparison::default()
        };
        let peers =
            snapshot.members().filter(|(slot, _)| slot.number != own.number && slot.table == own.table);
        for (_, peer) in peers {
            comparison.peer_versions.extend(peer.kubernetes.iter().map(|it| it.version.clone()));
            let standby = peer.standby();
            if peer.active {
                let reluctance = reluctance(standby, peer.drained);
                comparison.least_reluctance =
                    Some(comparison.least_reluctance.map_or(reluctance, |least| least.min(reluctance)));
            }
            if !standby.map_or(peer.active, Standby::could_work) {
                continue;
            }
            let theirs = agreement.difference(peer);
            if theirs < difference && comparison.odd != Some(Standby::LacksControllers) {
                let lacks = theirs.lacks != difference.lacks;
                comparison.odd = Some(if lacks { Standby::LacksControllers } else { Standby::OtherFlags });
            }
            // An idle peer would always look better, if it is the work that causes the lag.
            let lags = match standby {
                _ if theirs > difference => continue,
                _ if peer.active => &mut comparison.peer_lags,
                Some(Standby::Drained | Standby::Flapping) => &mut comparison.reluctant_peer_lags,
                _ => continue,
            };
            let proven = peer.health.iter().filter(|health| !health.unproven);
            lags.extend(proven.map(|health| health.lags.clone()));
        }
        self.comparison = comparison;
        let mut holders =
            snapshot.members().filter(|(_, member)| member.ready && member.leader_elect).peekable();
        let nobody_works = holders.peek().is_some()
            && holders.all(|(_, member)| member.standby() == Some(Standby::CannotWork));
        self.nobody_works_since = nobody_works.then(|| self.nobody_works_since.unwrap_or(now));
    }

    /// Why this member, which is ready, would rather hold no partitions; and whether it is to be active anyway.
    /// Unless `is_steady`, the API server may just have been down, and the peers' lags are not known yet.
    pub fn decide(&mut self, now: Instant, drained: bool, is_steady: bool) -> (Option<Standby>, bool) {
        let was_lagging = self.is_lagging;
        self.is_lagging = (is_steady || self.active_since.is_none()) && self.has_better_peer();
        if self.is_lagging {
            self.lag_handovers += u32::from(!was_lagging && self.active_since.is_some());
            self.recovered_at = Some(now);
            self.is_unproven = true;
        }
        let failures = self.comparison.revocations.max(self.lag_handovers);
        let wait = failures
            .checked_sub(2)
            .map(|doublings| FIRST_WAIT.saturating_mul(2_u32.saturating_pow(doublings)));
        let is_waiting =
            wait.zip(self.recovered_at).is_some_and(|(wait, since)| now < since + wait.min(LONGEST_WAIT));
        let standby = match self.comparison.odd {
            _ if self.report.cannot_work => Some(Standby::CannotWork),
            Some(odd) => Some(odd),
            None if self.is_lagging => Some(Standby::Lagging),
            None if drained => Some(Standby::Drained),
            None => is_waiting.then_some(Standby::Flapping),
        };
        let is_relieved =
            self.comparison.least_reluctance.is_some_and(|least| least < reluctance(standby, drained));
        let has_better =
            matches!(standby, Some(Standby::LacksControllers | Standby::OtherFlags | Standby::Lagging));
        (standby, !has_better && !is_relieved)
    }

    /// Whether a peer is current where this member is behind, and no worse anywhere else.
    fn has_better_peer(&self) -> bool {
        let peak = |resource| self.peak_lags.get(resource).map_or(0, |(peak, _)| *peak);
        let present = |resource| self.report.lags.get(resource).map_or(0, |lag| whole_seconds(*lag));
        // Only a lag that lasts starts a handover, but the member comes back only once its peak has passed.
        let own = |resource| if self.is_lagging { peak(resource) } else { present(resource) };
        // A reluctant peer turns inactive as soon as this member is active. Ignoring it then would end the
        // handover, and each of the two would keep yielding to the other.
        let reluctant = self.comparison.reluctant_peer_lags.iter().filter(|_| self.is_lagging);
        self.comparison.peer_lags.iter().chain(reluctant).any(|theirs| {
            let is_better = |resource| {
                own(resource)
                    >= MAX_LAG_SECONDS
                        .max(4 * theirs.get(resource).map_or(0, |lag| LAG_CAP_SECONDS.min(*lag)))
            };
            let is_worse = |(resource, lag): (_, &u32)| *lag >= MAX_LAG_SECONDS && lag / 2 > peak(resource);
            self.peak_lags.keys().any(is_better) && !theirs.iter().any(is_worse)
        })
    }

    pub fn set_active(&mut self, now: Instant, active: bool) {
        self.active_since = active.then(|| self.active_since.unwrap_or(now));
        if self.active_since.is_some_and(|since| now.duration_since(since) >= PEAK_PERIOD) {
            self.is_unproven = false;
        }
        if self.is_stable(now) {
            self.lag_handovers = 0;
        }
    }

    /// Whether it has worked for so long that its earlier failures no longer count.
    pub fn is_stable(&self, now: Instant) -> bool {
        self.active_since.is_some_and(|since| now.duration_since(since) >= STABLE_AFTER)
    }

    /// Whether KCM's Lease is to be left alone for now. All members see the same period begin.
    pub fn offers_kcm_lease(&self, now: Instant) -> bool {
        let elapsed = self.nobody_works_since.map(|since| now.duration_since(since).as_secs());
        elapsed.is_some_and(|elapsed| elapsed % KCM_OFFER_PERIOD.as_secs() < KCM_OFFER.as_secs())
    }

    pub fn disputed_flags(&self) -> &[String] {
        &self.comparison.disputed_flags
    }

    pub fn peer_versions(&self) -> &BTreeSet<String> {
        &self.comparison.peer_versions
    }

    pub fn health(&self, standby: Option<Standby>) -> MemberHealth {
        let lags = self.peak_lags.iter().map(|(resource, (peak, _))| (resource.clone(), *peak)).collect();
        MemberHealth { standby, lags, unproven: self.is_unproven, waiting: self.report.waiting.clone() }
    }
}
