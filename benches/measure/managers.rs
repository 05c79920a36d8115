//! Starts KCM or shoal, with every default controller, and reads the CPU and memory that it uses.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::value_parser;
use futures::future::select_all;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use shoal_harness::{Cluster, Collector, Otlp, Replica, shoal, until};
use shoal_sandbox::faults::TcpProxy;
use shoal_sandbox::{Process, Signal};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manager {
    Kcm,
    /// This many replicas.
    Shoal(u32),
    /// One replica, exporting every span.
    Traced,
}

impl Manager {
    pub const COMPARED: &[Self] = &[Self::Kcm, Self::Shoal(1)];
}

/// The managers that a benchmark compares.
#[derive(clap::Args)]
#[group(skip)]
pub struct Sides {
    /// The sizes of the shoal rings to measure
    #[arg(long, default_value = "1", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    replicas: Vec<u32>,
    /// Also measure one replica that exports every span
    #[arg(long)]
    traced: bool,
    /// Leave KCM out, as for a profile
    #[arg(long)]
    alone: bool,
}

impl Sides {
    pub fn managers(&self) -> Vec<Manager> {
        let (kcm, rings) = ((!self.alone).then_some(Manager::Kcm), self.replicas.iter().copied());
        kcm.into_iter()
            .chain(rings.map(Manager::Shoal))
            .chain(self.traced.then_some(Manager::Traced))
            .collect()
    }
}

/// A way to the API server that counts bytes, and can delay them.
pub struct Link {
    pub proxy: TcpProxy,
    kubeconfig_flag: String,
}

impl Link {
    pub async fn new(cluster: &Cluster, round_trip: Duration) -> Result<Self> {
        let proxy = TcpProxy::to(cluster.api_server_address()).await?;
        proxy.set_round_trip(round_trip);
        let direct = std::fs::read_to_string(cluster.controller_manager().kubeconfig())?;
        let file = cluster.dir().join("link.kubeconfig");
        std::fs::write(
            &file,
            direct.replace(&cluster.api_server_address().to_string(), &proxy.address().to_string()),
        )?;
        Ok(Self { proxy, kubeconfig_flag: format!("--kubeconfig={}", file.display()) })
    }
}

/// KCM with the best settings known.
pub async fn start_kcm(cluster: &Cluster, flags: &[&str]) -> Result<Process> {
    Ok(cluster.start_kcm(&[&["--kube-api-qps=5000", "--kube-api-burst=10000"], flags].concat()).await?)
}

pub struct RunningManager<'a> {
    cluster: &'a Cluster,
    kcm: Option<Process>,
    pub replicas: Vec<Arc<Replica>>,
    pub collector: Option<Collector>,
}

impl<'a> RunningManager<'a> {
    /// Does not wait for it to act.
    pub async fn start(cluster: &'a Cluster, manager: Manager) -> Result<Self> {
        Self::start_over(cluster, manager, None).await
    }

    /// The same, with all its requests going over `link`, if there is one.
    pub async fn start_over(cluster: &'a Cluster, manager: Manager, link: Option<&Link>) -> Result<Self> {
        let mut flags = Vec::from_iter(link.map(|link| link.kubeconfig_flag.as_str()));
        let mut running = Self { cluster, kcm: None, replicas: Vec::new(), collector: None };
        let replicas = match manager {
            Manager::Kcm => return Ok(Self { kcm: Some(start_kcm(cluster, &flags).await?), ..running }),
            Manager::Shoal(replicas) => replicas,
            Manager::Traced => {
                running.collector = Some(Collector::start().await?);
                1
            }
        };
        let keys = cluster.key_flags();
        flags.extend(keys.iter().map(String::as_str));
        for index in 0..replicas {
            let mut command = shoal();
            command.envs(running.collector.iter().flat_map(|it| it.variables(Otlp::Grpc)));
            running.replicas.push(cluster.start_replica_from(command, &format!("shoal-{index}"), &flags)?);
        }
        Ok(running)
    }

    pub fn processes(&self) -> Vec<&Process> {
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

    /// That of the process that used most, in seconds.
    pub fn busiest_cpu(&self) -> Result<f64> {
        self.processes().iter().try_fold(0.0, |most, it| Ok(it.usage()?.cpu.as_secs_f64().max(most)))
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
