//! kube-controller-manager's command line, and the ways to reach a cluster.

mod credentials;
mod honoured;
