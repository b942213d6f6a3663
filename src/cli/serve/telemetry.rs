//! Exports the server's spans over OTLP, if OpenTelemetry's standard variables ask for it.

use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::global;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;

/// At exit, for the last spans to reach a collector that may be gone.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Dropping it sends the spans that are left.
pub struct Telemetry(SdkTracerProvider);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

/// The one for traces wins over the one for all signals.
fn exporter_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn is_wanted() -> bool {
    let is_chosen = variable("OTEL_TRACES_EXPORTER").map(|list| list.split(',').any(|name| name.trim() == "otlp"));
    variable("OTEL_SDK_DISABLED").is_none_or(|value| value != "true")
        && is_chosen.unwrap_or(exporter_setting("ENDPOINT").is_some())
}

impl Telemetry {
    /// Call it outside async code. The exporter reads its endpoint, headers and limits from the variables itself.
    pub fn start() -> Result<Option<Self>> {
        if !is_wanted() {
            return Ok(None);
        }
        // A cluster may set these for all of its pods, so this is no reason to stop.
        if let Some(protocol) = exporter_setting("PROTOCOL").filter(|protocol| protocol != "http/protobuf") {
            tracing::warn!(
                "no spans are exported: OTEL_EXPORTER_OTLP_PROTOCOL is {protocol}; set it to http/protobuf, with the collector's port 4318"
            );
            return Ok(None);
        }
        tailrace_aws::install_tls();
        let exporter = SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary).build();
        let exporter = exporter.context("cannot export spans; check the OTEL_EXPORTER_OTLP variables")?;
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
        let resource = if is_named { Resource::builder() } else { Resource::builder().with_service_name("tailrace") };
        let provider =
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build();
        global::set_tracer_provider(provider.clone());
        global::set_text_map_propagator(TraceContextPropagator::new());
        Ok(Some(Self(provider)))
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        _ = self.0.shutdown_with_timeout(FLUSH_TIME);
    }
}
