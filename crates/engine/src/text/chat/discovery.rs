//! Finds out how a template's model reasons and calls tools, and how much of that the template does itself.

use std::sync::Arc;

use super::calls;
use super::history::{self, Repair};
use super::probe::Probe;
use super::turn::Turn;
use crate::syntax::{ReasoningSyntax, Syntax, Vocabulary, known};
use crate::text::template::ChatTemplate;

/// What a template may need before it writes a call, from the commonest on.
const CALL_REPAIRS: [&[Repair]; 5] = [
    &[],
    &[history::arguments_as_text],
    &[history::name_call_ids],
    &[history::null_text_beside_calls],
    &[history::null_text_beside_calls, history::arguments_as_text],
];

#[derive(Default)]
pub(super) struct Findings {
    pub syntax: Arc<Syntax>,
    /// The template shows the model its tools. Otherwise a system prompt does.
    pub shows_tools: bool,
    /// The template writes earlier calls. Otherwise they become text in the `syntax`.
    pub writes_calls: bool,
    /// The template shows a result as its model knows one. Otherwise it becomes the user's text, in tags.
    pub writes_results: bool,
    /// What every chat needs before the template writes its calls.
    pub repairs: Vec<Repair>,
}

/// `is_token` says whether the vocabulary has a token of that spelling.
pub(super) fn discover(
    template: &ChatTemplate,
    source: &str,
    vocabulary: &Vocabulary,
    is_token: &dyn Fn(&str) -> bool,
) -> Findings {
    let in_source = known::REASONING.into_iter().find(|pair| pair.iter().any(|marker| source.contains(marker)));
    let known_reasoning = in_source.or_else(|| known::REASONING.into_iter().find(|[_, closing]| is_token(closing)));
    let Some(mut probe) = Probe::new(template, vocabulary) else {
        // The template may yet work, with variables that only its users know.
        let reasoning = known_reasoning.map(|pair| ReasoningSyntax::new(pair, vocabulary));
        return Findings { syntax: Arc::new(Syntax { reasoning, ..Syntax::default() }), ..Findings::default() };
    };
    let turn = Turn::infer(&probe, known_reasoning);
    let text = turn.text_syntax(&probe);
    let with_calls = |calls| Syntax { reasoning: turn.reasoning_syntax(), text: text.clone(), calls };
    let shows_tools = probe.shows_tools();

    let mut writes_calls = false;
    for repairs in CALL_REPAIRS {
        probe.repairs = repairs.to_vec();
        if !calls::are_written(&probe) {
            continue;
        }
        writes_calls = true;
        let syntax = known::channels(source, vocabulary).unwrap_or_else(|| with_calls(calls::infer(&probe, &turn)));
        let syntax = Arc::new(syntax);
        if calls::parse_back(&probe, &turn, &syntax) {
            return Findings { syntax, shows_tools, writes_calls, writes_results: true, repairs: probe.repairs };
        }
    }
    if writes_calls {
        // Its model was trained on a syntax that cannot be read, and would return its calls as text.
        return Findings { syntax: Arc::new(with_calls(None)), ..Findings::default() };
    }

    let own = [&|sign: &str| source.contains(sign), is_token].into_iter().find_map(|has| known::calls(has, vocabulary));
    let own = own.filter(|_| shows_tools);
    let shows_tools = own.is_some();
    let syntax = Arc::new(with_calls(Some(own.unwrap_or_else(|| known::general(vocabulary)))));
    // SmolLM3 takes an unmarked result for a new request, and calls again.
    let writes_results = shows_tools && probe.marks_results();
    Findings { syntax, shows_tools, writes_calls, writes_results, repairs: Vec::new() }
}
