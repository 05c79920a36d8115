//! `shoal takeover` and `shoal handback`, which pass control between kube-controller-manager and the ring.

mod comparison;
mod lease;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use shoal_actors::KubernetesVersion;
use shoal_controllers::features::BASELINE;
use shoal_operator::internal::{ClusterFlags, emit, plain, with_viewer_advice};
use shoal_shard::kcm_lease::{HAND_BACK, HAND_OVER};
use shoal_shard::{KcmHolder, RingId, RingView, inspect};
use tokio::time::{sleep, timeout};

use self::comparison::Comparison;
use self::lease::KcmLease;
use super::check;
use super::manager_pod::IGNORES_LEASE;
use super::run::ControllerFlags;

/// How long the next manager gets to start working, once the Lease is its to take.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// It ends a check that waits for a resource which cannot be listed.
const CHECK_TIMEOUT: Duration = Duration::from_mins(5);
const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Compare and report, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go on in spite of the objections
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    target: ClusterFlags,
}

pub async fn take_over(args: Args) -> Result<()> {
    let (client, ring) = args.connect().await?;
    ensure!(
        ring.members.iter().any(|member| member.ready && member.leader_elect),
        "no ready replica waits for kube-controller-manager's Lease; install the chart with leaderElect=true, and wait \
         for its pods"
    );
    let Comparison { differences, only_in_ring, unbound_kcm, has_ready_replica, ring_flags, cluster, .. } =
        Comparison::of_cluster(&client, &ring).await?;
    if let Some(name) = unbound_kcm {
        bail!("{name} {IGNORES_LEASE}");
    }
    let mut objections = Vec::from_iter(differences.into_iter().chain(only_in_ring));
    if ring.kcm == KcmHolder::Mesh {
        note(&objections)?;
        return say("shoal is in charge already.");
    }
    if objections.is_empty() {
        say("shoal has the controllers and the settings of kube-controller-manager.")?;
    }
    objections.extend((!has_ready_replica).then(|| "no pod of shoal is ready".into()));
    // The replicas may be of an older release than this program, which makes the check.
    for member in &ring.members {
        let (name, newest) =
            (&member.identity, member.kubernetes.as_ref().and_then(|it| it.newest_known.parse().ok()));
        let newest = newest.unwrap_or(BASELINE);
        objections.extend(
            (cluster > newest)
                .then(|| format!("{name} knows Kubernetes only up to {newest}, and this is {cluster}")),
        );
    }
    if let Some(flags) = ring_flags {
        let found = args.check(&flags, cluster).await;
        objections.extend(found.unwrap_or_else(|error| vec![format!("the check failed: {error:#}")]));
    }
    let lease = KcmLease::of(client.clone(), &ring);
    let pause = lease.duration().await?;
    if !args.confirm("shoal", &ring, objections, pause)? {
        return Ok(());
    }
    lease.hand_over(&ring.ring).await?;
    let is_working = |ring: &RingView| ring.kcm == KcmHolder::Mesh && ring.unowned.is_empty();
    let ring = until(&client, &ring.ring, START_TIMEOUT, is_working).await;
    let ring = ring.context("the replicas did not start working; see `shoal shards` and their logs")?;
    let ready = ring.members.iter().filter(|member| member.ready).count();
    say(&format!("shoal is in charge. Ready replicas: {ready}. `shoal handback` undoes this."))
}

pub async fn hand_back(args: Args) -> Result<()> {
    let (client, ring) = args.connect().await?;
    let lease = KcmLease::of(client.clone(), &ring);
    let Comparison { differences, only_in_ring, has_ready_kcm, .. } =
        Comparison::of_cluster(&client, &ring).await?;
    // Without a ready pod, the holder may be a KCM that has died.
    if let Some(holder) = leading_kcm(&ring).filter(|_| has_ready_kcm) {
        if !args.dry_run {
            lease.set_handed_back(true).await?;
        }
        return say(&format!("{holder} is in charge already."));
    }
    // This is the way out of trouble, so a setting that merely differs does not block it.
    note(&differences)?;
    let unready = (!has_ready_kcm).then(|| "no pod of kube-controller-manager is ready".into());
    let pause = lease.duration().await?;
    if !args.confirm(
        "kube-controller-manager",
        &ring,
        only_in_ring.into_iter().chain(unready).collect(),
        pause,
    )? {
        return Ok(());
    }
    say("If this is interrupted and nobody is in charge, run `shoal takeover --force`.")?;
    let pause = lease.hand_back().await?;
    let is_taken = |ring: &RingView| ring.kcm == KcmHolder::Mesh || leading_kcm(ring).is_some();
    let taken = until(&client, &ring.ring, pause + START_TIMEOUT, is_taken).await;
    match taken.as_ref().map(leading_kcm) {
        Some(Some(holder)) => say(&format!("{holder} is in charge. shoal waits for `shoal takeover`.")),
        Some(None) => {
            bail!("a replica of an earlier release took the Lease again; upgrade, or scale shoal to 0")
        }
        None => {
            lease.set_handed_back(false).await?;
            bail!("no kube-controller-manager took the Lease, so shoal takes it again")
        }
    }
}

impl Args {
    async fn connect(&self) -> Result<(kube::Client, RingView)> {
        let client = self.target.client().await?;
        Ok((client.clone(), inspect(client, &self.target.ring()?).await.map_err(with_viewer_advice)?))
    }

    /// Prints the report of a dry run with the replicas' flags, and returns its objections.
    async fn check(&self, flags: &ControllerFlags, cluster: KubernetesVersion) -> Result<Vec<String>> {
        let (flags, lack_files) = flags.without_files(cluster)?;
        let prepared = flags.args()?.with_target(self.target.clone()).prepare().await?;
        let mut report = check::dry_run(prepared, &lack_files, sleep(CHECK_TIMEOUT)).await?;
        // The comparison with KCM covers these.
        report.unserved.clear();
        emit(&report.to_string())?;
        Ok(report.objections)
    }

    /// Whether to go on. It fails if there is an objection, or if the user says no.
    fn confirm(
        &self,
        next: &str,
        ring: &RingView,
        mut objections: Vec<String>,
        pause: Duration,
    ) -> Result<bool> {
        let unbound = ring.members.iter().filter(|member| !member.leader_elect);
        objections.extend(
            unbound.map(|it| format!("{} has --leader-elect=false, so it acts in any case", it.identity)),
        );
        let list = String::from_iter(objections.iter().map(|it| format!("\n  {}", plain(it))));
        ensure!(
            objections.is_empty() || self.force,
            "nothing was changed, because:{list}\nMend that, or pass --force."
        );
        if !objections.is_empty() {
            emit(&format!("Going on in spite of this:{list}"))?;
        }
        let plan = format!("Controllers pause for about {} s, and then {next} runs them.", pause.as_secs());
        if self.dry_run {
            return say(&format!("{plan} This was a dry run, so nothing was changed.")).map(|()| false);
        }
        say(&plan)?;
        if !self.yes {
            eprint!("Go on? [y/N] ");
            let mut answer = String::new();
            std::io::stdin().read_line(&mut answer).context("cannot read the answer")?;
            let is_yes = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
            ensure!(is_yes, "nothing was changed; answer y, or pass --yes");
        }
        Ok(true)
    }
}

fn leading_kcm(ring: &RingView) -> Option<&str> {
    match &ring.kcm {
        KcmHolder::Other(holder) if ![HAND_OVER, HAND_BACK].contains(&holder.as_str()) => Some(holder),
        _ => None,
    }
}

fn note<'a>(findings: impl IntoIterator<Item = &'a String>) -> Result<()> {
    findings.into_iter().try_for_each(|finding| say(&format!("Note: {finding}.")))
}

fn say(line: &str) -> Result<()> {
    emit(&plain(line)).map(drop)
}

/// The ring once it `is_done`, unless that takes over `limit`. A failed read is tried again.
async fn until(
    client: &kube::Client,
    ring: &RingId,
    limit: Duration,
    is_done: impl Fn(&RingView) -> bool,
) -> Option<RingView> {
    let poll = async {
        loop {
            match inspect(client.clone(), ring).await {
                Ok(ring) if is_done(&ring) => return ring,
                _ => sleep(POLL).await,
            }
        }
    };
    timeout(limit, poll).await.ok()
}
