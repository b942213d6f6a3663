//! The decoder, on replies as real containers write them, however they are cut.

use fastrand::Rng;
use serde_json::{Value, json};
use tailrace_wire::{Decoder, Dialect, sagemaker};

/// In the form of a vector's `expect`.
fn decode(told: Option<Dialect>, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Value {
    let (mut decoder, mut pieces) = (Decoder::new(told), Vec::new());
    let result = parts.into_iter().try_for_each(|part| decoder.push(part.as_ref(), &mut pieces));
    let result = result.and_then(|()| decoder.finish(&mut pieces));
    let mut found = json!({
        "text": String::from_iter(pieces.into_iter().map(|piece| piece.text)),
        "finish_reason": decoder.outcome().finish_reason,
        "prompt_tokens": decoder.outcome().usage.prompt_tokens,
        "completion_tokens": decoder.outcome().usage.completion_tokens,
        "error": result.as_ref().err().map(|error| error.summary()),
    });
    found.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    found
}

fn cut<'a>(mut bytes: &'a [u8], longest: usize, rng: &mut Rng) -> Vec<&'a [u8]> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| bytes.split_off(..rng.usize(..=longest).min(bytes.len())))?)
        .collect()
}

/// Each one's parts, dialect and `expect`.
fn vectors() -> impl Iterator<Item = (Vec<Vec<u8>>, Dialect, Value)> {
    let unhex = |hex: &str| {
        Vec::from_iter((0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()))
    };
    let bytes =
        move |part: &Value| part["text"].as_str().map_or_else(|| unhex(part["hex"].as_str().unwrap()), Vec::from);
    serde_json::from_str::<Vec<Value>>(include_str!("vectors/streams.json")).unwrap().into_iter().map(move |vector| {
        let parts = vector["parts"].as_array().unwrap().iter().map(bytes).collect();
        (parts, vector["dialect"].as_str().unwrap().parse().unwrap(), vector["expect"].clone())
    })
}

#[test]
fn the_vectors_hold_told_and_detected_bare_and_framed_at_any_cut() {
    let mut rng = Rng::with_seed(1);
    for (parts, dialect, expected) in vectors() {
        let (bare, framed) = (parts.concat(), Vec::from_iter(parts.iter().flat_map(|part| sagemaker::part(part))));
        for told in [Some(dialect), None] {
            assert_eq!(decode(told, &parts), expected, "{}", String::from_utf8_lossy(&bare));
            for (bytes, longest) in
                [&bare, &framed].into_iter().flat_map(|bytes| [1, 2, 7, 50, 1 << 20].map(|it| (bytes, it)))
            {
                assert_eq!(decode(told, cut(bytes, longest, &mut rng)), expected, "{}", String::from_utf8_lossy(&bare));
            }
        }
    }
}

#[test]
fn a_damaged_reply_gives_the_same_at_any_cut() {
    let mut rng = Rng::with_seed(2);
    for (parts, dialect, _) in vectors().filter(|(parts, ..)| !parts.concat().is_empty()) {
        for _ in 0..30 {
            let mut bytes = parts.concat();
            let at = rng.usize(..bytes.len());
            match rng.u8(..3) {
                0 => bytes.truncate(at),
                1 => _ = bytes.remove(at),
                _ => bytes[at] = *rng.choice(b"{}[]\",:\\\r\n 0\xc3").unwrap(),
            }
            for told in [Some(dialect), None] {
                assert_eq!(
                    decode(told, cut(&bytes, 3, &mut rng)),
                    decode(told, [&bytes]),
                    "{}",
                    String::from_utf8_lossy(&bytes)
                );
            }
        }
    }
}

#[test]
fn text_is_told_from_records_as_late_as_need_be() {
    let text = |text: &str| json!({"text": text});
    let failed = |error: &str| json!({"text": "", "error": error});
    for (told, bytes, expected) in [
        (None, r#"[{"generated_text":"hi"}]"#, text("hi")),
        (None, r#"[ [ { "generation""#, failed("truncated")),
        (None, r#"{"generatio"#, text(r#"{"generatio"#)),
        (None, r#"{"name": "#, text(r#"{"name": "#)),
        (None, r#"{"ErrorCode": "NO_SUCH_ENDPOINT", "Message": "gone"}"#, failed("gone")),
        (None, "data: {", failed("truncated")),
        (None, "data: {\"a\": 1}\n\n", failed("truncated")),
        (None, "data: [1]\n", text("data: [1]\n")),
        (None, "data: [DONE]", text("")),
        (None, "[DONE] at last", text("[DONE] at last")),
        (None, ": )", text(": )")),
        (None, "\u{feff} \n", text("\u{feff} \n")),
        (None, r#"{"text": "\ud83d \ud83d\ude42\u00e9\/"}"#, text("\u{fffd} 🙂é/")),
        (None, "{\"text\": \"a\"} 12 [] {\"b\": 1}{\"text\": \"c\"}", text("ac")),
        (None, "data: {\"token\": {}}\n\ndata: [DONE]\n\n", failed("truncated")),
        (None, "data: {\"token\": {}}\n\ndata: {\"token\": {\"text\": \"a\"}} x\n", failed("malformed")),
        (None, "data: {\"token\": {}}\r\n\r\ndata: {\r\n\r\n", failed("malformed")),
        (Some(Dialect::Tgi), "", failed("truncated")),
        (Some(Dialect::Lmi), ":\n\n{\"error\": \"full\"}", failed("full")),
        (Some(Dialect::Tgi), "Hello", failed("malformed")),
        (Some(Dialect::Tgi), r#"{"a": 1}{"generated_text": "b"}"#, text("b")),
        (Some(Dialect::Text), r#"{"text": "a"}"#, text(r#"{"text": "a"}"#)),
    ] {
        assert_eq!(decode(told, [bytes]), expected, "{bytes}");
        assert_eq!(decode(told, bytes.as_bytes().chunks(1)), expected, "{bytes}");
    }
}

#[test]
fn bedrocks_llama_sends_a_generation_for_each_token() {
    let records = [
        r#"{"generation": "a", "prompt_token_count": 5, "generation_token_count": 1, "stop_reason": null}"#,
        r#"{"generation": "b", "prompt_token_count": null, "generation_token_count": 2, "stop_reason": "stop"}"#,
    ];
    assert_eq!(
        decode(None, records),
        json!({"text": "ab", "finish_reason": "stop", "prompt_tokens": 5, "completion_tokens": 2})
    );
    assert_eq!(decode(None, &records[..1])["error"], "truncated");
}

#[test]
fn the_text_before_a_failed_frame_is_kept() {
    let frames = [sagemaker::part(b"["), sagemaker::stream_error("lost")];
    assert_eq!(decode(None, frames), json!({"text": "[", "error": "lost"}));
}

#[test]
fn a_record_has_limits() {
    let endless = [r#"{"text": ""#].into_iter().map(Vec::from).chain(std::iter::repeat(vec![b'a'; 1 << 20]));
    assert_eq!(decode(Some(Dialect::TorchServe), endless)["error"], "too_large");
    assert_eq!(decode(Some(Dialect::Tgi), ["[".repeat(129)])["error"], "malformed");
    let with_list = |items: usize| format!(r#"{{"generated_text": "a", "b": {{"c": [{}0]}}}}"#, "0,".repeat(items - 1));
    assert_eq!(decode(None, [with_list(1 << 20)]), json!({"text": "a"}));
    assert_eq!(decode(None, [with_list((1 << 20) + 1)])["error"], "too_large");
}
