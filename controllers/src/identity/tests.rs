use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use shoal_actors::{Absent, Cache, Controller, ReconcileRequest};

use super::legacy_token::{INVALID_SINCE, LAST_USED, LegacyTokenCleaner, PodSecrets};
use super::{SigningKey, aggregation, bootstrap, token};
use crate::testing::{merged, object, time};
use crate::views::config_map::{ConfigMap, TOKEN_TRACKING};
use crate::views::secret::{ACCOUNT_NAME, ACCOUNT_UID, Secret};
use crate::views::service_account::ServiceAccount;

fn secret(patch: Value) -> Value {
    let meta = json!({"namespace": "shop", "name": "t", "creationTimestamp": time(0), "annotations": {ACCOUNT_NAME: "robot"}});
    let data = json!({"token": "dG9w", "namespace": "c2hvcA==", "ca.crt": "Q0E="});
    merged(json!({"metadata": meta, "type": "kubernetes.io/service-account-token", "data": data}), patch)
}

fn accounts() -> Cache<ServiceAccount> {
    Cache::from_iter([object(
        json!({"metadata": {"namespace": "shop", "name": "robot", "uid": "1"}, "secrets": [{"name": "t"}]}),
    )])
}

#[test]
fn a_damaged_key_is_refused_or_is_the_same_key() {
    let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_pem();
    let public = SigningKey::parse(pem.as_bytes()).unwrap().public;
    let read = Vec::from_iter(
        crate::testing::mutations(&pem, 2000).filter_map(|it| SigningKey::parse(it.as_bytes()).ok()),
    );
    assert!((1..1000).contains(&read.len()), "{}", read.len());
    assert!(read.iter().all(|key| key.public == public));
}

#[test]
fn a_token_is_synced_when_it_lacks_data_or_its_account() {
    let key = SigningKey::parse(rcgen::KeyPair::generate().unwrap().serialize_pem().as_bytes()).unwrap();
    let cases = [
        (json!({}), false),
        (json!({"data": {"token": ""}}), true),
        (json!({"data": {"ca.crt": "b2xk"}}), true),
        (json!({"data": null, "type": "Opaque"}), false),
        (json!({"metadata": {"annotations": {ACCOUNT_UID: "1"}}}), false),
        (json!({"metadata": {"annotations": {ACCOUNT_UID: "2"}}}), true),
        (json!({"metadata": {"annotations": {ACCOUNT_NAME: "other"}}}), true),
    ];
    for (patch, due) in cases {
        let secret = object::<Secret>(secret(patch.clone()));
        let (request, gone) = (
            ReconcileRequest::new(secret.meta.key(), time(0)),
            ReconcileRequest::new(token::deleted_token_key(&secret.meta), time(0)),
        );
        let secrets = Cache::from_iter([secret]);
        let tokens = token::ServiceAccountTokens {
            secrets,
            accounts: accounts(),
            key: key.clone(),
            ca: Some("Q0E=".into()),
        };
        assert_eq!(tokens.plan(&request, ()).unwrap().is_some(), due, "{patch}");
        assert!(tokens.plan(&gone, ()).unwrap().is_none(), "a Secret that exists stays listed");
    }
}

#[test]
fn a_legacy_token_goes_in_two_steps_and_only_if_unused() {
    let labelled = |label: &str, day: &str| json!({"metadata": {"labels": {label: day}}});
    let cases = [
        // The token, the start of tracking, whether no pod uses it, and the step on 31 January.
        (json!({}), "2030-01-20", true, "Some(Invalidate"),
        (json!({}), "2030-01-21", true, "None"),
        (json!({}), "2030-01-01", false, "None"),
        (json!({"metadata": {"name": "by-hand"}}), "2030-01-01", true, "None"),
        (
            json!({"metadata": {"creationTimestamp": "2030-01-25T00:00:00Z"}}),
            "2030-01-01",
            false,
            "Some(Wait",
        ),
        (labelled(LAST_USED, "2030-01-20"), "2030-01-01", true, "Some(Invalidate"),
        (labelled(LAST_USED, "2030-01-21"), "2030-01-01", true, "None"),
        (labelled(LAST_USED, "never"), "2030-01-01", true, "None"),
        (labelled(INVALID_SINCE, "2030-01-20"), "2030-01-01", true, "Some(Delete"),
        (labelled(INVALID_SINCE, "2030-01-21"), "2030-01-01", true, "None"),
        (labelled(INVALID_SINCE, "ever"), "2030-01-01", true, "Some(Invalidate"),
    ];
    for (patch, since, unmounted, expected) in cases {
        let secret = object::<Secret>(secret(patch.clone()));
        let request = ReconcileRequest::new(secret.meta.key(), time(30 * 86_400 + 5));
        let map = json!({"metadata": {"namespace": "kube-system", "name": TOKEN_TRACKING}, "data": {"since": since}});
        let cleaner = LegacyTokenCleaner {
            secrets: Cache::from_iter([secret]),
            accounts: accounts(),
            maps: Cache::from_iter([object(map)]),
            period: Duration::from_hours(240),
        };
        let step = format!("{:?}", cleaner.plan(&request, unmounted.then(Absent::assumed)).unwrap());
        assert!(step.starts_with(expected), "{patch} {since}: {step}");
    }
}

#[test]
fn every_way_to_use_a_secret_is_found() {
    let pod = object::<PodSecrets>(json!({"metadata": {"name": "p"}, "spec": {
        "imagePullSecrets": [{"name": "a"}],
        "initContainers": [{"name": "x", "envFrom": [{"secretRef": {"name": "b"}}], "env": [{"valueFrom": {"secretKeyRef": {"name": "c"}}}]}],
        "volumes": [
            {"name": "y", "secret": {"secretName": "d"}},
            {"projected": {"sources": [{"secret": {"name": "e"}}, {"configMap": {"name": "z"}}]}},
            {"csi": {"nodePublishSecretRef": {"name": "f"}}},
        ],
    }}));
    let mut names = pod.0.clone();
    names.sort();
    assert_eq!(names.concat(), "abcdef");
}

#[test]
fn only_a_live_signing_token_signs() {
    let map = object::<ConfigMap>(
        json!({"metadata": {"namespace": "kube-public", "name": "cluster-info"}, "data": {"kubeconfig": "x"}}),
    );
    let (request, signer) =
        (ReconcileRequest::new(map.meta.key(), time(0)), bootstrap::BootstrapSigner(Cache::from_iter([map])));
    let cases = [
        ("expiration", "", 1),
        ("expiration", "2030-01-01T00:00:01Z", 1),
        ("expiration", "2030-01-01T00:00:00Z", 0),
        ("expiration", "soon", 0),
        ("token-id", "ghijkl", 0),
        ("token-secret", "", 0),
        ("usage-bootstrap-signing", "false", 0),
    ];
    for (field, value, count) in cases {
        let fields = [
            ("token-id", "abcdef"),
            ("token-secret", "s"),
            ("usage-bootstrap-signing", "true"),
            (field, value),
        ];
        let data: Value =
            fields.into_iter().map(|(field, value)| (field, BASE64_STANDARD.encode(value))).collect();
        let list = json!({"items": [{"metadata": {"name": "bootstrap-token-abcdef"}, "data": data}]});
        let plan = signer.plan(&request, serde_json::from_value(list).unwrap()).unwrap().unwrap();
        assert_eq!(plan.signatures.0.len(), count, "{field}={value}");
    }
}

#[test]
fn rules_are_gathered_by_selector_and_name_without_repeats() {
    let rules = |verbs: &str| Value::from_iter(verbs.split_whitespace().map(|verb| json!({"verbs": [verb]})));
    let role = |name, part, verbs| json!({"metadata": {"name": name, "labels": {"part": part}}, "rules": rules(verbs)});
    let selectors = json!({"aggregationRule": {"clusterRoleSelectors": [{"matchLabels": {"part": "1"}}, {"matchLabels": {"part": "2"}}]}});
    for (present, expected) in [("delete", json!(rules("get list watch"))), ("get list watch", Value::Null)] {
        let whole =
            object::<aggregation::ClusterRole>(merged(role("whole", "1", present), selectors.clone()));
        let request = ReconcileRequest::new(whole.meta.key(), time(0));
        let parts = [
            role("a", "2", "watch get"),
            role("b", "1", "get"),
            role("c", "1", "list"),
            role("d", "3", "patch"),
        ];
        let plan = aggregation::ClusterRoleAggregator(parts.map(object).into_iter().chain([whole]).collect())
            .plan(&request, ());
        assert_eq!(json!(plan.unwrap().map(|(_, rules)| rules)), expected);
    }
}
