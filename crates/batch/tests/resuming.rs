//! A batch is cut off anywhere and taken up again, with no line lost or answered twice.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::read_to_string;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, pending};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use tailrace_batch::{Answerer, LineLimits, LineRequest, Lineup, Offline, Response, Store, StoreLimits, Upload};
use tailrace_core::Error;
use tempfile::tempdir;

const DAY: u64 = 86_400;
const LINES: LineLimits = LineLimits { max_lines: 10, max_line_bytes: 200 };
const LIMITS: StoreLimits = StoreLimits { max_bytes: 1 << 20, expiry_seconds: 2 * DAY, lines: LINES };

/// Answers a line with its own prompt. It never answers the prompt `wait`.
#[derive(Default)]
struct Echo {
    asked: RefCell<Vec<String>>,
}

impl Answerer for Echo {
    fn has_room(&self, num_open: usize) -> bool {
        num_open < 3
    }

    fn answer(&self, request: LineRequest, request_id: String) -> LocalBoxFuture<'_, Result<Response, Error>> {
        let body: Value = serde_json::from_str(request.body.get()).unwrap();
        let prompt = body["prompt"].as_str().unwrap();
        self.asked.borrow_mut().push(prompt.to_owned());
        let response = Response { status_code: 200, request_id, body: to_raw_value(&json!({"text": prompt})).unwrap() };
        if prompt == "wait" { pending().boxed_local() } else { async { Ok(response) }.boxed_local() }
    }
}

fn lines(prompts: &[&str]) -> String {
    let line = |(index, prompt)| json!({"custom_id": index, "url": "/v1/completions", "body": {"prompt": prompt}});
    prompts.iter().enumerate().map(|it| format!("{}\n", line(it))).collect()
}

fn field(records: &str, pointer: &str) -> Vec<Value> {
    let record = |line| serde_json::from_str::<Value>(line).unwrap();
    records.lines().map(|line| record(line).pointer(pointer).cloned().unwrap_or_default()).collect()
}

/// Returns the prompts that were asked.
async fn run(input: &Path, output: &Path) -> Result<Vec<String>, Error> {
    let echo = Echo::default();
    Offline::open(input, output, "model", LINES)?.run(&echo, |_, _| {}).await?;
    Ok(echo.asked.take())
}

#[tokio::test]
async fn an_output_cut_at_any_byte_is_finished_with_only_the_lines_that_it_lacks() {
    let (folder, prompts) = (tempdir().unwrap(), ["é", "b\n", "🙂"]);
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    fs::write(&input, lines(&prompts)).unwrap();
    run(&input, &output).await.unwrap();
    let whole = fs::read_to_string(&output).unwrap();
    assert_eq!(field(&whole, "/response/body/text"), prompts);

    // After a power cut, the rest of the last block reads as zeros.
    for (len, zeros) in (0..=whole.len()).map(|len| (len, len % 2 * 40)) {
        let kept = &whole.as_bytes()[..len];
        fs::write(&output, [kept, &vec![0; zeros]].concat()).unwrap();
        let num_whole = kept.iter().filter(|&&byte| byte == b'\n').count();
        assert_eq!(run(&input, &output).await.unwrap(), prompts[num_whole..], "cut at {len}");
        assert_eq!(fs::read_to_string(&output).unwrap(), whole, "cut at {len}");
    }
}

#[tokio::test]
async fn a_long_line_fails_alone_and_too_many_lines_fail_at_once() {
    let folder = tempdir().unwrap();
    let [input, output] = ["in", "out"].map(|name| folder.path().join(name));
    fs::write(&input, lines(&["a"; 11])).unwrap();
    assert!(run(&input, &output).await.unwrap_err().message().contains("over 10 lines"));
    assert!(!output.exists());

    fs::write(&input, lines(&["a", &"b".repeat(100_000), "c"])).unwrap();
    assert_eq!(run(&input, &output).await.unwrap(), ["a", "c"]);
    let failures = field(&fs::read_to_string(&output).unwrap(), "/error/message");
    assert_eq!(failures, [Value::Null, json!("line 2: it is over the limit of 200 bytes; shorten it"), Value::Null]);
}

fn results(store: &Store, owner: &str, batch: &Value, which: &str) -> String {
    read_to_string(store.content(owner, batch[which].as_str().unwrap()).unwrap().1).unwrap()
}

#[tokio::test]
async fn a_batch_whose_window_ends_keeps_its_answers_until_they_expire() {
    let folder = tempdir().unwrap();
    let store = Arc::new(Store::open(folder.path(), LIMITS).unwrap());
    let mut upload = Upload::begin(Arc::clone(&store)).unwrap();
    upload.write(lines(&["a", "wait", "c"]).as_bytes()).unwrap();
    let file = upload.finish("me", "in.jsonl", None, 0).unwrap();
    let new = serde_json::from_value(json!({"input_file_id": file.id, "endpoint": "/v1/completions"})).unwrap();
    let id = store.create_batch("me", Lineup::default(), new, 0).unwrap().id;

    let (echo, now) = (Echo::default(), Cell::new(0));
    let a_day_passes = async { now.set(DAY) };
    let clock = || now.get();
    tokio::join!(biased; store.work_on(&id, &echo, &clock), a_day_passes).0.unwrap();
    let batch = json!(store.batch("me", &id).unwrap());
    assert_eq!((&batch["status"], &batch["expired_at"]), (&json!("expired"), &json!(DAY)));
    assert_eq!(field(&results(&store, "me", &batch, "output_file_id"), "/custom_id"), [0, 2]);
    assert_eq!(field(&results(&store, "me", &batch, "error_file_id"), "/error/code"), ["batch_expired"]);

    let left_after = |days: u64| {
        store.sweep(days * DAY).unwrap();
        (store.files("me").len(), store.batches("me").len(), folder.path().join("contents").read_dir().unwrap().count())
    };
    assert_eq!([1, 2, 3].map(left_after), [(3, 1, 3), (2, 1, 2), (0, 0, 0)]);
}

/// The sample's server was killed with one batch finished, and one that had answered the first of its three lines.
#[tokio::test]
async fn a_folder_of_format_1_opens_whole() {
    let (sample, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stored/batches-1/."), tempdir().unwrap());
    assert!(std::process::Command::new("cp").arg("-r").args([&sample, folder.path()]).status().unwrap().success());
    let store = Store::open(folder.path(), LIMITS).unwrap();
    let [unfinished] = &store.unfinished(0)[..] else { panic!("one batch is unfinished") };
    assert_eq!(
        (&*unfinished.owner, &unfinished.lineup.models[..]),
        ("name:alice", &["HuggingFaceTB/SmolLM2-135M-Instruct".to_owned()][..])
    );

    let finished = json!(store.batches("name:alice")[1]);
    assert_eq!((&finished["status"], &finished["metadata"]), (&json!("completed"), &json!({"run": "first"})));
    assert_eq!(finished["request_counts"], json!({"total": 2, "completed": 1, "failed": 1}));
    assert_eq!(field(&results(&store, "name:alice", &finished, "input_file_id"), "/custom_id"), ["good", "bad"]);
    assert_eq!(field(&results(&store, "name:alice", &finished, "output_file_id"), "/custom_id"), ["good"]);
    assert_eq!(field(&results(&store, "name:alice", &finished, "error_file_id"), "/error/line"), [2]);

    let (echo, then) = (Echo::default(), finished["created_at"].as_u64().unwrap());
    store.work_on(&unfinished.id, &echo, &|| then).await.unwrap();
    let resumed = json!(store.batch("name:alice", &unfinished.id).unwrap());
    assert_eq!(echo.asked.take(), ["Two", "Three"]);
    assert_eq!(
        field(&results(&store, "name:alice", &resumed, "output_file_id"), "/custom_id"),
        ["one", "two", "three"]
    );
}
