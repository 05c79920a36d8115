//! An operator that serves each `Guestbook` with a Deployment and a Service.
//!
//! ```
//! assert!(guestbook::operator().manifests().unwrap().contains("guestbooks.example.com"));
//! ```

pub mod children;
pub mod controller;
pub mod crd;

use shoal_operator::Operator;

/// The CRD and its controller, on the ring `guestbook` in the namespace `guestbook-system`.
pub fn operator() -> Operator {
    Operator::new("guestbook", "guestbook-system")
        .crd::<crd::Guestbook>()
        .reconciler("guestbook", controller::Guestbooks)
}
