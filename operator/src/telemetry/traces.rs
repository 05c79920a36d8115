//! Samples spans and queues them for a collector, as the standard `OTEL_*` variables say.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use opentelemetry::trace::{SpanContext, SpanKind, TraceFlags, TraceState};
use opentelemetry::{InstrumentationScope, KeyValue, TraceId};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{
    BatchSpanProcessor, Sampler, SamplingDecision, ShouldSample, SpanData, SpanProcessor,
};
use shoal_actors::Options;
use shoal_actors::inspect::{FinishedSpan, SpanSink};
use tracing::info;

use super::exporter::{OtlpExporter, Protocol};

/// How long a collector may hold up the exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// The export of traces. Dropping it sends what is queued.
pub struct TraceExport(Option<Arc<SpanQueue>>);

struct SpanQueue {
    sampler: Sampler,
    scope: InstrumentationScope,
    /// Bounded: it drops what a slow collector leaves no room for.
    spans: BatchSpanProcessor,
}

/// An empty variable counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl TraceExport {
    pub fn from_env(options: &Options) -> Result<Self> {
        let Some((protocol, sampler)) = choose(variable)? else { return Ok(Self(None)) };
        let mut resource = Resource::builder_empty()
            .with_service_name(options.ring.name().to_owned())
            .with_attribute(KeyValue::new("service.instance.id", options.identity.to_string()))
            .with_detectors(&[Box::new(TelemetryResourceDetector), Box::new(EnvResourceDetector::new())]);
        if let Some(name) = variable("OTEL_SERVICE_NAME") {
            resource = resource.with_service_name(name);
        }
        let mut spans = BatchSpanProcessor::builder(OtlpExporter::new(protocol)?).build();
        spans.set_resource(&resource.build());
        let scope = InstrumentationScope::builder("shoal").with_version(env!("CARGO_PKG_VERSION")).build();
        info!(?protocol, ?sampler, "exporting traces");
        Ok(Self(Some(Arc::new(SpanQueue { sampler, scope, spans }))))
    }

    pub fn sink(&self) -> Option<Arc<dyn SpanSink>> {
        self.0.clone().map(|queue| queue as _)
    }
}

impl Drop for TraceExport {
    fn drop(&mut self) {
        // The exporter has already logged any new failure.
        self.0.iter().for_each(|queue| drop(queue.spans.shutdown_with_timeout(SHUTDOWN_TIMEOUT)));
    }
}

/// `None` if nothing is to be exported. The SDK would fall back on a default where this refuses a value.
fn choose(variable: impl Fn(&str) -> Option<String>) -> Result<Option<(Protocol, Sampler)>> {
    let word = |name: &str| variable(name).map(|value| value.to_ascii_lowercase());
    let otlp = |name| {
        word(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or(word(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    match word("OTEL_TRACES_EXPORTER").as_deref() {
        _ if word("OTEL_SDK_DISABLED").as_deref() == Some("true") => return Ok(None),
        Some("none") => return Ok(None),
        None if otlp("ENDPOINT").is_none() => return Ok(None),
        None | Some("otlp") => {}
        Some(other) => bail!("OTEL_TRACES_EXPORTER={other:?} is not supported; use `otlp` or `none`"),
    }
    let protocol = match otlp("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => Protocol::Http,
        Some("grpc") => Protocol::Grpc,
        Some(other) => {
            bail!("OTEL_EXPORTER_OTLP_PROTOCOL={other:?} is not supported; use `grpc` or `http/protobuf`")
        }
    };
    // Every trace has its root here, so to follow the parent is to follow the root's own rule.
    let name = word("OTEL_TRACES_SAMPLER").unwrap_or("always_on".into());
    let sampler = match name.trim_start_matches("parentbased_") {
        "always_on" => Sampler::AlwaysOn,
        "always_off" => return Ok(None),
        "traceidratio" => {
            let text = variable("OTEL_TRACES_SAMPLER_ARG").unwrap_or("1".into());
            let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
            let error = || format!("OTEL_TRACES_SAMPLER_ARG={text:?} is not a number from 0 to 1");
            Sampler::TraceIdRatioBased(share.with_context(error)?)
        }
        _ => bail!(
            "OTEL_TRACES_SAMPLER={name:?} is not supported; use `always_on`, `always_off` or `traceidratio`, \
             with or without `parentbased_`"
        ),
    };
    Ok(Some((protocol, sampler)))
}

impl SpanSink for SpanQueue {
    fn samples(&self, trace: TraceId) -> bool {
        let result = self.sampler.should_sample(None, trace, "", &SpanKind::Internal, &[], &[]);
        result.decision == SamplingDecision::RecordAndSample
    }

    fn export(&self, span: FinishedSpan) {
        self.spans.on_end(SpanData {
            span_context: SpanContext::new(span.trace, span.id, TraceFlags::SAMPLED, false, TraceState::NONE),
            parent_span_id: span.parent,
            parent_span_is_remote: false,
            span_kind: span.kind,
            name: span.name,
            start_time: span.began,
            end_time: SystemTime::now(),
            attributes: span.attributes,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: span.status,
            instrumentation_scope: self.scope.clone(),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_are_honoured_or_refused_by_name() {
        let cases = [
            ("", "None"),
            ("TRACES_SAMPLER=always_on", "None"),
            ("EXPORTER_OTLP_ENDPOINT=x", "Http, AlwaysOn"),
            ("TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=grpc", "Grpc"),
            (
                "TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=grpc EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf",
                "Http",
            ),
            ("EXPORTER_OTLP_TRACES_ENDPOINT=x SDK_DISABLED=TRUE", "None"),
            ("EXPORTER_OTLP_ENDPOINT=x TRACES_EXPORTER=none", "None"),
            ("TRACES_EXPORTER=otlp TRACES_SAMPLER=parentbased_always_off", "None"),
            (
                "TRACES_EXPORTER=otlp TRACES_SAMPLER=parentbased_traceidratio TRACES_SAMPLER_ARG=0.25",
                "(0.25)",
            ),
            (
                "TRACES_EXPORTER=otlp TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=25%",
                "OTEL_TRACES_SAMPLER_ARG=",
            ),
            ("TRACES_EXPORTER=otlp TRACES_SAMPLER=xray", "OTEL_TRACES_SAMPLER="),
            ("TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=http/json", "OTEL_EXPORTER_OTLP_PROTOCOL="),
            ("TRACES_EXPORTER=zipkin", "OTEL_TRACES_EXPORTER="),
        ];
        for (variables, expected) in cases {
            let variable = |name: &str| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs
                    .find(|(it, _)| name.strip_prefix("OTEL_") == Some(it))
                    .map(|(_, value)| value.to_owned())
            };
            let chosen = choose(variable).map_or_else(|error| error.to_string(), |it| format!("{it:?}"));
            assert!(chosen.contains(expected), "{variables}: {chosen}");
        }
    }
}
