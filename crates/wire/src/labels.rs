//! Text classification, as SageMaker JumpStart's containers answer it.

use serde_json::{Value, json};
use tailrace_core::{Answer, Error, Label, Prompt, Request, filled};

use crate::decode::Json;
use crate::fields::{Fields, texts};
use crate::{Call, Dialect, document};

/// `inputs` is a text, or a list of them, which gets a list of results.
pub(crate) fn read(inputs: &Value, parameters: Option<Fields<'_>>) -> Result<Call, Error> {
    let truncates = parameters.map_or(Ok(false), |parameters| parameters.is_set("truncation"))?;
    let request = |text| {
        let mut request = Request::new(Prompt::Text(text));
        (request.truncate, request.implied.temperature) = (truncates.then_some(usize::MAX), true);
        request
    };
    let (requests, is_list) = (texts("inputs", inputs)?.into_iter().map(request).collect(), inputs.is_array());
    Ok(document::call(Dialect::Labels, requests, move |answers| match answers {
        [only] if !is_list => result(only),
        _ => answers.iter().map(result).collect(),
    }))
}

fn result(answer: &Answer) -> Value {
    let labels = &answer.end.labels;
    json!({
        "probabilities": Vec::from_iter(labels.iter().map(|label| label.probability)),
        "labels": Vec::from_iter(labels.iter().map(|label| &label.name)),
        "predicted_label": answer.text(),
    })
}

pub(crate) fn read_result(document: Json<'_>) -> Vec<Label> {
    let [names, probabilities] =
        document.pick(["labels", "probabilities"]).map(|list| list.into_iter().flat_map(Json::items));
    let label = |(name, probability): (Json<'_>, Json<'_>)| {
        Some(filled!(Label { name: name.word()?.into(), probability: probability.number()? }))
    };
    names.zip(probabilities).filter_map(label).collect()
}
