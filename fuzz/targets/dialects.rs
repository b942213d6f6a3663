//! A request's body on every route, and then its reply, streamed or whole.

#![no_main]

use tailrace_core::{Answer, End, Event, FinishReason, Piece, Start};
use tailrace_wire::{Body, Call, Context, Dialect, Route};

const DIALECTS: [Dialect; 5] =
    [Dialect::Tgi, Dialect::Lmi, Dialect::LmiOutputs, Dialect::JumpStart, Dialect::TorchServe];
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

fn reply(Call { requests, stream, mut writer, .. }: Call) {
    let piece = Piece { text: "é ".to_owned(), is_last: true, ..Piece::default() };
    let end = End { reason: FinishReason::Length, ..End::default() };
    if !stream {
        let answer = Answer { pieces: vec![piece], end, ..Answer::default() };
        return drop(writer.whole(vec![answer; requests.len()]));
    }
    for choice in 0..requests.len() {
        for event in [Event::Start(Start::default()), Event::Piece(piece.clone()), Event::End(end.clone())] {
            writer.event(choice, event);
        }
    }
    writer.end();
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(body) = Body::parse(Route::Tokenizer, None, bytes) {
        drop((body.read_tokenize(), body.read_detokenize(), body.adapter()));
    }
    for route in ROUTES {
        let Ok(body) = Body::parse(route, None, bytes) else { continue };
        let mut context = Context::default();
        context.embeds = bytes.len() % 7 == 1;
        context.profile.dialect = DIALECTS[bytes.len() % DIALECTS.len()];
        (context.always_stream, context.classifies) = (bytes.len() % 2 == 0, bytes.len() % 7 == 0);
        match body.read(context) {
            Ok(call) if call.requests.iter().all(|request| request.validate().is_ok()) => reply(call),
            Ok(_) => {}
            Err((dialect, error)) => drop(dialect.error(&error)),
        }
    }
});
