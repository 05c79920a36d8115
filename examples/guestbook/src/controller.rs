//! The controller.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use shoal_operator::{Declarations, Error, Event, FencingToken, Plan, Reconciler};

use crate::{children, crd::Guestbook};

/// Serves every guestbook.
pub struct Guestbooks;

impl Reconciler for Guestbooks {
    type Object = Guestbook;

    fn declare(&self, uses: &mut Declarations<Guestbook>) {
        uses.owns::<Deployment>().owns::<Service>().status().finalizer("example.com/close");
    }

    fn plan(&self, book: &Guestbook, plan: &mut Plan<Guestbook>) -> Result<(), Error> {
        if book.spec.image.is_empty() {
            return Err(Error::new("spec.image is empty").terminal());
        }
        let pods = plan.own(children::deployment(book)?)?;
        plan.own(children::service(book)?)?;

        let wanted = book.spec.replicas;
        let ready = pods.get().and_then(|it| it.status.as_ref()?.ready_replicas).unwrap_or(0);
        let updated = pods.current().and_then(|it| it.status.as_ref()?.updated_replicas).unwrap_or(0);
        let done = ready == wanted && updated == wanted;
        plan.status().ready_replicas = ready;
        plan.condition("Ready", done, "Pods", format!("{ready} of {wanted} pods are ready"));
        Ok(())
    }

    // The garbage collector takes children in any order. Visitors must be turned away before the pods go.
    async fn cleanup(&self, _: &Guestbook, plan: &mut Plan<Guestbook>, _: FencingToken) -> Result<(), Error> {
        plan.event(Event::normal("Closed", "The guestbook takes no more visitors"));
        plan.prune::<Service>()
    }
}
