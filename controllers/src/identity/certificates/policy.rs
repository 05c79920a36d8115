//! What each built-in signer accepts. The refusals are worded as KCM's, since they go into conditions.

use super::x509::{DNS, EMAIL, IP, ORGANIZATION, Request, URI};

const OPTIONAL: [&str; 2] = ["digital signature", "key encipherment"];

/// One of the signers that Kubernetes defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Signer {
    /// `kubernetes.io/kubelet-serving`
    KubeletServing,
    /// `kubernetes.io/kube-apiserver-client-kubelet`
    KubeletClient,
    /// `kubernetes.io/kube-apiserver-client`
    Client,
    /// `kubernetes.io/legacy-unknown`
    Legacy,
}

impl Signer {
    pub(super) fn named(name: &str) -> Option<Self> {
        match name.strip_prefix("kubernetes.io/")? {
            "kubelet-serving" => Some(Self::KubeletServing),
            "kube-apiserver-client-kubelet" => Some(Self::KubeletClient),
            "kube-apiserver-client" => Some(Self::Client),
            "legacy-unknown" => Some(Self::Legacy),
            _ => None,
        }
    }

    /// The first rule of this signer that a request breaks.
    pub(super) fn violation(self, request: &Request, usages: &[&str]) -> Option<String> {
        let unless = |holds: bool, message: &str| (!holds).then(|| message.to_owned());
        let no = |tag, label| unless(!request.has(tag), &format!("{label} subjectAltNames are not allowed"));
        let other_usage = |purpose| usages.iter().find(|it| **it != purpose && !OPTIONAL.contains(it));
        let only = |purpose, listed| {
            let fits =
                other_usage(purpose).is_none() && usages.contains(&purpose) && usages.contains(&OPTIONAL[0]);
            unless(fits, &format!("usages did not match [{listed}]"))
        };
        let group = unless(
            request.values(ORGANIZATION) == ["system:nodes"],
            "subject organization is not system:nodes",
        );
        let node = unless(
            request.common_name().starts_with("system:node:"),
            "subject common name does not begin with system:node:",
        );
        let broken = match self {
            Self::KubeletServing => vec![
                group,
                unless(request.has(DNS) || request.has(IP), "DNS or IP subjectAltName is required"),
                no(EMAIL, "Email"),
                no(URI, "URI"),
                only("server auth", "digital signature key encipherment server auth"),
                node,
            ],
            Self::KubeletClient => vec![
                group,
                no(DNS, "DNS"),
                no(EMAIL, "Email"),
                no(IP, "IP"),
                no(URI, "URI"),
                node,
                only("client auth", "client auth digital signature key encipherment"),
            ],
            Self::Client => vec![
                other_usage("client auth")
                    .map(|usage| format!("invalid usage for client certificate: {usage}")),
                unless(
                    usages.contains(&"client auth"),
                    "missing required usage for client certificate: client auth",
                ),
            ],
            Self::Legacy => Vec::new(),
        };
        broken.into_iter().flatten().next()
    }
}
