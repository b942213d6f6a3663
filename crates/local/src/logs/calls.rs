use std::ops::RangeInclusive;

use serde_json::{Value, json};
use tailrace_aws::ENDPOINTS_NAMESPACE;
use tailrace_wire::sagemaker::ACCOUNT;

use super::{Event, Store, Stream, entries};
use crate::input::Input;
use crate::protocol::Fault;

const PAGING: [&str; 2] = ["nextToken", "limit"];
const MAX_EVENTS: u64 = 10_000;

pub(crate) fn call(store: &Store, region: &str, action: &str, input: &Input<'_>) -> Option<Result<Value, Fault>> {
    Some(match action {
        "DescribeLogGroups" => describe_groups(store, region, input),
        "DescribeLogStreams" => describe_streams(store, input),
        "GetLogEvents" => get_events(store, input),
        "FilterLogEvents" => filter_events(store, input),
        _ => return None,
    })
}

fn absent(what: &str) -> Fault {
    Fault::new(400, "ResourceNotFoundException", format!("The specified log {what} does not exist."))
}

fn text_or_empty<'a>(input: &Input<'a>, key: &str) -> Result<&'a str, Fault> {
    input.at(key).maybe(Input::text).map(Option::unwrap_or_default)
}

/// Those of the group that the request's prefix or list of names allows.
fn streams(store: &Store, input: &Input<'_>) -> Result<Vec<Stream>, Fault> {
    let group = input.at(if input.at("logGroupIdentifier").is_given() { "logGroupIdentifier" } else { "logGroupName" });
    let endpoint = group.text()?.split_once(ENDPOINTS_NAMESPACE).and_then(|(_, rest)| rest.strip_prefix('/'));
    let streams = endpoint.and_then(|endpoint| store.streams(endpoint));
    let (prefix, names) = (text_or_empty(input, "logStreamNamePrefix")?, input.at("logStreamNames").list(0..=100)?);
    let is_wanted = |it: &Stream| {
        it.name.starts_with(prefix) && (names.is_empty() || names.iter().any(|name| *name.value == it.name))
    };
    Ok(streams.ok_or_else(|| absent("group"))?.into_iter().filter(is_wanted).collect())
}

fn span(input: &Input<'_>) -> Result<RangeInclusive<u64>, Fault> {
    let time = |key| input.at(key).maybe(|it| it.integer(0..=u64::MAX));
    Ok(time("startTime")?.unwrap_or(0)..=time("endTime")?.unwrap_or(u64::MAX))
}

fn shown((_, time, text): &Event) -> Value {
    json!({"timestamp": time, "message": text, "ingestionTime": time})
}

fn describe_groups(store: &Store, region: &str, input: &Input<'_>) -> Result<Value, Fault> {
    let (prefix, part) = (text_or_empty(input, "logGroupNamePrefix")?, text_or_empty(input, "logGroupNamePattern")?);
    let names = entries(&store.folder).map(|endpoint| format!("{ENDPOINTS_NAMESPACE}/{endpoint}"));
    let mut names = Vec::from_iter(names.filter(|name| name.starts_with(prefix) && name.contains(part)));
    names.sort();
    let (page, next) = input.page(PAGING, [50, 50], names)?;
    let group =
        |name| json!({"arn": format!("arn:aws:logs:{region}:{ACCOUNT}:log-group:{name}:*"), "logGroupName": name});
    Ok(json!({"logGroups": Vec::from_iter(page.into_iter().map(group)), "nextToken": next}))
}

fn describe_streams(store: &Store, input: &Input<'_>) -> Result<Value, Fault> {
    let mut streams = streams(store, input)?;
    match input.at("orderBy").maybe(|it| it.one_of(&["LogStreamName", "LastEventTime"]))? {
        Some("LastEventTime") => streams.sort_by_cached_key(Stream::last_written),
        _ => streams.sort_by(|a, b| a.name.cmp(&b.name)),
    }
    if input.value["descending"] == true {
        streams.reverse();
    }
    let (page, next) = input.page(PAGING, [50, 50], streams)?;
    let stream = |it: &Stream| json!({"logStreamName": it.name, "creationTime": it.created, "lastEventTimestamp": it.last_written()});
    Ok(json!({"logStreams": Vec::from_iter(page.iter().map(stream)), "nextToken": next}))
}

/// A token is a direction and an event's number. At either end the same one comes back, which is how clients know it.
fn get_events(store: &Store, input: &Input<'_>) -> Result<Value, Fault> {
    let (name, span) = (input.at("logStreamName").text()?, span(input)?);
    let mut events =
        streams(store, input)?.iter().find(|stream| stream.name == name).ok_or_else(|| absent("stream"))?.events();
    events.retain(|(_, time, _)| span.contains(time));
    let limit = input.at("limit").maybe(|it| it.integer(1..=MAX_EVENTS))?.unwrap_or(MAX_EVENTS) as usize;
    let token = input.at("nextToken").maybe(|token| {
        let parsed =
            token.text()?.split_once('/').and_then(|(way, number)| Some((way == "f", number.parse::<u64>().ok()?)));
        parsed.ok_or_else(|| token.must("be a token from an earlier reply"))
    })?;
    let past_last = events.last().map_or(0, |(number, ..)| number + 1);
    let (is_forward, from) =
        token.unwrap_or(if input.value["startFromHead"] == true { (true, 0) } else { (false, past_last) });
    let (before, after) = events.split_at(events.partition_point(|(number, ..)| *number < from));
    let page =
        if is_forward { &after[..limit.min(after.len())] } else { &before[before.len().saturating_sub(limit)..] };
    Ok(json!({
        "events": Vec::from_iter(page.iter().map(shown)),
        "nextForwardToken": format!("f/{}", page.last().map_or(from, |(number, ..)| number + 1)),
        "nextBackwardToken": format!("b/{}", page.first().map_or(from, |(number, ..)| *number)),
    }))
}

fn filter_events(store: &Store, input: &Input<'_>) -> Result<Value, Fault> {
    let (pattern, span) = (text_or_empty(input, "filterPattern")?, span(input)?);
    // Every second piece is a phrase in quotes.
    let pieces = pattern.split('"').enumerate();
    let terms =
        pieces.flat_map(|(index, piece)| if index % 2 == 1 { vec![piece] } else { piece.split_whitespace().collect() });
    if pattern.split_whitespace().any(|word| word.starts_with(['{', '[', '%', '?', '-'])) {
        return Err(Fault::unsupported("a filterPattern of more than words and quoted phrases"));
    }
    let (terms, streams) = (Vec::from_iter(terms), streams(store, input)?);
    let limit = input.at("limit").maybe(|it| it.integer(1..=MAX_EVENTS))?.unwrap_or(MAX_EVENTS) as usize;
    // An event's id sorts by time, and is also the token for those after it.
    let (after, mut page) = (text_or_empty(input, "nextToken")?, Vec::new());
    for stream in &streams {
        let is_wanted = |(_, time, text): &Event| span.contains(time) && terms.iter().all(|term| text.contains(term));
        let with_id = |event: Event| (format!("{:015}/{}/{:012}", event.1, stream.name, event.0), &stream.name, event);
        page.extend(stream.events().into_iter().filter(is_wanted).map(with_id).filter(|(id, ..)| id.as_str() > after));
        page.sort();
        page.truncate(limit);
    }
    let event = |(id, stream, event): &(String, &String, Event)| {
        let mut shown = shown(event);
        (shown["logStreamName"], shown["eventId"]) = (json!(stream), json!(id));
        shown
    };
    // The SageMaker SDK prints only a page that has a token.
    let next = page.last().map(|(id, ..)| id);
    Ok(json!({"events": Vec::from_iter(page.iter().map(event)), "searchedLogStreams": [], "nextToken": next}))
}
