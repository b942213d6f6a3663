use serde_json::Map;
use std::sync::Arc;

use tailrace_checkpoint::TextFiles;
use tailrace_core::{Answer, ErrorKind, Piece, Prompt, filled};

use super::*;
use crate::reply::{ReplyParser, ThinkMarkers};

const END: &str = "<|end|>";
const MARKERS: [&str; 7] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"];
const THINK: ThinkMarkers = ThinkMarkers::ALL[0];

/// Real vocabularies have their markers in each of these ways.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Markers {
    SpelledOut,
    Added,
    Special,
}

const ALL_MARKERS: [Markers; 3] = [Markers::SpelledOut, Markers::Added, Markers::Special];

/// A token for each ASCII character, and a few that straddle the edge of a marker.
struct Model {
    tokens: Vec<String>,
    text: Text,
    compiler: Compiler,
}

impl Model {
    fn new(markers: Markers) -> Self {
        let characters = ('\t'..='\n').chain(' '..='~').map(String::from);
        let mut tokens = Vec::from_iter(characters.chain([">\n", "{\"", "\"}"].map(String::from)));
        let byte_level = |token: &String| token.replace('\t', "ĉ").replace('\n', "Ċ").replace(' ', "Ġ");
        let vocabulary = Map::from_iter(tokens.iter().enumerate().map(|(id, token)| (byte_level(token), id.into())));
        let mut added = Vec::new();
        for token in [END].into_iter().chain(MARKERS.into_iter().filter(|_| markers != Markers::SpelledOut)) {
            let special = token == END || markers == Markers::Special;
            added.push(json!({
                "id": tokens.len(), "content": token, "special": special,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }));
            tokens.push(token.to_owned());
        }
        let tokenizer = json!({
            "added_tokens": added,
            "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        });
        let special_tokens = [("eos_token".to_owned(), END.to_owned())].into();
        let files = TextFiles { tokenizer: tokenizer.to_string(), special_tokens, ..TextFiles::default() };
        let text = Text::new(files).unwrap();
        Self { compiler: Compiler::new(&text, tokens.len()).unwrap(), tokens, text }
    }

    /// The answer, if the grammar lets the model write `wish` and end there, and it passes the check.
    fn write(&self, request: &Request, layout: Layout, wish: &str) -> Result<Answer, Option<Error>> {
        let (mut matcher, check) = compile(&self.compiler, &self.text, request, &layout, &Caller::new(&Arc::new(())))?;
        let (mut parser, mut piece) = (ReplyParser::new(layout, request), Piece::default());
        let mut rest = &*format!("{wish}{END}");
        loop {
            let fitting = (0..).zip(&self.tokens).filter(|(_, token)| rest.starts_with(*token));
            let mut fitting = Vec::from_iter(fitting);
            fitting.sort_by_key(|(_, token)| std::cmp::Reverse(token.len()));
            let allowed = matcher.allowed(|| fitting[0].0)?;
            let (id, token) = fitting.into_iter().find(|(id, _)| allowed.is_allowed(*id)).ok_or(None)?;
            if token == END {
                break;
            }
            matcher.accept(id)?;
            if !self.text.is_special(id) || parser.wants(token.as_bytes()) {
                parser.push(token, true, false, &mut piece);
            }
            rest = &rest[token.len()..];
        }
        parser.push("", true, true, &mut piece);
        let answer = filled!(Answer { pieces: vec![piece] });
        check.run(&answer)?;
        Ok(answer)
    }

    /// `reasoning|text|calls`, or `None` if the grammar rules the wish out.
    fn parts(&self, request: &Request, layout: Layout, wish: &str) -> Option<String> {
        let answer = self.write(request, layout, wish).map_err(|error| assert_eq!(error, None, "{wish}")).ok()?;
        let calls = Vec::from_iter(answer.tool_calls().iter().map(|call| format!("{}{}", call.name, call.arguments)));
        Some(format!("{}|{}|{}", answer.reasoning(), answer.text(), calls.join(" ")))
    }
}

fn constrained(constraint: Constraint) -> Request {
    let mut request = Request::new(Prompt::Text(String::new()));
    request.constraint = Some(constraint);
    request
}

fn city() -> Value {
    json!({"properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": false})
}

/// `f` is strict and `g` is not. Both take a city.
fn with_tools(choice: ToolChoice) -> Request {
    let tool = |name: &str| json!({"function": {"name": name, "parameters": city(), "strict": name == "f"}});
    let mut request = Request::new(Prompt::Text(String::new()));
    request.chat.tools = vec![tool("f"), tool("g")];
    request.chat.tool_choice = choice;
    request
}

const FORMS: [CallForm; 4] = [CallForm::Hermes, CallForm::Llama, CallForm::MistralList, CallForm::MistralNamed];
const OSLO: &str = r#"{"city": "Oslo"}"#;
const TOWN: &str = r#"{"town": 7}"#;

fn call(form: CallForm, name: &str, arguments: &str) -> String {
    match form {
        CallForm::Hermes => format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>"),
        CallForm::Llama => format!(r#"{{"name": "{name}", "parameters": {arguments}}}"#),
        CallForm::MistralList => format!(r#"[TOOL_CALLS][{{"name": "{name}", "arguments": {arguments}}}]"#),
        CallForm::MistralNamed => format!("[TOOL_CALLS]{name}[ARGS]{arguments}"),
    }
}

fn for_each_form(check: impl Fn(&Model, CallForm, Layout)) {
    for model in ALL_MARKERS.map(Model::new) {
        for form in FORMS {
            check(&model, form, Layout { reasoning: Reasoning::Maybe(THINK), call_form: Some(form) });
        }
    }
}

#[test]
fn a_strict_call_once_begun_fits_its_schema() {
    for_each_form(|model, form, layout| {
        let parts = |wish: &str| model.parts(&with_tools(ToolChoice::Auto), layout, wish);
        assert_eq!(parts("1 < 2, [a] {b}").unwrap(), "|1 < 2, [a] {b}|");
        assert_eq!(parts(r#"{"name": "Ann"}"#).unwrap(), r#"|{"name": "Ann"}|"#);
        assert_eq!(parts(&call(form, "f", OSLO)).unwrap(), format!("||f{OSLO}"));
        assert_eq!(parts(&call(form, "g", TOWN)).unwrap(), format!("||g{TOWN}"));
        assert_eq!(parts(&call(form, "f", TOWN)), None, "{form:?}");
        let thought = format!("<think>Or {}?</think>\n\n", call(CallForm::Llama, "f", TOWN));
        assert!(parts(&(thought.clone() + &call(form, "f", OSLO))).unwrap().ends_with(&format!("?||f{OSLO}")));
        assert_eq!(parts(&(thought + &call(form, "f", TOWN))), None, "{form:?}");
        if form == CallForm::Llama {
            let typed = |arguments| format!(r#"{{"type": "function", "name": "f", "parameters": {arguments}}}"#);
            assert_eq!((parts(&typed(OSLO)), parts(&typed(TOWN))), (Some(format!("||f{OSLO}")), None));
        } else {
            assert_eq!(parts(&format!("Well.\n{}", call(form, "f", OSLO))).unwrap(), format!("|Well.|f{OSLO}"));
            assert_eq!(parts(&format!("Well.\n{}", call(form, "f", TOWN))), None, "{form:?}");
        }
    });
}

#[test]
fn only_the_allowed_tools_can_be_called() {
    for_each_form(|model, form, layout| {
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let mut request = with_tools(choice);
            request.chat.allowed_tools = Some(vec!["g".to_owned()]);
            assert_eq!(model.parts(&request, layout, &call(form, "g", OSLO)).unwrap(), format!("||g{OSLO}"));
            assert_eq!(model.parts(&request, layout, &call(form, "f", OSLO)), None, "{form:?}");
        }
    });
}

#[test]
fn tools_beside_a_schema_give_a_call_or_an_answer_that_fits() {
    for_each_form(|model, form, layout| {
        let mut request = with_tools(ToolChoice::Auto);
        request.constraint = Some(Constraint::JsonSchema(json!({"required": ["name"], "type": "object"})));
        let parts = |wish: &str| model.parts(&request, layout, wish);
        assert_eq!(parts(&call(form, "g", OSLO)).unwrap(), format!("||g{OSLO}"));
        for answer in [r#"{"name": "f"}"#, r#"{"name": "<tool_call>{}"}"#] {
            assert_eq!(parts(answer).unwrap(), format!("|{answer}|"));
        }
        assert_eq!([parts("Hello"), parts(OSLO)], [None, None]);
    });
}

#[test]
fn a_model_reasons_and_is_then_held() {
    for_each_form(|model, form, layout| {
        let parts = |wish: String| model.parts(&with_tools(ToolChoice::Required), layout, &wish);
        let expected = format!("A <b>.||g{OSLO}");
        assert_eq!(parts(format!("<think>\nA <b>.\n</think>\n\n{}", call(form, "g", OSLO))), Some(expected));
        assert_eq!(parts(call(form, "g", OSLO)).unwrap(), format!("||g{OSLO}"));
        assert_eq!([parts("<think>a</think>No".into()), parts("<think>a".into())], [None, None]);
    });
    for model in ALL_MARKERS.map(Model::new) {
        let request = constrained(Constraint::Regex(" (yes|no)".to_owned()));
        let parts = |reasoning, wish| model.parts(&request, Layout { reasoning, call_form: None }, wish);
        assert_eq!(parts(Reasoning::Begun(THINK), "Hm\n</think>\n\n yes").unwrap(), "Hm| yes|");
        assert_eq!(parts(Reasoning::Begun(THINK), "Hm</think> maybe"), None);
        assert_eq!(parts(Reasoning::Never, "<think>Hm</think> yes"), None);
    }
}

#[test]
fn a_grammar_pushes_no_model_into_reasoning() {
    let model = Model::new(Markers::Added);
    let layout = Layout { reasoning: Reasoning::Maybe(THINK), call_form: None };
    let request = constrained(Constraint::Choice(vec!["a".to_owned()]));
    let (mut matcher, _) =
        compile(&model.compiler, &model.text, &request, &layout, &Caller::new(&Arc::new(()))).unwrap();
    let id = |token| model.text.id_of(token).unwrap();
    assert_eq!(matcher.allowed(|| id("b")).unwrap().to_list(), [id("a")]);
}

/// Each row has answers that pass, that the grammar rules out, and that fail only once they are finished.
#[test]
fn a_schema_is_enforced_as_far_as_a_grammar_can_and_then_checked() {
    let variant = |tag: &str| json!({"type": "object", "properties": {"t": {"const": tag}, "x": {"$ref": "#"}}});
    let union = json!({
        "$defs": {"a": variant("a"), "b": variant("b")},
        "discriminator": {"propertyName": "t"},
        "oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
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
    let model = Model::new(Markers::SpelledOut);
    for (schema, good, ruled_out, invalid) in rows {
        let request = constrained(Constraint::JsonSchema(schema.clone()));
        let outcomes = [(good, Ok(())), (ruled_out, Err(None)), (invalid, Err(Some(ErrorKind::InvalidOutput)))];
        for (wish, expected) in outcomes.iter().flat_map(|(all, expected)| all.iter().map(move |it| (it, expected))) {
            let outcome = model.write(&request, Layout::default(), wish).map(drop);
            assert_eq!(&outcome.clone().map_err(|it| it.map(|it| it.kind())), expected, "{schema} {wish} {outcome:?}");
        }
    }
}

#[test]
fn references_that_fan_out_or_loop_cannot_keep_a_check_going() {
    let model = Model::new(Markers::SpelledOut);
    let link = |index: usize| {
        (format!("a{index}"), json!({"anyOf": vec![json!({"$ref": format!("#/$defs/a{}", index + 1)}); 2]}))
    };
    let fan = Map::from_iter((0..60).map(link).chain([("a60".to_owned(), json!({"type": "null"}))]));
    let looping = json!({"a0": {"allOf": [{"$ref": "#/$defs/a0"}]}});
    for definitions in [fan.into(), looping] {
        let schema = json!({"$defs": definitions, "type": "integer", "not": {"$ref": "#/$defs/a0"}});
        if let Err(error) = model.write(&constrained(Constraint::JsonSchema(schema)), Layout::default(), "1") {
            let error = error.unwrap();
            assert!(error.message().contains("too tangled") || error.kind() == ErrorKind::InvalidOutput, "{error}");
        }
    }
}

#[test]
fn a_large_schema_works_or_is_refused_by_its_limit() {
    let model = Model::new(Markers::SpelledOut);
    let write = |count: usize, are_required: bool, wish: &str| {
        let names = Vec::from_iter((0..count).map(|index| format!("p{index}")));
        let properties = Map::from_iter(names.iter().map(|name| (name.clone(), json!({"type": "integer"}))));
        let schema = json!({"type": "object", "properties": properties, "required": &names[..count * usize::from(are_required)]});
        model.write(&constrained(Constraint::JsonSchema(schema)), Layout::default(), wish)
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
    let model = Model::new(Markers::SpelledOut);
    let fits = |source: &str, wish| {
        model.parts(&constrained(Constraint::Grammar(source.to_owned())), Layout::default(), wish).is_some()
    };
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
        let error = model.write(&constrained(Constraint::Grammar(source.to_owned())), Layout::default(), "");
        assert!(error.unwrap_err().unwrap().message().contains(cause), "{cause}");
    }
}
