//! A pod as SELinux sees it: which volumes it mounts under which labels.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_actors::{Kind, Resource, Slim};

use crate::views::pod_claims::Volumes;
use crate::views::selinux::{SeLinuxContext, SeLinuxLabel};

#[derive(Debug, Deserialize)]
#[serde(try_from = "RawPod")]
pub struct Mounts {
    /// Whether it asks to have files relabelled, in place of a mount option.
    pub is_recursive: bool,
    pub mounts: Vec<Mount>,
}

/// A volume that some container mounts.
#[derive(Debug)]
pub struct Mount {
    pub name: String,
    /// Empty unless it is a claim or a disk.
    pub source: Volumes,
    /// The labels of those containers that have one.
    pub labels: BTreeSet<SeLinuxLabel>,
}

#[derive(Deserialize)]
struct RawPod {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    security_context: SeLinuxContext,
    volumes: Vec<Value>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    security_context: SeLinuxContext,
    volume_mounts: Vec<core::VolumeMount>,
}

impl TryFrom<RawPod> for Mounts {
    type Error = serde_json::Error;

    fn try_from(RawPod { spec }: RawPod) -> Result<Self, Self::Error> {
        let (shared, mut mounts) = (&spec.security_context, Vec::new());
        for volume in &spec.volumes {
            let name = volume["name"].as_str().unwrap_or_default();
            let containers =
                spec.containers.iter().chain(&spec.init_containers).chain(&spec.ephemeral_containers);
            let users = containers.filter(|it| it.volume_mounts.iter().any(|mount| mount.name == name));
            let users: Vec<_> = users.map(|it| &it.security_context).collect();
            if !users.is_empty() {
                let labels = users
                    .iter()
                    .filter_map(|it| it.se_linux_options.as_ref().or(shared.se_linux_options.as_ref()));
                let labels = labels.map(|it| SeLinuxLabel::clone(it)).collect();
                mounts.push(Mount {
                    name: name.into(),
                    source: Volumes::deserialize(json!([volume]))?,
                    labels,
                });
            }
        }
        Ok(Self { is_recursive: shared.se_linux_change_policy.as_deref() == Some("Recursive"), mounts })
    }
}

impl Kind for Mounts {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<core::Pod>()
    }
}
