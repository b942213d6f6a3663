//! An endpoint's reply in any framing. How it is cut into parts must not change its text, reasoning or calls.

#![no_main]

use tailrace_core::{Answer, EmbedOptions, Prompt, Request, Task, ToolCall};
use tailrace_fuzz::mutate_json;
use tailrace_wire::{Batch, Decoder, Dialect, sagemaker};

const TOLD: [Option<Dialect>; 6] =
    [None, None, Some(Dialect::OpenAi), Some(Dialect::Tgi), Some(Dialect::Text), Some(Dialect::Converse)];

fn decode(
    told: Option<Dialect>,
    parts: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> Option<(String, String, Vec<ToolCall>)> {
    let (mut decoder, mut pieces) = (Decoder::new(told).listing_tokens(true), Vec::new());
    parts.into_iter().try_for_each(|part| decoder.push(part.as_ref(), &mut pieces)).ok()?;
    decoder.finish(&mut pieces).ok()?;
    let answer = Answer { pieces, ..Answer::default() };
    // A call that comes without an id is given a random one.
    let calls = answer.tool_calls().into_iter().map(|call| ToolCall { id: String::new(), ..call });
    Some((answer.text(), answer.reasoning(), calls.collect()))
}

/// Reads the reply as the vectors or the scores of two texts.
fn read_listing(reply: &[u8]) {
    let embed = (Task::Embed(EmbedOptions::default()), Prompt::Text("a".to_owned()));
    let rerank = (Task::Rerank, Prompt::Pair("a".to_owned(), "b".to_owned()));
    for (task, prompt) in [embed, rerank] {
        let mut request = Request::new(prompt);
        request.task = task;
        let requests = [request.clone(), request];
        for dialect in [Dialect::OpenAi, Dialect::Tei] {
            _ = Batch::split(dialect, &requests)[0].read(reply);
        }
    }
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let told = TOLD[bytes.len() % TOLD.len()];
    let part = 1 + bytes.len() % 7;
    assert_eq!(decode(told, [bytes]), decode(told, bytes.chunks(part)));
    // Frames have checksums, which would keep the fuzzer out of their payloads.
    decode(told, bytes.chunks(8 * part).map(sagemaker::part));
    read_listing(bytes);
});
