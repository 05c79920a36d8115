//! What would change if control passed between kube-controller-manager and the ring.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use shoal_actors::KubernetesVersion;
use shoal_shard::{MemberView, RingView};

use crate::commands::cluster_version::cluster_version;
use crate::commands::manager_pod::{ManagerPod, NAMESPACE, NO_KCM};
use crate::commands::run::{ControllerFlags, Difference, root_ca_digest};

/// Each finding is a clause for people.
#[derive(Debug, Default, PartialEq)]
pub struct Comparison {
    /// The controllers that only KCM runs, the settings that differ, and whatever could not be compared.
    pub differences: BTreeSet<String>,
    /// The controllers that only the ring runs.
    pub only_in_ring: BTreeSet<String>,
    pub has_ready_kcm: bool,
    /// A pod of KCM that does not take part in the election.
    pub unbound_kcm: Option<String>,
    /// The Leases of a ring whose members have all died still say that they are ready, but their pods do not.
    pub has_ready_replica: bool,
    /// The cluster's version, which decides the defaults of both.
    pub cluster: KubernetesVersion,
    /// The flags of one ready member.
    pub ring_flags: Option<ControllerFlags>,
}

impl Comparison {
    pub async fn of_cluster(client: &kube::Client, ring: &RingView) -> Result<Self> {
        let (kcms, replicas) = (ManagerPod::of_kcm(client).await?, ManagerPod::of_shoal(client).await?);
        let published =
            Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).get_opt("kube-root-ca.crt").await;
        let published = published.context("cannot read the ConfigMap kube-root-ca.crt")?;
        let root_ca = published.and_then(|map| Some(root_ca_digest(map.data?.get("ca.crt")?)));

        let mut comparison = Self { has_ready_kcm: kcms.iter().any(ManagerPod::is_ready), ..Self::default() };
        // A handback is the way out of trouble, so nothing here may stop it.
        match cluster_version(client).await {
            Ok(version) => comparison.cluster = version,
            Err(error) => _ = comparison.differences.insert(format!("{error:#}")),
        }
        comparison
            .differences
            .extend(kcms.is_empty().then(|| format!("{NO_KCM}, so its flags are not known")));
        for member in ring.members.iter().filter(|member| member.ready) {
            comparison.compare_root_ca(member, root_ca.as_ref());
            let pod = replicas.iter().find(|pod| pod.name() == member.identity.as_str());
            let pod = pod.with_context(|| {
                format!("{} is no pod of {NAMESPACE}, so its flags are not known", member.identity)
            });
            comparison.has_ready_replica |= pod.as_ref().is_ok_and(|pod| pod.is_ready());
            let compared = pod.and_then(ManagerPod::command_line).and_then(|line| {
                let flags = comparison.ring_flags.insert(line.flags).clone();
                kcms.iter().try_for_each(|kcm| comparison.compare(kcm, &flags))
            });
            comparison.differences.extend(compared.err().map(|error| format!("{error:#}")));
        }
        Ok(comparison)
    }

    fn compare_root_ca(&mut self, member: &MemberView, published: Option<&String>) {
        if member.flags.get("--root-ca-file").zip(published).is_some_and(|(own, published)| own != published)
        {
            self.differences
                .insert("shoal's --root-ca-file is not what pods now get in kube-root-ca.crt".into());
        }
    }

    fn compare(&mut self, kcm: &ManagerPod, ring: &ControllerFlags) -> Result<()> {
        let (name, line) = (kcm.name(), kcm.command_line()?);
        self.differences
            .extend(line.refusal.map(|refusal| format!("shoal cannot do as {name} does: {refusal}")));
        if !line.flags.leader_elects()? {
            self.unbound_kcm = Some(name.clone());
        }
        for Difference { flag, values: [theirs, ours] } in line.flags.differences(ring, self.cluster)? {
            self.differences.insert(format!("{flag} is {theirs} in {name}, and {ours} in shoal"));
        }
        let (theirs, ours) = (line.flags.controllers(self.cluster)?, ring.controllers(self.cluster)?);
        self.differences
            .extend(theirs.difference(&ours).map(|it| format!("{name} runs {it}, and shoal does not")));
        self.only_in_ring
            .extend(ours.difference(&theirs).map(|it| format!("shoal runs {it}, and {name} does not")));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::manager_pod::tests::kcm;

    #[test]
    fn controllers_and_settings_that_differ_are_named() -> Result<()> {
        let mut found = Comparison::default();
        let ring = kcm("--controllers=*,tokencleaner --terminated-pod-gc-threshold=10").command_line()?.flags;
        found.compare(&kcm("--allocate-node-cidrs --cluster-cidr=10.0.0.0/16"), &ring)?;
        let differences = [
            "--terminated-pod-gc-threshold is 12500 in kcm, and 10 in shoal",
            "kcm runs node-ipam-controller, and shoal does not",
        ];
        assert_eq!(Vec::from_iter(found.differences), differences);
        assert_eq!(
            Vec::from_iter(found.only_in_ring),
            ["shoal runs token-cleaner-controller, and kcm does not"]
        );
        Ok(())
    }
}
