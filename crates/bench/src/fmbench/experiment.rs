//! One experiment: where it sends, and the body that FMBench's predictor would.

use serde_json::{Map, Value, json};
use tailrace_aws::is_resource_name;

use crate::envelope::{Envelope, hide_secrets};
use crate::files::Node;
use crate::plan::MAX_OPEN;
use crate::{About, Error, Load, Workload};

/// With `split_input_and_parameters`, the parameters are fields of InvokeEndpoint.
const FIELDS: [(&str, &str); 4] = [
    ("ContentType", "content-type"),
    ("Accept", "accept"),
    ("CustomAttributes", "x-amzn-sagemaker-custom-attributes"),
    ("TargetVariant", "x-amzn-sagemaker-target-variant"),
];

pub struct Experiment {
    /// Its `target` may still have a password or a query.
    pub about: About,
    /// For CloudWatch. FMBench does not route by it.
    pub variant: Option<String>,
    pub headers: Vec<(String, String)>,
    /// The values of parameters that are credentials.
    pub secrets: Vec<String>,
    pub envelope: Envelope,
    pub workloads: Vec<Workload>,
    pub loads: Vec<Load>,
    /// Those of a deployment that would make its endpoint.
    pub model_id: Option<String>,
    pub image_uri: Option<String>,
}

/// The envelope that the kind of container behind a URL expects.
fn envelope_for_url(container: &Node<'_>, parameters: &Map<String, Value>) -> Result<Envelope, Error> {
    Ok(match container.text()?.map(|name| name.to_lowercase()).as_deref() {
        None | Some("djl") => Envelope::of_inputs(parameters),
        Some("vllm" | "vllm_gpu") => Envelope::flat(json!({"prompt": ""}), parameters, "/prompt", None),
        Some("llama_server") => Envelope::flat(json!({"prompt": ""}), parameters, "/prompt", Some("/content")),
        Some("ollama") => Envelope::flat(json!({"prompt": ""}), parameters, "/prompt", Some("/response")),
        Some("triton") => Envelope::flat(json!({"text_input": ""}), parameters, "/text_input", Some("/text_output")),
        Some("sglang") => Envelope::of_messages(parameters),
        Some(other) => {
            return Err(container
                .error(format!("is {other}; supported: djl, vllm, vllm_gpu, llama_server, ollama, triton, sglang")));
        }
    })
}

/// FMBench's Bedrock predictor sends these three parameters, with these defaults, and no others.
fn inference_config(model: &str, parameters: &Map<String, Value>) -> Map<String, Value> {
    let all = [
        ("max_tokens", "maxTokens", json!(100)),
        ("temperature", "temperature", json!(0.1)),
        ("top_p", "topP", json!(0.9)),
    ];
    let sent = all.into_iter().filter(|(key, ..)| *key != "top_p" || !model.contains("cohere"));
    sent.map(|(key, name, usual)| (name.to_owned(), parameters.get(key).cloned().unwrap_or(usual))).collect()
}

/// The experiment's own, or the named set, or the one flat set of an older config.
fn parameters(spec: &Node<'_>, root: &Node<'_>) -> Result<Map<String, Value>, Error> {
    let (sets, name) = (root.get("inference_parameters"), spec.get("parameter_set"));
    let chosen = match name.text()? {
        Some(set) if sets.get(&set).is_given() => sets.get(&set),
        _ if spec.get("parameters").is_given() => spec.get("parameters"),
        _ if sets.entries()?.iter().all(|(_, value)| value.is_given() && !value.is_map()) => sets,
        Some(set) if sets.entries()?.iter().any(|(key, _)| *key == set) => sets.get(&set),
        _ => return Err(name.error("must name a set of `inference_parameters`")),
    };
    Ok(chosen.entries()?.into_iter().map(|(key, value)| (key.to_owned(), value.value())).collect())
}

impl Experiment {
    /// Without its workloads and its price.
    pub(super) fn read(node: &Node<'_>, root: &Node<'_>) -> Result<Self, Error> {
        let (name, script, spec) =
            (node.get("name").required_text()?, node.get("inference_script"), node.section("inference_spec")?);
        let script_name = script.text()?.unwrap_or_default().to_lowercase();
        let (endpoint, mut parameters) = (node.get("ep_name").required_text()?, parameters(&spec, root)?);
        let is_url = ["http://", "https://"].iter().any(|scheme| endpoint.to_lowercase().starts_with(scheme));
        let is_bedrock = script_name.contains("bedrock");
        if !is_url && !is_bedrock && !is_resource_name(&endpoint) {
            return Err(node
                .get("ep_name")
                .error(format!("must be the name of a SageMaker endpoint, or a URL; got `{endpoint}`")));
        }
        let model_id = node.get("model_id").text()?;
        let header = |(name, value): (&str, Node<'_>)| Ok((name.to_owned(), value.required_text()?));
        let mut headers: Vec<_> =
            spec.get("headers").entries()?.into_iter().map(header).collect::<Result<_, Error>>()?;
        let is_split = !is_url && !is_bedrock && spec.get("split_input_and_parameters").flag()?;
        let mut envelope =
            if is_split {
                headers.extend(FIELDS.iter().filter_map(|(field, name)| {
                    Some(((*name).to_owned(), parameters.get(*field)?.as_str()?.to_owned()))
                }));
                let is_other = |key: &&String| FIELDS.iter().all(|(field, _)| field != key);
                if let Some(key) = parameters.keys().find(is_other) {
                    let fields = FIELDS.map(|(field, _)| field).join(", ");
                    return Err(spec
                        .get("split_input_and_parameters")
                        .error(format!("allows only the parameters {fields}; got `{key}`")));
                }
                Envelope::bare()
            } else if is_bedrock {
                Envelope::of_converse(&inference_config(&endpoint, &parameters))
            } else if node.get("use_messages_api_format").flag()? {
                Envelope::of_messages(&parameters)
            } else if script_name.contains("custom_rest") {
                Envelope::flat(
                    json!({"model_id": model_id, "prompt": ""}),
                    &parameters,
                    "/prompt",
                    Some("/completions/0/text"),
                )
            } else if is_url {
                envelope_for_url(&spec.get("container_type"), &parameters)?
            } else {
                Envelope::of_inputs(&parameters)
            };
        let is_streamed = !is_split && (spec.get("stream").flag()? || envelope.body["stream"] == true);
        // Bedrock has a route for streams, and no field.
        if is_streamed && !is_bedrock {
            envelope.body["stream"] = true.into();
            if envelope.body["n"].as_u64().is_some_and(|answers| answers > 1) {
                return Err(spec.error("streams several answers, whose tokens cannot be timed as one's; set `n` to 1"));
            }
        }
        let mut secrets = Vec::new();
        parameters.iter_mut().for_each(|(key, value)| hide_secrets(key, value, &mut secrets));

        let levels = node.require("concurrency_levels")?;
        let loads: Vec<_> = levels
            .items()
            .iter()
            .map(|it| it.count(1, MAX_OPEN))
            .filter_map(Result::transpose)
            .collect::<Result<_, _>>()?;
        if loads.is_empty() {
            return Err(levels.error("is empty"));
        }
        let about = About {
            name,
            target: match (is_bedrock, is_url) {
                (true, _) => format!("bedrock://{endpoint}"),
                (_, true) => endpoint,
                _ => format!("sagemaker://{endpoint}"),
            },
            is_streamed,
            // FMBench's templates say `<your-instance-type>`.
            instance_type: node.get("instance_type").text()?.filter(|name| !name.starts_with('<')),
            instances: node.get("instance_count").count(1, 100_000)?.unwrap_or(1).into(),
            price: None,
            is_stand_in: None,
            parameters,
        };
        Ok(Self {
            about,
            variant: node.get("production_variant_name").text()?,
            headers,
            secrets,
            envelope,
            workloads: Vec::new(),
            loads: loads.into_iter().map(Load::Concurrency).collect(),
            model_id,
            image_uri: node.get("image_uri").text()?,
        })
    }
}
