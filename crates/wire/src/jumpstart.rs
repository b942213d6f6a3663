//! SageMaker JumpStart's first Llama 2 containers, and its older text models. None of them streams.

use serde_json::{Value, json};
use tailrace_core::{Answer, Error, Prompt, Request};

use crate::choices::{Choices, MAX_ANSWERS, for_each, texts};
use crate::fields::{Fields, wrong};
use crate::settings::Settings;
use crate::{Call, Dialect, controls, document, openai, parameters};

/// They sample unless they are told not to.
fn requests(body: Fields<'_>, prompts: Vec<Prompt>, own: &[&str]) -> Result<Vec<Request>, Error> {
    let given = body.parameters()?;
    let mut shared = parameters::read(given, Prompt::Tokens(Vec::new()), own)?;
    controls::heed_do_sample(&mut shared, given, true)?;
    for_each(body, &shared, prompts)
}

pub(crate) fn read(body: Fields<'_>) -> Result<Call, Error> {
    let prompts = texts("inputs", body.value("inputs").unwrap_or_default())?;
    let echoes = parameters::echoes(body.parameters()?, &prompts, false)?;
    let requests = requests(body, prompts.into_iter().map(Prompt::Text).collect(), &["inputs", "return_full_text"])?;
    Ok(document::call(Dialect::JumpStart, requests, move |answers| {
        echoes
            .iter()
            .zip(answers)
            .map(|(echo, answer)| json!({"generation": format!("{echo}{}", answer.text())}))
            .collect()
    }))
}

pub(crate) fn read_dialogs(body: Fields<'_>) -> Result<Call, Error> {
    let dialogs = body.list("inputs")?;
    if dialogs.len() > MAX_ANSWERS {
        return Err(wrong("inputs", &format!("at most {MAX_ANSWERS} dialogs"), &dialogs.len().into()));
    }
    let prompts = dialogs.iter().map(|dialog| openai::messages("inputs[]", dialog).map(Prompt::Chat));
    let requests = requests(body, prompts.collect::<Result<_, _>>()?, &["inputs"])?;
    let generation = |answer: &Answer| json!({"generation": {"role": "assistant", "content": answer.text()}});
    Ok(document::call(Dialect::JumpStart, requests, move |answers| answers.iter().map(generation).collect()))
}

/// Flan-T5's form, in which `max_length` bounds the answer alone.
pub(crate) fn read_text_inputs(body: Fields<'_>) -> Result<Call, Error> {
    let prompts = texts("text_inputs", body.value("text_inputs").unwrap_or_default())?;
    let body = body.or(body.object("parameters")?);
    let mut shared = parameters::read(body, Prompt::Tokens(Vec::new()), &["text_inputs", "num_return_sequences"])?;
    shared.max_tokens = shared.max_tokens.or(shared.max_length.take());
    controls::heed_do_sample(&mut shared, body, false)?;
    let choices = Choices::new(body.count("num_return_sequences", 1)?.unwrap_or(1), None, false)?;
    let requests = choices.spread(body, for_each(body, &shared, prompts.into_iter().map(Prompt::Text).collect())?)?;
    Ok(document::call(
        Dialect::JumpStart,
        requests,
        |answers| json!({"generated_texts": Vec::from_iter(answers.iter().map(Answer::text))}),
    ))
}

pub(crate) fn write_request(request: &Request, settings: &mut Settings) -> Result<Value, Error> {
    let inputs = match &request.prompt {
        Prompt::Chat(messages) => json!([openai::write_messages(messages)]),
        _ => settings.text_prompt(request)?.into(),
    };
    let mut parameters = settings.sampled_or_greedy(request);
    settings.drop_neutral();
    settings.spell(&mut parameters, &["temperature", "top_p"]);
    settings.rename(&mut parameters, "max_tokens", "max_new_tokens");
    parameters["return_full_text"] = false.into();
    Ok(json!({"inputs": inputs, "parameters": parameters}))
}
