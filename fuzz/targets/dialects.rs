//! What a caller sends: a body on every route and then its reply, a batch's file, or SageMaker's bearer token.

#![no_main]

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tailrace_batch::{Answerer, LineLimits, LineRequest, Offline, Response};
use tailrace_core::{Answer, End, Error, Event, FinishReason, Label, Piece, Start, ToolCall};
use tailrace_fuzz::{allow_refusal, block_on, folder_with, mutate_json};
use tailrace_wire::sagemaker::BearerToken;
use tailrace_wire::{Body, Call, Context, Dialect, Route};

/// An input that begins with this byte is a batch's file. After another one comes what its output already holds.
const FILE_SEPARATOR: u8 = 0x1c;
const DIALECTS: [Dialect; 6] =
    [Dialect::Tgi, Dialect::Lmi, Dialect::LmiOutputs, Dialect::JumpStart, Dialect::TorchServe, Dialect::Tei];
const ROUTES: [Route; 15] = [
    Route::Invocations,
    Route::Chat,
    Route::Completions,
    Route::Responses,
    Route::Messages,
    Route::Converse,
    Route::ConverseStream,
    Route::Generate,
    Route::GenerateStream,
    Route::Embeddings,
    Route::Embed,
    Route::Predict,
    Route::Rerank,
    Route::CohereRerank,
    Route::Score,
];

/// Reasoning, text, and a call of the request's first tool with these arguments, which come in two parts.
fn pieces(tool: Option<&str>, arguments: &str) -> Vec<Piece> {
    let mut pieces = vec![
        Piece { reasoning: "Hm".to_owned(), ..Piece::default() },
        Piece { text: "é ".to_owned(), ..Piece::default() },
    ];
    if let Some(name) = tool {
        let (head, tail) = arguments.split_at(arguments.floor_char_boundary(arguments.len() / 2));
        let first = ToolCall { id: "a".into(), name: name.into(), arguments: head.into(), ..ToolCall::default() };
        let second = ToolCall { arguments: tail.into(), ..ToolCall::default() };
        pieces.extend([first, second].map(|part| Piece { tool_calls: vec![part], ..Piece::default() }));
    }
    pieces.last_mut().unwrap().is_last = true;
    pieces
}

fn reply(Call { requests, stream, mut writer, .. }: Call, arguments: &str) {
    let tool = requests.first().and_then(|request| request.chat.tools.first()?["function"]["name"].as_str());
    let pieces = pieces(tool, arguments);
    let labels = vec![Label { name: "a".to_owned(), probability: 0.5 }];
    let end = End { reason: FinishReason::Length, labels, embedding: vec![0.5; 3], ..End::default() };
    if !stream {
        let answer = Answer { pieces, end, ..Answer::default() };
        return drop(writer.whole(vec![answer; requests.len()]));
    }
    for choice in 0..requests.len() {
        writer.event(choice, Event::Start(Start::default()));
        for piece in &pieces {
            writer.event(choice, Event::Piece(piece.clone()));
        }
        writer.event(choice, Event::End(end.clone()));
    }
    writer.end();
}

fn read_body(bytes: &[u8]) {
    if let Ok(body) = Body::parse(Route::Tokenizer, None, bytes) {
        drop((body.read_tokenize(), body.read_detokenize(), body.adapter()));
    }
    // The writers parse what a model writes as a call's arguments, so the fuzzer chooses that too.
    let value = serde_json::from_slice::<serde_json::Value>(bytes).unwrap_or_default();
    let arguments = value["user"].as_str().unwrap_or("{}");
    let mut refusals = Vec::new();
    for route in ROUTES {
        let Ok(body) = Body::parse(route, None, bytes) else { continue };
        body.unknown_fields().for_each(drop);
        if route == Route::Messages {
            _ = body.read_to_count();
        }
        let mut context = Context::default();
        context.embeds = bytes.len() % 7 == 1;
        context.classifies = bytes.len() % 7 == 0;
        context.always_stream = bytes.len() % 5 == 0;
        context.profile.dialect = DIALECTS[bytes.len() % DIALECTS.len()];
        match body.read(context) {
            Ok(call) => match call.requests.iter().try_for_each(|request| request.validate()) {
                Ok(()) => reply(call, arguments),
                Err(error) => refusals.push((route, error)),
            },
            Err((dialect, error)) => {
                dialect.error(&error);
                refusals.push((route, error));
            }
        }
    }
    if refusals.len() == ROUTES.len() {
        allow_refusal::<()>(Err(format!("{refusals:?}")));
    }
}

/// Answers each line with its own body, so that the reader of results gets the fuzzer's bytes too.
struct Echo;

impl Answerer for Echo {
    fn has_room(&self, num_open: usize) -> bool {
        num_open < 2
    }

    fn answer(&self, request: LineRequest, request_id: String) -> LocalBoxFuture<'_, Result<Response, Error>> {
        async { Ok(Response { status_code: 200, request_id, body: request.body }) }.boxed_local()
    }
}

/// Each line must get one result, and a second run must find every answer of the first.
fn run_batch(bytes: &[u8]) {
    let mut halves = bytes.splitn(2, |&byte| byte == FILE_SEPARATOR);
    let files = ["input", "output"].map(|name| (name, halves.next().unwrap_or_default()));
    let folder = folder_with(&files);
    let [input, output] = files.map(|(name, _)| folder.join(name));
    let open = || Offline::open(&input, &output, "model", LineLimits { max_lines: 20, max_line_bytes: 300 });
    let Some(mut batch) = allow_refusal(open()) else { return };
    block_on(batch.run(&Echo, |_, _| ())).unwrap();
    let tally = batch.tally();
    assert_eq!(tally.completed + tally.failed, batch.num_lines());
    drop(batch);
    assert_eq!(open().unwrap().tally().completed, tally.completed);
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [FILE_SEPARATOR, files @ ..] = bytes {
        run_batch(files);
    } else if bytes.starts_with(b"sagemaker.") {
        // Base64 would keep the fuzzer out of the token's fields.
        let token = format!("{}{}", BearerToken::PREFIX, BASE64_STANDARD.encode(bytes));
        allow_refusal(BearerToken::read(&token, SystemTime::UNIX_EPOCH));
    } else {
        read_body(bytes);
    }
});
