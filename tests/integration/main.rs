//! shoal's replicas, as processes, on a real etcd and kube-apiserver. One module per area.

mod differential;
mod identity;
mod lifecycle;
mod mesh;
mod network;
