use serde_json::Map;
use tailrace_core::{ErrorKind, Message, Prompt};

use super::*;
use crate::syntax::testing::{Markup, Model};

fn model() -> Model {
    Model::new("{{ messages[0].content }}{{ '<think>' if opens }}", Markup::Added)
}

fn constrained(constraint: Constraint) -> Request {
    let mut request = Request::new(Prompt::Text("Q".to_owned()));
    request.constraint = Some(constraint);
    request
}

fn in_chat(constraint: Constraint) -> Request {
    let mut request = constrained(constraint);
    request.prompt = Prompt::Chat(vec![Message::new("user", "Q")]);
    request
}

#[test]
fn a_model_reasons_and_is_then_held() {
    let mut request = in_chat(Constraint::Regex(" (yes|no)".to_owned()));
    request.chat.variables.insert("opens".to_owned(), true.into());
    assert_eq!(model().parts(&request, "Hm\n</think>\n\n yes").unwrap(), "Hm| yes|");
    assert_eq!(model().parts(&request, "Hm</think> maybe"), None);
    request.chat.variables.insert("enable_thinking".to_owned(), false.into());
    assert_eq!(model().parts(&request, "<think>Hm</think> yes"), None);
}

#[test]
fn a_grammar_pushes_no_model_into_reasoning() {
    let (model, request) = (model(), in_chat(Constraint::Choice(vec!["a".to_owned()])));
    let (mut matcher, _) = model.compile(&request).unwrap();
    let id = |token| model.text.id_of(token).unwrap();
    assert_eq!(matcher.allowed(|| id("b")).unwrap().to_list(), [id("a")]);
}

/// Each row has answers that pass, that the grammar rules out, and that fail only once they are finished.
#[test]
fn a_schema_is_enforced_as_far_as_a_grammar_can_and_then_checked() {
    let variant = |tag: &str| json!({"type": "object", "properties": {"t": {"const": tag}, "x": {"$ref": "#"}}});
    let union = json!({
        "$defs": {"a": variant("a"), "b<T>": variant("b")},
        "discriminator": {"propertyName": "t"},
        "oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b%3CT%3E"}],
    });
    let keyed = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}});
    let mut by_enum = keyed(json!({"$ref": "#/$defs/key"}));
    by_enum["$defs"] = json!({"key": {"enum": ["a", "b"]}});
    let string = |keyword: &str, value: &str| json!({"type": "string", keyword: value});
    let set = |items| json!({"type": "array", "uniqueItems": true, "items": items});
    let uuid = |version| format!("\"01234567-89ab-{version}def-8123-456789abcdef\"");
    type Answers<'a> = &'a [&'a str];
    let rows: [(Value, Answers<'_>, Answers<'_>, Answers<'_>); 16] = [
        (set(json!({"type": "integer"})), &["[1, 2]"], &["[true]"], &["[1, 1]"]),
        (set(json!({"enum": ["a", "b"]})), &["[]", r#"["b", "a"]"#], &[r#"["a", "a"]"#], &[]),
        (by_enum, &["{}", r#"{"a": 1, "b": 2}"#], &[r#"{"c": 1}"#, r#"{"a": true}"#], &[]),
        (keyed(json!({"pattern": "^x"})), &[r#"{"xy": 1}"#], &[r#"{"y": 1}"#, r#"{"x": true}"#], &[]),
        (keyed(json!({"maxLength": 1})), &[r#"{"x": 1}"#], &[r#"{"xy": 1}"#], &[]),
        (keyed(json!({"format": "uuid"})), &[&format!("{{{}: 1}}", uuid(4))], &[r#"{"user": 1}"#], &[]),
        (keyed(json!({"format": "date"})), &[r#"{"2027-01-31": 1}"#], &[r#"{"2027-13-01": 1}"#], &[]),
        (keyed(json!({"not": {"const": "y"}})), &[r#"{"x": 1}"#], &[], &[r#"{"y": 1}"#]),
        (string("format", "uuid4"), &[&uuid(4)], &[&uuid(1), "\"a\""], &[]),
        (string("format", "path"), &["\"a/b\""], &["1"], &[]),
        (string("format", "base64"), &["\"aGk=\""], &["\"aGk\""], &[]),
        (string("format", "json-pointer"), &["\"/a\""], &[], &["\"a\""]),
        (string("pattern", r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"), &["\"-1.5\""], &["\"x\""], &["\"-.\""]),
        (string("pattern", r"^(?=.*\d)[a-z\d]{3}$"), &["\"a1b\""], &["\"abc\""], &[]),
        (union, &[r#"{"t": "a", "x": {"t": "b"}}"#], &["{}"], &[]),
        (json!({"type": "integer", "not": {"const": 3}}), &["4"], &["true"], &["3"]),
    ];
    let model = model();
    for (schema, good, ruled_out, invalid) in rows {
        let request = constrained(Constraint::JsonSchema(schema.clone()));
        let outcomes = [(good, Ok(())), (ruled_out, Err(None)), (invalid, Err(Some(ErrorKind::InvalidOutput)))];
        for (wish, expected) in outcomes.iter().flat_map(|(all, expected)| all.iter().map(move |it| (it, expected))) {
            let outcome = model.write(&request, wish).map(drop);
            assert_eq!(&outcome.clone().map_err(|it| it.map(|it| it.kind())), expected, "{schema} {wish} {outcome:?}");
        }
    }
}

#[test]
fn references_that_fan_out_or_loop_cannot_keep_a_check_going() {
    let model = model();
    let link = |index: usize| {
        (format!("a{index}"), json!({"anyOf": vec![json!({"$ref": format!("#/$defs/a{}", index + 1)}); 2]}))
    };
    let fan = Map::from_iter((0..60).map(link).chain([("a60".to_owned(), json!({"type": "null"}))]));
    let looping = json!({"a0": {"allOf": [{"$ref": "#/$defs/a0"}]}});
    for definitions in [fan.into(), looping] {
        let schema = json!({"$defs": definitions, "type": "integer", "not": {"$ref": "#/$defs/a0"}});
        if let Err(error) = model.write(&constrained(Constraint::JsonSchema(schema)), "1") {
            let error = error.unwrap();
            assert!(error.message().contains("too tangled") || error.kind() == ErrorKind::InvalidOutput, "{error}");
        }
    }
}

#[test]
fn a_large_schema_works_or_is_refused_by_its_limit() {
    let model = model();
    let write = |count: usize, are_required: bool, wish: &str| {
        let names = Vec::from_iter((0..count).map(|index| format!("p{index}")));
        let properties = Map::from_iter(names.iter().map(|name| (name.clone(), json!({"type": "integer"}))));
        let schema = json!({"type": "object", "properties": properties, "required": &names[..count * usize::from(are_required)]});
        model.write(&constrained(Constraint::JsonSchema(schema)), wish)
    };
    assert!(write(510, false, r#"{"p0": 1, "p1": 2, "p509": 3}"#).is_ok());
    assert!(write(2_001, false, "").unwrap_err().unwrap().message().ends_with("the limit is 2000"));
    assert!(write(16_000, true, "").unwrap_err().unwrap().message().ends_with("the limit is 10000"));
}

#[test]
fn gbnf_and_lark_hold_an_answer() {
    let list = r#"
        # A list of words and lists.
        root ::= "[" ws (item ("," ws item)*)? "]"
        item ::= word | root
        word ::= [a-z\x41-] [^\[\], ]{0,2} "s"
        ws   ::= | " "
    "#;
    let lark = "start: \"(\" start? \")\"";
    let model = model();
    let fits = |source: &str, wish| model.parts(&constrained(Constraint::Grammar(source.to_owned())), wish).is_some();
    assert_eq!(
        ["[]", "[as, [A1s,-sss], []]", "[a]", "[as", "[abcds]"].map(|it| fits(list, it)),
        [true, true, false, false, false]
    );
    assert_eq!(["(())", "(()"].map(|wish| fits(lark, wish)), [true, false]);
    for (source, cause) in [
        ("root ::= \"a\"\nnext ::= (\"b\"", "line 2 of the grammar needs a closing parenthesis"),
        ("root ::= missing", "no rule `missing`"),
        ("other ::= \"a\"", "no rule `root`"),
        (&format!("root ::= {}", "(".repeat(100_000)), "128 levels"),
    ] {
        let error = model.write(&constrained(Constraint::Grammar(source.to_owned())), "");
        assert!(error.unwrap_err().unwrap().message().contains(cause), "{cause}");
    }
}
