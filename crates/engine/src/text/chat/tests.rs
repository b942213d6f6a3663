use serde_json::Value;

use super::*;

/// A template that writes `body` for each message `m`.
fn each(body: &str) -> ChatFormat {
    format(&format!("{{% for m in messages %}}{body}{{% endfor %}}"))
}

fn format(source: &str) -> ChatFormat {
    ChatFormat::new(source.to_owned(), BTreeMap::new(), &Vocabulary::default(), |_| false).unwrap()
}

/// Each turn is `role:content`.
fn chat(turns: &[&str]) -> Vec<Message> {
    turns.iter().map(|turn| turn.split_once(':').unwrap()).map(|(role, content)| Message::new(role, content)).collect()
}

/// A question, a call with each of `arguments`, and their results in reverse order.
fn with_calls(arguments: &[Value]) -> Vec<Message> {
    let id = |index: usize| format!("toolu_{index}");
    let call = |(index, arguments)| json!({"id": id(index), "function": {"name": "f", "arguments": arguments}});
    let mut messages = chat(&["user:Q", "assistant:"]);
    messages[1].extra.insert("tool_calls".to_owned(), arguments.iter().enumerate().map(call).collect());
    for index in (0..arguments.len()).rev() {
        let mut result = Message::new("tool", format!("R{index}"));
        result.extra.insert("tool_call_id".to_owned(), id(index).into());
        messages.push(result);
    }
    messages
}

fn prompt(format: &ChatFormat, messages: &[Message]) -> String {
    format.render(messages, &ChatOptions::default()).map_or_else(|error| error.to_string(), |(prompt, _)| prompt)
}

#[test]
fn every_message_reaches_the_model() {
    let show = "[{{ m.role }} {{ m.content }}]";
    let only = |condition: &str| each(&format!("{{% if {condition} %}}{show}{{% endif %}}"));
    let strict = each(&format!(
        "{{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}}{{{{ raise_exception('alternate') }}}}{{% endif %}}{show}"
    ));
    let system_first = only("m.role in ['user', 'assistant'] or loop.first and m.role == 'system'");
    for (format, turns, expected) in [
        (&each(show), &["developer:D", "user:U", "user:V"][..], "[system D][user U][user V]"),
        (&only("m.role in ['developer', 'user']"), &["developer:D", "user:U"], "[developer D][user U]"),
        (&system_first, &["system:S", "developer:D", "user:U", "user:V"], "[system S\n\nD][user U][user V]"),
        (&system_first, &["user:U", "assistant:A", "developer:D"], "[user U][assistant A][user D]"),
        (&system_first, &["user:U", "tool:R"], "[user U][user R]"),
        (&strict, &["system:S", "user:U", "user:V"], "[user S\n\nU\n\nV]"),
        (&strict, &["assistant:A", "user:U"], "[user ][assistant A][user U]"),
        (&only("m.role in ['user', 'ipython']"), &["user:U", "ipython:R"], "[user U][ipython R]"),
    ] {
        assert_eq!(prompt(format, &chat(turns)), expected);
    }
    assert!(prompt(&each(show), &chat(&["wizard:W"])).contains("no `role` `wizard`"));
    assert!(prompt(&only("loop.last"), &chat(&["user:U", "assistant:A", "user:V"])).contains("leaves out message 0"));
    assert!(prompt(&each("{{ raise_exception('never') }}"), &chat(&["user:U"])).contains("never"));
}

#[test]
fn any_history_of_calls_can_be_sent_back() {
    let (one, two) = (json!({"n": 1}), json!({"n": 2}));
    let cut_off = json!(r#"{"city": "Os"#);
    let of_calls =
        |body: &str| each(&format!("[{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{body}{{% endfor %}}]"));
    let plain = of_calls("{{ c.function.name }}{{ c.function.arguments }}");
    let single = of_calls(
        "{{ raise_exception('one') if loop.length > 1 }}{{ c.function.name }}{{ c.function.arguments.values() | join }}",
    );
    let walking =
        of_calls("{{ c.function.name }}{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}");
    let joining = of_calls("{{ c.function.name + c.function.arguments }}");
    let short_ids = each(
        "{% for c in m.tool_calls or [] %}{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.name }}{{ c.id }}\
        {{ c.function.arguments.values() | join }} \
        {% endfor %}{{ m.content }}{{ m.tool_call_id }} ",
    );
    for (format, arguments, expected) in [
        (&plain, vec![cut_off.clone()], r#"[Q][f{"city": "Os][R0]"#),
        (&walking, vec![cut_off], r#"[Q][f arguments={"city": "Os][R0]"#),
        (&single, vec![one.clone(), two.clone()], "[Q][f1][R0][f2][R1]"),
        (&joining, vec![one.clone()], r#"[Q][f{"n":1}][R0]"#),
        (&short_ids, vec![one.clone(), two], "Q fcall000011 fcall000022  R1call00002 R0call00001 "),
        (
            &each("[{{ m.content }}]"),
            vec![one],
            r#"[Q][<tool_call>
{"name": "f", "arguments": {"n": 1}}
</tool_call>][<tool_response>
R0
</tool_response>]"#,
        ),
    ] {
        assert_eq!(prompt(format, &with_calls(&arguments)), expected);
    }
}

#[test]
fn each_way_to_switch_reasoning_off_works_on_each_template() {
    let qwen = format("A:{% if enable_thinking is false %}<think></think>{% endif %}");
    let deepseek = format("A:{% if thinking %}<think>{% else %}</think>{% endif %}");
    let always = format("A:<think>\n");
    let render = |format: &ChatFormat, variables: &Value| {
        let options = ChatOptions { variables: variables.as_object().unwrap().clone(), ..ChatOptions::default() };
        let (prompt, layout) = format.render(&chat(&["user:U"]), &options).unwrap();
        (prompt, layout.reasoning)
    };
    for off in [json!({"reasoning_effort": "none"}), json!({"enable_thinking": false}), json!({"thinking": false})] {
        assert_eq!(render(&qwen, &off), ("A:<think></think>".to_owned(), Reasoning::Never));
        assert_eq!(render(&deepseek, &off), ("A:</think>".to_owned(), Reasoning::Never));
        assert_eq!(render(&always, &off), ("A:<think>\n\n</think>\n\n".to_owned(), Reasoning::Never));
    }
    for on in [json!({"reasoning_effort": "low"}), json!({"reasoning_effort": "none", "enable_thinking": true})] {
        assert_eq!(render(&qwen, &on).1, Reasoning::Maybe);
        assert_eq!(render(&deepseek, &on).1, Reasoning::Begun);
    }
    assert_eq!(render(&format("{# [THINK] #}"), &json!({})).1, Reasoning::Maybe);
}

#[test]
fn documents_that_a_template_would_drop_are_refused() {
    let mut options = ChatOptions::default();
    options.variables.insert("documents".to_owned(), json!([{"text": "D"}]));
    let render = |source| format(source).render(&chat(&["user:U"]), &options).map(|(prompt, _)| prompt);
    assert_eq!(render("{{ documents[0].text }}").unwrap(), "D");
    assert!(render("{{ messages[0].content }}").unwrap_err().message().contains("`documents`"));
}
