use std::fs;
use std::sync::Mutex;

use futures_util::{FutureExt, StreamExt, stream};
use tailrace_core::{BoxFuture, End, Event, EventStream, Generate, ModelInfo, Prompt, Request, Stats};

use super::*;
use crate::{Counter, Length, Prompts, Results, Work, Workload};

/// The first release wrote it, and was killed during the third of four requests.
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/stored/results-1-killed");

/// Answers at once, and keeps the prompts.
#[derive(Default)]
struct Recorder {
    info: ModelInfo,
    prompts: Mutex<Vec<Prompt>>,
}

impl Generate for Recorder {
    fn generate(&self, request: Request) -> BoxFuture<'_, Result<EventStream, tailrace_core::Error>> {
        self.prompts.lock().unwrap().push(request.prompt);
        async { Ok(stream::iter([Ok(Event::End(End::default()))]).boxed()) }.boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.info
    }

    fn health(&self) -> Result<Stats, tailrace_core::Error> {
        Ok(Stats::default())
    }
}

/// Resumes the sample's benchmark in `folder`, and returns the prompts that it sent.
fn resume(folder: &Path) -> Vec<Prompt> {
    let recorder = Arc::new(Recorder::default());
    let model = Arc::clone(&recorder);
    let subject = Subject {
        about: Manifest::read(SAMPLE.as_ref()).unwrap().runs.remove(0).subject,
        open: Box::new(move || Ok(model.clone())),
        is_remote: true,
        counter: Counter::None,
        watched: None,
        envelope: None,
        workloads: vec![Workload {
            name: "8 tokens in, 64 out".to_owned(),
            prompts: Prompts::Made { tokens: 8, shared: 0 },
            work: Work::Generate,
            adapters: Vec::new(),
            output_tokens: Some(64),
            max_tokens: 256,
            is_chat: false,
            temperature: None,
            is_of_interest: true,
        }],
        loads: vec![Load::Concurrency(1)],
        length: Length { requests: Some(4), ..Length::default() },
    };
    let plan = Plan { subjects: vec![subject], settings: "{}".to_owned(), ..Plan::default() };
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    assert!(run(&plan, folder, true, runtime.handle(), |_| {}).unwrap().error.is_none());
    recorder.prompts.lock().unwrap().clone()
}

#[test]
fn results_of_format_version_1_are_resumed_with_their_own_prompts() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["runs.json", "requests.jsonl"] {
        fs::copy(Path::new(SAMPLE).join(name), folder.path().join(name)).unwrap();
    }
    // As that release makes them.
    let missing = ["open try follow from build mother only each", "state keep up him land then point part"];
    assert_eq!(resume(folder.path()), missing.map(|text| Prompt::Text(text.to_owned())));

    let figures = Results::read(folder.path(), None, None).unwrap().rows.remove(0).figures;
    assert_eq!((figures.requests, figures.is_finished), (4, true));
    assert_eq!(figures.instance_type.as_deref(), Some("ml.g5.2xlarge"));
}
