//! What `shoal plan` is given: files, rights, and more than it can take.

use shoal_harness::until;

use super::*;

const SHOP: &str = "\
# Source: shop/templates/empty.yaml
---
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: app, image: app.example/app:1}]}
---
apiVersion: shop.example/v1
kind: Cart
metadata: {name: first, namespace: shop}
---
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Namespace, metadata: {name: shop}}
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: carts.shop.example}
  spec:
    group: shop.example
    scope: Namespaced
    names: {kind: Cart, plural: carts}
    versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
---
{\"apiVersion\": \"v1\", \"kind\": \"ConfigMap\", \"metadata\": {\"name\": \"unplaced\"}}
";

pub async fn files_as_people_write_them(place: &Place<'_>) -> Result<()> {
    let clean = plan(place.planner, "-f -", SHOP).await?.warns(&[])?;
    let named = |namespace, kind, name| json!({"namespace": namespace, "kind": kind, "name": name});
    for entry in [
        named("", "Namespace", "shop"),
        named("shop", "Cart", "first"),
        named("shop", "ServiceAccount", "default"),
        named("default", "ConfigMap", "unplaced"),
        json!({"namespace": "shop", "kind": "Pod", "count": 2}),
    ] {
        ensure!(items(&clean["creates"]).contains(&entry), "{entry} is not in {clean:#}");
    }
    ensure!(items(&clean["partial"]).len() == 2, "{clean:#}");

    let windows = format!("\u{feff}{}", SHOP.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [windows.into_bytes(), utf16] {
        ensure!(plan(place.planner, "-f -", bytes).await?.json()? == clean);
    }

    let folder = place.cluster.dir().join("manifests");
    std::fs::create_dir_all(folder.join("more"))?;
    std::fs::write(folder.join("README.md"), "# Not a manifest")?;
    std::fs::write(folder.join("a.json"), format!("{:#}", service("a")))?;
    std::fs::write(folder.join("more/shop.yml"), SHOP)?;
    let (flat, deep) = (format!("-f {}", folder.display()), format!("-R -f {}", folder.display()));
    for (line, has_shop) in [(flat, false), (deep, true)] {
        let json = plan(place.planner, &line, "").await?.json()?;
        let has = |entry| items(&json["creates"]).contains(&entry);
        ensure!(
            has(named("default", "Service", "a")) && has(named("", "Namespace", "shop")) == has_shop,
            "{json}"
        );
    }
    Ok(())
}

pub async fn bad_files(place: &Place<'_>) -> Result<()> {
    let file = place.cluster.dir().join("bad.yaml");
    let good = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: good}\n---\n";
    let pod = object("v1", "Pod", "old", json!({"containers": [{"name": "a", "image": "a"}]}));
    place.apply(&[&object("v1", "Secret", "old", Value::Null), &pod]).await?;
    let cases = [
        (
            "apiVersion: v1\nkind: Pod\nmetadata: {name: old}\nspec: {containers: [{name: a, image: a, args: [hunter2]}]}\n",
            "may not change",
        ),
        (
            "apiVersion: v1\nkind: Secret\nmetadata: {name: old}\nstringData: {a: hunter2, b: 1}\n",
            "stringData of type string",
        ),
        ("apiVersion: v1\nkind: Secret\nmetadata: {name: old}\nstringdata: {a: hunter2}\n", "unknown field"),
        ("kind: [Secret\nstringData: {a: hunter2}\n", "line 6"),
        ("apiVersion: v1\nmetadata: {name: a}\n", "`kind` is missing"),
        ("apiVersion: v1\nkind: Servise\nmetadata: {name: a}\n", "no such kind"),
        (
            "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringdata: {a: hunter2}\n",
            "unknown field \"stringdata\"",
        ),
        ("apiVersion: v1\nkind: Service\nmetadata: {name: a}\n", "spec.ports: Required"),
        ("apiVersion: v1\nkind: Secret\nmetadata: {name: a, namespace: other}\n", "-n names bad"),
    ];
    for (text, cause) in cases {
        std::fs::write(&file, format!("{good}{text}"))?;
        let answer = place.plan(&format!("-f {}", file.display())).await?;
        answer.fails(&["bad.yaml: document 2 (line 4)", cause])?;
        ensure!(!answer.stderr.contains("hunter2"), "{answer:?}");
    }
    place.plan("-f missing.yaml").await?.fails(&["missing.yaml", "No such file"])?;
    plan(place.planner, "-f -", "---\n").await?.fails(&["no objects"])?;
    plan(place.planner, "-f -", b"a: 1\nb: caf\xe9\n").await?.fails(&["line 2", "UTF-8"])
}

/// A user who may edit workloads in one namespace, and may see neither nodes nor Services.
pub async fn few_rights(place: &Place<'_>) -> Result<()> {
    let rbac = "rbac.authorization.k8s.io";
    let mut role = object(&format!("{rbac}/v1"), "Role", "developer", Value::Null);
    role["rules"] = json!([{"apiGroups": ["", "apps"], "resources": ["deployments", "replicasets", "pods", "resourcequotas"], "verbs": ["*"]}]);
    let mut binding = object(&format!("{rbac}/v1"), "RoleBinding", "developer", Value::Null);
    binding["roleRef"] = json!({"apiGroup": rbac, "kind": "Role", "name": "developer"});
    binding["subjects"] = json!([{"apiGroup": rbac, "kind": "User", "name": "developer"}]);
    let web = deployment("web", 2);
    place.apply(&[&role, &binding, &web, &service("web")]).await?;
    let developer = place.cluster.user("developer", None)?;
    let json = until("the role to be in force", async || {
        let answer = plan(developer.kubeconfig(), "-f - -n rights", list(&[&with_image(&web, 2)])).await?;
        answer.warns(&[("restart", &["2 pods made and 2 deleted"])])
    })
    .await?;
    ensure!(json["partial"].to_string().contains("cannot read services in namespace rights"), "{json}");
    let answer =
        plan(developer.kubeconfig(), "delete deploy web -n rights -o table --fail-if-partial", "").await?;
    ensure!(answer.code == Some(3), "{answer:?}");
    ensure!(
        answer.stdout.starts_with("This answer is partial") && answer.stdout.contains("2 Pods in rights"),
        "{answer:?}"
    );
    plan(developer.kubeconfig(), "delete svc web -n rights", "").await?.fails(&["forbidden"])
}

pub async fn too_many_steps(place: &Place<'_>) -> Result<()> {
    let answer =
        plan(place.planner, "-f - -n huge --max-steps=300", list(&[&deployment("web", 2_000_000_000)]))
            .await?;
    answer.fails(&["would not settle within 300 steps", "--max-steps"])
}
