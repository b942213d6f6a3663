//! Text classification, as SageMaker JumpStart's containers answer it.

use bytes::Bytes;
use serde_json::{Value, json};
use tailrace_core::{Answer, End, Error, Event, Prompt, Request};

use crate::choices::MAX_ANSWERS;
use crate::fields::{Fields, wrong};
use crate::{Call, Dialect, Reply, Writer};

/// `inputs` is a text, or a list of them, which gets a list of results.
pub(crate) fn read(inputs: &Value, parameters: Option<Fields<'_>>) -> Result<Call, Error> {
    let truncates = parameters.map_or(Ok(false), |parameters| parameters.is_set("truncation"))?;
    let request = |text: &Value| {
        let mut request = Request::new(Prompt::Text(text.as_str()?.to_owned()));
        request.truncate = truncates.then_some(usize::MAX);
        Some(request)
    };
    let texts = inputs.as_array().map_or(std::slice::from_ref(inputs), Vec::as_slice);
    let requests = Some(texts)
        .filter(|texts| (1..=MAX_ANSWERS).contains(&texts.len()))
        .and_then(|texts| texts.iter().map(request).collect());
    let requests =
        requests.ok_or_else(|| wrong("inputs", &format!("a text, or a list of 1 to {MAX_ANSWERS} of them"), inputs))?;
    let writer = LabelWriter { results: vec![Value::Null; texts.len()], is_list: inputs.is_array() };
    Ok(Call { requests, model: None, stream: false, writer: Box::new(writer) })
}

struct LabelWriter {
    results: Vec<Value>,
    is_list: bool,
}

fn result(End { labels, .. }: &End) -> Value {
    let likeliest = labels.iter().rev().max_by(|a, b| a.probability.total_cmp(&b.probability));
    json!({
        "probabilities": Vec::from_iter(labels.iter().map(|label| label.probability)),
        "labels": Vec::from_iter(labels.iter().map(|label| &label.name)),
        "predicted_label": likeliest.map(|label| &label.name),
    })
}

impl LabelWriter {
    fn reply(&self) -> Reply {
        Reply::json(200, &if self.is_list { json!(self.results) } else { json!(self.results.first()) })
    }
}

impl Writer for LabelWriter {
    fn dialect(&self) -> Dialect {
        Dialect::Labels
    }

    fn whole(&mut self, answers: Vec<Answer>) -> Reply {
        self.results = answers.iter().map(|answer| result(&answer.end)).collect();
        self.reply()
    }

    fn event(&mut self, choice: usize, event: Event) -> Vec<Bytes> {
        if let Event::End(end) = event {
            self.results[choice] = result(&end);
        }
        Vec::new()
    }

    fn end(&mut self) -> Vec<Bytes> {
        vec![self.reply().body]
    }

    fn failure(&mut self, _: &Error) -> Option<Vec<Bytes>> {
        None
    }
}
