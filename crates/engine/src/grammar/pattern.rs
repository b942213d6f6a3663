//! What a regular expression asks of a grammar.

use fancy_regex::{Assertion, Expr, LookAround};

/// Below this product of their counts, repetitions cannot match a text in enough ways to matter.
const COSTLY_COUNT: usize = 32;

fn parse(pattern: &str) -> Option<Expr> {
    Expr::parse_tree(pattern).ok().map(|tree| tree.expr)
}

/// Whether a pattern has a long counted repetition beside another repetition, as `(\w+\s?){1,200}` has. A grammar must
/// then remember each count that the text so far could have reached.
pub(super) fn may_be_costly(pattern: &str) -> bool {
    let mut counts = Vec::new();
    parse(pattern).iter().for_each(|expr| collect_counts(expr, &mut counts));
    counts.len() > 1 && counts.into_iter().fold(1, usize::saturating_mul) >= COSTLY_COUNT
}

/// The largest stated count of each repetition.
fn collect_counts(expr: &Expr, counts: &mut Vec<usize>) {
    match expr {
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().for_each(|part| collect_counts(part, counts)),
        Expr::Group(inner) => collect_counts(inner, counts),
        &Expr::Repeat { ref child, lo, hi, .. } => {
            counts.push(if hi == usize::MAX { lo } else { hi }.max(1));
            collect_counts(child, counts);
        }
        _ => {}
    }
}

/// For a pattern with look-arounds, word boundaries or back-references, which a grammar lacks: patterns without them
/// that all of its matches match too. `None` for any other pattern.
pub(super) fn approximate(pattern: &str) -> Option<Vec<String>> {
    let expr = parse(pattern)?;
    let regular = widened(&expr);
    if regular == expr {
        return None;
    }
    let mut patterns = vec![regular];
    // `^(?=A)(?=B)C`, the usual way to state several rules, is `^A` and `^B` and `^C`.
    if let Expr::Concat(parts) = &expr
        && let [start @ Expr::Assertion(Assertion::StartText), rest @ ..] = &parts[..]
    {
        for part in rest.iter().take_while(|part| matches!(part, Expr::LookAround(..))) {
            if let Expr::LookAround(rule, LookAround::LookAhead) = part {
                patterns.push(Expr::Concat(vec![start.clone(), widened(rule)]));
            }
        }
    }
    let spelled = |expr: &Expr| {
        let mut text = String::new();
        expr.to_str(&mut text, 0);
        text
    };
    Some(patterns.iter().map(spelled).collect())
}

fn widened(expr: &Expr) -> Expr {
    let all = |parts: &[Expr]| parts.iter().map(widened).collect();
    match expr {
        Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => expr.clone(),
        Expr::Assertion(Assertion::StartText | Assertion::EndText) => expr.clone(),
        Expr::Assertion(_) | Expr::LookAround(..) => Expr::Empty,
        Expr::Concat(parts) => Expr::Concat(all(parts)),
        Expr::Alt(parts) => Expr::Alt(all(parts)),
        Expr::Group(inner) | Expr::AtomicGroup(inner) => Expr::Group(Box::new(widened(inner))),
        &Expr::Repeat { ref child, lo, hi, greedy } => match widened(child) {
            Expr::Empty => Expr::Empty,
            child => Expr::Repeat { child: Box::new(child), lo, hi, greedy },
        },
        // A back-reference, or the like, may match any text.
        _ => {
            let any = Box::new(Expr::Any { newline: true });
            Expr::Repeat { child: any, lo: 0, hi: usize::MAX, greedy: true }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_grammar_lacks_is_left_out() {
        assert_eq!(approximate(r"^[a-z]+\d{2}$"), None);
        assert_eq!(approximate(r"^(?!\.)\w+\b$").unwrap(), [r"^\w+$"]);
        assert_eq!(approximate(r"^(?=.*\d)(?!x)(?=.*a).{8,}$").unwrap(), ["^.{8,}$", r"^(?:.*\d)", "^(?:.*a)"]);
        assert_eq!(approximate(r"(a|b)\1").unwrap(), ["(a|b)(?s:.)*"]);
    }
}
