use serde_json::{Value, json};
use tailrace_core::{Answer, End, Piece, Request, Token, Usage};

use super::*;
use crate::{Body, Context, Route};

/// A dialect, a body, and where in it a setting goes.
fn shapes() -> Vec<(&'static str, Value, &'static str)> {
    let messages = json!([{"role": "user", "content": "x"}]);
    let sampled = json!({"do_sample": true});
    let mut shapes = vec![
        ("tgi", json!({"text_inputs": "x", "do_sample": true}), ""),
        ("tgi", json!([{"text": "x"}]), "/0"),
        ("tgi", json!({"instances": [{"messages": messages, "configuration": sampled}]}), "/instances/0/configuration"),
    ];
    for (dialect, key, prompt) in [
        ("tgi", "messages", messages.clone()),
        ("tgi", "prompt", json!("x")),
        ("tgi", "inputs", json!("x")),
        ("tgi", "inputs", json!([messages])),
        ("lmi", "inputs", json!("x")),
        ("lmi", "inputs", json!(["x"])),
        ("jumpstart", "inputs", json!("x")),
    ] {
        let body = json!({key: prompt, "parameters": sampled});
        shapes.extend([(dialect, body.clone(), ""), (dialect, body, "/parameters")]);
    }
    shapes
}

/// All that a body decides: its requests, and its reply to a given answer.
fn meaning(dialect: &str, body: &Value) -> Result<(Vec<Request>, Value), String> {
    let mut context = Context::default();
    context.profile.dialect = dialect.parse().unwrap();
    let body = Body::parse(Route::Invocations, None, body.to_string().as_bytes()).unwrap();
    let mut call = body.read(context).map_err(|(_, error)| error.to_string())?;
    let piece = Piece { text: "a".to_owned(), reasoning: "r".to_owned(), token: Token::default(), ..Piece::default() };
    let answer =
        Answer { pieces: vec![piece], end: End { usage: Usage::default(), ..End::default() }, ..Answer::default() };
    let reply = call.writer.whole(vec![answer; call.requests.len()]).body;
    let mut reply = serde_json::from_slice(&reply).unwrap_or(Value::Null);
    reply.as_object_mut().map(|fields| fields.shift_remove("id"));
    Ok((call.requests, reply))
}

/// A value of `key` that would change an answer.
fn potent(key: &str) -> Value {
    match key {
        "temperature" | "top_p" | "min_p" | "typical_p" => json!(0.5),
        "do_sample" | "skip_special_tokens" | "add_generation_prompt" | "include_reasoning" => json!(false),
        "include_stop_str_in_output"
        | "ignore_eos"
        | "ignore_eos_token"
        | "add_special_tokens"
        | "guided_json_object"
        | "echo"
        | "return_full_text"
        | "decoder_input_details"
        | "continue_final_message" => json!(true),
        "logit_bias" | "chat_template_kwargs" => json!({"1": 1}),
        "repeat_last_n" => json!(0),
        "stop" | "stop_sequences" | "stop_strings" | "guided_regex" | "guided_choice" | "grammar"
        | "guided_grammar" | "cache_salt" | "adapter_id" | "adapters" | "lora_adapter" => json!("a"),
        "response_format" => json!({"type": "json_object"}),
        "structured_outputs" => json!({"regex": "a"}),
        "json_schema" | "guided_json" => json!({"type": "array"}),
        "tools" | "functions" => json!([{"name": "f", "function": {"name": "f"}}]),
        _ => json!(2),
    }
}

#[test]
fn each_field_has_an_effect_or_is_refused_by_name() {
    let fields = COMMON.iter().map(|&key| (key, true)).chain(PARTICULAR.iter().map(|&(key, _)| (key, false)));
    for ((dialect, plain, place), (key, is_common)) in
        shapes().into_iter().flat_map(|shape| fields.clone().map(move |field| (shape.clone(), field)))
    {
        let mut body = plain.clone();
        let is_set_elsewhere = plain.to_string().contains(&format!("\"{key}\""));
        if is_set_elsewhere && body.pointer(place).unwrap().get(key).is_none() {
            continue;
        }
        body.pointer_mut(place).unwrap()[key] = match key {
            // It is the second prompt that must not go unheeded.
            "messages" | "prompt" | "inputs" | "text_inputs" | "instances" if is_set_elsewhere => continue,
            // TGI's stop strings always stay, and Ray's prompts do unless they are told not to.
            "include_stop_str_in_output" | "return_full_text" if is_on_already(dialect, &plain, key) => continue,
            _ => potent(key),
        };
        match meaning(dialect, &body) {
            Ok(changed) => assert_ne!(changed, meaning(dialect, &plain).unwrap(), "{dialect} ignores {key}: {body}"),
            Err(error) => assert!(!is_common && error.contains(key), "{dialect} {body}: {error}"),
        }
    }
}

fn is_on_already(dialect: &str, body: &Value, key: &str) -> bool {
    dialect == "tgi" && body["inputs"].is_string() || key == "return_full_text" && body.is_array()
}

#[test]
fn neutral_harmless_and_unknown_fields_pass() {
    let neutral = |&(key, neutral): &(&'static str, Neutral)| match neutral {
        Number(number) if !["n", "best_of"].contains(&key) => Some((key, json!(number))),
        Words(words) if !["tool_choice", "function_call"].contains(&key) => Some((key, json!(words[0]))),
        _ => None,
    };
    let others = [("user", json!("u")), ("pad_token_id", json!(0)), ("mirostat", json!(0)), ("made_up", json!(1))];
    for (dialect, plain, place) in shapes() {
        let mut body = plain.clone();
        for (key, value) in PARTICULAR.iter().filter_map(neutral).chain(others.clone()) {
            body.pointer_mut(place).unwrap()[key] = value;
        }
        assert_eq!(meaning(dialect, &body), meaning(dialect, &plain));
        let parsed = Body::parse(Route::Invocations, None, body.to_string().as_bytes()).unwrap();
        assert_eq!(Vec::from_iter(parsed.unknown_fields()), ["made_up"]);
    }
}

#[test]
fn truncation_is_refused_only_where_it_would_cut_a_prompt_that_fits() {
    let body = |parameters: Value| json!({"inputs": "x", "parameters": parameters});
    assert_eq!(meaning("tgi", &body(json!({"truncation": true}))), meaning("tgi", &body(json!({}))));
    let cutting = body(json!({"truncation": true, "max_length": 8, "max_new_tokens": 4}));
    assert!(meaning("tgi", &cutting).unwrap_err().contains("`truncation`"));
}
