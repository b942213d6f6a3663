//! AWS's Large Model Inference containers: token records, and the older `outputs` lines.

use bytes::Bytes;
use serde_json::{Value, json};
use tailrace_core::{Answer, Error, Event, Prompt, Request};

use crate::choices::{for_each, texts};
use crate::errors::lmi_error_line;
use crate::fields::Fields;
use crate::settings::Settings;
use crate::tokens::{self, Style};
use crate::{
    Call, Context, Dialect, JSON, JSON_LINES, LmiFormat, Reply, Writer, adapters, controls, parameters, python, tgi,
};

const NEW_TOKENS: usize = 30;

fn request(given: Fields<'_>, prompt: Prompt, own: &[&str]) -> Result<Request, Error> {
    let mut request = parameters::read(given, prompt, own)?;
    if !parameters::has_limit(given) {
        (request.max_tokens, request.implied.max_tokens) = (Some(NEW_TOKENS), true);
    }
    controls::heed_do_sample_or_temperature(&mut request, given)?;
    Ok(request)
}

fn asks_to_stream(body: Fields<'_>) -> Result<Option<bool>, Error> {
    Ok(body.flag("stream")?.or(body.object("parameters")?.flag("stream")?))
}

pub(crate) fn read(body: Fields<'_>, Context { always_stream, profile, .. }: Context<'_>) -> Result<Call, Error> {
    let request = request(body.parameters()?, Prompt::Text(tgi::inputs(body)?.to_owned()), &tokens::OWN)?;
    let (format, is_tgi_compatible) = (profile.lmi_format, profile.lmi_is_tgi_compatible);
    let stream = format.map_or(asks_to_stream(body)? == Some(true), |format| format != LmiFormat::Json);
    let has_events = format.map_or(is_tgi_compatible, |format| format == LmiFormat::ServerSentEvents);
    tokens::call(Style::Lmi { has_events, is_tgi_compatible }, body, request, always_stream || stream)
}

/// One prompt or several, answered with a list of documents or with `outputs` lines.
pub(crate) fn read_batch(body: Fields<'_>, context: Context<'_>) -> Result<Call, Error> {
    let (prompts, given) = (texts("inputs", body.value("inputs").unwrap_or_default())?, body.parameters()?);
    let echoes = parameters::echoes(given, &prompts, false)?;
    let shared = request(given, Prompt::Tokens(Vec::new()), &["inputs", "return_full_text", "adapters"])?;
    let stream =
        context.always_stream || asks_to_stream(body)?.unwrap_or(context.profile.dialect == Dialect::LmiOutputs);
    let mut requests = for_each(body, &shared, prompts.into_iter().map(Prompt::Text).collect())?;
    for (request, adapter) in requests.iter_mut().zip(adapters::for_prompts(given, echoes.len())?) {
        request.adapter = adapter;
    }
    Ok(Call::new(requests, stream, Box::new(OutputsWriter { echoes })))
}

struct OutputsWriter {
    /// What comes before each answer in a whole reply.
    echoes: Vec<String>,
}

impl Writer for OutputsWriter {
    fn dialect(&self) -> Dialect {
        Dialect::LmiOutputs
    }

    fn stream_content_type(&self) -> &'static str {
        JSON_LINES
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        let document =
            |(echo, answer): (&String, &Answer)| json!({"generated_text": format!("{echo}{}", answer.text())});
        Reply::new(200, JSON, python::dumps(&self.echoes.iter().zip(&answers).map(document).collect()))
    }

    fn event(&mut self, choice: usize, event: Event) -> Vec<Bytes> {
        match event {
            Event::Piece(piece) => {
                let mut outputs = vec![""; self.echoes.len()];
                outputs[choice] = &piece.text;
                vec![python::line(&json!({"outputs": outputs}))]
            }
            _ => Vec::new(),
        }
    }

    fn failure(&mut self, error: &Error) -> Option<Vec<Bytes>> {
        Some(vec![lmi_error_line(error)])
    }
}

pub(crate) fn write_request(request: &Request, settings: &mut Settings, stream: bool) -> Result<Value, Error> {
    let inputs = settings.text_prompt(request)?;
    let mut parameters = settings.sampled_or_greedy(request);
    parameters["max_new_tokens"] = settings.max_tokens_or_plenty();
    settings.drop_neutral();
    settings.spell(&mut parameters, &["temperature", "top_k", "top_p", "repetition_penalty", "seed"]);
    parameters["return_full_text"] = false.into();
    // The older containers hand their parameters to transformers, which refuses those that it does not know.
    if settings.dialect == Dialect::Lmi {
        let of_vllm = ["min_p", "presence_penalty", "frequency_penalty", "stop_token_ids", "skip_special_tokens"];
        settings.spell(&mut parameters, &of_vllm);
        settings.spell(&mut parameters, &["stop", "include_stop_str_in_output"]);
        settings.rename(&mut parameters, "ignore_eos", "ignore_eos_token");
        parameters["details"] = true.into();
        if stream && request.logprobs == Some(0) {
            settings.take("logprobs");
        }
    }
    let mut body = json!({"inputs": inputs, "parameters": parameters, "stream": stream});
    settings.rename(&mut body, "adapter_id", "adapters");
    Ok(body)
}
