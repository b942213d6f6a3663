//! The syntaxes that a template's output does not give away, each with the sign by which its models are recognised.

use super::{Body, CallSyntax, Frame, Marker, Notation, Object, ReasoningSyntax, Syntax, TextSyntax, Vocabulary};

pub(super) const PYTHON_TAG: &str = "<|python_tag|>";

/// The tokens after which gpt-oss and Gemma 4 wait for the user or for a tool. Not all their checkpoints say so.
pub(crate) const END_TOKENS: [&str; 3] = ["<|return|>", "<|call|>", "<|tool_response>"];

/// The markers of reasoning, for a template that leaves it out of a chat's history.
pub(crate) const REASONING: [[&str; 2]; 4] = [
    ["<think>", "</think>"],
    // Mistral.
    ["[THINK]", "[/THINK]"],
    // Gemma 4.
    ["<|channel>thought", "<channel|>"],
    // Command R7B.
    ["<|START_THINKING|>", "<|END_THINKING|>"],
];

/// The syntax of a model whose template shows its tools and writes no calls. `mentions` says whether the template or the
/// vocabulary has a sign.
pub(crate) fn calls(mentions: impl Fn(&str) -> bool, vocabulary: &Vocabulary) -> Option<CallSyntax> {
    let python = || Body::Literal(Notation::Python);
    let (first, next, closing, body) = if mentions("<|tool_list_start|>") || mentions("<|tool_call_start|>") {
        // LFM2.
        ("<|tool_call_start|>[{name}", ", {name}", "]<|tool_call_end|>", python())
    } else if mentions("<function_calls>") {
        // OLMo 3.
        ("<function_calls>{name}", "\n{name}", "</function_calls>", python())
    } else if mentions("<|tool_calls_section_begin|>") {
        // Kimi K2.
        (
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
            "<|tool_call_end|><|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
            "<|tool_call_end|><|tool_calls_section_end|>",
            Body::Json,
        )
    } else if mentions("<|tool_call|>") {
        // Granite 3.
        ("<|tool_call|>[", ", ", "]", object(vocabulary))
    } else {
        return mentions("<tool_call>").then(|| hermes(vocabulary));
    };
    Some(CallSyntax::new(&Frame { first, after_text: None, next: Some(next), closing }, body, vocabulary))
}

/// The syntax that is taught to a model that has none. It is Hermes's, which most models have met in their training.
pub(crate) fn general(vocabulary: &Vocabulary) -> CallSyntax {
    let mut calls = hermes(vocabulary);
    // A model that has only read about the tags often leaves them out.
    calls.first.push(Marker::default().before('{'));
    calls.closings.push(Marker::default());
    calls
}

fn hermes(vocabulary: &Vocabulary) -> CallSyntax {
    let next = Some("\n</tool_call>\n<tool_call>\n");
    let frame = Frame { first: "<tool_call>\n", after_text: None, next, closing: "\n</tool_call>" };
    CallSyntax::new(&frame, object(vocabulary), vocabulary)
}

fn object(vocabulary: &Vocabulary) -> Body {
    Body::Object(Object::new(["name", "arguments"], r#"{"name": "{name}", "arguments": "#, "}", vocabulary))
}

/// gpt-oss's channels, if the template has them. The template writes just one of the headers that its model does.
pub(crate) fn channels(source: &str, vocabulary: &Vocabulary) -> Option<Syntax> {
    /// `<|end|>` closes a message and not the turn.
    const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";
    if !["<|channel|>", "<|message|>", "analysis"].iter().all(|sign| source.contains(sign)) {
        return None;
    }
    let marker = |pattern: &str| Marker::new(pattern, vocabulary);
    let headers = |lead: &str| {
        let mut headers = Vec::new();
        for channel in ["commentary", "analysis"] {
            for kind in [" json", " <|constrain|>json", " code", ""] {
                let before = format!("{lead} to=functions.{{name}}<|channel|>{channel}{kind}<|message|>");
                let after = format!("{lead}<|channel|>{channel} to=functions.{{name}}{kind}<|message|>");
                let is_usual = channel == "commentary" && kind.ends_with("json");
                let pair = [before, after].map(|header| marker(&header).before('{'));
                headers.extend(pair.map(|header| if is_usual { header } else { header.tolerated() }));
            }
        }
        headers
    };
    let texts = ["final", "final <|constrain|>json", "commentary"];
    Some(Syntax {
        reasoning: Some(ReasoningSyntax::new(["<|channel|>analysis<|message|>", NEXT_MESSAGE], vocabulary)),
        text: TextSyntax {
            openings: texts.map(|channel| marker(&format!("<|channel|>{channel}<|message|>"))).into(),
            closing: Some(marker(NEXT_MESSAGE)),
        },
        calls: Some(CallSyntax {
            first: headers(""),
            after_text: headers(NEXT_MESSAGE),
            next: headers(NEXT_MESSAGE),
            closings: vec![Marker::default()],
            body: Body::Json,
        }),
    })
}
