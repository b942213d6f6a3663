//! Each dialect's two sides agree: what a client writes, a server reads, and the other way round.

use fastrand::Rng;
use serde_json::json;
use tailrace_core::*;
use tailrace_wire::{Body, Call, Context, Decoder, Dialect, Outgoing, Route};

const DIALECTS: [&str; 7] = ["tgi", "lmi", "lmi-outputs", "jumpstart", "openai", "torchserve", "text"];
const WORDS: [&str; 12] = [" a", "é", "🙂", "\n", "\r\n\r\n", "\"", "\\", "data: ", "{", "\u{2028}", "[DONE]", "\0"];

fn serve(dialect: Dialect, outgoing: &Outgoing) -> Call {
    let mut context = Context::default();
    context.profile.dialect = dialect;
    let body = Body::parse(Route::Invocations, Some(outgoing.content_type), &outgoing.body).unwrap();
    body.read(context).unwrap_or_else(|(_, error)| panic!("{error}"))
}

fn plain_request() -> Request {
    let mut request = Request::new(Prompt::Text("Oh".to_owned()));
    request.implied.temperature = true;
    request
}

fn random_answer(rng: &mut Rng) -> Answer {
    let count = rng.usize(1..9);
    let piece = |index| Piece {
        text: WORDS[rng.usize(..WORDS.len())].to_owned(),
        is_last: index + 1 == count,
        ..Piece::default()
    };
    let pieces = (0..count).map(piece).collect();
    let usage = Usage { prompt_tokens: Some(rng.usize(1..99)), completion_tokens: Some(count), ..Usage::default() };
    let reason = if rng.bool() { FinishReason::Length } else { FinishReason::EndToken };
    Answer { pieces, end: End { reason, usage, ..End::default() }, ..Answer::default() }
}

#[test]
fn what_a_writer_writes_the_decoder_reads() {
    let mut rng = Rng::with_seed(1);
    for (dialect, round) in
        DIALECTS.into_iter().flat_map(|name| (0..200).map(move |round| (name.parse().unwrap(), round)))
    {
        let (answer, fails) = (random_answer(&mut rng), round % 4 == 3);
        let outgoing = Outgoing::new(dialect, &plain_request(), None, round % 2 == 1).unwrap();
        let Call { mut writer, stream, .. } = serve(dialect, &outgoing);
        let bytes = if stream {
            let pieces = answer.pieces.iter().map(|piece| {
                Event::Piece(Piece { text: piece.text.clone(), is_last: piece.is_last && !fails, ..Piece::default() })
            });
            let events = [Event::Start(Start::default())]
                .into_iter()
                .chain(pieces)
                .chain((!fails).then(|| Event::End(answer.end.clone())));
            let records = Vec::from_iter(events.flat_map(|event| writer.event(0, event)));
            let Some(last) =
                (if fails { writer.failure(&Error::new(ErrorKind::Failed, "snap")) } else { Some(writer.end()) })
            else {
                continue;
            };
            [records, last].concat().concat()
        } else {
            writer.whole(vec![answer.clone()]).body.into()
        };

        let (mut decoder, mut pieces) = (Decoder::new(rng.bool().then_some(dialect)), Vec::new());
        let result = bytes.chunks(rng.usize(1..40)).try_for_each(|part| decoder.push(part, &mut pieces));
        let result = result.and_then(|()| decoder.finish(&mut pieces));
        assert_eq!(
            String::from_iter(pieces.into_iter().map(|piece| piece.text)),
            outgoing.echo + &answer.text(),
            "{dialect}"
        );
        assert_eq!(
            result.map_err(|error| error.summary().ends_with("snap")),
            if fails && stream { Err(true) } else { Ok(()) }
        );
        let end = End::from(decoder.outcome().clone());
        if !fails && matches!(dialect, Dialect::Tgi | Dialect::Lmi | Dialect::OpenAi) {
            assert_eq!(
                (end.reason, end.usage.completion_tokens),
                (answer.end.reason, answer.end.usage.completion_tokens)
            );
        }
        assert!(end.usage.prompt_tokens.is_none_or(|count| Some(count) == answer.end.usage.prompt_tokens));
    }
}

#[test]
fn a_setting_arrives_or_is_refused_by_name() {
    type Change = fn(&mut Request);
    let changes: [(&str, Change, &str); 22] = [
        ("max_tokens", |it| it.max_tokens = Some(7), "tgi lmi lmi-outputs jumpstart openai"),
        ("max_length", |it| it.max_length = Some(7), ""),
        ("temperature", |it| it.sampling.temperature = Some(0.7), "tgi lmi lmi-outputs jumpstart openai"),
        ("temperature", |it| it.sampling.temperature = Some(0.0), "tgi lmi lmi-outputs jumpstart openai"),
        ("top_k", |it| it.sampling.top_k = Some(5), "tgi lmi lmi-outputs openai"),
        ("top_p", |it| it.sampling.top_p = Some(0.9), "tgi lmi lmi-outputs jumpstart openai"),
        ("min_p", |it| it.sampling.min_p = Some(0.1), "lmi openai"),
        ("typical_p", |it| it.sampling.typical_p = Some(0.9), "tgi"),
        ("seed", |it| it.sampling.seed = Some(3), "tgi lmi lmi-outputs openai"),
        ("repetition_penalty", |it| it.sampling.repetition_penalty = Some(1.1), "tgi lmi lmi-outputs openai"),
        ("frequency_penalty", |it| it.sampling.frequency_penalty = 0.5, "lmi openai"),
        ("frequency_penalty", |it| it.sampling.share_penalty = 0.5, "tgi"),
        ("presence_penalty", |it| it.sampling.presence_penalty = 0.5, "lmi openai"),
        ("logit_bias", |it| it.sampling.logit_bias = [(3, 1.5)].into(), "openai"),
        ("min_tokens", |it| it.min_tokens = 2, "openai"),
        ("ignore_eos", |it| it.ignore_eos = true, "lmi openai"),
        ("truncate", |it| it.truncate = Some(9), "tgi openai"),
        ("echo", |it| it.echo = true, ""),
        ("cache_salt", |it| it.cache_salt = Some("s".to_owned()), "openai"),
        ("response_format", |it| it.constraint = Some(Constraint::Grammar("root ::= [a]".to_owned())), "openai"),
        ("response_format", |it| it.constraint = Some(Constraint::Regex("a+".to_owned())), "tgi openai"),
        ("response_format", |it| it.constraint = Some(Constraint::JsonSchema(json!({"type": "array"}))), "tgi openai"),
    ];
    for (dialect, (name, change, takers)) in
        DIALECTS.into_iter().flat_map(|dialect| changes.map(|change| (dialect, change)))
    {
        let mut request = Request::new(Prompt::Text("Oh".to_owned()));
        request.sampling.temperature = None;
        change(&mut request);
        let outgoing = Outgoing::new(dialect.parse().unwrap(), &request, None, true);
        if !takers.split(' ').any(|taker| taker == dialect) {
            assert!(outgoing.unwrap_err().message().contains(name), "{dialect} {name}");
            continue;
        }
        let arrived = serve(dialect.parse().unwrap(), &outgoing.unwrap()).requests.remove(0);
        let mut again = arrived.clone();
        change(&mut again);
        assert_eq!(
            (&again, arrived.sampling.is_greedy()),
            (&arrived, request.sampling.is_greedy()),
            "{dialect} {name}"
        );
    }
}

#[test]
fn a_chat_with_tools_goes_there_and_back() {
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{\"n\":1}"}});
    let cut_off = json!({"id": "d", "type": "function", "function": {"name": "f", "arguments": "{\"n"}});
    let allowed = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "f"}}]});
    let body = json!({
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call, cut_off]}],
        "tools": [{"type": "function", "function": {"name": "f"}}], "parallel_tool_calls": false,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        "chat_template_kwargs": {"enable_thinking": false}, "logprobs": true, "top_logprobs": 1, "stop": "x",
    });
    let request = Body::parse(Route::Chat, None, body.to_string().as_bytes())
        .unwrap()
        .read(Context::default())
        .ok()
        .unwrap()
        .requests
        .remove(0);
    let mut call = serve(Dialect::OpenAi, &Outgoing::new(Dialect::OpenAi, &request, None, true).unwrap());
    assert_eq!(call.requests, [request]);

    let top = vec![Candidate { id: 0, bytes: vec![0xc3], special: false, logprob: -0.25 }];
    let piece = Piece {
        reasoning: "Hm".to_owned(),
        tool_calls: vec![ToolCall {
            index: 0,
            id: "c".to_owned(),
            name: "f".to_owned(),
            arguments: "{".to_owned(),
            ..ToolCall::default()
        }],
        token: Token { bytes: b"{".into(), logprob: Some(-0.5), top, ..Token::default() },
        ..Piece::default()
    };
    let mut pieces = Vec::new();
    Decoder::new(None).push(&call.writer.event(0, Event::Piece(piece.clone()))[0], &mut pieces).unwrap();
    assert_eq!(pieces, [piece]);
}

#[test]
fn a_converse_reply_is_read_back_however_its_bytes_are_cut() {
    let mut rng = Rng::with_seed(2);
    let request = Request::new(Prompt::Chat(vec![Message::new("user", "Oh")]));
    for round in 0..200 {
        let (mut answer, route) = (random_answer(&mut rng), [Route::Converse, Route::ConverseStream][round % 2]);
        let call = ToolCall {
            id: "c".to_owned(),
            name: "f".to_owned(),
            arguments: r#"{"é":1}"#.to_owned(),
            ..ToolCall::default()
        };
        answer.pieces.insert(0, Piece { reasoning: "Hm\n".to_owned(), text: "So".to_owned(), ..Piece::default() });
        answer.pieces.last_mut().unwrap().tool_calls.push(call.clone());
        let outgoing = Outgoing::new(Dialect::Converse, &request, None, route == Route::ConverseStream).unwrap();
        let body = Body::parse(route, Some(outgoing.content_type), &outgoing.body).unwrap();
        let Call { mut writer, stream, requests, .. } = body.read(Context::default()).ok().unwrap();
        assert_eq!(requests[0].prompt, request.prompt);
        let bytes = if stream {
            let pieces = answer.pieces.iter().cloned().map(Event::Piece);
            let events =
                [Event::Start(Start::default())].into_iter().chain(pieces).chain([Event::End(answer.end.clone())]);
            let records = Vec::from_iter(events.flat_map(|event| writer.event(0, event)));
            [records, writer.end()].concat().concat()
        } else {
            writer.whole(vec![answer.clone()]).body.into()
        };

        let (mut decoder, mut pieces) = (Decoder::new(rng.bool().then_some(Dialect::Converse)), Vec::new());
        bytes.chunks(rng.usize(1..40)).try_for_each(|part| decoder.push(part, &mut pieces)).unwrap();
        decoder.finish(&mut pieces).unwrap();
        let joined = |part: fn(&Piece) -> &str| String::from_iter(pieces.iter().map(part));
        assert_eq!((joined(|it| &it.reasoning), joined(|it| &it.text)), ("Hm\n".to_owned(), answer.text()));
        let parts = Vec::from_iter(pieces.iter().flat_map(|piece| &piece.tool_calls));
        let arguments = String::from_iter(parts.iter().map(|part| part.arguments.as_str()));
        assert_eq!((&parts[0].id, &parts[0].name, arguments), (&call.id, &call.name, call.arguments.clone()));
        assert_eq!(End::from(decoder.outcome().clone()).usage, answer.end.usage);
    }
}
