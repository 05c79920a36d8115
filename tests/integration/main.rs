//! shoal's replicas, as processes, on a real etcd and kube-apiserver. One module per area.

mod admin;
mod apps;
mod batch;
mod cloud;
mod deploy;
mod differential;
mod faults;
mod flags;
mod identity;
mod layers;
mod lifecycle;
mod network;
mod nodes;
mod observe;
mod owner_failures;
mod plan;
mod policy;
mod ring;
mod storage;
mod versions;
