//! What models write beside the letter of their syntax. `syntax::tests` has each syntax as its template writes it.

use std::time::Instant;

use serde_json::json;
use tailrace_core::{Constraint, Message, Prompt};

use super::*;
use crate::syntax::testing::{Markup, Model, parse, summary};
use crate::syntax::tests::model_of;

/// Each case is a reply, and its `reasoning|text|calls`.
#[track_caller]
fn check(shape: &str, cases: &[(&str, &str)]) {
    let (model, request) = model_of(shape, Markup::Added);
    for (reply, expected) in cases {
        assert_eq!(model.read(&request, reply).as_ref().map(summary).as_deref(), Some(*expected), "{reply}");
    }
}

#[test]
fn odd_objects_lose_nothing() {
    let quoted = r#"{"s":"é}\"</tool_call> \\","name":"g"}"#;
    check(
        "an object in tags",
        &[
            (&format!(r#"<tool_call>{{"arguments": {quoted} , "name": "f"}}"#), &format!("||f{quoted}")),
            (r#"<tool_call>[{"name": "f"}, {"name": "g"}]</tool_call>]"#, "|]|f{} g{}"),
            (r#"<tool_call>{"name": "f"} {"name": "g"}"#, "||f{} g{}"),
            (r#"<tool_call>{"name": "other"}</tool_call> Done. "#, "|Done. |other{}"),
            (r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}"#, r#"||f{"n":1}"#),
            (r#"<tool_call>{"name": "f", "arguments": {"n": 1} </tool_call>"#, r#"||f{"n":1}"#),
            (r#"<tool_call>{"name": "f", "arguments": {"n"#, r#"||f{"n"#),
            ("<tool_call>{\"name\": \"f\"}</tool_call>\n[1] See", "|[1] See|f{}"),
            (r#"<tool_call>{"nam": 1}</tool_call>"#, r#"|<tool_call>{"nam": 1}</tool_call>|"#),
            ("<tool_call>no</tool_call> 1 <tool", "|<tool_call>no</tool_call> 1 <tool|"),
            ("Well. <tool_call>\n", "|Well. |"),
        ],
    );
    check("a name, an id and JSON", &[(r#"[CALLS]f[ARGS]{"n": 1}[CALLS] g[ARGS] {}"#, r#"||f{"n":1} g{}"#)]);
}

#[test]
fn the_schema_decides_what_a_value_between_tags_is() {
    let (model, mut request) = model_of("function tags", Markup::Added);
    for (schema, written, expected) in [
        (json!({"type": "string"}), "\n5\n", r#""5""#),
        (json!({"type": "string"}), "\n\n\tx\n\n", r#""\n\tx\n""#),
        (json!({"type": "string"}), "\"x\"", r#""\"x\"""#),
        (json!({"type": "string"}), "\n\n", r#""""#),
        (json!({"enum": ["true"]}), "\ntrue\n", r#""true""#),
        (json!({"type": "integer"}), "\n5\n", "5"),
        (json!({"type": "integer"}), "\nfive\n", r#""five""#),
        (json!({"type": "boolean"}), "\nTrue\n", "true"),
        (json!({"type": "object"}), "\n{'a': [None, \"it's\"]}\n", r#"{"a":[null,"it's"]}"#),
        (json!({"type": ["string", "null"]}), "\nnull\n", "null"),
        (json!({"type": ["string", "null"]}), "\n5\n", r#""5""#),
        (json!({"anyOf": [{"type": "string"}, {"type": "number"}]}), "\n5\n", "5"),
        (json!({"$ref": "#/properties/k"}), "\n[5]\n", "[5]"),
        (json!({}), "\nNone\n", r#""None""#),
    ] {
        request.chat.tools[0]["function"]["parameters"] = json!({"properties": {"k": schema}});
        let reply = format!("<tool_call>\n<function=f>\n<parameter=k>{written}</parameter>\n</function>\n</tool_call>");
        assert_eq!(summary(&model.read(&request, &reply).unwrap()), format!(r#"||f{{"k":{expected}}}"#), "{schema}");
    }
}

#[test]
fn tags_that_are_left_out_or_cut_off_lose_nothing() {
    check(
        "function tags",
        &[
            ("<tool_call><function=g></tool_call><tool_call><function=g></function>Done", "|Done|g{} g{}"),
            ("<tool_call>\n<function=f>\n<parameter=code>\nab", r#"||f{"code": "ab"#),
            ("<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=", r#"||f{"n": 1"#),
        ],
    );
}

#[test]
fn python_becomes_json() {
    for (arguments, expected) in [
        (r#"a='it\'s', b="\x41\u00e9\U0001F642\d""#, r#"{"a":"it's","b":"Aé🙂\\d"}"#),
        ("a = (1, -2.5e3, .5,), b={'k': None, 2: False},", r#"{"a":[1,-2500.0,0.5],"b":{"k":null,"2":false}}"#),
        ("a=\"\"\"x \"y\"\nz\"\"\", b='', c=Oslo", r#"{"a":"x \"y\"\nz","b":"","c":"Oslo"}"#),
        ("a='don't say 'no', ever', b=1", r#"{"a":"don't say 'no', ever","b":1}"#),
    ] {
        check("Python", &[(&format!("<|from|>[f({arguments})]<|to|>"), &format!("||f{expected}"))]);
    }
}

#[test]
fn python_calls_may_stand_on_lines_of_their_own() {
    let model = Model::new("{{ tools }}{{ messages[0].content }}{# <function_calls> #}", Markup::Added);
    let (_, request) = model_of("Python", Markup::Added);
    let reply = "<function_calls>f(id='5')\ng()</function_calls>";
    assert_eq!(summary(&model.read(&request, reply).unwrap()), r#"||f{"id":"5"} g{}"#);
}

#[test]
fn text_that_spells_a_special_token_opens_no_call() {
    let (model, request) = model_of("key tags", Markup::Special);
    let layout = model.layout(&request).unwrap();
    let spelled = |text: &str| Vec::from_iter(text.chars().map(Symbol::Char));
    let quoted = "<tool_call>g</tool_call>";
    assert_eq!(summary(&parse(&layout, &request, [&spelled(quoted)[..]])), format!("|{quoted}|"));
    let call = [
        model.symbols("<tool_call>f<arg_key>code</arg_key><arg_value>"),
        spelled("</arg_value>"),
        model.symbols("</arg_value></tool_call>"),
    ];
    assert_eq!(summary(&parse(&layout, &request, call.iter().map(Vec::as_slice))), r#"||f{"code":"</arg_value>"}"#);
}

#[test]
fn a_string_is_streamed_before_it_ends() {
    for (shape, start) in [
        ("function tags", "<tool_call>\n<function=f>\n<parameter=code>\nOs"),
        ("Python", "<|from|>[f(code='Os"),
        ("Gemma", "<|tool_call>call:f{code:<|\"|>Os"),
    ] {
        let (model, request) = model_of(shape, Markup::Special);
        let answer = parse(&model.layout(&request).unwrap(), &request, [&model.symbols(start)[..], &[]]);
        assert_eq!(answer.pieces[0].tool_calls[0].arguments, r#"{"code": "Os"#);
    }
}

#[test]
fn an_answer_in_json_is_streamed_once_it_cannot_be_a_call() {
    let model = Model::new("{% for m in messages %}{{ m.content }}{% endfor %}", Markup::Added);
    let (_, mut request) = model_of("Python", Markup::Added);
    let mut first_text = |constraint, start| {
        request.constraint = constraint;
        parse(&model.layout(&request).unwrap(), &request, [&model.symbols(start)[..], &[]]).pieces.remove(0).text
    };
    for (constraint, start) in
        [(None, r#"{"name": "Ann", "a"#), (Some(Constraint::JsonSchema(json!({}))), r#"{"a": 1"#)]
    {
        assert_eq!(first_text(constraint, start), start);
    }
    assert_eq!(first_text(None, r#"{"a": 1"#), "");
}

#[test]
fn reasoning_is_kept_apart() {
    let request = Request::new(Prompt::Chat(vec![Message::new("user", "Q")]));
    for (prompt, reply, expected) in [
        ("{# </think> #}", "\n<think>\nIs 1 < 2?\n</think>\n\nYes. <think>", "Is 1 < 2?|Yes. <think>|"),
        ("{# </think> #}", "<think>\n\n</think>\n\n", "||"),
        ("{# </think> #}", "</think>\n\nYes. </think>", "|Yes. </think>|"),
        ("{# </think> #}", " <thin", "| <thin|"),
        ("<think>", "Hm</think>No", "Hm|No|"),
        ("<think>", "Cut </th", "Cut </th||"),
        ("{# [THINK] [/THINK] #}", "[THINK]Two and two.[/THINK]Four.", "Two and two.|Four.|"),
        ("{# <|channel> <channel|> #}", "<|channel>thought\nHm.\n<channel|>Four.", "Hm.|Four.|"),
        ("", "<think>a</think>", "|<think>a</think>|"),
    ] {
        let model = Model::new(&format!("{{{{ messages[0].content }}}}{prompt}"), Markup::Added);
        assert_eq!(summary(&model.read(&request, reply).unwrap()), expected);
    }
}

#[test]
fn stop_strings_apply_to_the_text_alone() {
    let (model, mut request) = model_of("an object in tags", Markup::Added);
    request.stop = ["two", "\n", "}"].map(str::to_owned).into();
    let read = |reply: &str| summary(&model.read(&request, reply).unwrap());
    assert_eq!(read("<think>two\ntwo</think>\n\nFour or two.No"), "two\ntwo|Four or |");
    assert_eq!(read("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"two\": 2}}\n</tool_call>"), r#"||f{"two":2}"#);
}

#[test]
fn the_time_is_linear_in_the_length_of_the_reply() {
    for (shape, start, repeated) in [
        ("an object in tags", "", " "),
        ("an object in tags", "<tool_call>", "\n"),
        ("an object in tags", "<tool_call>{\"a\": ", "["),
        ("function tags", "<tool_call>\n<function=", "a"),
        ("function tags", "<tool_call>\n<function=f>\n<parameter=on>", "\n</paramete"),
        ("Python", "<|from|>[f(code='", "' "),
        ("Gemma", "<|tool_call>call:f{", "a"),
    ] {
        let (model, request) = model_of(shape, Markup::SpelledOut);
        let layout = model.layout(&request).unwrap();
        let seconds = |len: usize| {
            let symbols = model.symbols(&format!("{start}{}", repeated.repeat(len / repeated.len())));
            let time = |_| {
                let began = Instant::now();
                parse(&layout, &request, symbols.chunks(1));
                began.elapsed().as_secs_f64()
            };
            (0..3).map(time).fold(f64::MAX, f64::min)
        };
        // Quadratic time would make the ratio 400.
        let ratio = seconds(20_000) / seconds(1_000);
        assert!(ratio < 120.0, "{start}{repeated}: {ratio}");
    }
}
