//! What no real model shows of embeddings, rerank and images: the order of labels, and what a caller sends.

use serde_json::{Value, json};
use tailrace_core::{Answer, EmbedOptions, End, ImageSource, Label, Prompt, Request, Task};
use tailrace_wire::{Batch, Body, Call, Context, Dialect, Outgoing, Route};

fn read(route: Route, body: &Value, context: Context<'_>) -> Call {
    Body::parse(route, None, body.to_string().as_bytes()).unwrap().read(context).map_err(|(_, error)| error).unwrap()
}

#[test]
fn a_classifier_in_teis_place_lists_its_labels_best_first() {
    let mut context = Context::default();
    (context.classifies, context.profile.dialect) = (true, Dialect::Tei);
    let labels = [("bad", 0.25), ("good", 0.75)];
    let labels = labels.map(|(name, probability)| Label { name: name.to_owned(), probability }).into();
    let answer = Answer { end: End { labels, ..End::default() }, ..Answer::default() };
    let best_first = json!([{"label": "good", "score": 0.75}, {"label": "bad", "score": 0.25}]);
    for (inputs, expected) in [(json!(["a", "b"]), best_first.clone()), (json!([["a"]]), json!([best_first]))] {
        let mut call = read(Route::Invocations, &json!({"inputs": inputs}), context);
        let reply = call.writer.whole(vec![answer.clone(); call.requests.len()]);
        assert_eq!(serde_json::from_slice::<Value>(&reply.body).unwrap(), expected);
    }
}

#[test]
fn a_batch_ends_where_the_query_the_settings_or_its_room_do() {
    let request = |prompt, task| {
        let mut request = Request::new(prompt);
        request.task = task;
        request
    };
    let embed = |bytes, dimensions| {
        request(Prompt::Text("a".repeat(bytes)), Task::Embed(EmbedOptions { dimensions, ..EmbedOptions::default() }))
    };
    let rerank = |query: &str| request(Prompt::Pair(query.to_owned(), "d".to_owned()), Task::Rerank);
    for (requests, expected) in [
        (vec![embed(1, None); 70], vec![32, 32, 6]),
        (vec![embed(1, None), embed(1, Some(4)), embed(1, Some(4))], vec![1, 2]),
        (vec![embed(2 << 20, None), embed(600_000, None), embed(400_000, None), embed(100_000, None)], vec![1, 2, 1]),
        (vec![rerank("a"), rerank("a"), rerank("b"), embed(1, None)], vec![2, 1, 1]),
    ] {
        let batches = Batch::split(Dialect::Tei, &requests);
        assert_eq!(Vec::from_iter(batches.iter().map(|batch| batch.requests.len())), expected);
    }
}

#[test]
fn tei_is_not_sent_what_it_would_pass_over() {
    for (field, value, cause) in [
        ("adapter_id", json!("tuned"), "an adapter"),
        ("truncate_prompt_tokens", json!(5), "`truncate_prompt_tokens`"),
        ("add_special_tokens", json!(false), "`add_special_tokens`"),
    ] {
        let requests = read(Route::Embeddings, &json!({"input": "a", field: value}), Context::default()).requests;
        let error = Batch::split(Dialect::Tei, &requests)[0].outgoing(None).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[test]
fn images_keep_their_places_among_a_messages_texts() {
    let text = |text| json!({"type": "text", "text": text});
    let image = |url| json!({"type": "image_url", "image_url": {"url": url}});
    let (jpeg, far) = ("data:image/jpeg;base64,/9j/4A==", "https://example.com/a.png");
    let content = [text("é"), text("b"), image("DATA:;base64,/9j/\n4A"), image(far), text("c")];
    let body = json!({"messages": [{"role": "user", "content": content}]});
    let request = read(Route::Chat, &body, Context::default()).requests.remove(0);
    let Prompt::Chat(messages) = &request.prompt else { panic!("{request:?}") };
    let images = Vec::from_iter(messages[0].images.iter().map(|image| (image.offset, image.source.clone())));
    assert_eq!(messages[0].content, "é\nbc");
    assert_eq!(images, [(4, ImageSource::Bytes([0xff, 0xd8, 0xff, 0xe0].into())), (4, ImageSource::Url(far.into()))]);

    let sent = Outgoing::new(Dialect::OpenAi, &request, None, false).unwrap().body;
    let sent: Value = serde_json::from_slice(&sent).unwrap();
    assert_eq!(sent["messages"][0]["content"], json!([text("é\nb"), image(jpeg), image(far), text("c")]));
}
