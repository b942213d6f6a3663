//! The decoder, on replies as real containers write them, however they are cut.

use fastrand::Rng;
use serde_json::{Value, json};
use tailrace_core::{Answer, End, FinishReason, Piece};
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

/// The answer in a stream of these records, or the error's summary.
fn fold(records: impl IntoIterator<Item = Value>) -> Result<Answer, String> {
    let stream =
        String::from_iter(records.into_iter().map(|record| format!("data: {record}\n\n"))) + "data: [DONE]\n\n";
    let (mut decoder, mut pieces) = (Decoder::new(None), Vec::new());
    decoder.push(stream.as_bytes(), &mut pieces).map_err(|error| error.summary().to_owned())?;
    Ok(Answer { pieces, end: End::from(decoder.outcome().clone()), ..Answer::default() })
}

fn delta(delta: Value) -> Value {
    json!({"choices": [{"index": 0, "delta": delta}]})
}

/// Each call's id, name and arguments.
fn calls_of(answer: &Answer) -> Vec<String> {
    let calls = answer.tool_calls();
    assert!(calls.iter().enumerate().all(|(place, call)| call.index == place));
    calls.iter().map(|call| format!("{} {} {}", call.id, call.name, call.arguments)).collect()
}

#[test]
fn each_fragment_goes_to_its_own_call() {
    // A fragment is `index|id|name|arguments`, of which any may be left out.
    let fragment = |text: &str| {
        let parts = Vec::from_iter(text.split('|').map(|part| Some(part).filter(|part| !part.is_empty())));
        let index = parts[0].map(|index| index.parse::<u8>().unwrap());
        let call = json!({"index": index, "id": parts[1], "function": {"name": parts[2], "arguments": parts[3]}});
        delta(json!({"tool_calls": [call]}))
    };
    let cases: [(&str, &[&str], &[&str]); 14] = [
        ("ids and no index", &["|a|f|[1]", "|b|g|[2]"], &["a f [1]", "b g [2]"]),
        ("the same, in parts", &["|a|f|[", "|||1]", "|b|f|[", "|||2]"], &["a f [1]", "b f [2]"]),
        ("by turns, by id", &["|a|f|[", "|b|g|[", "|a||1]", "|b||2]"], &["a f [1]", "b g [2]"]),
        ("by turns, by index", &["0|a|f|", "1|b|g|", "0|||[1]", "1|||[2]"], &["a f [1]", "b g [2]"]),
        ("one index for all", &["0|a|f|[1]", "0|b|f|[", "0|||2]"], &["a f [1]", "b f [2]"]),
        ("one id for all", &["0|a|f|[1]", "1|a|f|[2]"], &["a f [1]", "a f [2]"]),
        (
            "neither",
            &["||f|[1]", "||f|[2]", "||g|", "||h|"],
            &["call_0 f [1]", "call_1 f [2]", "call_2 g ", "call_3 h "],
        ),
        ("one index, and no id", &["0||f|[1]", "0||f|[2]"], &["call_0 f [1]", "call_1 f [2]"]),
        ("all repeated", &[r#"0|a|f|["\"]"#, r#"0|a|f|"]"#, "0|a|f|"], &[r#"a f ["\"]"]"#]),
        ("an id for each fragment", &["0|a|f|[", "0|b||1]"], &["a f [1]"]),
        ("a name in parts", &["0|a|get_|", "0||time|", "0|||[]"], &["a get_time []"]),
        ("a late name", &["|a|f|[1]", "|b||", "||g|[2]"], &["a f [1]", "b g [2]"]),
        ("numbered from 1", &["1|a|f|", "1|||[1]"], &["a f [1]"]),
        ("an index that counts fragments", &["0|a|f|[", "1|a||1]"], &["a f [1]"]),
    ];
    for (case, fragments, expected) in cases {
        assert_eq!(calls_of(&fold(fragments.iter().map(|text| fragment(text))).unwrap()), expected, "{case}");
    }
}

#[test]
fn calls_are_read_in_every_form() {
    let whole = |message: Value| fold([json!({"choices": [{"message": message}]})]).unwrap();
    let call = json!({"index": 0, "id": 7, "function": {"name": "f", "arguments": {"n": 1}}});
    assert_eq!(calls_of(&whole(json!({"tool_calls": [call, call]}))), [r#"7 f {"n":1}"#; 2]);
    let of_tgi = json!({"id": "a", "function": {"name": "f", "parameters": {}}});
    assert_eq!(calls_of(&whole(json!({"tool_calls": of_tgi}))), ["a f {}"]);
    let older = [json!({"name": "f", "arguments": "["}), json!({"arguments": "]"})];
    assert_eq!(calls_of(&fold(older.map(|part| delta(json!({"function_call": part})))).unwrap()), ["call_0 f []"]);

    let custom = [json!({"name": "sh", "input": "l"}), json!({"input": "s"})];
    let custom = custom.map(|part| delta(json!({"tool_calls": [{"index": 0, "type": "custom", "custom": part}]})));
    let kept = fold(custom).unwrap().tool_calls().remove(0).extra;
    assert_eq!(json!(kept), json!({"type": "custom", "custom": {"name": "sh", "input": "ls"}}));
}

#[test]
fn all_that_a_message_says_is_read() {
    let said = |records: &[Value]| {
        let answer = fold(records.to_vec())?;
        let marked = |piece: &Piece| if piece.is_refusal { piece.text.to_uppercase() } else { piece.text.clone() };
        Ok(format!("{}/{}", answer.reasoning(), String::from_iter(answer.pieces.iter().map(marked))))
    };
    let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]});
    let (a, message) = (delta(json!({"content": "a"})), json!({"choices": [{"message": {"content": "a"}}]}));
    let cases: [(&[Value], Result<&str, &str>); 13] = [
        (&[delta(json!({"content": [thinking, {"type": "text", "text": "a"}, "b"]}))], Ok("hm/ab")),
        (&[delta(json!({"content": "a", "refusal": "no"})), delta(json!({"refusal": "pe"}))], Ok("/aNOPE")),
        (&[delta(json!({"reasoning": "", "reasoning_content": "hm"}))], Ok("hm/")),
        (&[delta(json!({"reasoning": "hm", "reasoning_content": "hm"}))], Ok("hm/")),
        (&[json!({"choices": [{"delta": {"content": ""}, "text": "a"}]})], Ok("/a")),
        (&[json!({"choices": [{"delta": {}, "message": {"content": "a"}}]})], Ok("/a")),
        (&[a.clone(), message], Ok("/a")),
        (&[json!({"choices": [{"index": 0, "text": "a"}, {"index": 0, "text": "b"}]})], Ok("/ab")),
        (&[delta(json!({"content": [{"type": "image_url", "image_url": {}}]}))], Err("unsupported")),
        (&[json!({"type": "response.output_text.delta", "delta": "a"})], Err("unsupported")),
        (&[json!({"choices": [{"error": {"message": "lost"}, "finish_reason": "error"}]})], Err("lost")),
        (&[a.clone(), json!({"error": {"code": 500}})], Err(r#"{"code":500}"#)),
        (&[a, json!({"detail": "lost"})], Err("lost")),
    ];
    for (records, expected) in cases {
        assert_eq!(said(records), expected.map(str::to_owned).map_err(str::to_owned), "{records:?}");
    }
    let of_llama_cpp = "error: {\"code\": 400, \"message\": \"too long\", \"type\": \"invalid\"}\n\ndata: [DONE]\n\n";
    assert_eq!(decode(None, of_llama_cpp.as_bytes().chunks(1))["error"], "too long");
    assert_eq!(decode(None, [r#"{"detail": "a"}"#]), json!({"text": r#"{"detail": "a"}"#}));
}

#[test]
fn a_finish_reason_keeps_its_meaning_or_its_word() {
    let other = |word: &str| FinishReason::Other(Some(word.to_owned()));
    for (word, expected) in [
        (json!("MAX_TOKENS"), FinishReason::Length),
        (json!("model_length"), FinishReason::Length),
        (json!("function_call"), FinishReason::EndToken),
        (json!(128_009), FinishReason::EndToken),
        (json!("repetition"), other("repetition")),
    ] {
        assert_eq!(fold([json!({"choices": [{"finish_reason": word}]})]).unwrap().end.reason, expected);
    }
}

#[test]
fn a_running_count_says_which_records_hold_tokens() {
    let counted = |content: &str, count: usize| json!({"choices": [{"delta": {"content": content}}], "usage": {"completion_tokens": count}});
    let cached = json!({"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 16}}});
    let answer = fold([cached, counted("", 0), counted("", 1), counted("", 1), counted("a", 4)]).unwrap();
    assert_eq!(Vec::from_iter(answer.pieces.iter().map(|piece| piece.num_tokens)), [Some(1), Some(3)]);
    assert_eq!(answer.end.usage.cached_tokens, 16);
}

#[test]
fn further_answers_are_noticed() {
    for (reply, has_others) in [
        (r#"{"choices": [{"text": "a"}, {"text": "b"}]}"#, true),
        (r#"{"choices": [{"index": 1, "text": "b"}]}"#, true),
        (r#"{"outputs": ["a", "b"]}"#, true),
        (r#"{"generated_texts": ["a", "b"]}"#, true),
        (r#"[[{"generated_text": "a"}, {"generated_text": "b"}]]"#, true),
        (r#"[[{"generated_text": "a"}]]"#, false),
    ] {
        let mut decoder = Decoder::new(None);
        decoder.push(reply.as_bytes(), &mut Vec::new()).unwrap();
        assert_eq!(decoder.outcome().has_other_answers, has_others, "{reply}");
    }
}
