use serde_json::json;
use tailrace_core::Answer;

use super::*;

/// Reasoning, text, and each call as `name arguments`. Every way to cut `output` must give the same.
#[track_caller]
fn split(reasoning: Reasoning, form: CallForm, output: &str) -> (String, String, Vec<String>) {
    let mut chat = ChatOptions::default();
    chat.tools = vec![json!({"function": {"name": "f"}})];
    let parts = |chunks: &[&str]| {
        let mut splitter = Splitter::new(reasoning, Some(form), &chat);
        let mut pieces = vec![Piece::default(); chunks.len()];
        pieces.iter_mut().enumerate().for_each(|(at, piece)| splitter.push(chunks[at], at + 1 == chunks.len(), piece));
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
    let (mut splitter, mut piece) =
        (Splitter::new(Reasoning::Never, Some(CallForm::MistralNamed), &ChatOptions::default()), Piece::default());
    for token in ["[TOOL_CALLS]", "f", "[CALL_ID]", "a1b2c3d4e", "[ARGS]", "{}"] {
        if !token.starts_with('[') || splitter.wants(token.as_bytes()) {
            splitter.push(token, false, &mut piece);
        }
    }
    assert_eq!((piece.tool_calls[0].name.as_str(), piece.text.as_str()), ("f", ""));
}

#[test]
fn reasoning_is_kept_apart() {
    for (reasoning, output, thought, text) in [
        (Reasoning::Maybe, "\n<think>\nIs 1 < 2?\n</think>\n\nYes. <think>", "Is 1 < 2?", "Yes. <think>"),
        (Reasoning::Maybe, "<think>\n\n</think>\n\n", "", ""),
        (Reasoning::Maybe, " <thin", "", " <thin"),
        (Reasoning::Begun, "Hm</think>No", "Hm", "No"),
        (Reasoning::Begun, "Cut </th", "Cut </th", ""),
        (Reasoning::Never, "<think>a</think>", "", "<think>a</think>"),
    ] {
        assert_eq!(split(reasoning, CallForm::Hermes, output), (thought.to_owned(), text.to_owned(), Vec::new()));
    }
}
