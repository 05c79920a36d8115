//! A sandbox and the replicas that run on it.

use std::ops::Deref;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use parking_lot::Mutex;
use shoal_sandbox::{AuditEvent, Builder, Output, Process, Sandbox, Signal, free_port};
use shoal_shard::{PARTITIONS, Partition, RingId, RingView};

use crate::{Replica, WriteOrigin, shoal, until};

/// A sandbox, to which it dereferences, with shoal as user `system:kube-controller-manager`.
///
/// On drop it prints the end of each replica's log, and fails the test if one panicked or was denied a
/// request by RBAC.
pub struct Cluster {
    // Replicas are dropped before the sandbox.
    replicas: Mutex<Vec<Arc<Replica>>>,
    sandbox: Sandbox,
    first_api_server: Option<u32>,
}

impl Deref for Cluster {
    type Target = Sandbox;
    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Cluster {
    /// The usual sandbox: audited, with three nodes that bind pods themselves.
    pub fn sandbox() -> Builder {
        Sandbox::builder().scheduler(false).audit(true)
    }

    /// A cluster with no controller manager yet.
    pub async fn bare(sandbox: Builder) -> Result<Self> {
        let sandbox = sandbox.start().await?;
        let first_api_server = sandbox.api_server().map(|process| process.pid());
        Ok(Self { replicas: Mutex::default(), sandbox, first_api_server })
    }

    /// The usual sandbox with three replicas.
    pub async fn start() -> Result<Self> {
        let cluster = Self::bare(Self::sandbox()).await?;
        cluster.start_ring(3, &[]).await?;
        Ok(cluster)
    }

    /// Starts `shoal-0`, `shoal-1` and so on, and waits until they share the ring and work.
    pub async fn start_ring(&self, replicas: usize, args: &[&str]) -> Result<()> {
        for index in 0..replicas {
            self.start_replica(&format!("shoal-{index}"), args)?;
        }
        self.balanced().await?;
        self.wait_for::<ServiceAccount>("default", "default", "/metadata/name", "default").await.map(drop)
    }

    /// Starts one replica, and does not wait for it. `args` override the usual flags.
    pub fn start_replica(&self, identity: &str, args: &[&str]) -> Result<Arc<Replica>> {
        self.start_replica_from(shoal(), identity, args)
    }

    /// The same, from a command that has its own program or environment.
    pub fn start_replica_from(
        &self,
        mut command: Command,
        identity: &str,
        args: &[&str],
    ) -> Result<Arc<Replica>> {
        let http = free_port()?;
        command.args(["run", "--identity", identity, "--use-service-account-credentials"]);
        command.args(["--grpc-bind", "127.0.0.1:0", "--http-bind", &http.to_string()]);
        command.arg("--kubeconfig").arg(self.controller_manager().kubeconfig()).args(args);
        let mut replicas = self.replicas.lock();
        let log = self.dir().join(format!("{identity}.{}.log", replicas.len()));
        let process = Process::spawn(command, Output::Log(log))?;
        let replica = Arc::new(Replica { identity: identity.into(), process, http, may_panic: false.into() });
        replicas.push(replica.clone());
        Ok(replica)
    }

    /// Starts a stock KCM, and waits until it asks for the Lease that another holds.
    pub async fn start_standby_kcm(&self, args: &[&str]) -> Result<Process> {
        let kcm = self.start_kcm(args).await?;
        until("the standby to ask for its Lease", async || {
            ensure!(kcm.log().to_lowercase().contains("attempting to acquire leader lease"));
            Ok(())
        })
        .await?;
        Ok(kcm)
    }

    /// The flags with the keys that the sandbox always gives to KCM.
    pub fn key_flags(&self) -> [String; 4] {
        let files = [
            ("--root-ca-file", self.ca_file()),
            ("--service-account-private-key-file", self.service_account_key_file()),
            ("--cluster-signing-cert-file", self.ca_file()),
            ("--cluster-signing-key-file", self.ca_key_file()),
        ];
        files.map(|(flag, file)| format!("{flag}={}", file.display()))
    }

    /// The replicas that have not exited, oldest first.
    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        let running = |replica: &&Arc<Replica>| matches!(replica.exit_status(), Ok(None));
        self.replicas.lock().iter().filter(running).cloned().collect()
    }

    /// Waits until some replica, running or not, has logged a line with all of `parts`.
    pub async fn wait_for_log(&self, parts: &[&str]) -> Result<()> {
        until(&format!("a log line with {parts:?}"), async || {
            let logs = String::from_iter(self.replicas.lock().iter().map(|replica| replica.log()));
            ensure!(logs.lines().any(|line| parts.iter().all(|part| line.contains(part))));
            Ok(())
        })
        .await
    }

    /// Sends SIGTERM to every replica, and waits for each to exit with success.
    pub async fn stop_ring(&self) -> Result<()> {
        let replicas = self.replicas();
        replicas.iter().try_for_each(|replica| replica.signal(Signal::Term))?;
        for replica in replicas {
            let status = replica.wait().await?;
            ensure!(status.success(), "{} ended with {status}", replica.identity);
        }
        Ok(())
    }

    /// The ring as it is now.
    pub async fn ring(&self) -> Result<RingView> {
        Ok(shoal_shard::inspect(self.client(), &RingId::default()).await?)
    }

    /// Waits until exactly the running replicas hold all partitions, and none more than its share.
    pub async fn balanced(&self) -> Result<RingView> {
        until("the ring to balance", async || {
            let (ring, replicas) = (self.ring().await?, self.replicas());
            let shares: Vec<_> =
                ring.members.iter().map(|it| (it.identity.to_string(), it.partitions.len())).collect();
            let most = PARTITIONS.div_ceil(replicas.len().max(1));
            let serves = |replica: &Arc<Replica>| {
                shares
                    .iter()
                    .any(|(identity, share)| *identity == replica.identity && (1..=most).contains(share))
            };
            let whole = ring.unowned.is_empty() && shares.len() == replicas.len();
            ensure!(whole && replicas.iter().all(serves), "{shares:?}");
            Ok(ring)
        })
        .await
    }

    /// The running replica that holds the key of an object.
    pub async fn owner(&self, group: &str, kind: &str, namespace: &str, name: &str) -> Result<Arc<Replica>> {
        until("the key to have an owner", async || {
            let ring = self.ring().await?;
            let owner = ring
                .owner(Partition::of(group, kind, namespace, name))
                .map(|it| it.member.identity.to_string());
            let replica =
                self.replicas().into_iter().find(|replica| Some(&replica.identity) == owner.as_ref());
            replica.ok_or_else(|| anyhow::anyhow!("{owner:?}"))
        })
        .await
    }

    /// The writes that shoal's controllers made, failed ones included, oldest first.
    pub fn writes(&self) -> Result<Vec<(WriteOrigin, AuditEvent)>> {
        Ok(self.audit()?.into_iter().filter_map(|event| Some((WriteOrigin::of(&event)?, event))).collect())
    }

    /// How many objects of a resource, such as `pods`, anyone ever created in a namespace.
    pub fn created(&self, resource: &str, namespace: &str) -> Result<usize> {
        Ok(self.audit()?.iter().filter(|it| it.creates(resource) && it.object.namespace == namespace).count())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // An API server that is starting denies every request, so denials count only if it never restarted.
        let steady = self.api_server().map(|process| process.pid()) == self.first_api_server;
        let mut faults = Vec::new();
        let log_of =
            |it: &Arc<Replica>| ((it.identity.clone(), it.log()), it.may_panic.load(Ordering::Relaxed));
        let logs = Vec::from_iter(self.replicas.lock().iter().map(log_of));
        for ((name, log), may_panic) in
            logs.into_iter().chain(self.pod_logs().into_iter().map(|it| (it, false)))
        {
            let lines: Vec<_> = log.lines().collect();
            // The test runner shows this only if the test fails.
            eprintln!("--- {name} ---\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
            let faulty = log.lines().filter(|line| {
                !may_panic && line.contains("panicked")
                    || line.contains("a write has no reason")
                    || steady && line.contains("grant that verb")
            });
            faults.extend(faulty.take(3).map(str::to_owned));
        }
        assert!(faults.is_empty() || std::thread::panicking(), "{faults:#?}");
    }
}
