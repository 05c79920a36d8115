//! Who may read, and who may steer.

use std::path::PathBuf;

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use shoal_proto::v1::replica_client::ReplicaClient;
use shoal_proto::v1::*;
use tonic::Code;

use super::*;

/// A token of a new ServiceAccount in `default`, and a kubeconfig that holds it.
pub async fn account(cluster: &Cluster, name: &str) -> Result<(String, PathBuf)> {
    cluster.create::<ServiceAccount>("default", &json!({"metadata": {"name": name}})).await?;
    let path = format!("/api/v1/namespaces/default/serviceaccounts/{name}/token");
    let issued = cluster.request(http::Method::POST, &path, Some(&json!({"spec": {}}))).await?;
    let token = issued["status"]["token"].as_str().context("token")?.to_owned();
    let file = kubeconfig_of(cluster, name, json!({"token": token}))?;
    Ok((token, file))
}

fn kubeconfig_of(cluster: &Cluster, name: &str, user: Value) -> Result<PathBuf> {
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(cluster.admin().kubeconfig())?)?;
    kubeconfig["users"][0]["user"] = user;
    let file = cluster.dir().join(format!("{name}.kubeconfig"));
    std::fs::write(&file, kubeconfig.to_string())?;
    Ok(file)
}

/// Binds `rules`, and the right to find the replicas, to the group and the ServiceAccount of that name.
async fn grant(cluster: &Cluster, name: &str, mut rules: Vec<Value>) -> Result<()> {
    rules.push(json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["list"]}));
    cluster.create::<Role>("kube-system", &json!({"metadata": {"name": name}, "rules": rules})).await?;
    let subjects = json!([{"kind": "Group", "name": name}, {"kind": "ServiceAccount", "name": name, "namespace": "default"}]);
    let binding =
        json!({"metadata": {"name": name}, "subjects": subjects, "roleRef": {"kind": "Role", "name": name}});
    cluster.create::<RoleBinding>("kube-system", &binding).await.map(drop)
}

pub async fn callers(cluster: &Cluster) -> Result<()> {
    let rule = |verb, resource, ring| json!({"apiGroups": ["shoal.dev"], "resources": [resource], "verbs": [verb], "resourceNames": [ring]});
    grant(cluster, "outsider", vec![rule("get", "rings", "another")]).await?;
    grant(cluster, "reader", vec![rule("get", "rings", "shoal")]).await?;
    grant(cluster, "waker", vec![rule("create", "rings/reconcile", "shoal")]).await?;
    grant(cluster, "drainer", vec![rule("create", "rings/drain", "shoal")]).await?;
    let lines = [
        ("keys --failing", "get rings"),
        ("reconcile deploy shop/web", "/reconcile"),
        ("undrain shoal-0", "/drain"),
    ];
    let mut tokens = Vec::new();
    for (name, allowed) in [("outsider", None), ("reader", Some(0)), ("waker", Some(1)), ("drainer", Some(2))]
    {
        let (token, by_token) = account(cluster, name).await?;
        tokens.push(token);
        for kubeconfig in [&by_token, cluster.user("ann", Some(name))?.kubeconfig()] {
            for (index, (line, rule)) in lines.into_iter().enumerate() {
                match allowed == Some(index) {
                    true => drop(until(line, async || run_as(kubeconfig, line).await).await?),
                    false => fails(run_as(kubeconfig, line).await, rule),
                }
            }
        }
    }

    let api = "client.authentication.k8s.io/v1";
    let issued = json!({"apiVersion": api, "kind": "ExecCredential", "status": {"token": tokens[1]}});
    let plugin = json!({"apiVersion": api, "command": "echo", "args": [issued.to_string()], "interactiveMode": "Never"});
    run_as(&kubeconfig_of(cluster, "plugin", json!({"exec": plugin}))?, "keys --failing").await?;
    let mut acting = json!(cluster.admin().config().auth_info);
    (acting["as"], acting["as-groups"]) = ("ann".into(), json!(["reader"]));
    fails(run_as(&kubeconfig_of(cluster, "acting", acting)?, "undrain shoal-0").await, "do not impersonate");

    let address = address(cluster, 0).await?;
    let (ring, bearer) = (format!("https://{address}/api/ring"), |token: &str| format!("Bearer {token}"));
    assert_eq!(get(anonymous(), &ring, &[("authorization", &bearer(&tokens[1]))]).await?.0, 200);
    assert_eq!(get(anonymous(), &ring, &[("authorization", &bearer(&tokens[0]))]).await?.0, 403);
    for header in ["Bearer made-up", "Bearer", "Basic YTpi"] {
        assert_eq!(get(anonymous(), &ring, &[("authorization", header)]).await?.0, 401, "{header}");
    }
    assert_eq!(
        get(anonymous(), &ring, &[("x-remote-user", "a"), ("x-remote-group", "system:masters")]).await?.0,
        401
    );
    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name.push(rcgen::DnType::OrganizationName, "system:masters");
    let (key, file) = (rcgen::KeyPair::generate()?, cluster.dir().join("self-signed.pem"));
    std::fs::write(&file, params.self_signed(&key)?.pem() + &key.serialize_pem())?;
    let (mut unknown, file) = (anonymous(), Some(file.display().to_string()));
    (unknown.auth_info.client_certificate, unknown.auth_info.client_key) = (file.clone(), file);
    let (status, said) = get(unknown, &ring, &[]).await?;
    assert!(status == 401 && said.contains("certificate is not accepted"), "{status} {said}");
    // A user's certificate does not make a peer.
    let mut posing = with_certificate(cluster.admin());
    posing.tls_server_name = Some("shoal-peer".into());
    assert!(get(posing, &ring, &[]).await.is_err());

    let plain = format!("http://{address}/api/ring");
    assert_eq!(get(anonymous(), &plain, &[]).await?.0, 200);
    assert_eq!(get(anonymous(), &plain, &[("host", "site.example")]).await?.0, 401);
    assert_eq!(get(anonymous(), &plain, &[("origin", "http://site.example")]).await?.0, 403);
    let mut request = tonic::Request::new(DrainRequest { identity: "shoal-0".into() });
    request.metadata_mut().insert("authorization", bearer(&tokens[3]).parse()?);
    assert_eq!(plaintext(address).await?.drain(request).await.unwrap_err().code(), Code::Unauthenticated);
    let mut peers_only = ReplicaClient::connect(format!("http://{address}")).await?;
    assert_eq!(
        peers_only.set_drained(SetDrainedRequest { drained: true }).await.unwrap_err().code(),
        Code::Unimplemented
    );

    let logs: String = cluster.replicas().iter().map(|replica| replica.log()).collect();
    assert!(
        logs.contains("system:serviceaccount:default:drainer") && !tokens.iter().any(|it| logs.contains(it))
    );
    Ok(())
}
