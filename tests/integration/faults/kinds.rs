//! The faults. Each strikes, lasts, and is over when its function returns.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::Listener;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration as Webhooks;
use k8s_openapi::api::coordination::v1::Lease;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use shoal_harness::{name, until};
use shoal_sandbox::faults::{Call, Cut, Fate};
use shoal_sandbox::{Signal, TlsListener};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::rig::{Rig, Seat};

/// Longer than a member's Lease, and than the soak's grace period for nodes.
const LONG: Duration = Duration::from_secs(12);
const LAGGING: &[&str] =
    &["/pods", "/replicasets", "/configmaps", "/nodes", "/leases", "/persistentvolumes", "/jobs"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Terminate,
    Kill,
    Freeze,
    JoinOrLeave,
    RestartApiServer,
    DeleteRing,
    GarbleRing,
    DeleteMember,
    GarbleMember,
    RestoreEtcd,
    CutPeers,
    IsolateOne,
    IsolateAll,
    DelayWatches,
    DropWatches,
    ExpireWatches,
    LagOneResource,
    LoseReplies,
    Throttle,
    ServerErrors,
    SlowWebhook,
}

use Fault::*;

/// One of each list strikes at a time. A restore has a moment of its own.
pub const OF_PROCESSES: &[Fault] = &[
    Terminate,
    Kill,
    Freeze,
    JoinOrLeave,
    RestartApiServer,
    DeleteRing,
    GarbleRing,
    DeleteMember,
    GarbleMember,
    Terminate,
    Kill,
    JoinOrLeave,
];
pub const OF_THE_NETWORK: &[Fault] = &[
    CutPeers,
    IsolateOne,
    IsolateAll,
    DelayWatches,
    DropWatches,
    ExpireWatches,
    LagOneResource,
    LoseReplies,
    Throttle,
    ServerErrors,
    SlowWebhook,
    LagOneResource,
];

impl Fault {
    /// Two of these in quick succession are beyond what `docs/ownership.md` promises.
    pub fn destroys_a_lease(self) -> bool {
        matches!(self, DeleteRing | GarbleRing | DeleteMember | GarbleMember | RestoreEtcd)
    }

    /// The first seat's replica is never ended, so that its memory shows any leak. The last comes and goes.
    pub async fn strike(self, rig: &Rig, seed: u64) -> Result<()> {
        let random = &mut StdRng::seed_from_u64(seed);
        let (spare, regulars) = rig.seats.split_last().context("no seats")?;
        let seat = match self {
            JoinOrLeave => spare,
            Terminate | Kill => regulars[1..].choose(random).context("no seats")?,
            _ => regulars.choose(random).context("no seats")?,
        };
        let short = Duration::from_millis(random.random_range(1000..5000));
        sleep(Duration::from_millis(random.random_range(0..1200))).await;
        rig.note(format_args!("{self:?} begins (seat {})", seat.identity));
        match self {
            Terminate | Kill => {
                seat.vacate(if self == Kill { Signal::Kill } else { Signal::Term }).await?;
                sleep(short).await;
                rig.fill(seat)?;
            }
            Freeze => {
                let replica = seat.replica().context("an empty seat")?;
                replica.signal(Signal::Stop)?;
                sleep(LONG).await;
                replica.signal(Signal::Cont)?;
            }
            JoinOrLeave if seat.replica().is_some() => seat.vacate(Signal::Term).await?,
            JoinOrLeave => rig.fill(seat)?,
            RestartApiServer => rig.restart_api_server().await?,
            DeleteRing | GarbleRing | DeleteMember | GarbleMember => self.destroy_lease(rig, random).await?,
            RestoreEtcd => restore_etcd(rig, short).await?,
            SlowWebhook => slow_webhook(rig, short * 2).await?,
            CutPeers => {
                rig.seats.iter().for_each(|seat| seat.peers.set_cut(true));
                sleep(short * 2).await;
                rig.seats.iter().for_each(|seat| seat.peers.set_cut(false));
            }
            _ => {
                let all = matches!(self, IsolateAll | LoseReplies | Throttle | ServerErrors);
                let seats = if all { &rig.seats[..] } else { std::slice::from_ref(seat) };
                self.disturb(seats, random, short).await;
            }
        }
        rig.note(format_args!("{self:?} ends"));
        Ok(())
    }

    async fn disturb(self, seats: &[Seat], random: &mut StdRng, short: Duration) {
        for Seat { proxy, .. } in seats {
            let mut dice = StdRng::seed_from_u64(random.random());
            let mut sometimes = |fates: &'static [Fate]| {
                let mut dice = StdRng::seed_from_u64(dice.random());
                move |_: &Call| *fates.get(dice.random_range(0..fates.len() * 3)).unwrap_or(&Fate::Pass)
            };
            match self {
                IsolateOne | IsolateAll if random.random() => {
                    proxy.set_rule(|_| Fate::Drop);
                    proxy.cut_watches(Cut::Broken);
                }
                IsolateOne | IsolateAll => {
                    proxy.set_rule(|_| Fate::Hang);
                    proxy.hold_watches("");
                }
                LoseReplies => proxy.set_rule(sometimes(&[Fate::LoseReply])),
                Throttle => proxy.set_rule(sometimes(&[Fate::Refuse(429)])),
                ServerErrors => {
                    proxy.set_rule(sometimes(&[Fate::Refuse(500), Fate::Refuse(503), Fate::Misreport(504)]))
                }
                LagOneResource => proxy.hold_watches(LAGGING.choose(random).unwrap_or(&"")),
                _ => proxy.hold_watches(""),
            }
        }
        sleep(if matches!(self, IsolateOne | IsolateAll | LagOneResource) { LONG } else { short }).await;
        for Seat { proxy, .. } in seats {
            match self {
                DropWatches => proxy.cut_watches(Cut::Broken),
                ExpireWatches => proxy.cut_watches(Cut::Expired),
                _ => {}
            }
            proxy.heal();
        }
    }

    async fn destroy_lease(self, rig: &Rig, random: &mut StdRng) -> Result<()> {
        const RECORD: &str = "shoal.dev/record";
        let mut leases = rig.list::<Lease>("kube-system", "shoal.dev/ring=shoal").await?;
        let is_table = matches!(self, DeleteRing | GarbleRing);
        leases.retain(|it| (name(it) == "shoal-ring") == is_table);
        let victim = name(leases.choose(random).context("no such Lease")?);
        rig.history.borrow_mut().amnesias.extend(is_table.then(Timestamp::now));
        let nonsense = ["", "null", "[1, 2]", "{\"format\":", "{\"entries\":7,\"seat\":7}"].choose(random);
        rig.note(format_args!("the victim is {victim}"));
        if matches!(self, DeleteRing | DeleteMember) {
            return rig.delete::<Lease>("kube-system", victim).await;
        }
        let patch = json!({"metadata": {"annotations": {RECORD: nonsense}}});
        rig.patch::<Lease>("kube-system", victim, &patch).await.map(drop)
    }
}

async fn restore_etcd(rig: &Rig, lost: Duration) -> Result<()> {
    let (taken, snapshot) = (Timestamp::now(), rig.snapshot_etcd()?);
    sleep(lost).await;
    rig.restore_etcd(snapshot).await?;
    rig.history.borrow_mut().undone.push((taken, Timestamp::now()));
    rig.history.borrow_mut().amnesias.push(Timestamp::now());
    // No real restore is over before the Leases have expired.
    sleep(Duration::from_secs(6)).await;
    Ok(rig.restart_api_server().await?)
}

/// Every new pod waits for `delay`, as long as the webhook is registered.
async fn slow_webhook(rig: &Rig, delay: Duration) -> Result<()> {
    let listener = TlsListener::bind().await?;
    let (url, bundle) =
        (format!("https://{}/", listener.local_addr()?), BASE64_STANDARD.encode(listener.certificate()));
    let review = async move |Json(mut review): Json<Value>| {
        sleep(delay).await;
        review["response"] = json!({"uid": review["request"].take()["uid"], "allowed": true});
        Json(review)
    };
    let mut server = JoinSet::new();
    server.spawn(axum::serve(listener, Router::new().fallback(review)).into_future());
    let webhook = json!({
        "name": "slow.shoal.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "failurePolicy": "Ignore", "timeoutSeconds": 15, "clientConfig": {"url": url, "caBundle": bundle},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
    });
    super::round::put::<Webhooks>(rig, "", json!({"metadata": {"name": "slow"}, "webhooks": [webhook]}))
        .await?;
    sleep(delay + Duration::from_secs(2)).await;
    until("the webhook to go", async || super::round::remove::<Webhooks>(rig, "", "slow", "Background").await)
        .await
}
