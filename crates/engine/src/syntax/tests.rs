//! One small template for each shape of call, with what its model writes. The parser and the grammar get only the template.

use serde_json::{Value, json};
use tailrace_core::{Constraint, Message, Prompt, Request, ToolChoice};

use super::testing::{Markup, Model, summary};

struct Shape {
    name: &'static str,
    /// What the template writes for the calls `cs` of a message.
    calls: &'static str,
    /// A reply that calls `f` with [`ARGUMENTS`], and then `g` with none.
    reply: &'static str,
    /// A call of `f` whose `n` is no integer.
    misfit: &'static str,
}

const ARGUMENTS: &str = r#"{"code":"  a < b\n","id":"5","n":5,"on":[true]}"#;

const SHAPES: [Shape; 12] = [
    Shape {
        name: "an object in tags",
        calls: "{% for c in cs %}{{ '\n<tool_call>\n' ~ c.function | tojson ~ '\n</tool_call>' }}{% endfor %}",
        reply: concat!(
            "<tool_call>\n",
            r#"{"name": "f", "arguments": {"code": "  a < b\n", "id": "5", "n": 5, "on": [true]}}"#,
            "\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>",
        ),
        misfit: "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": \"x\"}}\n</tool_call>",
    },
    Shape {
        name: "a list of objects with ids",
        calls: r#"[CALLS][{% for c in cs %}{"tool": "{{ c.function.name }}", "with": {{ c.function.arguments | tojson }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]"#,
        reply: concat!(
            r#"[CALLS][{"tool": "f", "with": {"code": "  a < b\n", "id": "5", "n": 5, "on": [true]}, "id": "a1"}, "#,
            r#"{"tool": "g", "with": {}, "id": "b2"}]"#,
        ),
        misfit: r#"[CALLS][{"tool": "f", "with": {"n": "x"}, "id": "a1"}]"#,
    },
    Shape {
        name: "a name, an id and JSON",
        calls: "{% for c in cs %}[CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        reply: r#"[CALLS]f[CALL_ID]a1[ARGS]{"code": "  a < b\n", "id": "5", "n": 5, "on": [true]}[CALLS]g[CALL_ID]b2[ARGS]{}"#,
        misfit: r#"[CALLS]f[CALL_ID]a1[ARGS]{"n": "x"}"#,
    },
    Shape {
        name: "a name within an id",
        calls: "<|calls|>{% for c in cs %}<|one|>{{ c.id }}<|with|>{{ c.function.arguments | tojson }}<|done|>{% endfor %}<|over|>",
        reply: concat!(
            r#"<|calls|><|one|>functions.f:7<|with|>{"code": "  a < b\n", "id": "5", "n": 5, "on": [true]}<|done|>"#,
            "<|one|>functions.g:8<|with|>{}<|done|><|over|>",
        ),
        misfit: r#"<|calls|><|one|>functions.f:0<|with|>{"n": "x"}<|done|><|over|>"#,
    },
    Shape {
        name: "JSON that the template takes as text",
        calls: "{% for c in cs %}{{ '<|run|>' + c.function.name + '\n```\n' + c.function.arguments + '\n```' }}{% endfor %}",
        reply: "<|run|>f\n```\n{\"code\": \"  a < b\\n\", \"id\": \"5\", \"n\": 5, \"on\": [true]}\n```<|run|>g\n```\n{}\n```",
        misfit: "<|run|>f\n```\n{\"n\": \"x\"}\n```",
    },
    Shape {
        name: "function tags",
        calls: "{% for c in cs %}{{ '<tool_call>\n<function=' ~ c.function.name ~ '>\n' }}{% for k, v in c.function.arguments | items %}\
            {{ '<parameter=' ~ k ~ '>\n' ~ bare(v) ~ '\n</parameter>\n' }}{% endfor %}{{ '</function>\n</tool_call>' }}{% endfor %}",
        reply: "<tool_call>\n<function=f>\n<parameter=code>\n  a < b\n\n</parameter>\n<parameter=id>\n5\n</parameter>\n\
            <parameter=n>\n5\n</parameter>\n<parameter=on>\n[true]\n</parameter>\n</function>\n</tool_call>\
            <tool_call>\n<function=g>\n</function>\n</tool_call>",
        misfit: "<tool_call>\n<function=f>\n<parameter=n>\nx\n</parameter>\n</function>\n</tool_call>",
    },
    Shape {
        name: "key tags",
        calls: "{% for c in cs %}<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}\
            <arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>{% endfor %}</tool_call>{% endfor %}",
        reply: "<tool_call>f<arg_key>code</arg_key><arg_value>  a < b\n</arg_value><arg_key>id</arg_key><arg_value>5</arg_value>\
            <arg_key>n</arg_key><arg_value>5</arg_value><arg_key>on</arg_key><arg_value>[true]</arg_value></tool_call>\
            <tool_call>g</tool_call>",
        misfit: "<tool_call>f<arg_key>n</arg_key><arg_value>x</arg_value></tool_call>",
    },
    Shape {
        name: "invoke tags with labels",
        calls: r#"<all_calls>{% for c in cs %}<invoke name="{{ c.function.name }}">{% for k, v in c.function.arguments | items %}<arg name="{{ k }}" text="{{ 'yes' if v is string else 'no' }}">{{ bare(v) }}</arg>{% endfor %}</invoke>{% endfor %}</all_calls>"#,
        reply: concat!(
            "<all_calls><invoke name=\"f\"><arg name=\"code\" text=\"yes\">  a < b\n</arg>",
            r#"<arg name="id" text="yes">5</arg><arg name="n" text="no">5</arg><arg name="on" text="no">[true]</arg>"#,
            r#"</invoke><invoke name="g"></invoke></all_calls>"#,
        ),
        misfit: r#"<all_calls><invoke name="f"><arg name="n" text="yes">5</arg></invoke></all_calls>"#,
    },
    Shape {
        name: "invoke tags with CDATA",
        calls: r#"{% for c in cs %}<call name="{{ c.function.name }}">{% for k, v in c.function.arguments | items %}<arg name="{{ k }}">{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}</arg>{% endfor %}</call>{% endfor %}"#,
        reply: concat!(
            "<call name=\"f\"><arg name=\"code\"><![CDATA[  a < b\n]]></arg>",
            r#"<arg name="id">5</arg><arg name="n">5</arg><arg name="on">[true]</arg></call><call name="g"></call>"#,
        ),
        misfit: r#"<call name="f"><arg name="n">x</arg></call>"#,
    },
    Shape {
        name: "Python",
        calls: "<|from|>[{% for c in cs %}{{ c.function.name }}({% for k, v in c.function.arguments | items %}\
            {{ k }}={{ v | tojson if v is string else v }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|to|>",
        reply: r#"<|from|>[f(code='  a < b\n', id="5", n=5, on=[True]), g()]<|to|>"#,
        misfit: r#"<|from|>[f(n="x")]<|to|>"#,
    },
    Shape {
        name: "Gemma",
        calls: r#"{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is sequence %}[{% for it in v %}{{ show(it) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{% for c in cs %}<|tool_call>call:{{ c.function.name }}{{ '{' }}{% for k, v in c.function.arguments | dictsort %}{{ k }}:{{ show(v) }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}<|tool_response>"#,
        reply: "<|tool_call>call:f{code:<|\"|>  a < b\n<|\"|>,id:<|\"|>5<|\"|>,n:5,on:[true]}<tool_call|><|tool_call>call:g{}<tool_call|>",
        misfit: "<|tool_call>call:f{n:<|\"|>x<|\"|>}<tool_call|>",
    },
    Shape {
        name: "a template that only names its marker",
        calls: "{# <|tool_call|> #}",
        reply: concat!(
            r#"<|tool_call|>[{"name": "f", "arguments": {"code": "  a < b\n", "id": "5", "n": 5, "on": [true]}}, "#,
            r#"{"name": "g", "arguments": {}}]"#,
        ),
        misfit: r#"<|tool_call|>[{"name": "f", "arguments": {"n": "x"}}]"#,
    },
];

const BARE_OBJECT: &str = r#"{% for c in cs[:1] %}{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}"#;

/// Its reasoning, its text and each call are a message of their own.
const CHANNELS: &str = "{{ tools }}{% for m in messages %}{% if m.role != 'assistant' %}<|start|>user<|message|>{{ m.content }}<|end|>\
    {% else %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}\
    {% for c in (m.tool_calls or [])[:1] %}<|start|>assistant to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>\
    {{ c.function.arguments | tojson }}<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endfor %}\
    {% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}{# <|constrain|> #}";

/// As [`CHANNELS`], in a syntax that must be inferred.
const RECIPIENTS: &str = "{{ tools }}{% for m in messages %}{% if m.role != 'assistant' %}<|start|>user<|body|>{{ m.content }}<|eos|>\
    {% else %}{% if m.reasoning %}<|start|>me to=self<|body|>{{ m.reasoning }}<|more|>{% endif %}\
    {% for c in m.tool_calls or [] %}<|start|>me to={{ c.function.name }}<|body|>{{ c.function.arguments | tojson }}\
    {{ '<|more|>' if not loop.last }}{% else %}<|start|>me to=user<|body|>{{ m.content }}{% endfor %}<|eos|>\
    {% endif %}{% endfor %}{{ '<|start|>me' if add_generation_prompt }}";

fn template(calls: &str) -> String {
    format!(
        "{{% macro bare(v) %}}{{{{ v if v is string else v | tojson }}}}{{% endmacro %}}{{{{ tools }}}}\
        {{% for m in messages %}}<|turn|>{{{{ m.role }}}}:\
        {{% if m.reasoning_content %}}<think>{{{{ m.reasoning_content }}}}</think>{{% endif %}}{{{{ m.content }}}}\
        {{% set cs = m.tool_calls %}}{{% if cs %}}{calls}{{% endif %}}<|eos|>{{% endfor %}}\
        {{{{ '<|turn|>assistant:' if add_generation_prompt }}}}"
    )
}

/// `f` is strict, and `g` is not.
fn with_tools(choice: ToolChoice) -> Request {
    let properties = json!({
        "code": {"type": "string"},
        "id": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "n": {"$ref": "#/$defs/count"},
        "on": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    });
    let definitions = json!({"count": {"type": "integer", "minimum": 0, "maximum": 99}});
    let schema =
        json!({"properties": properties, "required": ["n"], "additionalProperties": false, "$defs": definitions});
    let mut request = Request::new(Prompt::Chat(vec![Message::new("user", "Q")]));
    request.chat.tools = vec![
        json!({"function": {"name": "f", "parameters": schema, "strict": true}}),
        json!({"function": {"name": "g"}}),
    ];
    request.chat.tool_choice = choice;
    request
}

fn for_each_shape(check: impl Fn(&Model, &Shape)) {
    for shape in &SHAPES {
        for markup in Markup::ALL {
            println!("{}, with {markup:?} tags", shape.name);
            check(&Model::new(&template(shape.calls), markup), shape);
        }
    }
}

#[track_caller]
fn read(model: &Model, reply: &str) -> String {
    summary(&model.read(&with_tools(ToolChoice::Auto), reply).expect("the cut matters"))
}

#[test]
fn a_tool_may_have_many_arguments_that_refer_to_definitions() {
    let list = |n| (format!("k{n}"), json!({"type": "array", "items": {"$ref": format!("#/$defs/d{n}")}}));
    let record = |n| (format!("d{n}"), json!({"type": "object", "properties": {"v": {"const": n}}}));
    let [lists, records] = [Value::from_iter((0..150).map(list)), Value::from_iter((0..150).map(record))];
    let mut request = with_tools(ToolChoice::Required);
    request.chat.tools[0]["function"]["parameters"] = json!({"properties": lists, "$defs": records});
    for shape in &SHAPES {
        let compiled = Model::new(&template(shape.calls), Markup::Added).compile(&request);
        assert_eq!(compiled.err().map(|error| error.to_string()), None, "{}", shape.name);
    }
}

#[test]
fn calls_come_out_whole_wherever_they_are_cut() {
    for_each_shape(|model, shape| {
        let calls = format!("f{ARGUMENTS} g{{}}");
        assert_eq!(read(model, shape.reply), format!("||{calls}"));
        let reply = format!("<think>\nHm.\n</think>\n\nLook <b>:\n{}\n", shape.reply);
        assert_eq!(read(model, &reply), format!("Hm.|Look <b>:|{calls}"));
        assert_eq!(read(model, " 1 < 2, [a] {b} f(x) "), "| 1 < 2, [a] {b} f(x) |");
    });
}

#[test]
fn a_strict_call_once_begun_fits_its_schema() {
    for_each_shape(|model, shape| {
        let mut request = with_tools(ToolChoice::Auto);
        let parts = |wish: &str| model.parts(&request, wish);
        for text in ["1 < 2, [a] {b}", r#"{"name": "Ann"}"#] {
            assert_eq!(parts(text).unwrap(), format!("|{text}|"));
        }
        for (lead, parsed) in [("", "|"), ("Well.\n", "|Well."), ("<think>Hm</think>\n\n", "Hm|")] {
            assert_eq!(parts(&format!("{lead}{}", shape.reply)).unwrap(), format!("{parsed}|f{ARGUMENTS} g{{}}"));
            assert_eq!(parts(&format!("{lead}{}", shape.misfit)), None);
        }
        // The grammar that the other tool's strictness brings leaves this one free.
        request.chat.tools[0]["function"]["strict"] = false.into();
        request.chat.tools[1]["function"]["strict"] = true.into();
        assert!(model.parts(&request, shape.misfit).unwrap().starts_with(r#"||f{"n":""#));
    });
}

#[test]
fn the_grammar_and_the_parser_agree_on_where_cdata_ends() {
    for markup in Markup::ALL {
        let (model, request) = model_of("invoke tags with CDATA", markup);
        let call = |key: &str, value: &str| {
            format!(r#"<call name="f"><arg name="{key}">{value}</arg><arg name="n">5</arg></call>"#)
        };
        let parts = |key, value| model.parts(&request, &call(key, value));
        assert_eq!(parts("code", "<![CDATA[a"), None);
        assert_eq!(parts("code", "<![CDATA[a</arg>b]]>").unwrap(), r#"||f{"code":"a</arg>b","n":5}"#);
        // The limit of three characters is on the text inside.
        assert_eq!(parts("id", "<![CDATA[a<b]]>").unwrap(), r#"||f{"id":"a<b","n":5}"#);
        assert_eq!(parts("id", "<![CDATA[a<bc]]>"), None);
    }
}

#[test]
fn a_strict_call_that_is_unfinished_fails_unless_a_stop_token_has_cut_it_off() {
    let (model, request) = model_of("key tags", Markup::Added);
    let answer = model.read(&request, "<tool_call>f<arg_key>code</arg_key><arg_value>a").unwrap();
    let (_, check) = model.compile(&request).unwrap();
    assert!(check.run(&answer, false).unwrap_err().message().contains("`f` is unfinished JSON"));
    assert_eq!(check.run(&answer, true), Ok(()));
}

#[test]
fn a_demanded_call_is_all_that_can_be_written() {
    for_each_shape(|model, shape| {
        let mut request = with_tools(ToolChoice::Required);
        let reasoned = format!("<think>\nA <b>.\n</think>\n\n{}", shape.reply);
        assert_eq!(model.parts(&request, &reasoned).unwrap(), format!("A <b>.||f{ARGUMENTS} g{{}}"));
        for wish in ["No", "<think>a</think>No", "<think>a", shape.misfit] {
            assert_eq!(model.parts(&request, wish), None, "{wish}");
        }
        request.chat.at_most_one_call = true;
        assert_eq!(model.parts(&request, shape.reply), None);
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let mut request = with_tools(choice);
            request.chat.allowed_tools = Some(vec!["g".to_owned()]);
            assert_eq!(model.parts(&request, shape.reply), None);
        }
    });
}

#[test]
fn whatever_the_grammar_allows_is_a_call_that_fits() {
    let mut request = with_tools(ToolChoice::Named("f".to_owned()));
    request.chat.tools[0]["function"]["parameters"]["properties"]["unit"] = json!({"enum": ["m", "mm", 7, null]});
    let validator = jsonschema::validator_for(&request.chat.tools[0]["function"]["parameters"]).unwrap();
    let closings = ["\n</parameter>", "</arg_value>", "</arg>", "<|\"|>", "\"", "'"];
    for_each_shape(|model, _| {
        for seed in 0..12 {
            let answer = model.babble(&request, &closings, seed).unwrap();
            let [call] = &answer.tool_calls()[..] else { panic!("{}", summary(&answer)) };
            let arguments = serde_json::from_str::<Value>(&call.arguments);
            assert!(arguments.is_ok_and(|it| validator.is_valid(&it)), "{}", summary(&answer));
            assert_eq!((call.name.as_str(), answer.text().as_str()), ("f", ""));
        }
    });
}

#[test]
fn tools_beside_a_schema_give_a_call_or_an_answer_that_fits() {
    let mut request = with_tools(ToolChoice::Auto);
    request.constraint = Some(Constraint::JsonSchema(json!({"required": ["name"], "type": "object"})));
    let check = |model: &Model, reply: &str| {
        assert!(model.parts(&request, reply).unwrap().starts_with("||f{"));
        for answer in [r#"{"name": "f"}"#, r#"{"name": "<tool_call >{}"}"#] {
            assert_eq!(model.parts(&request, answer).unwrap(), format!("|{answer}|"));
        }
        assert_eq!([model.parts(&request, "Hello"), model.parts(&request, "{}")], [None, None]);
    };
    for_each_shape(|model, shape| check(model, shape.reply));
    check(&Model::new(&template(BARE_OBJECT), Markup::Special), r#"{"name": "f", "parameters": {"n": 1}}"#);
}

#[test]
fn a_call_without_a_marker_is_known_by_its_name() {
    for markup in Markup::ALL {
        let model = Model::new(&template(&format!("{BARE_OBJECT}{{# <|python_tag|> #}}")), markup);
        let parts = |wish: &str| model.parts(&with_tools(ToolChoice::Auto), wish);
        for (lead, head) in [("", ""), ("", r#""type": "function", "#), ("Well.<|python_tag|>", "")] {
            let call = |n| format!(r#"{lead}{{{head}"name": "f", "parameters": {{"n": {n}}}}}"#);
            assert_eq!(parts(&call("1")).unwrap(), format!(r#"|{}|f{{"n":1}}"#, &lead[..lead.len().min(5)]));
            assert_eq!(parts(&call("-1")), None);
        }
        let person = r#"{"name": "Ann", "parameters": {}} "#;
        assert_eq!((read(&model, person), parts(person)), (format!("|{person}|"), Some(format!("|{person}|"))));
        assert_eq!(read(&model, r#" {"name": "g", "parameters": {}}; {"name": "g"}"#), "||g{} g{}");
    }
}

#[test]
fn channels_part_reasoning_text_and_calls() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
    for markup in Markup::ALL {
        let model = Model::new(CHANNELS, markup);
        let check = |request: &Request, reply: &str, expected: &str| {
            assert_eq!(summary(&model.read(request, reply).unwrap()), expected, "{markup:?}");
            assert_eq!(model.parts(request, reply).as_deref(), Some(expected), "{markup:?}");
        };
        let mut request = with_tools(ToolChoice::Auto);
        check(&request, &format!("{thought}<|channel|>final<|message|>Four."), "Hm.|Four.|");
        for header in
            [" to=functions.f<|channel|>commentary json", "<|channel|>commentary to=functions.f <|constrain|>json"]
        {
            let call = |n| format!(r#"{header}<|message|>{{"n": {n}}}"#);
            check(&request, &format!("{thought}{}", call(1)), r#"Hm.||f{"n":1}"#);
            check(&request, &format!("{thought}{preamble}{}", call(1)), r#"Hm.|Wait.|f{"n":1}"#);
            check(&with_tools(ToolChoice::Required), &format!("{thought}{}", call(1)), r#"Hm.||f{"n":1}"#);
            assert_eq!(model.parts(&request, &format!("{thought}{}", call(-1))), None);
        }
        request.chat.tools.clear();
        request.constraint = Some(Constraint::JsonSchema(json!({"type": "array"})));
        check(&request, &format!("{thought}<|channel|>final<|message|>[1]"), "Hm.|[1]|");
        assert_eq!(model.parts(&request, &format!("{thought}<|channel|>final<|message|>1")), None);
    }
}

#[test]
fn messages_to_recipients_are_inferred() {
    for markup in Markup::ALL {
        let model = Model::new(RECIPIENTS, markup);
        for (rest, expected) in [
            (" to=user<|body|>Send it to=f now.", "Hm.|Send it to=f now.|"),
            (r#" to=f<|body|>{"n": 1}<|more|><|start|>me to=g<|body|>{}"#, r#"Hm.||f{"n":1} g{}"#),
        ] {
            let reply = format!(" to=self<|body|>Hm.<|more|><|start|>me{rest}");
            assert_eq!(read(&model, &reply), expected);
            assert_eq!(model.parts(&with_tools(ToolChoice::Auto), &reply).unwrap(), expected);
        }
    }
}

#[test]
fn a_header_that_the_prompt_lacks_is_not_demanded() {
    let template = "{{ tools }}{% for m in messages %}({{ m.role }} {{ m.content }}\
        {% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}){% endfor %}";
    let reply = "<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
    let parts = Model::new(template, Markup::Added).parts(&with_tools(ToolChoice::Required), reply);
    assert_eq!(parts.unwrap(), "||g{}");
}

#[test]
fn words_that_close_a_turn_are_no_text() {
    let template = "{{ tools }}{% for m in messages %}<|in|>{{ m.role }}<|sep|>{{ m.content }}<|out|>text<|sep|>\
        {% for c in m.tool_calls or [] %}<|in|>{{ c.function.name }}<|with|>{{ c.function.arguments | tojson }}<|out|>call<|sep|>\
        {% endfor %}<|out|>turn<|sep|><|eos|>{% endfor %}{{ '<|in|>assistant<|sep|>' if add_generation_prompt }}";
    for markup in Markup::ALL {
        let model = Model::new(template, markup);
        for (call, expected) in [("", "|Four.|"), ("<|in|>g<|with|>{}<|out|>call<|sep|>", "|Four.|g{}")] {
            let reply = format!("Four.<|out|>text<|sep|>{call}<|out|>turn<|sep|>");
            assert_eq!(read(&model, &reply), expected);
            // Spelled out, the start of a text's closing would bind the model to a call.
            if markup == Markup::Special || !call.is_empty() {
                assert_eq!(model.parts(&with_tools(ToolChoice::Auto), &reply).unwrap(), expected);
            }
        }
    }
}

#[test]
fn a_model_without_tools_is_taught_them_and_held_to_them() {
    // Like Gemma 3's, it knows only the user and the model, who take turns.
    let template = "{% for m in messages %}{{ raise_exception('roles') if m.role != ['user', 'assistant'][loop.index0 % 2] }}\
        <|turn|>{{ m.content }}<|eos|>{% endfor %}<|turn|>";
    let model = Model::new(template, Markup::Special);
    let mut request = with_tools(ToolChoice::Auto);
    request.chat.tools[0]["function"]["strict"] = false.into();
    assert_eq!(model.parts(&request, SHAPES[0].reply).unwrap(), format!("||f{ARGUMENTS} g{{}}"));
    assert_eq!(model.parts(&request, r#"{"name": "g", "arguments": {}}"#).unwrap(), "||g{}");
    assert_eq!(model.parts(&request, "No need.").unwrap(), "|No need.|");
    assert_eq!(model.parts(&request, SHAPES[0].misfit), None);

    let call = |name| json!({"id": name, "function": {"name": name, "arguments": {}}});
    let mut messages = ["system:S", "user:Q", "assistant:", "tool:R2", "tool:R1"]
        .map(|turn| turn.split_once(':').map(|(role, content)| Message::new(role, content)).unwrap());
    messages[2].extra.insert("tool_calls".to_owned(), json!([call("f"), call("g")]));
    for (index, id) in [(3, "g"), (4, "f")] {
        messages[index].extra.insert("tool_call_id".to_owned(), id.into());
    }
    request.prompt = Prompt::Chat(messages.into());
    let prompt = model.prompt(&request).unwrap();
    let [first, .., question, calls, results, ""] = Vec::from_iter(prompt.split("<|turn|>").skip(1))[..] else {
        panic!("{prompt}")
    };
    assert!(first.starts_with("S\n\n") && first.contains(r#""maximum":99"#) && question == "Q<|eos|>");
    assert_eq!(read(&model, calls), "||f{} g{}");
    assert_eq!(results, "<tool_response>\nR1\n</tool_response>\n\n<tool_response>\nR2\n</tool_response><|eos|>");
    request.chat.tool_choice = ToolChoice::None;
    assert!(model.prompt(&request).unwrap().starts_with("<|turn|>S\n\nQ<|eos|>"));
}

#[test]
fn earlier_calls_are_written_as_their_model_would() {
    let arguments: Value = serde_json::from_str(ARGUMENTS).unwrap();
    for_each_shape(|model, _| {
        let layout = model.layout(&with_tools(ToolChoice::Auto)).unwrap();
        let written = layout.call_syntax().unwrap().write([("f", &arguments), ("g", &json!({}))]);
        assert_eq!(read(model, &written), format!("||f{ARGUMENTS} g{{}}"));
    });
    let model =
        Model::new("{{ tools }}<|tool_list_start|>{% for m in messages %}({{ m.content }}){% endfor %}", Markup::Added);
    let mut messages = vec![Message::new("user", "Q"), Message::new("assistant", "")];
    messages[1]
        .extra
        .insert("tool_calls".to_owned(), json!([{"function": {"name": "f", "arguments": {"on": [true]}}}]));
    let mut request = with_tools(ToolChoice::Auto);
    request.prompt = Prompt::Chat(messages);
    assert!(model.prompt(&request).unwrap().ends_with("(Q)(<|tool_call_start|>[f(on=[True])]<|tool_call_end|>)"));
}

#[test]
fn a_result_is_put_in_tags_if_it_would_pass_for_the_users_words() {
    let mut request = with_tools(ToolChoice::Auto);
    request.prompt = Prompt::Chat(vec![Message::new("user", "Q"), Message::new("tool", "R")]);
    for (role, expected) in [("m.role", "(tool R)"), ("'user'", "(user <tool_response>\nR\n</tool_response>)")] {
        let template = "{{ tools }}<tool_call>{% for m in messages %}({{ ROLE }} {{ m.content }}){% endfor %}";
        let prompt = Model::new(&template.replace("ROLE", role), Markup::Added).prompt(&request).unwrap();
        assert!(prompt.ends_with(expected), "{prompt}");
    }
}

#[test]
fn tools_whose_calls_could_not_be_read_are_refused() {
    let nested = "{% for c in cs %}<call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}\
        <{{ k }}>{{ v if v is string else v | join('<item/>') }}</{{ k }}>{% endfor %}</call>{% endfor %}";
    let mut request = with_tools(ToolChoice::Auto);
    let refusal = |calls, request: &Request| Model::new(&template(calls), Markup::Added).prompt(request).unwrap_err();
    assert!(refusal(nested, &request).message().contains("cannot be read back"));
    request.chat.tools[1]["function"]["name"] = "a>b".into();
    assert!(refusal(SHAPES[5].calls, &request).message().contains("`a>b`"));
}

/// The model of the shape with this name, for the parser's own tests.
pub(crate) fn model_of(name: &str, markup: Markup) -> (Model, Request) {
    let shape = SHAPES.iter().find(|shape| shape.name == name).unwrap();
    (Model::new(&template(shape.calls), markup), with_tools(ToolChoice::Auto))
}

#[test]
fn no_reply_makes_the_parser_panic_or_depend_on_its_cut() {
    for_each_shape(|model, shape| {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            let mut reply = String::new();
            while rng.usize(..5) > 0 {
                let start = rng.usize(..shape.reply.len()) * usize::from(rng.bool());
                reply += &shape.reply[start..rng.usize(start..=shape.reply.len().min(start + 60))];
                reply += ["", "é", "\\", "\"", " ", "<think>", "</think>", "'"][rng.usize(..8)];
            }
            assert!(model.read(&with_tools(ToolChoice::Auto), &reply).is_some(), "{reply:?}");
        }
    });
}
