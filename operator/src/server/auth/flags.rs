//! kube-controller-manager's flags for serving HTTPS, and for who may use it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgAction;
use clap::builder::BoolishValueParser;

use crate::config::duration::duration;

const KCM_PORT: u16 = 10257;

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct AuthFlags {
    /// The port for /healthz and /metrics over HTTPS; 0 for none [default: 10257 if --bind-address,
    /// --tls-cert-file or --authorization-kubeconfig is given, else none]
    #[arg(long, value_name = "PORT")]
    secure_port: Option<u16>,
    /// The IP for --secure-port [default: 0.0.0.0]
    #[arg(long, value_name = "IP")]
    bind_address: Option<IpAddr>,
    /// The certificate chain for --secure-port and the admin API [default: a self-signed one]
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    pub(super) tls_cert_file: Option<PathBuf>,
    /// The key of --tls-cert-file
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    pub(super) tls_private_key_file: Option<PathBuf>,
    /// The oldest TLS that callers may use; nothing older than 1.2 is ever served
    #[arg(long, value_name = "VERSION", default_value = "VersionTLS12")]
    #[arg(value_parser = ["VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    pub(super) tls_min_version: String,
    /// The cipher suites for TLS 1.2 [default: ECDHE with AES-GCM or ChaCha20, which is all that there is]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) tls_cipher_suites: Vec<String>,
    /// The key exchanges to allow, by their TLS numbers [default: 23, 24 and 29, which is all that there is]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) tls_curve_preferences: Vec<String>,
    /// Let plaintext callers on loopback read the admin API and the page
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub loopback_reads: bool,
    /// The CAs of callers' certificates [default: those that the API server publishes]
    #[arg(long, value_name = "FILE")]
    pub(super) client_ca_file: Option<PathBuf>,
    /// The credentials for TokenReviews and for looking up those CAs [default: the replica's own]
    #[arg(long, value_name = "FILE")]
    pub(super) authentication_kubeconfig: Option<PathBuf>,
    /// Trust only the CAs that flags name, and look none up
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub(super) authentication_skip_lookup: bool,
    /// How long the answer to a TokenReview is kept
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub(super) authentication_token_webhook_cache_ttl: Duration,
    /// The CAs of proxies that may name the caller in headers [default: the API server's settings, in place
    /// of all --requestheader flags]
    #[arg(long, value_name = "FILE")]
    pub(super) requestheader_client_ca_file: Option<PathBuf>,
    /// The common names of those proxies [default: any]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) requestheader_allowed_names: Vec<String>,
    /// The headers in which such a proxy names the user
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "x-remote-user")]
    pub(super) requestheader_username_headers: Vec<String>,
    /// The headers in which it gives the user's UID
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(super) requestheader_uid_headers: Vec<String>,
    /// The headers in which it names the user's groups
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "x-remote-group")]
    pub(super) requestheader_group_headers: Vec<String>,
    /// The prefixes of the headers in which it says more about the user
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "x-remote-extra-")]
    pub(super) requestheader_extra_headers_prefix: Vec<String>,
    /// The credentials for SubjectAccessReviews [default: the replica's own]
    #[arg(long, value_name = "FILE")]
    pub(super) authorization_kubeconfig: Option<PathBuf>,
    /// The paths on --secure-port that anyone may get; one that ends in * is a prefix
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "/healthz,/readyz,/livez")]
    pub(super) authorization_always_allow_paths: Vec<String>,
    /// How long a SubjectAccessReview's yes is kept
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub(super) authorization_webhook_cache_authorized_ttl: Duration,
    /// How long its no is kept
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub(super) authorization_webhook_cache_unauthorized_ttl: Duration,
}

impl AuthFlags {
    /// KCM always serves HTTPS. A replica does so only when its flags expect that, so that it can share a
    /// host with KCM and with other replicas.
    pub fn secure_address(&self) -> Option<SocketAddr> {
        let expected = self.bind_address.is_some()
            || self.tls_cert_file.is_some()
            || self.authorization_kubeconfig.is_some();
        let port = self.secure_port.or(expected.then_some(KCM_PORT)).filter(|port| *port != 0)?;
        Some((self.bind_address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port).into())
    }

    /// Whether anyone may get `path` on the secure port.
    pub fn always_allows(&self, path: &str) -> bool {
        let path = path.trim_start_matches('/');
        let mut allowed = self.authorization_always_allow_paths.iter().filter(|it| !it.is_empty());
        allowed.any(|allowed| {
            let allowed = allowed.trim_start_matches('/');
            allowed.strip_suffix('*').map_or(path == allowed, |prefix| path.starts_with(prefix))
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn parse(args: &str) -> AuthFlags {
        let command = AuthFlags::augment_args(Command::new("test").no_binary_name(true));
        AuthFlags::from_arg_matches(&command.try_get_matches_from(args.split_whitespace()).unwrap()).unwrap()
    }

    #[test]
    fn the_secure_port_opens_when_flags_expect_it() {
        for (args, expected) in [
            ("", None),
            ("--bind-address=127.0.0.1", Some("127.0.0.1:10257")),
            ("--authorization-kubeconfig=a", Some("0.0.0.0:10257")),
            ("--secure-port=443 --bind-address=::1", Some("[::1]:443")),
            ("--secure-port=0 --bind-address=127.0.0.1", None),
        ] {
            assert_eq!(parse(args).secure_address().map(|it| it.to_string()).as_deref(), expected, "{args}");
        }
    }

    #[test]
    fn open_paths_are_exact_or_prefixes() {
        let open = |args| ["/", "/healthz", "/healthz/x", "/metrics"].map(|it| parse(args).always_allows(it));
        assert_eq!(open(""), [false, true, false, false]);
        assert_eq!(open("--authorization-always-allow-paths="), [false; 4]);
        assert_eq!(open("--authorization-always-allow-paths=/healthz/*,metrics"), [false, false, true, true]);
    }
}
