//! Stock KCM as a kubelet runs it: from a manifest on disk, restarted when it exits or the file changes.

use std::convert::Infallible;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use shoal_sandbox::{Manifest, Process};
use tokio::sync::Mutex;

use super::*;

/// The sandbox adds the flags for credentials and keys.
pub const MANIFEST: &str = "
apiVersion: v1
kind: Pod
metadata: {name: kube-controller-manager, namespace: kube-system, labels: {component: kube-controller-manager}}
spec:
  containers:
    - name: kube-controller-manager
      image: registry.example/kube-controller-manager
      command:
        - kube-controller-manager
        - --allocate-node-cidrs=true
        - --cluster-cidr=10.244.0.0/16
        - --service-cluster-ip-range=10.96.0.0/16
        - --controllers=*,bootstrapsigner,tokencleaner
";

pub struct Kubelet<'a> {
    cluster: &'a Cluster,
    /// Stands for `/etc/kubernetes`.
    pub dir: PathBuf,
    /// KCM, and the text that it was started from.
    running: Mutex<Option<(String, Process)>>,
}

impl<'a> Kubelet<'a> {
    pub fn new(cluster: &'a Cluster) -> Result<Self> {
        let dir = cluster.dir().join("kubernetes");
        fs::create_dir_all(dir.join("manifests"))?;
        std::os::unix::fs::symlink(cluster.dir(), dir.join("pki"))?;
        fs::copy(cluster.controller_manager().kubeconfig(), dir.join("controller-manager.conf"))?;
        let kubelet = Self { cluster, dir, running: Mutex::default() };
        fs::write(kubelet.manifest(), MANIFEST)?;
        Ok(kubelet)
    }

    pub fn manifest(&self) -> PathBuf {
        self.dir.join("manifests/kube-controller-manager.yaml")
    }

    pub async fn run(&self) -> Result<Infallible> {
        loop {
            self.sync().await?;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// Returns once what runs is what the manifest says.
    pub async fn sync(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        let wanted = fs::read_to_string(self.manifest()).ok();
        running
            .take_if(|(text, kcm)| Some(&*text) != wanted.as_ref() || !matches!(kcm.exit_status(), Ok(None)));
        if let (Some(text), None) = (wanted, &*running) {
            let pod = Manifest::parse(&text)?.objects().next().cloned().context("no pod")?;
            let command = pod["spec"]["containers"][0]["command"].as_array().context("no command")?;
            let flags = Vec::from_iter(command.iter().skip(1).filter_map(|flag| flag.as_str()));
            *running = Some((text, self.cluster.start_kcm(&flags).await?));
        }
        Ok(())
    }
}
