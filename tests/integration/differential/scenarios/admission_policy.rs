use anyhow::{Result, ensure};
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy as Policy;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::{Value, json};
use shoal_harness::until;

use crate::differential::{Scenario, Side};

const WARNINGS: &str = "/status/typeChecking/expressionWarnings";

pub fn scenarios() -> Vec<Scenario> {
    let types = (!super::is_old()).then(|| Scenario::new("admission-policy-types", types));
    [Scenario::new("admission-policy-status", status)].into_iter().chain(types).collect()
}

fn rule(group: &str, resources: &[&str]) -> Value {
    json!({"apiGroups": [group], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": resources})
}

async fn checked(side: &Side<'_>, name: &str, spec: Value) -> Result<Value> {
    side.create::<Policy>("", &json!({"metadata": {"name": name}, "spec": spec})).await?;
    side.wait_for::<Policy>("", name, "/status/observedGeneration", 1).await
}

/// The whole status is compared, so the wording too.
async fn status(side: &Side<'_>) -> Result<()> {
    side.include::<Policy>("", "observed*");
    let rules =
        [rule("", &["configmaps", "secrets", "pods/exec", "nothings"]), rule("apps", &["daemonsets"])];
    let validations = json!([
        {"expression": "true", "messageExpression": "'a' +\n  object.metadata.generation"},
        {"expression": "object.data.size() > 0 && object.metadata.nam != ''"},
    ]);
    let spec = json!({"matchConstraints": {"resourceRules": rules}, "validations": validations});
    ensure!(checked(side, "observed", spec).await?.pointer(WARNINGS).is_some());
    let spec =
        json!({"matchConstraints": {"resourceRules": [rule("*", &["pods"])]}, "validations": validations});
    checked(side, "observed-wildcard", spec).await?;
    side.checkpoint("warned").await?;

    side.patch::<Policy>("", "observed", &json!({"spec": {"validations": [{"expression": "true"}]}})).await?;
    let mended = side.wait_for::<Policy>("", "observed", "/status/observedGeneration", 2).await?;
    let managers = mended["metadata"]["managedFields"].as_array().into_iter().flatten();
    side.note(
        "appliers",
        Value::from_iter(
            managers.map(|it| json!([it["manager"] == "validatingadmissionpolicy-status", it["operation"]])),
        ),
    );
    Ok(())
}

async fn types(side: &Side<'_>) -> Result<()> {
    // Read at run time, so that a new case needs no new build.
    let text = std::fs::read_to_string(std::path::Path::new(file!()).with_file_name("expressions.txt"))?;
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let variables = lines.clone().filter(|(mark, _)| *mark == "=").enumerate();
    let variables = variables.map(|(at, (_, it))| json!({"name": format!("v{at}"), "expression": it}));
    let spec = json!({
        "matchConstraints": {"resourceRules": [rule("apps", &["deployments"])]},
        "paramKind": {"apiVersion": "v1", "kind": "ConfigMap"},
        "variables": Value::from_iter(variables),
    });
    judge(side, "built-in", spec, &Vec::from_iter(lines.filter(|(mark, _)| "+-k".contains(mark)))).await?;

    let fields = json!({
        "max-size": {"type": "integer"}, "ratio": {"type": "number"}, "wait": {"type": "string", "format": "duration"},
        "port": {"x-kubernetes-int-or-string": true}, "any": {"x-kubernetes-preserve-unknown-fields": true},
        "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    });
    let schema = json!({"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}});
    let crd = json!({
        "metadata": {"name": "dials.typed.example"},
        "spec": {
            "group": "typed.example", "scope": "Cluster", "names": {"kind": "Dial", "plural": "dials"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    });
    side.create::<Crd>("", &crd).await?;
    until("the schema to be published", async || {
        side.request(http::Method::GET, "/openapi/v3/apis/typed.example/v1", None).await
    })
    .await?;
    let cases = [
        (
            "+",
            "object.spec.max__dash__size > 1 && object.spec.ratio < 1 && object.spec.wait > duration('1s')",
        ),
        ("+", "object.spec.port == 1 && object.metadata.labels['a'] == 'b'"),
        ("-", "object.spec.maxSize > 1"),
        ("-", "object.spec.ratio == 1"),
        ("-", "object.spec.wait == '1s'"),
        ("k", "object.spec.any == 1"),
        ("k", "object.spec.free.a == 1"),
    ];
    let spec = json!({"matchConstraints": {"resourceRules": [rule("typed.example", &["dials"])]}});
    judge(side, "custom", spec, &cases).await
}

/// Checks each expression's mark, as `expressions.txt` explains them.
async fn judge(side: &Side<'_>, name: &str, mut spec: Value, cases: &[(&str, &str)]) -> Result<()> {
    spec["validations"] = cases.iter().map(|(_, it)| json!({"expression": it})).collect();
    let policy = checked(side, name, spec).await?;
    let warnings = policy.pointer(WARNINGS).and_then(Value::as_array).cloned().unwrap_or_default();
    let is_kcm = side.replicas().is_empty();
    let wrong = cases.iter().enumerate().filter_map(|(at, &(mark, expression))| {
        let found = warnings.iter().find(|it| it["fieldRef"] == format!("spec.validations[{at}].expression"));
        (found.is_some() != (mark == "-" || mark == "k" && is_kcm))
            .then(|| format!("{mark} {expression}: {found:?}"))
    });
    let wrong: Vec<_> = wrong.collect();
    ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}
