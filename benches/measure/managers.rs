//! Starts KCM or shoal, with every default controller, and reads the CPU and memory that it uses.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::select_all;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use shoal_harness::{Cluster, Collector, Otlp, Replica, shoal, until};
use shoal_sandbox::{Process, Signal};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manager {
    Kcm,
    Shoal,
    /// shoal, exporting every span.
    Traced,
}

impl Manager {
    pub const COMPARED: &[Self] = &[Self::Kcm, Self::Shoal];
}

/// KCM with the best settings known.
pub async fn start_kcm(cluster: &Cluster) -> Result<Process> {
    Ok(cluster.start_kcm(&["--kube-api-qps=5000", "--kube-api-burst=10000"]).await?)
}

pub struct RunningManager<'a> {
    cluster: &'a Cluster,
    kcm: Option<Process>,
    pub replicas: Vec<Arc<Replica>>,
    pub collector: Option<Collector>,
}

impl<'a> RunningManager<'a> {
    /// Does not wait for it to act. KCM has one process, whatever `replicas` says.
    pub async fn start(cluster: &'a Cluster, manager: Manager, replicas: u32) -> Result<Self> {
        let mut running = Self { cluster, kcm: None, replicas: Vec::new(), collector: None };
        match manager {
            Manager::Kcm => return Ok(Self { kcm: Some(start_kcm(cluster).await?), ..running }),
            Manager::Traced => running.collector = Some(Collector::start().await?),
            Manager::Shoal => {}
        }
        let flags = cluster.key_flags();
        for index in 0..replicas {
            let mut command = shoal();
            command.envs(running.collector.iter().flat_map(|it| it.variables(Otlp::Grpc)));
            let (identity, flags) = (format!("shoal-{index}"), flags.each_ref().map(String::as_str));
            running.replicas.push(cluster.start_replica_from(command, &identity, &flags)?);
        }
        Ok(running)
    }

    fn processes(&self) -> Vec<&Process> {
        self.kcm.iter().chain(self.replicas.iter().map(|replica| &***replica)).collect()
    }

    /// Fails if a process exits before `work` is done.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let processes = self.processes();
        tokio::select! {
            done = work => done,
            (_, index, _) = select_all(processes.iter().map(|it| Box::pin(it.wait()))) => {
                bail!("the manager exited:\n{}", processes[index].log_tail(20))
            }
        }
    }

    /// In seconds.
    pub fn cpu(&self) -> Result<f64> {
        self.processes().iter().map(|it| Ok(it.usage()?.cpu.as_secs_f64())).sum()
    }

    /// `RssAnon`, in MiB.
    pub fn memory(&self) -> Result<f64> {
        self.processes().iter().map(|it| Ok(it.usage()?.rss_anon as f64 / f64::from(1 << 20))).sum()
    }

    /// Leaves KCM's Lease free, so that the next manager does not wait for it.
    pub async fn stop(self) -> Result<()> {
        for process in self.processes() {
            process.stop(Signal::Term).await?;
        }
        let free = json!({"spec": {"holderIdentity": ""}});
        self.cluster.patch::<Lease>("kube-system", "kube-controller-manager", &free).await.map(drop)
    }
}

/// The CPU seconds of the API server and etcd.
pub fn server_cpu(cluster: &Cluster) -> Result<f64> {
    let api_server = cluster.api_server().context("the API server is stopped")?;
    Ok((api_server.usage()?.cpu + cluster.etcd().usage()?.cpu).as_secs_f64())
}

/// Waits for a second in which the API server has little to do.
pub async fn wait_until_idle(cluster: &Cluster) -> Result<()> {
    until("the API server to be idle", async || {
        let before = server_cpu(cluster)?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        let used = server_cpu(cluster)? - before;
        anyhow::ensure!(used < 0.25, "it used {used} s of CPU in a second");
        Ok(())
    })
    .await
}
