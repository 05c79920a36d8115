//! The chart, the kustomize manifests and the commands that adopt them, with real helm, kustomize and kubectl.

mod chart;
mod transfer;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use shoal_harness::{Cluster, shoal};
use tempfile::TempDir;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const SYSTEM: &str = "kube-system";

/// How a kubelet reports KCM. No process runs for it.
const KCM_POD: &str = "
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
        - --node-monitor-grace-period=40s
        - --use-service-account-credentials=true
        - --root-ca-file=/pki/ca.crt
        - --service-account-private-key-file=/pki/sa.key
      volumeMounts: [{name: pki, mountPath: /pki}]
  volumes: [{name: pki, hostPath: {path: /etc/kubernetes/pki}}]
";

/// An operator's terminal: a directory that has `deploy/`, with `shoal` on the PATH and no cluster but the test's.
struct Terminal {
    dir: TempDir,
    env: Vec<(&'static str, std::ffi::OsString)>,
}

impl Terminal {
    async fn new(cluster: Option<&Cluster>) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let built = Path::new(shoal().get_program()).parent().context("shoal has no directory")?.to_owned();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let kubeconfig = cluster.map_or(Path::new("/nonexistent/kubeconfig"), |it| it.admin().kubeconfig());
        let env = vec![
            ("PATH", std::env::join_paths([built].into_iter().chain(std::env::split_paths(&path)))?),
            ("HOME", dir.path().into()),
            ("KUBECONFIG", kubeconfig.into()),
            ("ROOT", ROOT.into()),
        ];
        let terminal = Self { dir, env };
        let tools = terminal.run("hash helm kustomize kubectl; cp -R \"$ROOT/deploy\" .").await;
        tools.context("this suite needs bash, helm, kustomize and kubectl on PATH")?;
        Ok(terminal)
    }

    /// What a script prints. If it fails, the error has all that it said.
    async fn run(&self, script: &str) -> Result<String> {
        let (out, err) = (self.dir.path().join("stdout"), self.dir.path().join("stderr"));
        let mut command = Command::new("bash");
        command
            .args(["-euo", "pipefail", "-c", script])
            .current_dir(&self.dir)
            .env_clear()
            .envs(self.env.clone());
        command.stdout(std::fs::File::create(&out)?).stderr(std::fs::File::create(&err)?);
        // As a `Process`, it takes its background jobs with it.
        let status = shoal_sandbox::Process::spawn(command, shoal_sandbox::Output::Inherit)?.wait().await?;
        let (out, err) = (std::fs::read_to_string(out)?, std::fs::read_to_string(err)?);
        ensure!(status.success(), "{status} from:\n{script}\nIt said:\n{out}{err}");
        Ok(out)
    }

    /// Runs a script that must fail, and say `expected`.
    async fn refuses(&self, script: &str, expected: &str) -> Result<()> {
        let error = self.run(script).await.err().with_context(|| format!("{script} succeeded"))?.to_string();
        ensure!(error.split_once("It said:").is_some_and(|(_, said)| said.contains(expected)), "{error}");
        Ok(())
    }
}
