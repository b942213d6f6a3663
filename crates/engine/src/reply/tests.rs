use serde_json::json;
use tailrace_core::{Answer, Prompt, filled};

use super::*;

const THINK: ThinkMarkers = ThinkMarkers::ALL[0];

fn parser(reasoning: Reasoning, form: CallForm, stop: &[&str]) -> ReplyParser {
    let mut request = Request::new(Prompt::Text(String::new()));
    request.chat.tools = vec![json!({"function": {"name": "f"}})];
    request.stop = stop.iter().map(|&stop| stop.to_owned()).collect();
    ReplyParser::new(Layout { reasoning, call_form: Some(form) }, &request)
}

/// Reasoning, text, and each call as `name arguments`. Every way to cut `output` must give the same.
#[track_caller]
fn split(reasoning: Reasoning, form: CallForm, output: &str) -> (String, String, Vec<String>) {
    let parts = |chunks: &[&str]| {
        let mut parser = parser(reasoning, form, &[]);
        let mut pieces = vec![Piece::default(); chunks.len()];
        for (at, piece) in pieces.iter_mut().enumerate() {
            parser.push(chunks[at], true, at + 1 == chunks.len(), piece);
        }
        let answer = filled!(Answer { pieces });
        assert!(answer.tool_calls().iter().enumerate().all(|(index, call)| call.index == index && call.id.len() == 9));
        (
            answer.reasoning(),
            answer.text(),
            Vec::from_iter(answer.tool_calls().iter().map(|call| format!("{} {}", call.name, call.arguments))),
        )
    };
    let whole = parts(&[output]);
    for (at, _) in output.char_indices() {
        assert_eq!(parts(&[&output[..at], &output[at..], ""]), whole, "cut at {at}");
    }
    assert_eq!(parts(&Vec::from_iter(output.split_inclusive(|_| true))), whole);
    whole
}

#[test]
fn calls_come_out_whole_wherever_they_are_cut() {
    for arguments in [r#"{"n": 42}"#, r#"{"a": {"b": [1]}}"#, "{}", r#"{"s": "é}\"</tool_call> \\", "name": "g"}"#] {
        let object = |key| format!(r#"{{"name": "f", "{key}": {arguments}}}"#);
        let (call, other) = (object("arguments"), object("parameters"));
        for (form, output, text) in [
            (
                CallForm::Hermes,
                format!("Look <b>:\n<tool_call>\n{call}\n</tool_call>\n<tool_call>{call}</tool_call>\n"),
                "Look <b>:",
            ),
            (CallForm::Hermes, format!(r#"<tool_call>{{"arguments": {arguments} , "name": "f"}} {call}"#), ""),
            (CallForm::Hermes, format!("<tool_call>[{call}]</tool_call><tool_call>\n[{call}]\n</tool_call>"), ""),
            (CallForm::Hermes, format!("<tool_call>[{call}, {call}]</tool_call>]"), "]"),
            (CallForm::Llama, format!("<|python_tag|>[{other}, {other}]"), ""),
            (CallForm::Llama, format!(" {other}; {other}"), ""),
            (CallForm::Llama, format!("Well.<|python_tag|>{other}{other}"), "Well."),
            (CallForm::MistralList, format!("[1] [TOOL_CALLS] [{call}, {call}]"), "[1]"),
            (CallForm::MistralNamed, format!("[TOOL_CALLS]f[ARGS]{arguments}[TOOL_CALLS]f{arguments}"), ""),
        ] {
            assert_eq!(
                split(Reasoning::Never, form, &output),
                (String::new(), text.to_owned(), vec![format!("f {arguments}"); 2])
            );
        }
    }
}

#[test]
fn odd_calls_lose_nothing() {
    let hermes = |output| {
        let (_, text, calls) = split(Reasoning::Never, CallForm::Hermes, output);
        [text].into_iter().chain(calls).collect::<Vec<_>>().join("|")
    };
    assert_eq!(hermes(r#"<tool_call>{"name": "f"}</tool_call> Done. "#), "Done. |f {}");
    assert_eq!(hermes(r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}"#), r#"|f {"n": 1}"#);
    assert_eq!(hermes(r#"<tool_call>{"name": "f", "arguments": {"n": 1} </tool_call>"#), r#"|f {"n": 1}"#);
    assert_eq!(hermes(r#"<tool_call>{"name": "f", "arguments": {"n"#), r#"|f {"n"#);
    assert_eq!(hermes("<tool_call>{\"name\": \"f\"}</tool_call>\n[1] See"), "[1] See|f {}");
    assert_eq!(hermes(r#"<tool_call>{"nam": 1}</tool_call>"#), r#"{"nam": 1}"#);
    assert_eq!(hermes("<tool_call>no</tool_call> 1 <tool"), "no 1 <tool");
    let person = r#"{"name": "Ann", "parameters": {}} "#;
    assert_eq!(split(Reasoning::Never, CallForm::Llama, person), (String::new(), person.to_owned(), Vec::new()));
}

#[test]
fn a_calls_id_is_no_part_of_its_name() {
    let (mut parser, mut piece) = (parser(Reasoning::Never, CallForm::MistralNamed, &[]), Piece::default());
    for token in ["[TOOL_CALLS]", "f", "[CALL_ID]", "a1b2c3d4e", "[ARGS]", "{}"] {
        if !token.starts_with('[') || parser.wants(token.as_bytes()) {
            parser.push(token, true, false, &mut piece);
        }
    }
    assert_eq!((piece.tool_calls[0].name.as_str(), piece.text.as_str()), ("f", ""));
}

#[test]
fn reasoning_is_kept_apart() {
    for (reasoning, output, thought, text) in [
        (Reasoning::Maybe(THINK), "\n<think>\nIs 1 < 2?\n</think>\n\nYes. <think>", "Is 1 < 2?", "Yes. <think>"),
        (Reasoning::Maybe(THINK), "<think>\n\n</think>\n\n", "", ""),
        (Reasoning::Maybe(THINK), " <thin", "", " <thin"),
        (Reasoning::Begun(THINK), "Hm</think>No", "Hm", "No"),
        (Reasoning::Begun(THINK), "Cut </th", "Cut </th", ""),
        (Reasoning::Maybe(ThinkMarkers::ALL[1]), "[THINK]Two and two.[/THINK]Four.", "Two and two.", "Four."),
        (Reasoning::Never, "<think>a</think>", "", "<think>a</think>"),
    ] {
        assert_eq!(split(reasoning, CallForm::Hermes, output), (thought.to_owned(), text.to_owned(), Vec::new()));
    }
}

#[test]
fn stop_strings_apply_to_the_answer_alone() {
    let (mut parser, mut piece) = (parser(Reasoning::Maybe(THINK), CallForm::Hermes, &["two", "\n"]), Piece::default());
    let tokens = ["<think>", "two\n", "two", "</think>", "\n\n", "Four", " or tw", "o.", "No"];
    let stop = tokens.iter().find_map(|token| parser.push(token, true, false, &mut piece));
    assert_eq!((stop.as_deref(), piece.reasoning.as_str(), piece.text.as_str()), (Some("two"), "two\ntwo", "Four or "));
}

#[test]
fn a_stop_string_does_not_cut_a_call() {
    let mut parser = parser(Reasoning::Never, CallForm::Hermes, &["Os", "}", "\n"]);
    let mut piece = Piece::default();
    let tokens = ["<tool_call>", "\n{\"name\": \"f\", ", "\"arguments\": {\"city\": \"Os", "lo\"}}\n", "</tool_call>"];
    assert_eq!(tokens.iter().find_map(|token| parser.push(token, true, false, &mut piece)), None);
    assert_eq!(String::from_iter(piece.tool_calls.iter().map(|call| &*call.arguments)), r#"{"city": "Oslo"}"#);
}
