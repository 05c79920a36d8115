//! The Kubernetes controllers built into shoal.
