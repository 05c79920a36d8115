//! Turns a client certificate into a user, by the CAs that flags name or the API server publishes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http::HeaderMap;
use k8s_openapi::api::authentication::v1::UserInfo;
use percent_encoding::percent_decode_str;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::prelude::{AttributeTypeAndValue, parse_x509_certificate};

use super::reviews::ReviewClient;
use super::tls::ReloadingFile;
use super::{AuthError, AuthFlags, CertificateChain};

const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

type ClientCa = Arc<dyn ClientCertVerifier>;

pub(super) struct CertificateAuthenticator {
    clients: Option<ReloadingFile<ClientCa>>,
    proxies: Option<(ReloadingFile<ClientCa>, RequestHeaderConfig)>,
    looks_up: bool,
    published: tokio::sync::Mutex<Option<CachedCas>>,
}

struct CachedCas {
    until: Instant,
    found: Result<TrustedCas, AuthError>,
}

#[derive(Clone, Default)]
struct TrustedCas {
    clients: Option<ClientCa>,
    proxies: Option<(ClientCa, RequestHeaderConfig)>,
}

/// Which front proxies may name the user, and in which headers.
#[derive(Clone)]
struct RequestHeaderConfig {
    names: Vec<String>,
    user: Vec<String>,
    uid: Vec<String>,
    groups: Vec<String>,
    extra: Vec<String>,
}

impl CertificateAuthenticator {
    pub fn new(flags: &AuthFlags) -> Result<Self> {
        let load = |file: Option<&Path>, flag: &'static str| {
            let loaded = file.map(Path::to_owned).map(|file| {
                ReloadingFile::new(move || {
                    let read = std::fs::read(&file).map_err(Into::into).and_then(|pem| authority(&pem));
                    read.with_context(|| format!("cannot use {flag} {file:?}"))
                })
            });
            loaded.transpose()
        };
        let list = |given: &[String]| given.iter().filter(|it| !it.is_empty()).cloned().collect();
        let proxy = RequestHeaderConfig {
            names: list(&flags.requestheader_allowed_names),
            user: list(&flags.requestheader_username_headers),
            uid: list(&flags.requestheader_uid_headers),
            groups: list(&flags.requestheader_group_headers),
            extra: list(&flags.requestheader_extra_headers_prefix),
        };
        let clients = load(flags.client_ca_file.as_deref(), "--client-ca-file")?;
        let proxies = load(flags.requestheader_client_ca_file.as_deref(), "--requestheader-client-ca-file")?;
        Ok(Self {
            looks_up: !flags.authentication_skip_lookup && (clients.is_none() || proxies.is_none()),
            clients,
            proxies: proxies.map(|authority| (authority, proxy)),
            published: Default::default(),
        })
    }

    /// Checked for each request, as a connection can outlive a certificate.
    pub async fn authenticate(
        &self,
        chain: &CertificateChain,
        headers: &HeaderMap,
        reviews: &ReviewClient,
    ) -> Result<UserInfo, AuthError> {
        let published = self.published(reviews).await;
        let TrustedCas { clients, proxies } = published.clone().unwrap_or_default();
        let named = self.proxies.as_ref().map(|(authority, proxy)| (authority.get(), proxy.clone()));
        let authorities = TrustedCas {
            clients: self.clients.as_ref().map(ReloadingFile::get).or(clients),
            proxies: named.or(proxies),
        };
        match (authorities.authenticate(chain, headers, UnixTime::now()), published) {
            (Ok(user), _) => Ok(user),
            (Err(_), Err(error)) if self.clients.is_none() => Err(error),
            (Err(why), _) => {
                Err(AuthError::Unauthenticated(format!("the client certificate is not accepted: {why}")))
            }
        }
    }

    async fn published(&self, reviews: &ReviewClient) -> Result<TrustedCas, AuthError> {
        if !self.looks_up {
            return Ok(TrustedCas::default());
        }
        let mut known = self.published.lock().await;
        if let Some(last) = known.as_ref().filter(|last| Instant::now() < last.until) {
            return last.found.clone();
        }
        let response = reviews.published().await.map(|data| TrustedCas::published(&data));
        let until = Instant::now() + if response.is_ok() { LOOKUP_INTERVAL } else { RETRY_INTERVAL };
        // During an outage, the last answer stands.
        let found = response.or_else(|error| known.take().and_then(|last| last.found.ok()).ok_or(error));
        *known = Some(CachedCas { until, found: found.clone() });
        found
    }
}

impl TrustedCas {
    fn published(data: &BTreeMap<String, String>) -> Self {
        let ca = |key: &str| authority(data.get(key)?.as_bytes()).ok();
        let list = |key: &str| match data.get(&format!("requestheader-{key}")) {
            Some(json) => {
                serde_json::from_str::<Option<Vec<String>>>(json).ok().map(Option::unwrap_or_default)
            }
            None => Some(Vec::new()),
        };
        // An unreadable list of names must not come to mean that any name will do.
        let proxies = || {
            let proxy = RequestHeaderConfig {
                names: list("allowed-names")?,
                user: list("username-headers")?,
                uid: list("uid-headers")?,
                groups: list("group-headers")?,
                extra: list("extra-headers-prefix")?,
            };
            Some((ca("requestheader-client-ca-file")?, proxy))
        };
        Self { clients: ca("client-ca-file"), proxies: proxies() }
    }

    fn authenticate(
        &self,
        chain: &CertificateChain,
        headers: &HeaderMap,
        now: UnixTime,
    ) -> Result<UserInfo, String> {
        let (leaf, rest) = chain.0.split_first().ok_or("there is none")?;
        let (_, parsed) = parse_x509_certificate(leaf).map_err(|_| "it is malformed")?;
        let text = |it: &AttributeTypeAndValue| it.as_str().ok().map(str::to_owned);
        let name = parsed.subject().iter_common_name().last().and_then(text).filter(|it| !it.is_empty());
        if let Some((authority, proxy)) = &self.proxies
            && (proxy.names.is_empty() || name.as_ref().is_some_and(|name| proxy.names.contains(name)))
            && let Some(user) = proxy.user(headers)
            && authority.verify_client_cert(leaf, rest, now).is_ok()
        {
            return Ok(user);
        }
        let authority = self.clients.as_ref().ok_or("no client CA is known; pass --client-ca-file")?;
        authority.verify_client_cert(leaf, rest, now).map_err(|error| error.to_string())?;
        let groups = parsed.subject().iter_organization().filter_map(text).collect();
        let username = Some(name.ok_or("it has no common name")?);
        Ok(UserInfo { username, groups: Some(groups), ..UserInfo::default() })
    }
}

impl RequestHeaderConfig {
    fn user(&self, headers: &HeaderMap) -> Option<UserInfo> {
        let values = |names: &[String]| -> Vec<String> {
            let values = names.iter().flat_map(|name| headers.get_all(name.to_ascii_lowercase()));
            values
                .filter(|it| !it.is_empty())
                .map(|it| String::from_utf8_lossy(it.as_bytes()).into())
                .collect()
        };
        let extra = headers.keys().filter_map(|name| {
            let key =
                self.extra.iter().find_map(|it| name.as_str().strip_prefix(&it.to_ascii_lowercase()))?;
            Some((percent_decode_str(key).decode_utf8_lossy().into(), values(&[name.to_string()])))
        });
        Some(UserInfo {
            username: Some(values(&self.user).into_iter().next()?),
            uid: values(&self.uid).into_iter().next(),
            groups: Some(values(&self.groups)),
            extra: Some(extra.collect()),
        })
    }
}

fn authority(pem: &[u8]) -> Result<ClientCa> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        roots.add(certificate.ok().context("it is not valid PEM")?)?;
    }
    ensure!(!roots.is_empty(), "it holds no certificate in PEM");
    Ok(WebPkiClientVerifier::builder_with_provider(roots.into(), shoal_connection::provider()).build()?)
}

#[cfg(test)]
mod tests {
    use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    use super::*;

    fn params(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    }

    fn ca(name: &str) -> CertifiedIssuer<'static, KeyPair> {
        let mut params = params(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    }

    fn issue(
        ca: &CertifiedIssuer<KeyPair>,
        name: &str,
        usage: ExtendedKeyUsagePurpose,
        until: i32,
    ) -> CertificateChain {
        let mut params = params(name);
        params.distinguished_name.push(DnType::OrganizationName, "staff");
        (params.extended_key_usages, params.not_after) = (vec![usage], rcgen::date_time_ymd(until, 1, 1));
        CertificateChain([params.signed_by(&KeyPair::generate().unwrap(), ca).unwrap().into()].into())
    }

    #[test]
    fn a_certificate_names_its_subject_and_only_a_proxy_names_another() {
        let (clients, proxies, other) = (ca("clients"), ca("proxies"), ca("clients"));
        let mut data: BTreeMap<String, String> = BTreeMap::from(
            [
                ("client-ca-file", clients.pem().as_str()),
                ("requestheader-client-ca-file", proxies.pem().as_str()),
                ("requestheader-allowed-names", r#"["front"]"#),
                ("requestheader-username-headers", r#"["X-Remote-User"]"#),
                ("requestheader-group-headers", r#"["X-Remote-Group"]"#),
                ("requestheader-extra-headers-prefix", r#"["X-Remote-Extra-"]"#),
            ]
            .map(|(key, value)| (key.into(), value.into())),
        );
        let headers = [("x-remote-user", "bob"), ("x-remote-group", "ops"), ("x-remote-extra-a%2fb", "c")];
        let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let authenticate = |data: &_, chain: CertificateChain| {
            let now = UnixTime::since_unix_epoch(Duration::from_secs(1_700_000_000));
            let user =
                TrustedCas::published(data).authenticate(&chain, &HeaderMap::from_iter(headers.clone()), now);
            user.ok().map(|it| format!("{} {:?} {:?}", it.username.unwrap(), it.groups.unwrap(), it.extra))
        };
        for (case, chain, expected) in [
            ("a user", issue(&clients, "ann", ClientAuth, 2100), Some(r#"ann ["staff"] None"#)),
            (
                "a user of that name",
                issue(&clients, "front", ClientAuth, 2100),
                Some(r#"front ["staff"] None"#),
            ),
            (
                "the proxy",
                issue(&proxies, "front", ClientAuth, 2100),
                Some(r#"bob ["ops"] Some({"a/b": ["c"]})"#),
            ),
            ("another proxy", issue(&proxies, "back", ClientAuth, 2100), None),
            ("another CA", issue(&other, "ann", ClientAuth, 2100), None),
            ("expired", issue(&clients, "ann", ClientAuth, 2020), None),
            ("a server", issue(&clients, "ann", ServerAuth, 2100), None),
            ("nameless", issue(&clients, "", ClientAuth, 2100), None),
            ("garbage", CertificateChain([vec![1, 2, 3].into()].into()), None),
        ] {
            assert_eq!(authenticate(&data, chain).as_deref(), expected, "{case}");
        }
        data.insert("requestheader-allowed-names".into(), "front".into());
        assert_eq!(authenticate(&data, issue(&proxies, "back", ClientAuth, 2100)), None);
    }
}
