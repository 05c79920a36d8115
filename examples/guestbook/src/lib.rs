//! An operator that serves each `Guestbook` with a Deployment and a Service.

pub mod children;
pub mod controller;
pub mod crd;
