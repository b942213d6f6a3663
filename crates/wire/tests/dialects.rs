use serde_json::{Value, json};
use tailrace_core::{Constraint, End, Error, Event, FinishReason, Piece, Prompt, Request, Start, Token, Usage};
use tailrace_wire::{Body, Call, Context, Dialect, Route};

fn read_invocation(content_type: Option<&str>, body: &[u8], context: Context<'_>) -> Result<Call, (Dialect, Error)> {
    Body::parse(Route::Invocations, content_type, body).map_err(|error| (Dialect::Tgi, error))?.read(context)
}

fn read_as(dialect: &str, body: &str) -> Call {
    let mut context = Context::default();
    context.profile.dialect = dialect.parse().unwrap();
    read_invocation(Some("application/json"), body.as_bytes(), context).unwrap_or_else(|(_, error)| panic!("{error}"))
}

fn read(body: &str) -> Call {
    read_as("tgi", body)
}

fn request(body: Value) -> Request {
    read(&body.to_string()).requests.remove(0)
}

/// The records of a stream whose tokens have these texts; an empty last one is an end token.
fn records(mut call: Call, texts: &[&str]) -> Vec<String> {
    let piece = |(index, text): (usize, &&str)| {
        let token = Token {
            id: 5,
            bytes: text.as_bytes().into(),
            special: text.is_empty(),
            logprob: Some(-0.5),
            ..Token::default()
        };
        Event::Piece(Piece { text: text.to_string(), token, is_last: index + 1 == texts.len(), ..Piece::default() })
    };
    let usage = Usage { prompt_tokens: Some(3), completion_tokens: Some(texts.len()), ..Usage::default() };
    let end = Event::End(End { reason: FinishReason::EndToken, usage, ..End::default() });
    let events = [Event::Start(Start::default())].into_iter().chain(texts.iter().enumerate().map(piece)).chain([end]);
    let mut records: Vec<_> = events.flat_map(|event| call.writer.event(0, event)).collect();
    records.extend(call.writer.end());
    records.into_iter().map(|record| String::from_utf8(record.into()).unwrap()).collect()
}

#[test]
fn plain_text_is_told_from_json() {
    for (content_type, body, prompt) in [
        ("application/json", "Today the weather", "Today the weather"),
        ("application/json", "\u{feff}Today\r\n", "Today"),
        ("application/json", "[INST] hi", "[INST] hi"),
        ("application/json", r#""a\nb""#, "a\nb"),
        ("application/json", "1.50", "1.50"),
        ("application/json", "null", "null"),
        ("Text/Plain; charset=utf-8", r#"{"inputs": "x"}"#, r#"{"inputs": "x"}"#),
        ("application/x-text", "{broken", "{broken"),
        ("application/x-text", r#""quoted""#, "quoted"),
    ] {
        let call = read_invocation(Some(content_type), body.as_bytes(), Context::default()).ok().unwrap();
        assert_eq!((call.writer.dialect(), call.stream), (Dialect::Text, true));
        assert_eq!(
            (&call.requests[0].prompt, call.requests[0].max_tokens),
            (&Prompt::Text(prompt.to_owned()), Some(100))
        );
    }
    assert_eq!(read("\u{feff}\r\n{\"inputs\": \"x\"}\r\n").writer.dialect(), Dialect::Tgi);
}

#[test]
fn a_bad_body_is_refused_with_its_cause() {
    let deep = "[".repeat(100_000);
    let copied = json!({"prompt": vec!["x"; 128], "guided_json": {"enum": vec![0; 20_000]}}).to_string();
    for (body, status, cause) in [
        ("", 400, "empty"),
        (r#"{"inputs": "x""#, 400, "line 1 column 14"),
        (r#"[ {"text""#, 400, "not valid JSON"),
        (&deep, 400, "recursion limit"),
        (&copied, 400, "ask for fewer answers"),
        ("[1]", 400, "`inputs`, `messages`, `prompt`"),
        (r#"{"inputs": "x", "prompt": "y"}"#, 400, "`inputs` and `prompt`"),
        (r#"{"inputs": ""}"#, 422, "Input validation error: `inputs` cannot be empty"),
        (r#"{"inputs": "x", "parameters": {"max_new_tokens": 0}}"#, 422, "`max_new_tokens` must be"),
        (r#"{"inputs": "x", "parameters": {"top_k": -2}}"#, 422, "`top_k` must be"),
        (r#"{"inputs": "x", "parameters": {"watermark": true}}"#, 422, "`watermark` is not supported"),
        (r#"{"inputs": "x", "parameters": {"top_n_tokens": 21}}"#, 422, "`top_n_tokens` must be at most 20"),
        (
            r#"{"inputs": "x", "stream": true, "parameters": {"decoder_input_details": true}}"#,
            422,
            "cannot be streamed",
        ),
        (r#"{"prompt": "x", "temperature": "hot"}"#, 400, "`temperature` must be a number"),
        (r#"{"prompt": "x", "temperature": 2.5}"#, 400, "from 0 to 2"),
        (r#"{"prompt": "x", "top_p": -0.1}"#, 400, "`top_p` must be"),
        (r#"{"prompt": "x", "max_tokens": -2}"#, 400, "`max_tokens` must be"),
        (r#"{"prompt": "x", "seed": 1e30}"#, 400, "`seed` must be"),
        (r#"{"prompt": "x", "cache_salt": ""}"#, 400, "`cache_salt` must have"),
        (r#"{"prompt": "x", "repeat_penalty": 1.1, "repeat_last_n": 64}"#, 400, "`repeat_last_n` must be -1 or 0"),
        (r#"{"prompt": "x", "prompt_logprobs": 1, "stream": true}"#, 400, "cannot be streamed"),
        (r#"{"prompt": [1, -1]}"#, 400, "`prompt` must be"),
        (r#"{"prompt": "x", "min_p": 2}"#, 400, "`min_p` must be from 0 to 1"),
        (r#"{"prompt": "x", "repetition_penalty": 0}"#, 400, "`repetition_penalty` must be"),
        (r#"{"prompt": "x", "logit_bias": {"a": 1}}"#, 400, "`logit_bias` must be"),
        (r#"{"prompt": "x", "min_tokens": 17}"#, 400, "`min_tokens` must be at most"),
        (r#"{"prompt": ["x", "y"], "n": 65}"#, 400, "at most 128 answers"),
        (r#"{"prompt": "x", "best_of": 2, "stream": true}"#, 400, "cannot be streamed"),
        (r#"{"prompt": "x", "guided_json": "{"}"#, 400, "`guided_json` must be a JSON schema"),
        (r#"{"prompt": "x", "guided_regex": "a", "response_format": {"type": "json_object"}}"#, 400, "two ways"),
        (r#"{"prompt": "x", "structured_outputs": {"structural_tag": "a"}}"#, 400, "`structural_tag` is not supported"),
        (r#"{"inputs": "x", "parameters": {"grammar": {"type": "lisp"}}}"#, 422, "`grammar` must be of the type"),
        (r#"{"messages": []}"#, 400, "at least one message"),
        (r#"{"messages": [{"content": "x"}]}"#, 400, "`role`"),
        (r#"{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}"#, 400, "`image_url` must be"),
        (r#"{"messages": [{"role": "user", "content": "x"}], "top_logprobs": 2}"#, 400, "needs `logprobs: true`"),
    ] {
        let (dialect, error) = read_invocation(None, body.as_bytes(), Context::default()).err().expect(body);
        let reply = dialect.error(&error);
        assert!(reply.status == status && String::from_utf8_lossy(&reply.body).contains(cause), "{reply:?}");
    }
    assert!(read_invocation(None, b"caf\xe9", Context::default()).err().unwrap().1.message().contains("not UTF-8"));
}

#[test]
fn tgi_samples_when_any_control_is_in_use() {
    for (parameters, temperature) in [
        (json!(null), 1.0),
        (json!({}), 0.0),
        (json!({"top_p": 1.0, "top_k": null, "repetition_penalty": 1, "unknown": 1}), 0.0),
        (json!({"do_sample": true, "temperature": 0}), 0.0),
        (json!({"do_sample": true}), 1.0),
        (json!({"do_sample": false, "temperature": 0.5}), 0.5),
        (json!({"top_k": 5}), 1.0),
        (json!({"min_p": 0.1}), 1.0),
    ] {
        assert_eq!(
            request(json!({"inputs": "x", "parameters": parameters})).sampling.temperature.unwrap_or(1.0),
            temperature
        );
    }
}

#[test]
fn a_wish_for_several_answers_is_met_or_refused() {
    let messages = json!([{"role": "user", "content": "x"}]);
    for key in ["best_of", "num_return_sequences"] {
        let given = json!({"do_sample": true, key: 2});
        for (dialect, body, taken) in [
            ("tgi", json!({"inputs": "x", "parameters": given}), "best_of"),
            ("lmi", json!({"inputs": "x", "parameters": given}), "best_of"),
            ("lmi", json!({"inputs": ["x"], "parameters": given}), ""),
            ("jumpstart", json!({"inputs": "x", "parameters": given}), ""),
            ("tgi", json!({"inputs": [messages], "parameters": given}), ""),
            ("tgi", json!({"text_inputs": "x", "do_sample": true, key: 2}), "num_return_sequences"),
            ("tgi", json!({"instances": [{"messages": messages, "configuration": given}]}), ""),
            ("tgi", json!([{"text": "x", key: 2}]), ""),
        ] {
            let mut context = Context::default();
            context.profile.dialect = dialect.parse().unwrap();
            let call = read_invocation(None, body.to_string().as_bytes(), context);
            let expected = if key == taken { Ok(2) } else { Err(format!("`{key}` is not supported; leave it out")) };
            assert_eq!(
                call.map(|call| call.requests.len()).map_err(|(_, error)| error.to_string()),
                expected,
                "{body}"
            );
        }
    }
}

#[test]
fn a_schema_is_found_wherever_a_client_puts_it() {
    let schema = json!({"type": "array"});
    for (key, value) in [
        ("response_format", json!({"type": "json_object", "schema": schema})),
        ("response_format", json!({"type": "json_schema", "schema": schema})),
        ("response_format", json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})),
        ("response_format", json!({"type": "json_schema", "json_schema": schema})),
        ("response_format", json!({"type": "json_object", "json_schema": {"schema": schema}})),
        ("grammar", json!({"type": "json", "value": schema.to_string()})),
        ("json_schema", schema.clone()),
    ] {
        let constraint = request(json!({"prompt": "x", key: value})).constraint;
        assert_eq!(constraint, Some(Constraint::JsonSchema(schema.clone())), "{value}");
    }
}

#[test]
fn each_providers_history_comes_out_in_one_shape() {
    let call = |id: &str, arguments| json!([{"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}]);
    let cut_off = r#"{"city": "Os"#;
    let thought = json!([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hi"}]);
    let custom = json!([{"id": "c", "type": "custom", "custom": {"name": "f", "input": "ls"}}]);
    for (given, content, extra) in [
        (json!({"tool_calls": call("c", json!(cut_off))}), "", json!({"tool_calls": call("c", json!(cut_off))})),
        (json!({"tool_calls": call("c", json!(null))}), "", json!({"tool_calls": call("c", json!({}))})),
        (json!({"tool_calls": custom}), "", json!({"tool_calls": call("c", json!({"input": "ls"}))})),
        (
            json!({"function_call": {"name": "f", "arguments": "{}"}}),
            "",
            json!({"tool_calls": call("call00000", json!({}))}),
        ),
        (json!({"content": null, "refusal": "No", "tool_calls": []}), "No", json!({})),
        (json!({"content": [{"type": "refusal", "refusal": "No"}]}), "No", json!({})),
        (json!({"content": thought}), "Hi", json!({"reasoning": "Hm"})),
        (json!({"audio": {"id": "a", "transcript": "Hi"}}), "Hi", json!({})),
        (json!({"role": "tool", "content": {"n": 1}}), r#"{"n":1}"#, json!({})),
        (
            json!({"role": "function", "name": "f", "content": null}),
            "",
            json!({"name": "f", "tool_call_id": "call00000"}),
        ),
    ] {
        let mut message = given.clone();
        message.as_object_mut().unwrap().entry("role").or_insert("assistant".into());
        let Prompt::Chat(messages) = request(json!({"messages": [message]})).prompt else { panic!() };
        assert_eq!((messages[0].content.as_str(), json!(messages[0].extra)), (content, extra), "{given}");
    }
}

#[test]
fn openai_prompts_come_in_four_shapes() {
    let prompts = |prompt| {
        read(&json!({"prompt": prompt}).to_string()).requests.into_iter().map(|r| r.prompt).collect::<Vec<_>>()
    };
    let (text, tokens) = (|text: &str| Prompt::Text(text.to_owned()), |ids: &[u32]| Prompt::Tokens(ids.into()));
    assert_eq!(prompts(json!("a")), [text("a")]);
    assert_eq!(prompts(json!(["a", "b"])), [text("a"), text("b")]);
    assert_eq!(prompts(json!([1, 2])), [tokens(&[1, 2])]);
    assert_eq!(prompts(json!([[1], [2, 3]])), [tokens(&[1]), tokens(&[2, 3])]);
}

#[test]
fn offsets_count_the_echoed_text_and_not_the_space_that_a_tokenizer_adds() {
    let piece = |text: &str| Piece {
        text: text.to_owned(),
        token: Token { bytes: b" in".into(), ..Token::default() },
        ..Piece::default()
    };
    let start =
        Start { prompt: "in in".to_owned(), prompt_pieces: vec![piece("in"), piece(" in")], ..Start::default() };
    let record = read(r#"{"prompt": "in in", "echo": true, "logprobs": 0}"#).writer.event(0, Event::Start(start));
    assert!(String::from_utf8_lossy(&record[0]).contains(r#""text_offset":[0,2]"#));
}

#[test]
fn text_parts_end_after_whitespace() {
    assert_eq!(
        records(read("Go to"), &[" New", " Y", "ork", ".\n", "It", ""]),
        ["Go ", "to ", "New ", "York.\n", "It"]
    );
    assert_eq!(records(read("水"), &["水"; 17]), ["水".repeat(16), "水".repeat(2)]);
}

#[test]
fn tgi_sends_the_last_token_and_the_end_in_one_record() {
    let call = read(r#"{"inputs": "Oh", "parameters": {"details": true}, "stream": true}"#);
    let expected = [
        r#"{"index":1,"token":{"id":5,"text":" Hi","logprob":-0.5,"special":false},"generated_text":null,"details":null}"#,
        concat!(
            r#"{"index":2,"token":{"id":5,"text":"","logprob":-0.5,"special":true},"generated_text":"Oh Hi","#,
            r#""details":{"finish_reason":"eos_token","generated_tokens":2,"seed":null,"input_length":3}}"#,
        ),
    ];
    assert_eq!(records(call, &[" Hi", ""]), expected.map(|record| format!("data: {record}\n\n")));
}

#[test]
fn each_profile_writes_as_its_container_does() {
    let inputs = r#"{"inputs": "Oh", "parameters": {"details": true}, "stream": true}"#;
    let lmi = concat!(
        r#"{"token": {"id": 5, "text": " é", "log_prob": -0.5}}"#,
        "\n",
        r#"{"token": {"id": 5, "text": "", "log_prob": -0.5, "special_token": true}, "generated_text": " é", "#,
        r#""details": {"finish_reason": "eos_token", "generated_tokens": 2, "inputs": "Oh"}}"#,
        "\n",
    );
    for (dialect, body, expected) in [
        ("lmi", inputs, lmi),
        ("lmi-outputs", r#"{"inputs": "Oh"}"#, "{\"outputs\": [\" é\"]}\n{\"outputs\": [\"\"]}\n"),
        ("jumpstart", inputs, "[{\"generation\":\" é\"}]\n"),
        (
            "tgi",
            r#"{"inputs": [[{"role": "user", "content": "Oh"}]]}"#,
            "[{\"generation\":{\"role\":\"assistant\",\"content\":\" é\"}}]\n",
        ),
        ("tgi", r#"{"text_inputs": "Oh", "max_length": 9}"#, "{\"generated_texts\":[\" é\"]}\n"),
        ("tgi", r#"[{"text": ["Oh"]}]"#, "[{\"responses\":\"Oh é\"}]\n"),
        ("tgi", r#"{"version": "1", "instances": [{"messages": [{"role": "user", "content": "Oh"}]}]}"#, " é"),
        ("torchserve", "Oh", "{\n  \"text\": \"Oh \"\n}{\n  \"text\": \"é\"\n}"),
    ] {
        assert_eq!(records(read_as(dialect, body), &[" é", ""]).concat(), expected);
    }
}

#[test]
fn each_profile_has_its_containers_defaults() {
    for (dialect, body, max_tokens, temperature, keeps_stop) in [
        ("tgi", r#"{"inputs": "x", "parameters": {"do_sample": false, "temperature": 0.5}}"#, None, Some(0.5), true),
        (
            "lmi",
            r#"{"inputs": "x", "parameters": {"do_sample": false, "temperature": 0.5}}"#,
            Some(30),
            Some(0.0),
            false,
        ),
        ("lmi", r#"{"inputs": "x", "parameters": {"temperature": 0.5}}"#, Some(30), Some(0.5), false),
        ("lmi", r#"{"inputs": "x"}"#, Some(30), Some(0.0), false),
        ("jumpstart", r#"{"inputs": "x", "parameters": {}}"#, None, None, false),
        ("tgi", r#"[{"text": "x"}]"#, Some(100), Some(0.9), false),
        (
            "tgi",
            r#"{"instances": [{"messages": [{"role": "user", "content": "x"}], "configuration": {"maxTokens": 7, "temperature": 1}}]}"#,
            Some(7),
            Some(1.0),
            false,
        ),
    ] {
        let request = read_as(dialect, body).requests.remove(0);
        assert_eq!(
            (request.max_tokens, request.sampling.temperature, request.keep_stop),
            (max_tokens, temperature, keeps_stop),
            "{body}"
        );
    }
    assert_eq!(request(json!([{"text": "x"}])).max_length, Some(100));
}
