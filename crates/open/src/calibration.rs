//! How the texts begin that a model writes to calibrate `int4`.

use tailrace_core::Error;
use tailrace_engine::Text;
use tailrace_model::Calibration;

use self::Cue::{End, Words};

enum Cue {
    Words(&'static str),
    /// One of the model's end tokens, counted from the last, after which a chat model takes up the next turn. A chat
    /// template would not do, since some write the date, and the same model must always compile to the same bytes.
    End(usize),
}

/// Left to itself, a model writes English prose. These lead it into chats, code, data, formulas and other scripts too.
const CUES: [Cue; 16] = [
    Words(""),
    Words("\n\nimport"),
    End(0),
    Words("\n\n## "),
    Words(""),
    Words("\n\n```\n"),
    Words("\n\nThe"),
    Words("\n\n#include <"),
    Words(""),
    Words("\n\nclass"),
    End(1),
    Words("\n\n1."),
    Words("\n\n我们"),
    Words("\n\n{\""),
    Words("\n\n\\begin{"),
    Words("\n\nВ"),
];

pub(crate) fn calibration(text: &Text) -> Result<Calibration, Error> {
    let ids = |cue: &Cue| match *cue {
        Words(words) => text.token_ids(words, false),
        End(index) => Ok(Vec::from_iter(text.end_ids().iter().rev().cycle().nth(index).copied())),
    };
    Ok(Calibration { start_ids: text.token_ids("", true)?, cues: CUES.iter().map(ids).collect::<Result<_, _>>()? })
}
