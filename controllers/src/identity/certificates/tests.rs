use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, SanType};
use serde_json::{Value, json};

use super::authority::Issuer;
use super::policy::Signer;
use super::x509::{Certificate, Request};
use super::{Csr, approver, cleaner, signer};
use crate::identity::SigningKey;
use crate::testing::{merged, object, time};

const CLIENT: [&str; 2] = ["digital signature", "client auth"];
const SERVER: [&str; 3] = ["digital signature", "key encipherment", "server auth"];

fn request(group: &str, name: &str, names: &[SanType]) -> rcgen::CertificateSigningRequest {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, group);
    params.distinguished_name.push(DnType::CommonName, name);
    params.subject_alt_names = names.into();
    params.serialize_request(&KeyPair::generate().unwrap()).unwrap()
}

fn read(group: &str, name: &str, names: &[SanType]) -> Request {
    Request::verified(request(group, name, names).pem().unwrap().as_bytes()).unwrap()
}

#[test]
fn each_signer_names_the_rule_that_is_broken() {
    let dns = SanType::DnsName("a".try_into().unwrap());
    let email = SanType::Rfc822Name("a@b".try_into().unwrap());
    let uri = SanType::URI("spiffe://a".try_into().unwrap());
    let ip = SanType::IpAddress([127, 0, 0, 1].into());
    let node = |names: &[&SanType]| {
        read("system:nodes", "system:node:a", &Vec::from_iter(names.iter().copied().cloned()))
    };
    let mut two_groups = node(&[]);
    two_groups.subject.push((super::x509::ORGANIZATION, "system:masters".into()));
    let cases: [(_, _, &[&str], _); _] = [
        (Signer::KubeletClient, node(&[]), &CLIENT, ""),
        (Signer::KubeletClient, two_groups, &CLIENT, "subject organization"),
        (Signer::KubeletClient, read("system:nodes", "admin", &[]), &CLIENT, "subject common name"),
        (Signer::KubeletClient, node(&[&dns]), &CLIENT, "DNS subjectAltNames"),
        (Signer::KubeletClient, node(&[&ip]), &CLIENT, "IP subjectAltNames"),
        (Signer::KubeletClient, node(&[&email]), &CLIENT, "Email subjectAltNames"),
        (Signer::KubeletClient, node(&[]), &["client auth"], "usages did not match"),
        (
            Signer::KubeletClient,
            node(&[]),
            &["digital signature", "client auth", "cert sign"],
            "usages did not",
        ),
        (Signer::KubeletServing, node(&[&ip]), &SERVER, ""),
        (Signer::KubeletServing, node(&[]), &SERVER, "DNS or IP"),
        (Signer::KubeletServing, node(&[&dns, &uri]), &SERVER, "URI"),
        (Signer::KubeletServing, node(&[&dns]), &CLIENT, "usages did not match"),
        (Signer::Client, node(&[&dns]), &["client auth"], ""),
        (Signer::Client, node(&[]), &SERVER, "invalid usage for client certificate: server auth"),
        (Signer::Client, node(&[]), &["digital signature"], "missing required usage"),
        (Signer::Legacy, node(&[&uri]), &["any"], ""),
    ];
    for (signer, request, usages, expected) in cases {
        let found = signer.violation(&request, usages).unwrap_or_default();
        assert!(
            found.starts_with(expected) && found.is_empty() == expected.is_empty(),
            "{expected}: {found}"
        );
    }
}

#[test]
fn no_altered_or_truncated_request_passes() {
    let genuine = request("system:nodes", "system:node:a", &[SanType::IpAddress([127, 0, 0, 1].into())]);
    let pem = |der: &[u8]| {
        format!(
            "-----BEGIN CERTIFICATE REQUEST-----\n{}\n-----END CERTIFICATE REQUEST-----\n",
            BASE64_STANDARD.encode(der)
        )
    };
    let der = genuine.der().to_vec();
    assert!(Request::verified(pem(&der).as_bytes()).is_ok());
    for at in 0..der.len() {
        let mut altered = der.clone();
        altered[at] ^= 0x21;
        assert!(
            [&altered[..], &der[..at]].iter().all(|der| Request::verified(pem(der).as_bytes()).is_err()),
            "{at}"
        );
    }
}

#[test]
fn only_a_plain_first_block_of_several_is_read() {
    let [first, second] = ["first", "second"].map(|name| request("a", name, &[]).pem().unwrap());
    let cases = [
        (format!("{first}{second}"), Some("first")),
        (format!("Some words.\n{first}{second}").replace('\n', "\r\n"), Some("first")),
        // Another reader may skip each of these first blocks, and read the second.
        (format!(" {first}{second}"), None),
        (format!("{}{second}", first.replacen("-----\n", "-----\n!", 1)), None),
        (format!("{}{second}", first.replace("END CERTIFICATE REQUEST", "END OTHER")), None),
        (format!("{}x\n{second}", first.trim_end()), None),
    ];
    for (pem, expected) in cases {
        let read = Request::verified(pem.as_bytes()).ok();
        assert_eq!(read.as_ref().map(Request::common_name), expected, "{pem}");
    }
}

#[test]
fn every_key_and_hash_verifies_its_own_request_and_no_other() {
    use rustls::pki_types::CertificateSigningRequestDer;
    use rustls::pki_types::pem::PemObject;

    let all = include_bytes!("../../../tests/golden/requests.pem");
    let all: Vec<_> = CertificateSigningRequestDer::pem_slice_iter(all).map(Result::unwrap).collect();
    assert!(all.len() > 30);
    let verified = |der: &[u8]| {
        let body = BASE64_STANDARD.encode(der);
        let pem = format!("-----BEGIN CERTIFICATE REQUEST-----\n{body}\n-----END CERTIFICATE REQUEST-----\n");
        Request::verified(pem.as_bytes())
    };
    for (index, der) in all.iter().enumerate() {
        let name = verified(der).unwrap_or_else(|cause| panic!("{index}: {cause}")).common_name().to_owned();
        // The request's version, which is signed and not read.
        let version = der.windows(3).position(|it| it == [2, 1, 0]).unwrap() + 2;
        let mut altered = der.to_vec();
        altered[version] = 1;
        assert!(verified(&altered).is_err_and(|cause| cause.contains("signature")), "{name}");
    }
}

#[test]
fn only_pending_kubelet_client_requests_are_reviewed() {
    let encoded = |group| BASE64_STANDARD.encode(request(group, "system:node:a", &[]).pem().unwrap());
    let spec = json!({"signerName": "kubernetes.io/kube-apiserver-client-kubelet", "usages": CLIENT, "request": encoded("system:nodes")});
    let cases = [
        (json!({"spec": {"username": "system:node:a"}}), "selfnodeclient nodeclient"),
        (json!({"spec": {"username": "system:node:b"}}), "nodeclient"),
        (json!({"spec": {"request": encoded("system:masters")}}), ""),
        (json!({"spec": {"signerName": "kubernetes.io/kube-apiserver-client"}}), ""),
        (json!({"status": {"conditions": [{"type": "Denied", "status": "True"}]}}), ""),
    ];
    for (patch, expected) in cases {
        let csr = object::<Csr>(merged(json!({"metadata": {"name": "a"}, "spec": spec}), patch));
        let approval_rules: Vec<_> =
            approver::approval_rules(&csr).unwrap().iter().map(|it| it.subresource).collect();
        assert_eq!(approval_rules.join(" "), expected);
    }
}

#[test]
fn a_certificate_ends_as_asked_within_the_limits() {
    const DAY: i64 = 86_400;
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2030, 1, 11);
    let ca = params.self_signed(&key).unwrap().pem();
    let signing = |key: &KeyPair| SigningKey::parse(key.serialize_pem().as_bytes()).unwrap();
    assert!(Issuer::new(ca.as_bytes(), signing(&KeyPair::generate().unwrap())).is_err());
    assert!(Issuer::new(ca.repeat(2).as_bytes(), signing(&key)).is_err());
    let issuer = Issuer::new(ca.as_bytes(), signing(&key)).unwrap();
    let cases = [
        // Seconds asked for, the time, and the end.
        (None, 0, Some(DAY - 300)),
        (Some(i32::MAX), 0, Some(DAY - 300)),
        (Some(3600), 0, Some(3600)),
        (Some(-1), 0, Some(600)),
        (None, 10 * DAY - 1, Some(10 * DAY)),
        (None, 10 * DAY, None),
    ];
    for (asked, now, end) in cases {
        let lifetime = signer::lifetime(asked, Duration::from_hours(24));
        let issued = issuer.issue(&read("a", "b", &[]), &CLIENT, lifetime, time(now)).ok();
        assert_eq!(issued.map(|pem| Certificate::parse(pem.as_bytes()).unwrap().not_after), end.map(time));
    }
}

#[test]
fn requests_are_kept_for_an_hour_or_a_day() {
    let status = |kind, certificate: Value| json!({"conditions": [{"type": kind, "status": "True", "lastUpdateTime": time(10)}], "certificate": certificate});
    let mut params = CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2030, 1, 1);
    let expired = BASE64_STANDARD.encode(params.self_signed(&KeyPair::generate().unwrap()).unwrap().pem());
    let cases = [
        (json!({}), Some(86_400)),
        (status("Denied", Value::Null), Some(3610)),
        (status("Failed", Value::Null), Some(3610)),
        (status("Approved", "AAAA".into()), Some(3610)),
        (status("Approved", expired.into()), Some(0)),
        (status("Approved", Value::Null), Some(86_410)),
        (status("Other", Value::Null), None),
    ];
    for (status, end) in cases {
        let csr = object(json!({"metadata": {"name": "a", "creationTimestamp": time(0)}, "status": status}));
        assert_eq!(cleaner::end(&csr), end.map(time), "{status}");
    }
}

#[test]
fn a_damaged_certificate_is_refused_or_yields_only_its_own_parts() {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;

    let genuine = CertificateDer::from_pem_slice(include_bytes!("../../../tests/golden/ca.crt")).unwrap();
    let (mut rng, mut read) = (StdRng::seed_from_u64(1), 0);
    for round in 0..1000 {
        let mut der = genuine.to_vec();
        for _ in 0..rng.random_range(1..4) {
            der[rng.random_range(0..genuine.len())] = rng.random();
        }
        let pem = |der: &[u8]| {
            format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                BASE64_STANDARD.encode(der)
            )
        };
        assert!(Certificate::parse(pem(&der[..round % der.len()]).as_bytes()).is_none(), "{round}");
        if let Some(Certificate { subject, public_key, .. }) = Certificate::parse(pem(&der).as_bytes()) {
            assert!(
                [subject, public_key].iter().all(|part| der.windows(part.len()).any(|it| it == part)),
                "{round}"
            );
            read += 1;
        }
    }
    assert!((1..1000).contains(&read));
}
