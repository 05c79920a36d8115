//! Versions of Kubernetes.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

/// A release of Kubernetes. The default is older than any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct KubernetesVersion {
    major: u16,
    minor: u16,
    patch: u16,
}

impl KubernetesVersion {
    /// The last patch release of `1.MINOR`, whichever that will be.
    pub const fn v1(minor: u16) -> Self {
        Self { major: 1, minor, patch: u16::MAX }
    }

    /// That patch release of the same minor release.
    pub const fn patch(self, patch: u16) -> Self {
        Self { patch, ..self }
    }

    /// The version that an API server acts as, going by its answer to `/version`.
    pub fn of_server(answer: &str) -> Option<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Info {
            major: String,
            minor: String,
            emulation_major: String,
            emulation_minor: String,
            git_version: String,
        }
        // Distributions add to the numbers, as in `34+` and `v1.34.3-gke.1`.
        let number = |text: &str| text.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
        let release = |major, minor| Some(Self { major: number(major)?, ..Self::v1(number(minor)?) });
        let info: Info = serde_json::from_str(answer).ok()?;
        let mut parts = info.git_version.trim_start_matches('v').split('.');
        let [major, minor, patch] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let binary = release(major, minor);
        let version = release(&info.emulation_major, &info.emulation_minor)
            .or(release(&info.major, &info.minor))
            .or(binary)?;
        Some(number(patch).filter(|_| binary == Some(version)).map_or(version, |patch| version.patch(patch)))
    }
}

/// Shows the minor release alone, as in `1.34`.
impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Reads a minor release as Kubernetes' flags take it: `1.34`, `v1.34` or `1.34.0`.
impl FromStr for KubernetesVersion {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.strip_prefix('v').unwrap_or(text).split('.').map(|part| part.parse().ok());
        match Vec::from_iter(numbers)[..] {
            [Some(major), Some(minor)] | [Some(major), Some(minor), Some(0)] => {
                Ok(Self { major, ..Self::v1(minor) })
            }
            _ => Err("expected a minor release, such as 1.35"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_server_counts_as_the_release_that_it_acts_as() {
        let v1 = KubernetesVersion::v1;
        let cases = [
            (json!({"major": "1", "minor": "35", "gitVersion": "v1.35.2"}), Some(v1(35).patch(2))),
            (json!({"major": "1", "minor": "36+", "gitVersion": "v1.36.1-eks-1a2b"}), Some(v1(36).patch(1))),
            (json!({"major": "", "minor": "", "gitVersion": "v1.37.0+k3s1"}), Some(v1(37).patch(0))),
            (json!({"major": "1", "minor": "35", "gitVersion": "v0.0.0-master"}), Some(v1(35))),
            (
                json!({"major": "1", "minor": "37", "emulationMajor": "1", "emulationMinor": "35", "gitVersion": "v1.37.1"}),
                Some(v1(35)),
            ),
            (json!({"major": "1", "minor": "99999999"}), None),
            (json!("ok"), None),
        ];
        for (answer, expected) in cases {
            assert_eq!(KubernetesVersion::of_server(&answer.to_string()), expected, "{answer}");
        }
        assert!("2.0".parse::<KubernetesVersion>().unwrap() > v1(99));
        for text in ["1.35", "v1.35", "1.35.0"] {
            assert_eq!(text.parse(), Ok(v1(35)));
        }
        assert!(
            ["", "1", "1.35.1", "1.x", "1.35.0.0"].iter().all(|it| it.parse::<KubernetesVersion>().is_err())
        );
    }
}
