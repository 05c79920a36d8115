//! Both decoders must make the same view of whatever a real API server sends.

use std::fmt::Debug;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::{coordination::v1 as coordination, core::v1 as core};
use serde_json::json;
use shoal_actors::protobuf::{self, Schema, Type};
use shoal_actors::{Kind, Meta, fuzzing};
use shoal_harness::Cluster;
use shoal_sandbox::Release;

use super::generator::Generator;
use crate::views::lease::Lease;
use crate::views::{node::Node, pod::Pod, secret::Secret, service::Service, service_account::ServiceAccount};

#[tokio::test]
async fn protobuf_and_json_give_the_same_views() -> Result<()> {
    // An older release lacks some of the fields.
    let cluster = &Cluster::bare(Cluster::sandbox().release(Release::default()).nodes(0)).await?;
    compare::<core::Pod, Pod, _>(cluster, "pods", 300, |it| it).await?;
    compare::<core::Node, Node, _>(cluster, "minions", 30, |it| it).await?;
    compare::<core::Service, Service, _>(cluster, "services/specs", 30, |it| it).await?;
    compare::<core::Secret, Secret, _>(cluster, "secrets", 30, |it| it).await?;
    compare::<core::ServiceAccount, ServiceAccount, _>(cluster, "serviceaccounts", 10, |it| it).await?;
    compare::<coordination::Lease, Lease, _>(cluster, "leases", 10, |it| &it.spec).await
}

/// Stores at least `count` random objects under etcd's `prefix`, where nothing validates them, and compares `part` of their views.
async fn compare<T: schemars::JsonSchema, K: Kind, P: Debug>(
    cluster: &Cluster,
    prefix: &str,
    count: u32,
    part: fn(&K) -> &P,
) -> Result<()> {
    let resource = K::resource();
    let root = if resource.group().is_empty() { "api" } else { "apis" };
    let (scope, folder) =
        if resource.is_namespaced() { ("/namespaces/default", "/default") } else { ("", "") };
    let mut generator = Generator::new::<T>(1, K::ANNOTATIONS);
    // Agreement proves a field's number only once some object has had that field.
    let mut unproven = without_each_field(K::PROTOBUF.unwrap());
    for index in 1..=count * 10 {
        let name = format!("random-{index}");
        let mut stored = generator.object();
        (stored["apiVersion"], stored["kind"]) = (json!(resource.api_version()), json!(resource.kind()));
        (stored["metadata"]["name"], stored["metadata"]["namespace"]) =
            (json!(name), json!(folder.strip_prefix('/')));
        cluster.store_in_etcd(&format!("{prefix}{folder}/{name}"), &stored).await?;

        let path = format!("/{root}/{}{scope}/{}/{name}", resource.api_version(), resource.plural());
        let json = get(cluster, &path, "application/json").await?;
        let protobuf = get(cluster, &path, "application/vnd.kubernetes.protobuf").await?;
        if let Some(corpus) = std::env::var_os("SHOAL_FUZZ_CORPUS") {
            std::fs::write(Path::new(&corpus).join(format!("{}-{index}", resource.plural())), &protobuf)?;
        }
        let [expected, found] = [&json, &protobuf]
            .map(|body| fuzzing::decode::<K>(body).map(|it| (describe(part(&it)), it.meta)));
        let view = |decoded: &Option<(String, Meta)>| decoded.as_ref().map(|it| it.0.clone());
        assert_eq!(view(&found), view(&expected), "{path}");
        assert_eq!(found, expected, "the metadata of {}", String::from_utf8_lossy(&json));

        let message = protobuf::unwrap(&protobuf).unwrap()?;
        let view_with = |schema| protobuf::decode::<K>(schema, message).ok().map(|it| describe(part(&it)));
        unproven.retain(|(_, schema)| expected.is_none() || view_with(schema) == view(&expected));
        if index >= count && unproven.is_empty() {
            return Ok(());
        }
    }
    bail!("no {resource} shows that these are read: {:?}", Vec::from_iter(unproven.iter().map(|it| &it.0)))
}

/// A claim's template is kept as JSON, in which the API server spells one absent field as null.
fn describe(view: &impl Debug) -> String {
    format!("{view:?}").replace(r#"\"apiGroup\":null,"#, "")
}

async fn get(cluster: &Cluster, path: &str, accept: &str) -> Result<Vec<u8>> {
    let request = http::Request::get(path).header("accept", accept).body(Vec::new().into())?;
    let (head, body) = cluster.client().send(request).await?.into_parts();
    let body = body.collect_bytes().await?;
    ensure!(head.status.is_success(), "{path}: {}", String::from_utf8_lossy(&body));
    Ok(body.into())
}

/// For each field at any depth, its path and the schema without it.
fn without_each_field(schema: Schema) -> Vec<(String, Schema)> {
    let mut all = Vec::new();
    for (at, &(number, name, ty)) in schema.iter().enumerate() {
        let with = |field: &[_]| &*[&schema[..at], field, &schema[at + 1..]].concat().leak();
        all.push((name.to_owned(), with(&[])));
        let (inner, wrap): (_, fn(Schema) -> Type) = match ty {
            Type::Message(inner) => (inner, Type::Message),
            Type::Inline(inner) => (inner, Type::Inline),
            Type::List(&Type::Message(inner)) => {
                (inner, |it| Type::List(Box::leak(Box::new(Type::Message(it)))))
            }
            _ => continue,
        };
        let nested = without_each_field(inner).into_iter();
        all.extend(
            nested.map(|(path, inner)| (format!("{name}.{path}"), with(&[(number, name, wrap(inner))]))),
        );
    }
    all
}
