//! The pods of kube-controller-manager and of shoal, as far as they tell how each is set up.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::api::{Api, ListParams, ResourceExt};

use super::run::CommandLine;

pub const NAMESPACE: &str = "kube-system";
const KCM: &str = "kube-controller-manager";
/// kubeadm sets the first label, and kOps the second.
const KCM_SELECTORS: [&str; 2] = ["component=kube-controller-manager", "k8s-app=kube-controller-manager"];
pub const NO_KCM: &str = "no pod in kube-system has the label component=kube-controller-manager";
pub const IGNORES_LEASE: &str = "has --leader-elect=false, so it would act beside shoal; set it to true";

pub struct ManagerPod {
    pod: Pod,
    /// The word after which the flags begin.
    program: &'static str,
}

impl ManagerPod {
    pub async fn of_kcm(client: &kube::Client) -> Result<Vec<Self>> {
        for selector in KCM_SELECTORS {
            let pods = Self::list(client, selector, KCM).await?;
            if !pods.is_empty() {
                return Ok(pods);
            }
        }
        Ok(Vec::new())
    }

    pub async fn of_shoal(client: &kube::Client) -> Result<Vec<Self>> {
        Self::list(client, "app.kubernetes.io/name=shoal", "run").await
    }

    /// A pod of KCM whose controller flags all the others have too, and its command line, which shoal accepts.
    pub fn representative_kcm(pods: Vec<Self>) -> Result<(Self, CommandLine)> {
        let mut pods = pods.into_iter();
        let first = pods.next().with_context(|| format!("{NO_KCM}; copy its flags by hand"))?;
        let line = first.command_line()?;
        ensure!(line.refusal.is_none(), "{}: {}", first.name(), line.refusal.unwrap_or_default());
        ensure!(line.flags.leader_elects()?, "{} {IGNORES_LEASE}", first.name());
        for other in pods {
            let theirs = other.command_line()?.flags;
            let mut names = line.flags.0.keys().chain(theirs.0.keys());
            if let Some(odd) = names.find(|name| line.flags.0.get(*name) != theirs.0.get(*name)) {
                bail!("{} and {} differ in --{odd}; make them alike", first.name(), other.name());
            }
        }
        Ok((first, line))
    }

    async fn list(client: &kube::Client, selector: &str, program: &'static str) -> Result<Vec<Self>> {
        let pods = Api::<Pod>::namespaced(client.clone(), NAMESPACE);
        let pods = pods.list(&ListParams::default().labels(selector)).await;
        let pods = pods.with_context(|| format!("cannot list the pods of {NAMESPACE}"))?;
        Ok(pods.into_iter().map(|pod| Self { pod, program }).collect())
    }

    pub fn name(&self) -> String {
        self.pod.name_any()
    }

    pub fn is_ready(&self) -> bool {
        is_ready(&self.pod)
    }

    pub fn command_line(&self) -> Result<CommandLine> {
        let read = || {
            let (_, flags) =
                self.container().with_context(|| format!("no container runs `{}`", self.program))?;
            CommandLine::parse(flags)
        };
        read().with_context(|| format!("cannot read the flags of {}", self.name()))
    }

    /// Where a file of the container is on its node, if it is mounted from there.
    pub fn host_path(&self, file: &str) -> Option<String> {
        let mounts = self.container()?.0.volume_mounts.iter().flatten();
        let below =
            mounts.filter_map(|mount| Some((mount, Path::new(file).strip_prefix(&mount.mount_path).ok()?)));
        let (mount, rest) = below.min_by_key(|(_, rest)| rest.components().count())?;
        let volume = self.pod.spec.as_ref()?.volumes.iter().flatten().find(|it| it.name == mount.name)?;
        let root =
            Path::new(&volume.host_path.as_ref()?.path).join(mount.sub_path.as_deref().unwrap_or_default());
        Some(root.join(rest).components().as_path().to_str()?.into())
    }

    /// The manager's container, and its flags. A wrapper may come before the program, and the image may supply it.
    fn container(&self) -> Option<(&Container, Vec<String>)> {
        self.pod.spec.as_ref()?.containers.iter().find_map(|container| {
            let words = Vec::from_iter(container.command.iter().chain(&container.args).flatten().cloned());
            let is_program =
                |word: &String| !word.starts_with('-') && Path::new(word).ends_with(self.program);
            let is_entry_point = container.command.is_none() && container.name == self.program;
            let start = words.iter().position(is_program).map(|at| at + 1).or(is_entry_point.then_some(0))?;
            Some((container, words[start..].to_vec()))
        })
    }
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A ready pod of KCM with these flags, which mounts the node's `/srv/pki` at `/pki`.
    pub fn kcm(flags: &str) -> ManagerPod {
        with_container(json!({"command": Vec::from_iter([KCM].into_iter().chain(flags.split_whitespace()))}))
    }

    fn with_container(mut container: Value) -> ManagerPod {
        container["name"] = KCM.into();
        container["volumeMounts"] =
            json!([{"name": "pki", "mountPath": "/pki"}, {"name": "secret", "mountPath": "/pki/secret"}]);
        let volumes =
            json!([{"name": "pki", "hostPath": {"path": "/srv/pki/"}}, {"name": "secret", "secret": {}}]);
        let pod = json!({
            "metadata": {"name": "kcm"},
            "spec": {"containers": [container], "volumes": volumes},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        ManagerPod { pod: serde_json::from_value(pod).unwrap(), program: KCM }
    }

    #[test]
    fn the_flags_are_found_behind_a_wrapper_but_not_in_a_shell() {
        let flag = "--controllers=job";
        let found = |container| {
            with_container(container).command_line().map(|it| String::from_iter(it.flags.words()))
        };
        let wrapped = json!({"command": ["/go-runner"], "args": ["--log-file=/log/kube-controller-manager", "/bin/kube-controller-manager", flag]});
        for container in [json!({"command": [KCM, flag]}), json!({"args": [flag]}), wrapped] {
            assert_eq!(found(container).unwrap(), flag);
        }
        assert!(found(json!({"command": ["sh", "-c", format!("{KCM} {flag}")]})).is_err());
    }

    #[test]
    fn no_pod_represents_a_kcm_that_shoal_cannot_stand_in_for() {
        let cases = [
            (vec![], "no pod in kube-system"),
            (vec![kcm("--leader-elect=false")], "would act beside shoal"),
            (vec![kcm("--enable-leader-migration")], "is refused"),
            (vec![kcm("-v=2"), kcm("--controllers=job")], "differ in --controllers"),
        ];
        for (pods, expected) in cases {
            assert!(ManagerPod::representative_kcm(pods).is_err_and(|it| it.to_string().contains(expected)));
        }
        assert!(ManagerPod::representative_kcm(vec![kcm("-v=2"), kcm("")]).is_ok());
    }

    #[test]
    fn a_file_is_on_the_node_only_if_its_innermost_mount_is() {
        let found = ["/pki/ca.crt", "/pki/secret/ca.key", "/pkix/ca.crt"].map(|file| kcm("").host_path(file));
        assert_eq!(found, [Some("/srv/pki/ca.crt".into()), None, None]);
    }
}
