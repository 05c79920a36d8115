//! Makes any number of copies of one recorded app and its nodes, as the API server encoded them.
//!
//! A copy differs from its original only in digits of fixed width: those in names, the start of each UID, and the
//! resource version. So making one is a `memcpy` and a few small writes, in protobuf as in JSON.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::Method;
use k8s_openapi::api::core::v1::Pod;
use prost::Message;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name};
use shoal_sandbox::annotations::READY;

use crate::apps::Apps;

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
pub const PODS: &str = "/api/v1/pods";
/// Above any revision of the real cluster.
pub const REVISION: usize = 1 << 40;

/// Whether an object is copied with the app or with the nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    App,
    Nodes,
}

/// The resources that are replayed: the API that has each, its plural, and whether shoal asks for it in protobuf.
const RESOURCES: [(&str, &str, bool, Family); 8] = [
    ("/api/v1", "pods", true, Family::App),
    ("/api/v1", "services", true, Family::App),
    ("/api/v1", "endpoints", false, Family::App),
    ("/apis/discovery.k8s.io/v1", "endpointslices", false, Family::App),
    ("/apis/apps/v1", "replicasets", false, Family::App),
    ("/apis/apps/v1", "deployments", false, Family::App),
    ("/api/v1", "nodes", true, Family::Nodes),
    ("/apis/coordination.k8s.io/v1", "leases", true, Family::Nodes),
];

/// The objects of one resource.
pub struct Originals {
    pub objects: Vec<Original>,
    pub is_protobuf: bool,
    pub family: Family,
}

pub struct Recording {
    /// By the path of their list.
    pub resources: HashMap<String, Originals>,
    /// The same pods, once they are no longer ready.
    pub unready_pods: Vec<Original>,
}

/// An object's bytes, and where its copies differ.
pub struct Original {
    bytes: Vec<u8>,
    /// Where each copy has its number, in how many digits, and whose number that is.
    numbers: Vec<(usize, usize, Family)>,
    revision_at: usize,
}

/// A message of which only the first three fields matter, as with any object and with the envelope around it.
#[derive(Message)]
pub struct ThreeFields {
    #[prost(bytes = "bytes", tag = 1)]
    pub first: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub second: Bytes,
    #[prost(bytes = "bytes", tag = 3)]
    pub third: Bytes,
}

/// A text that copies change: from this offset in it, so many digits.
type Pattern = (String, usize, usize, Family);

impl Recording {
    /// `app` must be the cluster's only one, and no manager may run. Its pods end up unready.
    pub async fn take(cluster: &Cluster, app: &Apps) -> Result<Self> {
        let mut patterns: Vec<Pattern> =
            vec![("app-000000".into(), 4, 6, Family::App), ("node-00000".into(), 5, 5, Family::Nodes)];
        let mut lists = Vec::new();
        for (api, plural, _, family) in RESOURCES {
            let mut list = cluster.request(Method::GET, &format!("{api}/{plural}"), None).await?;
            let mut objects: Vec<Value> = serde_json::from_value(list["items"].take())?;
            objects.retain(|object| name(object).starts_with("app-") || name(object).starts_with("node-"));
            let uids = objects.iter().filter_map(|object| object["metadata"]["uid"].as_str());
            patterns.extend(uids.map(|uid| (uid.to_owned(), 0, 8, family)));
            lists.push(objects);
        }
        let mut resources = HashMap::new();
        for ((api, plural, is_protobuf, family), list) in RESOURCES.into_iter().zip(lists) {
            let mut objects = Vec::new();
            for object in &list {
                let scope = object["metadata"]["namespace"].as_str().map(|it| format!("/namespaces/{it}"));
                let path = format!("{api}{}/{plural}/{}", scope.unwrap_or_default(), name(object));
                objects.push(Original::fetch(cluster, &path, is_protobuf, &patterns).await?);
            }
            resources.insert(format!("{api}/{plural}"), Originals { objects, is_protobuf, family });
        }

        let (namespace, mut unready_pods) = (app.namespace(0), Vec::new());
        for pod in cluster.list::<Pod>(&namespace, "").await? {
            cluster
                .patch::<Pod>(&namespace, name(&pod), &json!({"metadata": {"annotations": {READY: "false"}}}))
                .await?;
            cluster
                .wait_for::<Pod>(&namespace, name(&pod), "/status/containerStatuses/0/ready", false)
                .await?;
            let path = format!("/api/v1/namespaces/{namespace}/pods/{}", name(&pod));
            unready_pods.push(Original::fetch(cluster, &path, true, &patterns).await?);
        }
        Ok(Self { resources, unready_pods })
    }
}

impl Original {
    async fn fetch(cluster: &Cluster, path: &str, is_protobuf: bool, patterns: &[Pattern]) -> Result<Self> {
        let mut object = cluster.request(Method::GET, path, None).await?;
        let version =
            std::mem::replace(&mut object["metadata"]["resourceVersion"], REVISION.to_string().into());
        let mut bytes = object.to_string().into_bytes();
        if is_protobuf {
            let request = http::Request::get(path).header("accept", PROTOBUF).body(Vec::new().into())?;
            let body = cluster.client().send(request).await?.into_body().collect_bytes().await?;
            ensure!(body.starts_with(b"k8s\0"), "{path} did not come in protobuf");
            let mut message = ThreeFields::decode(ThreeFields::decode(body.slice(4..))?.second)?;
            let field = |text: &str| [&[0x32, text.len() as u8], text.as_bytes()].concat();
            let (old, mut metadata) = (field(version.as_str().unwrap_or_default()), message.first.to_vec());
            let at = find(&metadata, &old).next().with_context(|| format!("{path} changed meanwhile"))?;
            metadata.splice(at..at + old.len(), field(&REVISION.to_string()));
            message.first = metadata.into();
            bytes = message.encode_to_vec();
        }
        let places = |(text, offset, digits, family): &Pattern| {
            Vec::from_iter(find(&bytes, text.as_bytes()).map(|at| (at + offset, *digits, *family)))
        };
        let numbers = patterns.iter().flat_map(places).collect();
        let revision_at =
            find(&bytes, REVISION.to_string().as_bytes()).next().context("no resource version")?;
        Ok(Self { bytes, numbers, revision_at })
    }

    /// The copy that belongs to these copies of the app and of the nodes.
    pub fn copy(&self, app: usize, nodes: usize, revision: usize) -> Bytes {
        let mut bytes = self.bytes.clone();
        let numbers = self.numbers.iter();
        let numbers = numbers
            .map(|&(at, digits, family)| (at, digits, if family == Family::App { app } else { nodes }));
        for (at, digits, mut number) in
            numbers.chain([(self.revision_at, REVISION.ilog10() as usize + 1, revision)])
        {
            for digit in bytes[at..at + digits].iter_mut().rev() {
                (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
            }
        }
        bytes.into()
    }
}

fn find<'a>(bytes: &'a [u8], wanted: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
    bytes.windows(wanted.len()).enumerate().filter(move |(_, window)| *window == wanted).map(|(at, _)| at)
}
