//! The driver against a real API server, as user `system:kube-controller-manager`.

use std::{
    collections::BTreeMap,
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Api, DeleteParams};
use parking_lot::Mutex;
use shoal_sandbox::{Sandbox, User, eventually};
use shoal_shard::{
    Freshness, Grant, HandoverRevisions, KcmHolder, Membership, MembershipConfig, Partition, Revision,
    RingError, RingEvent, RingId, inspect,
};

const PATIENCE: Duration = Duration::from_secs(90);

fn revisions() -> HandoverRevisions {
    [("pods".into(), Revision(7))].into()
}

/// A member with a host that has no work to finish.
struct Replica {
    membership: Membership,
    /// Every grant that it ever got.
    grants: Arc<Mutex<BTreeMap<Grant, Freshness>>>,
    host: tokio::task::JoinHandle<Option<RingError>>,
}

impl Replica {
    fn start(user: &User, ring: RingId, identity: &str) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (membership, mut events) = Membership::start(MembershipConfig {
            kube: user.config(),
            ring,
            identity: identity.parse()?,
            advertise: listener.local_addr()?,
            listener,
            // Long enough that an overloaded machine revokes nobody.
            lease_duration: Duration::from_secs(15),
            leader_elect: true,
            controllers: ["deployment".into()].into(),
            unserved: ["job".into()].into(),
        })?;
        membership.set_ready(true);
        let grants = Arc::new(Mutex::new(BTreeMap::new()));
        let (handle, held) = (membership.clone(), grants.clone());
        let host = tokio::spawn(async move {
            loop {
                handle.heartbeat();
                let Ok(event) = tokio::time::timeout(Duration::from_millis(500), events.recv()).await else {
                    continue;
                };
                match event? {
                    RingEvent::Acquired { grants, freshness } => {
                        held.lock().extend(grants.into_iter().map(|grant| (grant, freshness.clone())));
                    }
                    RingEvent::Drain(grants) => handle.finish_handover(grants, Some(revisions())),
                    RingEvent::Failed(error) => return Some(error),
                    _ => {}
                }
            }
        });
        Ok(Self { membership, grants, host })
    }

    fn passing(&self) -> BTreeMap<Partition, Freshness> {
        let grants = self.grants.lock();
        let passing = grants.iter().filter(|(grant, _)| self.membership.gate().check(grant).is_ok());
        passing.map(|(grant, freshness)| (grant.partition(), freshness.clone())).collect()
    }

    async fn failure(self) -> Result<RingError> {
        Ok(tokio::time::timeout(PATIENCE, self.host).await??.expect("the member stopped without an error"))
    }
}

async fn balanced(replicas: &[Replica]) -> Result<()> {
    let check = async || {
        let shares: Vec<_> = replicas.iter().map(|replica| replica.passing().len()).collect();
        let cap = 256_usize.div_ceil(replicas.len());
        ensure!(
            shares.iter().sum::<usize>() == 256 && shares.iter().all(|&share| share <= cap),
            "{shares:?}"
        );
        Ok(())
    };
    Ok(eventually("every partition to be served, evenly", PATIENCE, check).await?)
}

async fn sandbox() -> Result<Sandbox> {
    Ok(Sandbox::builder().nodes(0).scheduler(false).start().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_share_hand_over_and_give_way_to_kcm() -> Result<()> {
    let (sandbox, ring) = (sandbox().await?, RingId::default());
    let start = |identity| Replica::start(sandbox.controller_manager(), ring.clone(), identity);
    let mut replicas = vec![start("a")?, start("b")?, start("c")?];
    balanced(&replicas).await?;
    let view = inspect(sandbox.client(), &ring).await?;
    assert_eq!((view.members.len(), view.unowned.len(), &view.kcm), (3, 0, &KcmHolder::Mesh));
    assert!(replicas[1].passing().keys().all(|&p| view.owner(p).unwrap().member.identity.as_str() == "b"));

    replicas.push(start("d")?);
    balanced(&replicas).await?;
    assert!(replicas[3].passing().values().all(|freshness| *freshness == Freshness::Marks(revisions())));

    let (leaver, left) = (replicas.remove(0), Instant::now());
    leaver.membership.leave().await;
    assert!(leaver.passing().is_empty());
    balanced(&replicas).await?;
    println!("served again {:?} after a leave", left.elapsed());
    assert_eq!(inspect(sandbox.client(), &ring).await?.kcm, KcmHolder::Mesh);

    futures::future::join_all(replicas.iter().map(|replica| replica.membership.leave())).await;
    let view = inspect(sandbox.client(), &ring).await?;
    assert_eq!((view.members.len(), view.unowned.len(), view.kcm), (0, 256, KcmHolder::Nobody));

    let kcm = sandbox.start_kcm(&["--controllers=ttl"]).await?;
    eventually("stock KCM to lead", PATIENCE, async || {
        ensure!(matches!(inspect(sandbox.client(), &ring).await?.kcm, KcmHolder::Other(_)));
        Ok(())
    })
    .await?;
    let back = [start("a")?];
    eventually("the ring to wait for KCM", PATIENCE, async || {
        let status = back[0].membership.status();
        ensure!(status.joined && status.waiting_for_kcm && !status.gate_open, "{status:?}");
        Ok(())
    })
    .await?;
    drop(kcm);
    balanced(&back).await?;
    assert!(back[0].passing().values().all(|freshness| *freshness == Freshness::Unknown));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn faults_are_survived_or_named() -> Result<()> {
    let (sandbox, ring) = (sandbox().await?, RingId::default());
    assert_eq!(inspect(sandbox.client(), &ring).await, Err(RingError::NoRing(ring.clone())));
    let denied = Replica::start(&sandbox.user("nobody", None)?, ring.clone(), "a")?.failure().await?;
    assert!(
        denied.to_string().starts_with("not allowed to list Leases in namespace kube-system"),
        "{denied}"
    );
    let homeless = Replica::start(sandbox.admin(), RingId::new("shoal", "nowhere")?, "a")?.failure().await?;
    assert_eq!(homeless, RingError::NoNamespace("nowhere".into()));

    let start = |identity| Replica::start(sandbox.controller_manager(), ring.clone(), identity);
    let replicas = [start("a")?, start("b")?];
    balanced(&replicas).await?;
    let incarnations =
        || replicas.iter().map(|replica| replica.membership.status().incarnation).collect::<Vec<_>>();
    let before = (incarnations(), replicas[0].passing().into_keys().collect::<Vec<_>>());
    sandbox.stop_api_server().await?;
    eventually("the gates to close", PATIENCE, async || {
        ensure!(replicas.iter().all(|replica| !replica.membership.gate().is_open()));
        Ok(())
    })
    .await?;
    sandbox.restart_api_server().await?;
    balanced(&replicas).await?;
    assert_eq!((incarnations(), replicas[0].passing().into_keys().collect()), before);

    let leases = Api::<Lease>::namespaced(sandbox.client(), "kube-system");
    leases.delete("shoal-member-0", &DeleteParams::default()).await?;
    eventually("a new incarnation", PATIENCE, async || {
        ensure!(incarnations() != before.0);
        Ok(())
    })
    .await?;
    balanced(&replicas).await
}
