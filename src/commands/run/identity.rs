//! The flags for tokens and certificates.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use shoal_controllers::{Authority, IdentitySettings, Signer, SigningKey};

use shoal_operator::internal::period;

#[derive(clap::Args)]
pub struct IdentityFlags {
    /// The PEM key, RSA or ECDSA, that signs the tokens in service-account Secrets
    #[arg(long, value_name = "FILE")]
    service_account_private_key_file: Option<String>,
    /// How long a generated token Secret may go unused before it is invalidated, and then before it is deleted
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = period)]
    legacy_service_account_token_clean_up_period: Duration,
    /// The longest life of an issued certificate
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = period)]
    cluster_signing_duration: Duration,
    /// The PEM certificate of the CA for all four signers
    #[arg(long, value_name = "FILE")]
    cluster_signing_cert_file: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    cluster_signing_key_file: Option<String>,
    /// The CA for kubernetes.io/kubelet-serving alone
    #[arg(long, value_name = "FILE")]
    cluster_signing_kubelet_serving_cert_file: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    cluster_signing_kubelet_serving_key_file: Option<String>,
    /// The CA for kubernetes.io/kube-apiserver-client-kubelet alone
    #[arg(long, value_name = "FILE")]
    cluster_signing_kubelet_client_cert_file: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    cluster_signing_kubelet_client_key_file: Option<String>,
    /// The CA for kubernetes.io/kube-apiserver-client alone
    #[arg(long, value_name = "FILE")]
    cluster_signing_kube_apiserver_client_cert_file: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    cluster_signing_kube_apiserver_client_key_file: Option<String>,
    /// The CA for kubernetes.io/legacy-unknown alone
    #[arg(long, value_name = "FILE")]
    cluster_signing_legacy_unknown_cert_file: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    cluster_signing_legacy_unknown_key_file: Option<String>,
}

impl IdentityFlags {
    pub fn has_token_key(&self) -> bool {
        given(&self.service_account_private_key_file).is_some()
    }

    pub fn has_authority(&self) -> bool {
        let certificates = [
            &self.cluster_signing_cert_file,
            &self.cluster_signing_kubelet_serving_cert_file,
            &self.cluster_signing_kubelet_client_cert_file,
            &self.cluster_signing_kube_apiserver_client_cert_file,
            &self.cluster_signing_legacy_unknown_cert_file,
        ];
        certificates.into_iter().any(|flag| given(flag).is_some())
    }

    /// Reads the keys, so that a bad one stops the start.
    pub fn resolve(&self) -> Result<IdentitySettings> {
        let mut settings = IdentitySettings::default();
        settings.legacy_token_period = self.legacy_service_account_token_clean_up_period;
        settings.certificate_lifetime = self.cluster_signing_duration;
        let key = given(&self.service_account_private_key_file).map(|file| SigningKey::read(&file));
        settings.token_key = key.transpose().context("cannot use --service-account-private-key-file")?;
        let shared = authority("", &self.cluster_signing_cert_file, &self.cluster_signing_key_file)?;
        let signers = [
            (
                Signer::KubeletServing,
                "kubelet-serving-",
                &self.cluster_signing_kubelet_serving_cert_file,
                &self.cluster_signing_kubelet_serving_key_file,
            ),
            (
                Signer::KubeletClient,
                "kubelet-client-",
                &self.cluster_signing_kubelet_client_cert_file,
                &self.cluster_signing_kubelet_client_key_file,
            ),
            (
                Signer::Client,
                "kube-apiserver-client-",
                &self.cluster_signing_kube_apiserver_client_cert_file,
                &self.cluster_signing_kube_apiserver_client_key_file,
            ),
            (
                Signer::Legacy,
                "legacy-unknown-",
                &self.cluster_signing_legacy_unknown_cert_file,
                &self.cluster_signing_legacy_unknown_key_file,
            ),
        ];
        for (signer, infix, certificate, key) in signers {
            let own = authority(infix, certificate, key)?;
            ensure!(
                own.is_none() || shared.is_none(),
                "--cluster-signing-cert-file serves all signers; drop it or --cluster-signing-{infix}cert-file"
            );
            settings.authorities.extend(own.or_else(|| shared.clone()).map(|it| (signer, it)));
        }
        Ok(settings)
    }
}

/// kubeadm passes empty values when the CA is external.
fn given(flag: &Option<String>) -> Option<PathBuf> {
    flag.as_deref().filter(|file| !file.is_empty()).map(PathBuf::from)
}

fn authority(infix: &str, certificate: &Option<String>, key: &Option<String>) -> Result<Option<Authority>> {
    let flags = format!("--cluster-signing-{infix}cert-file and --cluster-signing-{infix}key-file");
    match (given(certificate), given(key)) {
        (None, None) => Ok(None),
        (Some(certificate), Some(key)) => {
            Authority::open(certificate, key).map(Some).with_context(|| format!("cannot use {flags}"))
        }
        _ => bail!("{flags} go together; pass both or neither"),
    }
}
