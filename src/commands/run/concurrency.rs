//! The flags for how many keys each controller reconciles at once, and how often it resyncs all of them.

use std::time::Duration;

use clap::{Arg, ArgMatches, Command, value_parser};
use shoal_actors::{ControllerDefinition, Setup};
use shoal_operator::internal::duration;

/// Each flag, and its controller.
const WORKERS: &[(&str, &str)] = &[
    ("concurrent-cron-job-syncs", "cronjob-controller"),
    ("concurrent-daemonset-syncs", "daemonset-controller"),
    ("concurrent-deployment-syncs", "deployment-controller"),
    ("concurrent-device-taint-eviction-syncs", "device-taint-eviction-controller"),
    ("concurrent-disruption-syncs", "disruption-controller"),
    ("concurrent-endpoint-syncs", "endpoints-controller"),
    ("concurrent-ephemeralvolume-syncs", "ephemeral-volume-controller"),
    ("concurrent-gc-syncs", "garbage-collector-controller"),
    ("concurrent-horizontal-pod-autoscaler-syncs", "horizontal-pod-autoscaler-controller"),
    ("concurrent-job-syncs", "job-controller"),
    ("concurrent-namespace-syncs", "namespace-controller"),
    ("concurrent-rc-syncs", "replicationcontroller-controller"),
    ("concurrent-replicaset-syncs", "replicaset-controller"),
    ("concurrent-resource-quota-syncs", "resourcequota-controller"),
    ("concurrent-resourceclaim-syncs", "resourceclaim-controller"),
    ("concurrent-service-endpoint-syncs", "endpointslice-controller"),
    ("concurrent-service-syncs", "service-lb-controller"),
    ("concurrent-serviceaccount-token-syncs", "serviceaccount-token-controller"),
    ("concurrent-statefulset-syncs", "statefulset-controller"),
    ("concurrent-ttl-after-finished-syncs", "ttl-after-finished-controller"),
    ("concurrent-validating-admission-policy-status-syncs", "validatingadmissionpolicy-status-controller"),
    ("mirroring-concurrent-service-endpoint-syncs", "endpointslice-mirroring-controller"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "Pace")]
pub struct ConcurrencyFlags {
    /// How often each key runs without a change, in controllers with no period of their own; 0 means never
    /// [default: 12h]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    min_resync_period: Option<Duration>,
    /// The same for namespaces
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    namespace_sync_period: Option<Duration>,
    /// How often the cloud provider is asked about each node's route [default: --node-monitor-period]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    route_reconciliation_period: Option<Duration>,
    #[command(flatten)]
    workers: Workers,
}

impl ConcurrencyFlags {
    pub fn apply(&self, definition: ControllerDefinition) -> ControllerDefinition {
        let own = match definition.name() {
            "namespace-controller" => self.namespace_sync_period,
            "node-route-controller" => self.route_reconciliation_period,
            _ => None,
        };
        let usual = self.min_resync_period;
        let workers =
            self.workers.0.iter().find(|(name, _)| *name == definition.name()).map(|(_, count)| *count);
        definition.with_setup_hooks(
            move |setup| resync(setup, usual),
            move |setup| {
                resync(setup, own);
                workers.inspect(|count| setup.workers(*count));
            },
        )
    }
}

fn resync(setup: &mut Setup, period: Option<Duration>) {
    period.inspect(|period| setup.resync(if period.is_zero() { Duration::MAX } else { *period }));
}

/// The worker count of each controller whose flag was given.
struct Workers(Vec<(&'static str, usize)>);

impl clap::Args for Workers {
    fn augment_args(command: Command) -> Command {
        command.args(WORKERS.iter().map(|&(flag, controller)| {
            let help = format!("How many keys {controller} works on at once in this replica");
            Arg::new(flag)
                .long(flag)
                .value_name("COUNT")
                .help(help)
                .value_parser(value_parser!(u32).range(1..))
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Workers {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |&(flag, controller)| Some((controller, *matches.get_one::<u32>(flag)? as usize));
        Ok(Self(WORKERS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_flag_names_a_controller() {
        let known = shoal_controllers::list_controllers(|_| true, &["*"]).unwrap();
        for (flag, controller) in super::WORKERS {
            assert!(known.iter().any(|it| it.name == *controller && it.selected), "{flag}");
        }
    }
}
